"""Find what a passage needs beside it so as not to mislead, such as its date or its correction."""

import re
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from functools import cache, cached_property
from heapq import nlargest
from itertools import islice, takewhile

from langchain_context_budget.messages.cuts import characters, cut_near
from langchain_context_budget.messages.wording import CHANGE, RULE, YES_OR_NO
from langchain_context_budget.recall.ranking import terms_of
from langchain_context_budget.recall.search import PASSAGE_BYTES, Span
from langchain_context_budget.recall.sources import NOTE, Source

_OPENING = 80
_FEW = 3
_COMPARED = 5
_MOST_RESULTS = 200
_LOOK_BACK = 8_000
_LONGEST_HEADER = 300

_LEANS = re.compile(r"(?:[^:]{1,80}: )?(?:That|This|These|Those|It|Its|They|He|She|Then)\b")
"""The start of a note that leans on the one before it, perhaps after its heading."""

_BRACE = re.compile(r"[{}]")
_LINE_BREAK = re.compile(r"\n|\\+n")
"""In plain text, or in a string of JSON."""


class Context:
    """A conversation's sources, in order, and what each passage of them depends on.

    Args:
        in_view: The refs of the sources that the model sees anyway.
    """

    def __init__(self, sources: Sequence[Source], in_view: Container[str] = ()) -> None:
        self.sources, self._in_view = sources, in_view
        self._words = cache(lambda span: {*terms_of(self.text(span))})
        self._change = cache(lambda at: Span(at, *_change_in(sources[at].text)))

    def text(self, span: Span) -> str:
        """The words of a passage."""
        return self.sources[span.source].text[span.start : span.end]

    def dated_by(self, at: int) -> Source | None:
        """The last message up to this one that opens with a date. It says when "today" was."""
        if self.sources[at].speaker in ("tool", "document", NOTE):
            return None
        earlier = bisect_right(self._dated, at)
        return self.sources[self._dated[earlier - 1]] if earlier else None

    def called_by(self, at: int) -> Source | None:
        """The message whose call this result answers."""
        earlier = (self.sources[n] for n in reversed(range(at)) if self.sources[at].call_id)
        return next((source for source in earlier if source.speaker != "tool"), None)

    def with_needs(self, span: Span) -> list[Span]:
        """A passage, and the others without which it could mislead."""
        source = self.sources[span.source]
        if source.speaker in ("tool", "document"):
            found = (find(source.text, span.start) for find in (_record_start, _table_header))
            return [span, *(Span(span.source, *place) for place in found if place)]
        if source.speaker == NOTE:
            at = span.source - 1
            leans = at >= 0 and self.sources[at].speaker == NOTE and _LEANS.match(source.text)
            return [Span(at, 0, len(self.sources[at].text)), span] if leans else [span]
        if source.speaker != "user":
            return [span, *self._answered(span), *self._calls(span)]
        # The start of a user's message says whether the rest is their own or pasted.
        later = self._corrections(span)
        own = [span, *(one for one in later if self.sources[one.source].ref not in self._in_view)]
        openings = [self._opening(one.source) for one in own if one.start]
        return [*own, *openings, *self._answered(span)]

    def _answered(self, span: Span) -> list[Span]:
        """The end of the message to which a passage says yes or no."""
        source, at = self.sources[span.source], span.source - 1
        answers = at >= 0 and not span.start and YES_OR_NO.match(source.text)
        return [self._ending(at)] if answers else []

    def _ending(self, at: int) -> Span:
        text = self.sources[at].text
        reach = characters(text, PASSAGE_BYTES // 3)
        return Span(at, cut_near(text, len(text) - 2 * reach, reach), len(text))

    def _opening(self, at: int, start: int = 0) -> Span:
        text = self.sources[at].text
        reach = characters(text, _OPENING)
        return Span(at, start, cut_near(text, start + reach, reach))

    def _calls(self, span: Span) -> Iterator[Span]:
        """The start of each call that a passage shows any of, and the start of its result."""
        shown = set()
        for call in self.sources[span.source].calls:
            if call.start < span.end and span.start < call.end:
                shown.add(call.id)
            if call.start < span.start < call.end:
                yield self._opening(span.source, call.start)
        later = range(span.source + 1, len(self.sources) if shown else 0)
        results = takewhile(lambda at: self.sources[at].speaker == "tool", later)
        for at in islice(results, _MOST_RESULTS):
            # A message that holds several results goes under no one call.
            if (result := self.sources[at]).call_id in (*shown, None):
                yield self._opening(at)
                if result.outcome and not result.outcome.endswith("exit code 0"):
                    yield self._ending(at)  # A traceback ends with its cause.

    def _corrections(self, span: Span) -> list[Span]:
        """The user's later messages that may have changed what they said here.

        If they have corrected themselves only a few times since, that is all of those. Otherwise a
        rule still needs those of the nearest and the latest that share its words.
        """
        later = self._correcting[bisect_right(self._correcting, span.source) :]
        if len(later) <= _FEW:
            return [*map(self._change, later)]
        if not RULE.search(self.text(span)):
            return []
        compared = map(self._change, {*later[:_COMPARED], *later[-_COMPARED:]})
        shared = {one: len(self._words(span) & self._words(one)) for one in compared}
        return nlargest(_FEW, filter(shared.get, shared), lambda one: (shared[one], one))

    @cached_property
    def _dated(self) -> list[int]:
        return [at for at, source in enumerate(self.sources) if source.date]

    @cached_property
    def _correcting(self) -> list[int]:
        return [at for at, source in enumerate(self.sources) if source.corrects]


def _change_in(text: str) -> tuple[int, int]:
    """Where the passage starts and ends in which a message changes something."""
    found, reach = CHANGE.search(text), characters(text, PASSAGE_BYTES // 4)
    assert found
    start = cut_near(text, found.start() - 2 * reach, reach)
    return start, cut_near(text, found.end() + reach // 2, 2 * reach)


def _record_start(text: str, at: int) -> tuple[int, int] | None:
    """The start of the record, or the block of code, that is open at this place. It names it."""
    depth, earliest = 0, max(at - _LOOK_BACK, 0)
    for brace in reversed([*_BRACE.finditer(text, earliest, at)]):
        if (depth := depth + (1 if brace[0] == "}" else -1)) < 0:
            line = text.rfind("\n", earliest, brace.start()) + 1
            start = line if brace.start() - line < _OPENING else brace.start()
            return start, min(cut_near(text, brace.start() + _OPENING, 2 * _OPENING), at)
    return None


def _table_header(text: str, at: int) -> tuple[int, int] | None:
    """The first row of the Markdown table that goes on at this place."""
    header, end = None, at
    breaks = [*_LINE_BREAK.finditer(text, max(at - _LOOK_BACK, 0), at)]
    for start, before in reversed([(0, 0), *((found.end(), found.start()) for found in breaks)]):
        if not text.startswith("|", start):
            break
        header, end = (start, end), before
    return header if header and 0 < header[1] - header[0] <= _LONGEST_HEADER else None
