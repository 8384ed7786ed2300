"""Rank a conversation's passages against a query, with an index that grows with the conversation.

Each passage lends part of its score to its neighbours, since the answer to a question is seldom in
the message that has the question's words.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain, compress, count, pairwise
from operator import attrgetter, not_
from typing import NamedTuple

from cachetools import LRUCache

from langchain_context_budget.messages.cuts import characters, cut_near
from langchain_context_budget.recall.ranking import Index, brevity, rarity, terms_of
from langchain_context_budget.recall.sources import NOTE, Source
from langchain_context_budget.storage.entries import on_forget

PASSAGE_BYTES = 400

_LENT = {1: 0.5, -1: 0.3, 2: 0.2, -2: 0.12}
"""The share of a passage's score that goes to the one this many places after it."""

_SMALL_NUMBER = re.compile(r'"\d{1,3}"')
"""It ranks passages, but is too common to show that any is needed."""

_FAINTEST = 0.25
_MOST_RANKED = 150
_INDEXED_CHARACTERS = 256 * 2**20
_CHARACTERS_PER_INDEX = 400_000


class Span(NamedTuple):
    """Characters `start` to `end` of the source at this place in the list."""

    source: int
    start: int
    end: int


@dataclass(frozen=True)
class Matches:
    """What a search found.

    Attributes:
        passages: The shed passages that match, best first.
        notes: The hidden notes that match, best first.
        shed: The most of the query that one shed passage or note holds, from 0 to 1, by rarity.
        in_view: The same for what the model still sees.
        words: How many of the query's words say what it is about.
    """

    passages: list[Span]
    notes: list[Span]
    shed: float
    in_view: float
    words: int = 0


def search(thread: str, query: str, sources: Sequence[Source], in_view: Container[str]) -> Matches:
    """Rank the sources whose refs are not `in_view`."""
    if not sources:
        return Matches([], [], 0, 0)
    passages = _passages_of(thread, sources)
    place = dict(zip(map(attrgetter("ref"), sources), count()))
    total = passages.update(sources, place)
    own: dict[tuple[int, int], float] = defaultdict(float)
    held: dict[tuple[int, int], float] = defaultdict(float)
    asked = 0.0
    for term in (terms := terms_of(query)):
        # Rows of another branch of the conversation are in the index, but not in `place`.
        found = [(place[ref], n, size) for ref, n, size in passages.holders(term) if ref in place]
        asked += (weight := rarity(len(found) or 1, total))
        for at, n, size in found if weight > 0.1 else ():
            own[at, n] += weight * brevity(size, PASSAGE_BYTES / 2)
            held[at, n] += 0 if _SMALL_NUMBER.fullmatch(term) else weight

    def is_shed(passage: tuple[int, int]) -> bool:
        return sources[passage[0]].ref not in in_view

    def best(scores: dict[tuple[int, int], float]) -> list[Span]:
        ranked = nlargest(_MOST_RANKED, filter(is_shed, scores), scores.__getitem__)
        return [
            passages.span(sources, *p) for p in ranked if scores[p] > _FAINTEST * scores[ranked[0]]
        ]

    notes = {p: score for p, score in own.items() if sources[p[0]].speaker == NOTE}
    said = {
        p: own[p]
        for p in nlargest(3 * _MOST_RANKED, own.keys() - notes.keys(), lambda p: (own[p], p))
    }
    for passage in [*said]:
        for step, near in passages.around(sources, passage):
            said[near] = said.get(near, 0) + own[passage] * _LENT[step]
    shed = max((weight for p, weight in held.items() if is_shed(p)), default=0)
    seen = max((weight for p, weight in held.items() if not is_shed(p)), default=0)
    return Matches(best(said), best(notes), shed / (asked or 1), seen / (asked or 1), len(terms))


def cuts_of(text: str) -> list[int]:
    """Where a text's passages start and end."""
    step = characters(text, PASSAGE_BYTES)
    inner = range(step, len(text) - step // 2, step)
    return [0, *(cut_near(text, at - step // 4, step * 2 // 3) for at in inner), len(text)]


class _Passages:
    """The passages that one conversation has had, indexed. It holds words, not their text."""

    def __init__(self) -> None:
        self.size = _CHARACTERS_PER_INDEX
        self._index, self._lock = Index(), threading.Lock()
        self._rows: list[tuple[str, int, int]] = []  # A source's ref, a passage's number and size.
        self._cuts: dict[str, list[int]] = {}

    def update(self, sources: Sequence[Source], place: dict[str, int]) -> int:
        """Index the sources that are new, and give the number of passages in them all."""
        with self._lock:
            known = [*map(self._cuts.get, place)]
            new = sorted(compress(place.values(), map(not_, known)))
            self._index.add(self._texts(sources[at] for at in new))
            added = (self._cuts[sources[at].ref] for at in new)
            return sum(map(len, chain(filter(None, known), added))) - len(place)

    def holders(self, term: str) -> Iterator[tuple[str, int, int]]:
        return map(self._rows.__getitem__, self._index.holders(term))

    def span(self, sources: Sequence[Source], at: int, n: int) -> Span:
        return Span(at, *self._cuts[sources[at].ref][n : n + 2])

    def around(
        self, sources: Sequence[Source], passage: tuple[int, int]
    ) -> Iterator[tuple[int, tuple[int, int]]]:
        """The two passages on either side of one, each with its distance."""
        for way in (1, -1):
            at, n = passage
            for distance in (1, 2):
                if not 0 <= (n := n + way) < len(self._cuts[sources[at].ref]) - 1:
                    if not 0 <= (at := at + way) < len(sources) or sources[at].speaker == NOTE:
                        break
                    n = 0 if way > 0 else len(self._cuts[sources[at].ref]) - 2
                yield way * distance, (at, n)

    def _texts(self, sources: Iterator[Source]) -> Iterator[tuple[int, str]]:
        for source in sources:
            self._cuts[source.ref] = cuts = cuts_of(source.text)
            self.size += len(source.text) + 600
            for n, (start, end) in enumerate(pairwise(cuts)):
                self._rows.append((source.ref, n, end - start))
                # A result is found by the call that it answers too.
                yield len(self._rows) - 1, f"{'' if n else source.call} {source.text[start:end]}"


_indexes: LRUCache[tuple[str, ...], _Passages] = LRUCache(_INDEXED_CHARACTERS, attrgetter("size"))
_lock = threading.Lock()


def _passages_of(thread: str, sources: Sequence[Source]) -> _Passages:
    key = thread, *(source.ref for source in sources[:3])
    with _lock:
        passages = _indexes.get(key) or _Passages()
        with suppress(ValueError):  # Larger than the whole cache.
            _indexes[key] = passages  # Weighed again, since it grows.
    return passages


@on_forget
def _forget(thread: str) -> None:
    with _lock:
        for key in [key for key in _indexes if key[0] == thread]:
            del _indexes[key]
