"""Choose the passages that fit an allowance, and write each under its speaker."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from langchain_context_budget.messages.cuts import cut_near
from langchain_context_budget.messages.quoting import quoted
from langchain_context_budget.messages.text import Count
from langchain_context_budget.recall.search import PASSAGE_BYTES, Span, characters
from langchain_context_budget.recall.sources import NOTE, Source

_MOST_CANDIDATES = 400
_MOST_MISSES = 6
_MOST_OCCURRENCES = 4
_MOST_LOOKALIKES = 10_000
_LEADING = 3
_OPENING = 80
_OPENS = re.compile(r"(?<!\w)|(?<=\\[nrt])|\W", re.ASCII)
_CLOSES = re.compile(r"(?!\w)|(?<=\W)", re.ASCII)


class Line(NamedTuple):
    """A passage as it is shown: our words, then characters `start` to `end` of a source's text."""

    heading: str
    start: int
    end: int

    def text(self, whole: str) -> str:
        """The line, given the source's text. No text in it can pass for another heading."""
        more = "…" * (self.end < len(whole))
        words = quoted(whole[self.start : self.end].strip())
        return f"{self.heading} {'…' * bool(self.start)}{words}{more}"


def fitting(
    spans: Iterable[Span], sources: Sequence[Source], tokens: int, count: Count, *, refs: bool
) -> list[tuple[Source, Line]]:
    """The first of these spans that fit `tokens`, in the conversation's order.

    Args:
        spans: The candidates, best first.
        sources: What they are spans of.
        tokens: The allowance.
        count: Counts tokens.
        refs: Give with each the ref from which the recall tool reads on.
    """
    cost = cache(lambda source, line: count(line.text(sources[source].text)) + 1)

    def size(chosen: Sequence[Span]) -> int:
        return sum(cost(*pair) for pair in _lines(chosen, sources, refs))

    chosen: list[Span] = []
    seen, misses = set(), 0
    for span in spans:
        source = sources[span.source]
        text = source.text[span.start : span.end]
        # A short message means something new in each place. A repeated passage does not.
        if (source.call, text) in seen and len(text) > PASSAGE_BYTES // 8:
            continue
        seen.add((source.call, text))
        wider = _merged([*chosen, span, *_opening(span, source)])
        while not chosen and size(wider) > tokens and span.end - span.start > _OPENING // 2:
            # In a tiny allowance, part of the best passage is better than none of it.
            length = span.end - span.start
            span = span._replace(
                end=cut_near(source.text, span.start + length * 2 // 3, length // 6)
            )
            wider = (
                _merged([span, *_opening(span, source)]) if span.end - span.start < length else []
            )
        if size(wider) <= tokens:
            chosen = wider
        elif (misses := misses + 1) > _MOST_MISSES:
            break
    return [(sources[at], line) for at, line in _lines(chosen, sources, refs)]


def exact(query: str, sources: Sequence[Source], size: int) -> list[Span]:
    """Where the query stands letter for letter, then the wider surroundings of those places.

    One place in each message comes before a second in any. The first mention, which tends to say
    what a thing is, leads; the others follow newest first.
    """
    holders = [at for at, source in enumerate(sources) if query in source.text]
    holders = holders[:1] + holders[:0:-1]
    found = [[(at, start) for start in _occurrences(query, sources[at].text)] for at in holders]
    if not any(found):
        found = [[(at, sources[at].text.find(query))] for at in holders]
    places = [*islice(filter(None, chain.from_iterable(zip_longest(*found))), _MOST_CANDIDATES)]

    def around(at: int, start: int, reach: int) -> Span:
        text = sources[at].text
        reach = characters(text, reach)
        first = cut_near(text, start - reach, reach // 2)
        end = start + min(len(query), reach) + reach // 2
        return Span(at, first, cut_near(text, end, reach // 2))

    spans = [around(at, start, size // 2) for at, start in places]
    beside = [near for span in spans[:_LEADING] for near in _beside(span, sources, size)]
    wider = [around(at, start, size * 2) for at, start in places[:_LEADING]]
    return [*spans[:_LEADING], *beside, *spans[_LEADING:], *wider]


def _occurrences(query: str, text: str) -> Iterator[int]:
    """The first few places where the query is not just a part of a longer word."""
    matches = islice(re.finditer(re.escape(query), text), _MOST_LOOKALIKES)
    whole = (
        m.start() for m in matches if _OPENS.match(text, m.start()) and _CLOSES.match(text, m.end())
    )
    return islice(whole, _MOST_OCCURRENCES)


def _beside(span: Span, sources: Sequence[Source], size: int) -> Iterator[Span]:
    """The end of the message before and the start of the one after, where a span touches them."""
    at, source = span.source, sources[span.source]
    if source.speaker in ("tool", NOTE):  # A result's heading names its call, which says more.
        return
    if at and not span.start:
        text = sources[at - 1].text
        reach = characters(text, size // 2)
        yield Span(at - 1, cut_near(text, len(text) - reach, reach // 2), len(text))
    if at + 1 < len(sources) and span.end == len(source.text):
        text = sources[at + 1].text
        reach = characters(text, size // 2)
        yield Span(at + 1, 0, cut_near(text, reach, reach // 2))


def _opening(span: Span, source: Source) -> list[Span]:
    """The start of a user's message, which says whether the rest is their own or pasted."""
    if not span.start or source.speaker != "user":
        return []
    reach = characters(source.text, _OPENING)
    return [Span(span.source, 0, cut_near(source.text, reach, reach))]


def _merged(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and (last := merged[-1]).source == span.source and span.start <= last.end:
            merged[-1] = last._replace(end=max(last.end, span.end))
        else:
            merged.append(span)
    return merged


def _lines(
    spans: Sequence[Span], sources: Sequence[Source], refs: bool
) -> Iterator[tuple[int, Line]]:
    previous = spans[0].source if spans else 0
    for at, start, end in spans:
        source = sources[at]
        gap = "…\n" if at > previous + 1 else ""
        previous = at
        heading = quoted(f"{source.speaker} {source.call}".strip()).replace("]", "\\]")
        if start and source.speaker == "user":
            heading += ", further on, perhaps pasted"
        elif start and source.speaker == "assistant" and source.text.find("</think>", start) >= 0:
            heading += ", thinking"
        if refs and source.speaker != NOTE and (source.call or end - start < len(source.text)):
            heading += f", ref={source.ref}" + (f"@{start}" if start else "")
        yield at, Line(f"{gap}[{heading}]", start, end)
