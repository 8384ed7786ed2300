"""A scripted chat model with a real window, for tests and demos. It needs no key and no network."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict, Field, SkipValidation

from langchain_context_budget.messages.text import content_text

type Reply = str | AIMessage | Exception

_TOKEN = re.compile(r" ?[A-Za-z]{1,7}|\d{1,3}|\s{1,8}| ?[!-/:-@\[-`{-~]{1,2}|.", re.DOTALL)


def tokenize(text: str) -> list[int]:
    """The scripted model's tokenizer, which needs no vocabulary. An id is a piece's length."""
    return [*map(len, _TOKEN.findall(text))]


class ScriptedChatModel(BaseChatModel):
    """Replies from a script, reports usage, and rejects a request that exceeds its window.

    Attributes:
        replies: What to say, in order, with the last repeated; or a function of the request's
            messages. An exception is raised.
        window: The tokens that the prompt and `max_tokens` may take together.
        max_tokens: The room that it keeps for a reply.
        requests: The messages of each request that it accepted.
        rejected: Those of each that it did not.
    """

    model_config = ConfigDict(extra="forbid")

    replies: SkipValidation[Sequence[Reply] | Callable[[list[BaseMessage]], Reply]] = ("OK.",)
    window: int = 8_000
    max_tokens: int = 256
    model_name: str = "scripted"
    requests: list[list[BaseMessage]] = Field(default_factory=list, repr=False)
    rejected: list[list[BaseMessage]] = Field(default_factory=list, repr=False)
    custom_get_token_ids: Callable[[str], list[int]] | None = Field(default=tokenize, exclude=True)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _resolve_model_profile(self) -> Any:
        return {"max_input_tokens": self.window, "tool_calling": True}

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Bind tools, which count towards the window."""
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """The size of a prompt, as this model counts it."""
        schemas = [_compact(convert_to_openai_tool(tool)) for tool in tools or ()]
        texts = [*schemas, *(text for message in messages for text in _texts(message))]
        return sum(map(self.get_num_tokens, texts)) + 4 * len(messages) + 3

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        prompt = self.get_num_tokens_from_messages(messages, kwargs.get("tools"))
        reserve = kwargs.get("max_tokens", self.max_tokens)
        if prompt + reserve > self.window:
            self.rejected.append(messages)
            raise ContextOverflowError(
                f"The maximum context length is {self.window} tokens, but you requested "
                f"{prompt + reserve} ({prompt} in the messages, {reserve} in the completion)."
            )
        with _turn:
            at = len(self.requests)
            self.requests.append(messages)
        script = self.replies
        reply = script(messages) if callable(script) else script[min(at, len(script) - 1)]
        if isinstance(reply, Exception):
            raise reply
        message = AIMessage(reply) if isinstance(reply, str) else reply.model_copy()
        output = sum(map(self.get_num_tokens, _texts(message)))
        message.usage_metadata = {
            "input_tokens": prompt,
            "output_tokens": output,
            "total_tokens": prompt + output,
        }
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._generate(messages, stop, **kwargs).generations[0].message
        fields = {name: value for name, value in reply if name != "type"}
        if isinstance(reply.content, str):
            fields["content"] = ""
            for word in re.findall(r"\S+\s*|\s+", reply.content):
                yield ChatGenerationChunk(message=AIMessageChunk(content=word, id=reply.id))
        yield ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))


_turn = threading.Lock()


def _texts(message: BaseMessage) -> Iterator[str]:
    yield content_text(message.content)
    for call in getattr(message, "tool_calls", ()):
        yield from (call["name"], _compact(call["args"]))


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
