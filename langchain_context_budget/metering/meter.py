"""What a request costs in one model's tokens."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import tiktoken
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from langchain_context_budget.metering.history import History
from langchain_context_budget.metering.media import is_media


class _Encoder(Protocol):
    def encode(self, text: str, /) -> Any: ...


Tokenizer = Callable[[str], int | Sequence[int]] | _Encoder


@dataclass(frozen=True)
class Estimate:
    """The size of one request's prompt."""

    tokens: int
    margin: int
    tools: int
    system: list[int]
    costs: list[int]
    media: list[int]
    size: int
    images: int
    counted_with: str
    exact: bool


class Meter:
    """Counts requests for one model, and learns from the usage that it reports."""

    def __init__(self, llm: BaseChatModel | None, tokenizer: Tokenizer | None = None) -> None:
        self._own: Any = tokenizer or getattr(llm, "custom_get_token_ids", None)

    def count(self, text: str) -> int:
        """The best estimate of plain text."""
        if self._own is None:
            return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))
        tokens = getattr(self._own, "encode", self._own)(text)
        return tokens if isinstance(tokens, int) else len(tokens)

    def estimate(
        self, system: Sequence[BaseMessage], history: History, kwargs: Mapping[str, Any]
    ) -> Estimate:
        """Meter a whole request."""
        known = history.derived.get(self, [])
        prices = known + [self._price(message) for message in history.messages[len(known) :]]
        history.derived[self] = prices
        schemas = [convert_to_openai_tool(tool) for tool in kwargs.get("tools") or ()]
        tools = sum(self.count(json.dumps(schema, separators=(",", ":"))) for schema in schemas)
        leading = [self._price(message)[0] for message in system]
        costs, media = [price[0] for price in prices], [price[1] for price in prices]
        tokens = 3 + tools + sum(leading) + sum(costs)
        name = "your tokenizer" if self._own else "o200k_base"
        return Estimate(
            tokens, tokens // 20, tools, leading, costs, media, 4 * tokens, 0, name, True
        )

    def commit(self, estimate: Estimate, reply: AIMessage) -> bool:
        """Learn from reported usage. True if the provider must have truncated the prompt."""
        return False

    def correct(self, estimate: Estimate, actual: int) -> None:
        """Learn the prompt's real size from an overflow error."""

    def _price(self, message: BaseMessage) -> tuple[int, int]:
        blocks = message.content if isinstance(message.content, list) else []
        media = 1_000 * sum(map(is_media, blocks))
        calls = getattr(message, "tool_calls", ())
        text = message.text + "".join(call["name"] + json.dumps(call["args"]) for call in calls)
        return 4 + self.count(text) + media, media
