"""The strict provider and the scripted summarizer. They share no code with the package."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import dropwhile

import tiktoken
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool

REPLY = 1024
SUMMARY_ROOM = 512
PHRASES, PHRASE = 40, 5
_WORD = re.compile(r"[\u4e00-\u9fff]|[A-Za-z0-9_]+(?:[./-][A-Za-z0-9_]+)*")
_ESCAPE = re.compile(r"\\+[nrt]|&\w+;")


@lru_cache(50_000)
def tokens(text):
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


def _json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def wire(messages, tools=()):
    """A request as it is billed and cached: a tuple of texts for each tool, then each message."""
    schemas = [("schema", _json(tool)) for tool in tools]
    return [*schemas, *((m.type, str(m.text), *_calls(m)) for m in messages)]


def _calls(message):
    calls = message.tool_calls if message.type == "ai" else ()
    return [text for call in calls for text in (call["name"], _json(call["args"]))]


def item_tokens(items):
    return sum(3 + sum(map(tokens, item)) for item in items)


def prompt_tokens(messages, tools=()):
    return item_tokens(wire(messages, tools))


def check_shape(messages):
    """Raise unless system messages lead, no message is empty, and calls pair with results."""
    unanswered = set()
    for message in dropwhile(lambda m: m.type == "system", messages):
        if message.type == "tool":
            if message.tool_call_id not in unanswered:
                raise ValueError("A tool result answers no call.")
            unanswered.remove(message.tool_call_id)
            continue
        if unanswered:
            break
        if message.type == "system":
            raise ValueError("A system message follows the start of the conversation.")
        unanswered = {call["id"] for call in getattr(message, "tool_calls", ())}
        if not (unanswered or message.content):
            raise ValueError("A message is empty.")
    if unanswered or not messages:
        raise ValueError("A tool call has no result, or there are no messages.")


class Strict(BaseChatModel):
    """A model that checks, counts and bills each request, then lets `answer` reply to it."""

    answer: Callable
    window: int
    max_tokens: int = REPLY
    model_name: str = "strict"
    bill: Callable
    """Called with `cached`, `fresh` and `output` tokens, or with `rejected=1`."""
    previous: list = []  # noqa: RUF012 (pydantic copies it)

    @property
    def _llm_type(self):
        return "strict"

    def _resolve_model_profile(self):
        return {"max_input_tokens": self.window, "tool_calling": True}

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _generate(self, messages, stop=None, run_manager=None, tools=(), **kwargs):
        items = wire(messages, tools)
        prompt, reserve = item_tokens(items), kwargs.get("max_tokens") or self.max_tokens
        try:
            check_shape(messages)
            if prompt + reserve > self.window:
                raise ContextOverflowError(
                    f"This model's maximum context length is {self.window} tokens. However, you "
                    f"requested {prompt + reserve} tokens ({prompt} in the messages, {reserve} in "
                    "the completion). Please reduce the length of the messages or completion."
                )
        except ValueError, ContextOverflowError:
            self.bill(rejected=1)
            raise
        pairs = list(zip(items, self.previous, strict=False))
        same = next((at for at, (new, old) in enumerate(pairs) if new != old), len(pairs))
        self.previous[:] = items
        reply = self.answer(messages)
        cached, output = item_tokens(items[:same]), prompt_tokens([reply])
        self.bill(cached=cached, fresh=prompt - cached, output=output)
        usage = {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
        # LangChain's own counters trust reported usage only when the reply names its provider.
        metadata = {"model_provider": "strict", "finish_reason": "stop"}
        reply = reply.model_copy(update={"usage_metadata": usage, "response_metadata": metadata})
        return ChatResult(generations=[ChatGeneration(message=reply)])


def _phrases(messages):
    text = " ".join(text for item in wire(messages) for text in item[1:])
    words = _WORD.findall(_ESCAPE.sub(" ", text))
    return zip(*(words[at:] for at in range(PHRASE)), strict=False)


def summarizing(transcript):
    """The scripted summarizer: 40 phrases of five words, evenly spaced through its input.

    Only phrases of the transcript qualify, so instructions and markup neither help nor dilute.
    """
    known = set(_phrases(transcript))

    def summarize(messages):
        found, free = [], 0
        for at, phrase in enumerate(_phrases(messages)):
            if at >= free and phrase in known:
                found.append(" ".join(phrase))
                free = at + PHRASE
        found = found or ["nothing of note has happened"]
        return AIMessage(" ".join(found[n * len(found) // PHRASES] for n in range(PHRASES)) + ".")

    return summarize
