"""Running totals over a conversation, so that each turn pays only for its new messages."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.history import History, hash_of, key_of
from langchain_context_budget.metering.counters import Counter
from langchain_context_budget.metering.families import Family
from langchain_context_budget.metering.keywords import Keywords, Preamble
from langchain_context_budget.metering.kinds import NOTHING, Kinds
from langchain_context_budget.metering.prices import MessagePrices, Price


class Row(NamedTuple):
    """One message, and the conversation up to and including it.

    Attributes:
        price: The message's own price.
        total: All that the model reads so far.
        size: Bytes so far.
        images: Images so far.
        pages: Pages of PDFs so far.
        documents: Document files so far.
        recordings: Sounds and videos so far.
        start: The first message that the model reads; the provider has compacted those before.
        turn: The first message whose reasoning the model reads.
        reply: Where the latest reply stands.
        calls: The tool calls that it made.
        cites: Whether any message so far asks for citations.
        loaded: The names of the deferred tools that those messages have loaded.
    """

    price: Price
    total: Kinds
    size: int
    images: int
    pages: int
    documents: int
    recordings: int
    start: int
    turn: int
    reply: int
    calls: int
    cites: bool
    loaded: frozenset[str]


EMPTY = Row(Price(NOTHING, 0), NOTHING, 0, 0, 0, 0, 0, 0, 0, 0, 0, False, frozenset())


class Head(NamedTuple):
    """All that comes ahead of the history: the keywords and the system messages, and their sums."""

    key: str
    keywords: Preamble
    system: tuple[Price, ...]
    kinds: Kinds
    size: int
    images: int
    pages: int
    documents: int


class Prices:
    """Prices messages and keywords for one family and one counter. All meters share them."""

    def __init__(self, family: Family, counter: Counter) -> None:
        self._family = family
        self.messages = MessagePrices(family, counter)
        self.keywords = Keywords(family, counter)

    def head(self, system: Sequence[BaseMessage], kwargs: Mapping[str, Any], defers: bool) -> Head:
        """The price of a request's system messages and keywords. See `Keywords.price`."""
        keys = tuple(map(key_of, system))
        prices = tuple(map(self.messages.price, system, keys))
        return _head(self._family, self.keywords.price(kwargs, defers), keys, prices)

    def rows(self, history: History) -> list[Row]:
        """A row for each message."""
        return history.derive(self, lambda known, first: self._rows(history, known, first))

    def _rows(self, history: History, known: list[Row], first: int) -> Iterator[Row]:
        last = known[first - 1] if first else EMPTY
        _, total, size, images, pages, documents, recordings = last[:7]
        start, turn, reply, calls, cites, loaded = last[7:]
        for at, message in enumerate(history.messages[first:], first):
            fields = vars(message)
            if "tool_calls" in fields:
                reply, calls = at, len(fields["tool_calls"])
            parallel = calls > 1 and "tool_call_id" in fields
            price = self.messages.price(message, history.keys[at], parallel)
            if price.restarts:
                total, start, loaded = NOTHING, at, EMPTY.loaded
            elif total.reasoning and message.type == "human" and self._family.reasoning == "turn":
                total, turn = total._replace(reasoning=0), at
            if price.cites and not cites:
                total, cites = total.plus(Kinds(framing=self._family.citations)), True
            if price.loads:
                loaded = loaded.union(price.loads)
            total, size, images = total.plus(price.kinds), size + price.size, images + price.images
            pages, documents = pages + price.pages, documents + price.documents
            recordings += price.recordings
            files = images, pages, documents, recordings
            yield Row(price, total, size, *files, start, turn, reply, calls, cites, loaded)


@lru_cache(256)
def _head(
    family: Family, keywords: Preamble, keys: tuple[str, ...], system: tuple[Price, ...]
) -> Head:
    """The sums are remembered, since most requests begin as the last one did."""
    shared = family.shared_system if system and keywords.kinds.schema else 0
    kinds = keywords.kinds.plus(Kinds(framing=family.request + shared, requests=1))
    for price in system:
        kinds = kinds.plus(price.kinds)
    return Head(
        key=hash_of(keywords.key + "".join(keys)),
        keywords=keywords,
        system=system,
        kinds=kinds,
        size=keywords.size + sum(price.size for price in system),
        images=sum(price.images for price in system),
        pages=sum(price.pages for price in system),
        documents=sum(price.documents for price in system),
    )


prices_for = lru_cache(32)(Prices)
