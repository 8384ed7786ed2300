"""Running totals over a conversation, so that each turn pays only for its new messages."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from langchain_core.messages import AIMessage, BaseMessage

from langchain_context_budget.metering.families import Family
from langchain_context_budget.metering.history import History
from langchain_context_budget.metering.kinds import NOTHING, Kinds
from langchain_context_budget.metering.messages import Messages, Price
from langchain_context_budget.metering.text import Counter
from langchain_context_budget.metering.tools import Keywords


class Row(NamedTuple):
    """One message, and the conversation up to and including it.

    Attributes:
        price: The message's own price.
        total: All that the model reads so far.
        size: Bytes so far.
        images: Images so far.
        start: The first message that the model reads; the provider has compacted those before.
        turn: The first message whose reasoning it reads.
        reply: Where the latest reply stands.
        cites: Whether any message so far asks for citations.
        weights: The weights at which the last three fields were worked out.
        cost: The message's tokens.
        settled: The same, once its reasoning is no longer read.
        media: The tokens of its media.
    """

    price: Price
    total: Kinds
    size: int
    images: int
    start: int
    turn: int
    reply: int
    cites: bool
    weights: Kinds
    cost: int
    settled: int
    media: int


EMPTY = Row(Price(NOTHING, 0), NOTHING, 0, 0, 0, 0, 0, False, NOTHING, 0, 0, 0)


class Ledger:
    """Prices for one family and one counter. They hold no text, and every meter shares them."""

    def __init__(self, family: Family, counter: Counter) -> None:
        self._family, self._counter = family, counter
        self.messages = Messages(family, counter)
        self.keywords = Keywords(family, counter)

    def rows(self, history: History, weights: Kinds) -> list[Row]:
        """A row for each message, with costs at `weights`."""
        # Other threads may be reading the stored list, so it is replaced and never changed.
        rows: list[Row] = history.derived.get(self, [])
        if rows and rows[0].weights != weights:
            rows = [Row(*row[:-4], *costs_of(row.price, weights)) for row in rows]
        if len(rows) < len(history):
            rows, last = rows.copy(), rows[-1] if rows else EMPTY
            for at, price in enumerate(self._prices(history, len(rows)), len(rows)):
                last = self._row(last, at, history.messages[at], price, weights)
                rows.append(last)
        history.derived[self] = rows
        return rows

    def _prices(self, history: History, first: int) -> list[Price]:
        messages = history.messages
        earlier = (messages[at] for at in reversed(range(first)))
        calls = next((len(m.tool_calls) for m in earlier if isinstance(m, AIMessage)), 0)
        prices = []
        for message, key in zip(messages[first:], history.keys[first:], strict=True):
            fields = vars(message)
            calls = len(fields["tool_calls"]) if "tool_calls" in fields else calls
            prices.append(self.messages.price(message, key, calls > 1 and "tool_call_id" in fields))
        return prices

    def _row(self, last: Row, at: int, message: BaseMessage, price: Price, weights: Kinds) -> Row:
        total, start, turn = last.total, last.start, last.turn
        if price.restarts:
            total, start = NOTHING, at
        elif message.type == "human" and total.reasoning and self._family.reasoning == "turn":
            total, turn = total._replace(reasoning=0), at
        if price.cites and not last.cites:
            total = total.plus(Kinds(framing=self._family.citations))
        reply = at if "tool_calls" in vars(message) else last.reply
        size, images = last.size + price.size, last.images + price.images
        return Row(
            price,
            total.plus(price.kinds),
            size,
            images,
            start,
            turn,
            reply,
            last.cites or price.cites,
            *costs_of(price, weights),
        )


ledger_for = lru_cache(32)(Ledger)


def costs_of(price: Price, weights: Kinds) -> tuple[Kinds, int, int, int]:
    """The last four fields of a row."""
    kinds = price.kinds
    cost, media = (
        kinds.dot(weights),
        round(kinds.images * weights.images + kinds.media * weights.media),
    )
    settled = cost - kinds.reasoning * weights.reasoning
    return weights, max(round(cost), media, 1), max(round(settled), media, 1), media
