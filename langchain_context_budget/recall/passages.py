"""Answer a query with the passages of a conversation that match it best.

Exact occurrences come first, each with the text around it. Then come passages ranked by BM25, each
of which lends part of its score to its neighbours: the answer to a question is seldom in the
message that has the question's words.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from heapq import nlargest
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple

from langchain_context_budget.messages.text import Count
from langchain_context_budget.recall.ranking import scores

_PASSAGE_BYTES = 480
_LENT = {1: 0.6, -1: 0.35, 2: 0.25, -2: 0.15, 3: 0.15}
"""The share of a passage's score that goes to the one this many places after it."""

_IN_VIEW = 0.4
"""What the model can still see counts for this much."""

_FAINTEST = 0.1
_MOST_CANDIDATES = 400
_MOST_MISSES = 8
_MOST_OCCURRENCES = 4
_MOST_LOOKALIKES = 10_000
_LEADING = 3
_IDENTIFIER = re.compile(r"(?=\S*(?:\d|\w[_./\\@:-]+\w))[!-~]+")
_OPENS = re.compile(r"(?<!\w)|(?<=\\[nrt])|\W", re.ASCII)
_CLOSES = re.compile(r"(?!\w)|(?<=\W)", re.ASCII)
_BREAKS = [re.compile(p) for p in (r"\n", r"[.!?]\s|[。！？]|\\n", r"[\s,，]")]
_HEADING = re.compile(r"(?<=[\n\r])(?=\s{0,8}\[(?:user|assistant|system|tool)\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One message, as text.

    Attributes:
        call: For a tool's result, the call that it answers.
        in_view: The model still sees all of it.
    """

    ref: str
    role: str
    text: str
    call: str = ""
    in_view: bool = False


class _Span(NamedTuple):
    source: int
    start: int
    end: int


def answer(query: str, sources: Sequence[Source], tokens: int, count: Count) -> str:
    """The best passages that fit `tokens`, in the conversation's order."""
    count, size = cache(count), min(_PASSAGE_BYTES, tokens)
    exact = _exact(query.strip("\"'`") or query, sources, size)
    settled = _IDENTIFIER.fullmatch(query) and not all(sources[s.source].in_view for s in exact)
    ranked = () if settled else _ranked(query, sources, size)
    chosen: list[_Span] = []
    seen, misses = set(), 0
    for span in chain(exact, ranked):
        source = sources[span.source]
        text = source.text[span.start : span.end]
        # A short message means something new in each place. A repeated passage does not.
        if (source.call, text) in seen and (len(text) > size // 8 or span in exact):
            continue
        seen.add((source.call, text))
        wider = _merged([*chosen, span])
        if sum(count(line) + 1 for line in _lines(wider, sources)) <= tokens:
            chosen = wider
        elif (misses := misses + 1) > _MOST_MISSES:
            break
    return "\n".join(_lines(chosen, sources))


def _exact(query: str, sources: Sequence[Source], size: int) -> list[_Span]:
    """Where the query stands letter for letter, then the wider surroundings of those places.

    One place in each message comes before a second in any. The first mention, which tends to say
    what a thing is, leads; the others follow newest first.
    """
    holders = [at for at, source in enumerate(sources) if query in source.text]
    holders = sorted(holders[:1] + holders[:0:-1], key=lambda at: sources[at].in_view)
    found = [[(at, start) for start in _occurrences(query, sources[at].text)] for at in holders]
    if not any(found):
        found = [[(at, sources[at].text.find(query))] for at in holders]
    places = [*islice(filter(None, chain.from_iterable(zip_longest(*found))), _MOST_CANDIDATES)]

    def around(at: int, start: int, reach: int) -> _Span:
        text = sources[at].text
        reach = _characters(text, reach)
        first = _boundary(text, start - reach, reach // 2)
        end = start + min(len(query), reach) + reach // 2
        return _Span(at, first, _boundary(text, end, reach // 2))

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


def _beside(span: _Span, sources: Sequence[Source], size: int) -> Iterator[_Span]:
    """The end of the message before and the start of the one after, where a span touches them."""
    at, source = span.source, sources[span.source]
    if source.role == "tool":  # Its heading names the call, which says more.
        return
    if at and not span.start:
        text = sources[at - 1].text
        reach = _characters(text, size // 2)
        yield _Span(at - 1, _boundary(text, len(text) - reach, reach // 2), len(text))
    if at + 1 < len(sources) and span.end == len(source.text):
        text = sources[at + 1].text
        reach = _characters(text, size // 2)
        yield _Span(at + 1, 0, _boundary(text, reach, reach // 2))


def _ranked(query: str, sources: Sequence[Source], size: int) -> list[_Span]:
    spans = [
        _Span(at, start, end)
        for at, source in enumerate(sources)
        for start, end in pairwise(_cuts(source.text, size))
    ]
    # A result is found by the call that it answers too.
    texts = [
        sources[at].text[start:end] if start else f"{sources[at].call} {sources[at].text[:end]}"
        for at, start, end in spans
    ]
    own = scores(query, texts)
    total = {at: own[at] for at in nlargest(5 * _MOST_CANDIDATES, range(len(own)), own.__getitem__)}
    for at in [*total]:
        for step, share in _LENT.items():
            if 0 <= at + step < len(spans):
                # A long passage explains itself, and has less need of its neighbours.
                need = 1 if len(texts[at]) < size // 2 else 0.5
                total[at + step] = total.get(at + step, 0) + own[at] * share * need
    for at in total:
        total[at] *= _IN_VIEW if sources[spans[at].source].in_view else 1
    best = nlargest(_MOST_CANDIDATES, total, total.__getitem__)
    return [spans[at] for at in best if total[at] > _FAINTEST * total[best[0]]]


def _cuts(text: str, size: int) -> list[int]:
    step = _characters(text, size)
    inner = range(step, len(text) - step // 2, step)
    return [0, *(_boundary(text, at, step // 2) for at in inner), len(text)]


def _characters(text: str, size: int) -> int:
    """How many of a text's characters make `size` bytes, which track tokens in every script."""
    if text.isascii():
        return size
    sample = text[:: len(text) // 100 + 1]
    return size * len(sample) // len(sample.encode(errors="replace"))


def _boundary(text: str, at: int, reach: int) -> int:
    """The start of a line, a sentence or a word, if there is one within `reach` after `at`."""
    if at <= 0:
        return 0
    if at + reach >= len(text):
        return len(text)
    for pattern in _BREAKS:
        if match := pattern.search(text, at, at + reach):
            return match.end()
    return at


def _merged(spans: Sequence[_Span]) -> list[_Span]:
    merged: list[_Span] = []
    for span in sorted(spans):
        if merged and (last := merged[-1]).source == span.source and span.start <= last.end:
            merged[-1] = last._replace(end=max(last.end, span.end))
        else:
            merged.append(span)
    return merged


def _lines(spans: Sequence[_Span], sources: Sequence[Source]) -> Iterator[str]:
    """Each span under its speaker. No text can pass for another speaker's heading."""
    previous = spans[0].source if spans else 0
    for at, start, end in spans:
        source = sources[at]
        if at > previous + 1:
            yield "…"
        previous = at
        heading = f"{source.role} {source.call}".strip()
        if source.role == "tool" or end - start < len(source.text):
            heading += f", ref={source.ref}" + (f"@{start}" if start else "")
        text = _HEADING.sub(r"\\", source.text[start:end].strip())
        line = f"[{heading}] {'…' * bool(start)}{text}{'…' * (end < len(source.text))}"
        yield line.encode(errors="replace").decode()
