"""Choose the passages that fit an allowance, and write each under its speaker."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice, starmap, zip_longest
from typing import NamedTuple

from langchain_context_budget.messages.cuts import characters, cut_near
from langchain_context_budget.messages.quoting import quoted
from langchain_context_budget.messages.text import Count
from langchain_context_budget.recall.context import Context
from langchain_context_budget.recall.search import PASSAGE_BYTES, Span
from langchain_context_budget.recall.sources import NOTE, Source

_MOST_CANDIDATES = 400
_MOST_MISSES = 6
_MOST_OCCURRENCES = 4
_MOST_LOOKALIKES = 10_000
_LEADING = 3
_SHORTEST = 40
_OMITTED = "(turns omitted)"
_BRACKETS = re.compile(r"(\[[^\[\]]*\])|\]")
_OPENS = re.compile(r"(?<!\w)|(?<=\\[nrt])|\W", re.ASCII)
_CLOSES = re.compile(r"(?!\w)|(?<=\W)", re.ASCII)


class Line(NamedTuple):
    """A passage as it is shown: our words, then characters `start` to `end` of a source's text."""

    heading: str
    start: int
    end: int

    def text(self, whole: str) -> str:
        """The line, given the source's text. No text in it can pass for another heading."""
        before, after = "…" if self.start else "", "…" if self.end < len(whole) else ""
        return f"{self.heading} {before}{quoted(whole[self.start : self.end].strip())}{after}"


def fitting(
    spans: Iterable[Span], context: Context, tokens: int, count: Count, *, refs: bool
) -> list[tuple[int, Line]]:
    """The first of these spans that fit `tokens` with all that they need, in the sources' order.

    Args:
        spans: The candidates, best first.
        context: What they are spans of.
        tokens: The allowance.
        count: Counts tokens.
        refs: Give with each the ref from which the recall tool reads on.

    Returns:
        Each line, with the place of its source.
    """
    sources = context.sources
    line_of = cache(lambda span, step, date: _line(span, sources[span.source], step, date, refs))
    cost = cache(lambda at, line: count(line.text(sources[at].text)) + 1)

    def lines(chosen: Sequence[Span]) -> list[tuple[int, Line]]:
        return [(span.source, line_of(span, *place)) for span, *place in _placed(chosen, context)]

    def fits(chosen: Sequence[Span]) -> bool:
        return sum(starmap(cost, lines(chosen))) <= tokens

    chosen: list[Span] = []
    seen, misses = set(), 0
    for span in spans:
        source, text = sources[span.source], context.text(span)
        # A short message means something new in each place. A repeated passage does not.
        if (source.call, text) in seen and len(text) > PASSAGE_BYTES // 8:
            continue
        seen.add((source.call, text))
        # In a tiny allowance, part of the best passage is better than none of it.
        parts = [span] if chosen else _ever_shorter(span, source.text)
        wider = (_merged([*chosen, *context.with_needs(part)]) for part in parts)
        if found := next(filter(fits, wider), None):
            chosen = found
        elif (misses := misses + 1) > _MOST_MISSES:
            break
    return lines(chosen)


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


def _ever_shorter(span: Span, text: str) -> Iterator[Span]:
    """A passage, and then shorter and shorter starts of it."""
    yield span
    while (length := span.end - span.start) > _SHORTEST:
        if (end := cut_near(text, span.start + length * 2 // 3, length // 6)) >= span.end:
            return
        yield (span := span._replace(end=end))


def _merged(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and (last := merged[-1]).source == span.source and span.start <= last.end:
            merged[-1] = last._replace(end=max(last.end, span.end))
        else:
            merged.append(span)
    return merged


def _placed(spans: Sequence[Span], context: Context) -> Iterator[tuple[Span, int, str]]:
    """Each passage, how many sources on it is from the last, and the date that it must show."""
    previous, shown = spans[0].source - 1 if spans else 0, None
    for span in spans:
        step, dated = span.source - previous, context.dated_by(span.source)
        shown = None if step > 1 else shown
        opens_with_it = dated is context.sources[span.source] and not span.start
        yield span, step, dated.date if dated and dated is not shown and not opens_with_it else ""
        previous, shown = span.source, dated or shown


def _line(span: Span, source: Source, step: int, date: str, refs: bool) -> Line:
    if source.speaker == NOTE:
        return Line(f"[{NOTE}]", span.start, span.end)
    parts = [*_described(span, source)]
    if date:
        parts.append(f"on or after {date}")
    if not step:
        parts.append("after a gap")
    heading = quoted(", ".join(parts))
    heading = _BRACKETS.sub(lambda found: found[1] or "\\]", heading)
    if refs and (source.call or span.end - span.start < len(source.text)):
        heading += f", ref={source.ref}" + (f"@{span.start}" if span.start else "")
    return Line(f"{_OMITTED}\n[{heading}]" if step > 1 else f"[{heading}]", span.start, span.end)


def _described(span: Span, source: Source) -> Iterator[str]:
    """Whose words a passage is, and whatever its message shows of it that it does not."""
    yield f"{source.speaker} {source.call}".strip()
    if source.outcome and span.end - span.start < len(source.text):
        yield source.outcome
    if not span.start:
        return
    if source.speaker == "user":
        yield "further on, perhaps pasted"
    elif call := next((c for c in source.calls if c.start < span.start < c.end), None):
        yield f"within its call to {call.name}"
    elif source.speaker == "assistant" and source.text.find("</think>", span.start) >= 0:
        yield "thinking"
