"""Work with LangChain's runnables and callbacks."""

from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult


class Watcher(BaseCallbackHandler):
    """Sees what became of one attempt at a model call, however the model was reached.

    Attributes:
        model: The name of the last model that ran. Any that it called in turn do not count.
        messages: What that model was given.
        keywords: Its settings and the call's keywords.
        streamed: Some of its output has reached callbacks, and so perhaps the user.
        reply: Its whole reply, once there is one.
    """

    run_inline = raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def __init__(self, on_reply: Callable[[AIMessage], None] | None = None) -> None:
        self.model: str | None = None
        self.messages: list[BaseMessage] = []
        self.keywords: Mapping[str, Any] = {}
        self.streamed = False
        self.reply: AIMessage | None = None
        self._on_reply = on_reply
        self._running: UUID | None = None

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **kwargs: Any
    ) -> None:
        if self._running is None:
            self._running = kwargs["run_id"]
            self.model = (kwargs.get("metadata") or {}).get("ls_model_name")
            self.messages, self.keywords = messages[0], kwargs.get("invocation_params") or {}

    def on_llm_error(self, error: BaseException, **kwargs: Any) -> None:
        if self._running == kwargs["run_id"]:
            self._running = None

    def on_llm_new_token(self, token: Any, **kwargs: Any) -> None:
        chunk = getattr(kwargs.get("chunk"), "message", None)
        self.streamed |= bool(token or getattr(chunk, "tool_call_chunks", None))

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        self.streamed |= event["event"].startswith("content-block")

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        if self._running != kwargs["run_id"]:
            return
        self._running = None
        generations = response.generations[0] if response.generations else []
        reply = getattr(generations[0], "message", None) if generations else None
        if isinstance(reply, AIMessage):
            self.reply = reply
            if self._on_reply:
                self._on_reply(reply)
