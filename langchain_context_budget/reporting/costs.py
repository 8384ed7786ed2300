"""What calls would cost at a model's list prices, with prompt caching."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult

from langchain_context_budget.messages.text import Count, text_of
from langchain_context_budget.metering.spending import Spend, Tariff, total

_LEAST_CACHED = 1_024
"""Providers cache no shorter prefix."""


class Bill(NamedTuple):
    """The tokens of one call. `repeated` is the start that it shares with the call before."""

    prompt: int
    repeated: int
    reply: int


def cost(model: str, bills: Iterable[Bill], *, caching: bool = True) -> float | None:
    """US dollars, or `None` if the catalogue has no prices for this model."""
    spent = Spend()
    for bill in bills:
        read = bill.repeated if bill.repeated >= _LEAST_CACHED else 0
        written = bill.prompt - read if caching and bill.prompt >= _LEAST_CACHED else 0
        spent = spent.plus(Tariff(model).spend(bill.prompt, bill.reply, read=read, written=written))
    return spent.cost


class SummarizerBills(BaseCallbackHandler):
    """Collects the tokens of each summarizer call. Not every call leaves a record.

    Args:
        count: Counts for a model that reports no usage.

    Attributes:
        bills: Each call's model, and its tokens.
    """

    def __init__(self, count: Count) -> None:
        self.bills: list[tuple[str, Bill]] = []
        self._count = count
        self._started: dict[UUID, tuple[str, list[BaseMessage]]] = {}

    @property
    def cost(self) -> float | None:
        """US dollars, or `None` if a model's prices are not known."""
        return total(cost(name, [bill], caching=bool(bill.repeated)) for name, bill in self.bills)

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        metadata: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Note the model and the prompt."""
        self._started[run_id] = (metadata or {}).get("ls_model_name", ""), messages[0]

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        """Bill the call."""
        name, prompt = self._started.pop(run_id, ("", []))
        reply = response.generations[0][0]
        usage = getattr(getattr(reply, "message", None), "usage_metadata", None) or {}
        bill = Bill(
            usage.get("input_tokens") or sum(self._count(text_of(message)) for message in prompt),
            usage.get("input_token_details", {}).get("cache_read") or 0,
            usage.get("output_tokens") or self._count(reply.text),
        )
        self.bills.append((name, bill))
