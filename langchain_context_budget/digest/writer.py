"""Have the summarizer write notes on a backlog, in requests that run side by side.

Writing is what takes the time, so a backlog is split into parts whose notes are each short.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_context_budget.digest import prompts
from langchain_context_budget.digest.answers import Answer
from langchain_context_budget.digest.backlog import Backlog, Numbered, Part
from langchain_context_budget.digest.sections import newest_within
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.flow import Flow, together
from langchain_context_budget.messages.cuts import cut_near
from langchain_context_budget.messages.text import text_of, whole_sentences
from langchain_context_budget.messages.turns import (
    bridged_question,
    speaker_of,
    user_words,
    voice_of,
)
from langchain_context_budget.messages.wording import date_stamp
from langchain_context_budget.metering.model import MeteredModel

AT_ONCE = 8
PART_TOKENS = 450
"""Notes that one request is asked for, where the window leaves the choice."""

RATIO = 6
"""Notes are allowed a sixth of what they replace. Models write short of a limit."""

_OWN_RATIO = 8
"""The budgeted model's own notes are shorter: it writes them in one go, and at its own price."""

_SHORT_ENOUGH = 700
_LEAST_TOKENS = 220
_MOST_TOKENS = 1_500
_ONE_FOLD = 0.6
_CONDENSE_ABOVE, _CONDENSE_TO = 0.78, 0.5
_CONTEXT_TOKENS = 400
_MOST_REQUESTS = 200
_MOST_CHARACTERS = 8_000_000
_MOST_REREAD = 4
_MOST_SPLITS = 5
_FRAME = 7

type Piece = tuple[str, str]
"""A speaker, and all or some of what they said."""


@dataclass(frozen=True)
class Cached:
    """The conversation as it was last sent, up to the end of the messages to fold.

    Attributes:
        tokens: Its size, with its margin.
        edited: Which of the backlog's messages it does not show whole.
    """

    messages: Sequence[BaseMessage]
    tools: Sequence[Any]
    kwargs: Mapping[str, Any]
    tokens: int
    edited: Sequence[int]


@dataclass(frozen=True)
class Writer:
    """One job for the summarizer.

    Attributes:
        owner: The budgeted model, as this call knows it.
        context: The task, and the request ahead of the backlog. With `None` it is shown nothing but
            the turns, so that the notes hold for any history that has them.
    """

    summarizer: Summarizer
    backlog: Backlog
    owner: MeteredModel
    config: RunnableConfig
    context: tuple[str, str] | None
    _hung: list[Answer] = field(default_factory=list)

    def write(
        self,
        messages: Numbered,
        spans: Sequence[range],
        unread: Mapping[int, Numbered] | None,
        cached: Cached | None,
    ) -> Flow[tuple[list[Part], list[Part]]]:
        """Notes on these spans of the backlog, and revisions of the old notes.

        Args:
            messages: The backlog's messages, to the end of the last span.
            spans: What to take notes on. No part reaches across two.
            unread: The turns behind each stand-in among the old notes. `None` revises nothing.
            cached: The conversation, if the summarizer can read the spans from its cache.
        """
        new = [self._notes(messages, span, cached, now=span is spans[-1]) for span in spans]
        old = [] if unread is None else [*self._revisions(unread)]
        written = yield from together([*new, *old], 2 * AT_ONCE)
        return [p for parts in written[: len(new)] for p in parts], [
            p for parts in written[len(new) :] for p in parts
        ]

    def _notes(
        self, messages: Numbered, span: range, cached: Cached | None, *, now: bool
    ) -> Flow[list[Part]]:
        pieces = _pieces(messages[span.start : span.stop])
        costs = [self.summarizer.count(text) + _FRAME for _, text in pieces]
        total = self._allowance(sum(costs) // RATIO)
        if cached:
            wanted = min(self._allowance(sum(costs) // _OWN_RATIO), 2 * _MOST_TOKENS)
            part = yield from self._from_cache(messages, span, cached, wanted)
            part = part or (yield from self._from_cache(messages, span, cached, wanted * 2 // 3))
            if part and not part.failure:
                return [part]
        count = min(ceil(total / PART_TOKENS), AT_ONCE) if total > _SHORT_ENOUGH else 1
        most = max(count * PART_TOKENS, _SHORT_ENOUGH, min(sum(costs) // 30, count * _MOST_TOKENS))
        total = min(total, most)
        room = self._room(total // count)
        count = max(count, ceil(sum(costs) / max(room, 1)))
        tokens = max(total // count, min(total, _LEAST_TOKENS // 2))
        sums = [*accumulate(costs, initial=0)]
        starts = [
            at
            for at in range(1, len(pieces))
            if messages[span.start + at][0] != messages[span.start + at - 1][0]
        ]
        near = (
            bisect_left(starts, sums[-1] * n / count, key=sums.__getitem__) for n in range(1, count)
        )
        cuts = sorted({0, *(starts[at] for at in near if at < len(starts)), len(pieces)})
        flows, owners = [], []
        for start, end in pairwise(cuts):
            batches = [*self._batches(pieces[start:end], costs[start:end], room)]
            for first, batch in batches:
                context = self._context(messages, span.start + start + first, room // 3)
                last = now and end == len(pieces) and batch is batches[-1][1]
                flows.append(self._read(batch, context, tokens, now=last))
                owners.append(start)
        skipped = max(len(flows) - _MOST_REQUESTS, 0)
        answers = [[Answer(failure="there was too much to read")]] * skipped
        answers += yield from together(flows[skipped:], AT_ONCE)
        return [
            Part(
                span.start + start,
                span.start + end,
                [a for at, some in zip(owners, answers, strict=True) if at == start for a in some],
                tokens,
            )
            for start, end in pairwise(cuts)
        ]

    def _allowance(self, tokens: int) -> int:
        return max(min(max(tokens, _LEAST_TOKENS), int(self.backlog.sizes.notes * _ONE_FOLD)), 1)

    def _room(self, tokens: int) -> int:
        """The tokens of turns that one request can hold, beside its instructions and context."""
        frame = self.summarizer.count(
            prompts.for_notes("", tokens, self.backlog.instructions, lapsed=True, now=True)
        )
        left = int(self.summarizer.room(tokens, self.owner) * 0.9) - frame
        return left - min(left // 3, 4 * _CONTEXT_TOKENS)

    def _context(self, messages: Numbered, start: int, room: int) -> str:
        """What the summarizer is told of the conversation ahead of a part."""
        if self.context is None:
            return ""
        backlog, count = self.backlog, self.summarizer.count
        tokens = min(room // 3, _CONTEXT_TOKENS)
        asked = (user_words(m) for _, m in reversed(messages[:start]) if voice_of(m) == "user")
        request = whole_sentences(next(asked, self.context[1]), tokens, count)
        task = (
            whole_sentences(self.context[0], tokens, count) if start or backlog.digest.turns else ""
        )
        lines = backlog.digest.text.split("\n")
        if backlog.digest.now and not start:
            lines.append(f"(In hand: {backlog.digest.now})")
        dates = (date_stamp(m.text) for _, m in reversed(messages[:start]) if m.type != "tool")
        if date := next(filter(None, dates), None):
            lines.append(f"(The last date given: {date})")
        said = "\n".join(map(str, backlog.digest.said))
        context = {
            "task": task,
            "earlier_notes": "\n".join(newest_within(lines, tokens, count)),
            "user_said": said if count(said) <= room - 2 * tokens else "",
            "request": request if request != task else "",
        }
        return "".join(prompts.tagged(tag, text) for tag, text in context.items())

    def _batches(
        self, pieces: Sequence[Piece], costs: Sequence[int], room: int
    ) -> Iterator[tuple[int, list[Piece]]]:
        """Whole messages while they fit a request, each lot with the position of its first.

        A message that could never fit is split.
        """
        first, batch = 0, list[Piece]()
        left = room = max(room, 50) * 11 // 10
        for at, ((speaker, text), cost) in enumerate(zip(pieces, costs, strict=True)):
            step = max(len(text) * room * 9 // 10 // cost, 20)
            inner = range(step, len(text), step) if cost > room else ()
            for start, end in pairwise(
                [0, *(cut_near(text, n, step // 12) for n in inner), len(text)]
            ):
                size = cost * (end - start) // (len(text) or 1)
                if batch and size > left:
                    yield first, batch
                    first, batch, left = at, [], room
                batch.append((speaker, text[start:end]))
                left -= size
        yield first, batch

    def _read(
        self, pieces: Sequence[Piece], context: str, tokens: int, *, now: bool, splits: int = 0
    ) -> Flow[list[Answer]]:
        """Ask for notes on some turns, and if they prove too long, on each half of them."""
        if sum(len(text) for _, text in pieces) == 0:
            return [Answer("<notes></notes><rules></rules>")]
        turns = "".join(prompts.tagged(*piece) for piece in pieces)
        material = f"{context}<turns>\n{turns}</turns>\n"
        prompt = prompts.for_notes(
            material, tokens, self.backlog.instructions, lapsed="<user_said>" in context, now=now
        )
        answer = yield from self._ask(prompt, tokens)
        if not answer.too_long or splits == _MOST_SPLITS:
            return [answer]
        first, second = _halves(pieces)
        read = partial(
            self._read,
            context="" if splits else context,
            tokens=max(tokens * 2 // 3, 1),
            splits=splits + 1,
        )
        answers = yield from read(first, now=False)
        answers += [] if answers[-1].failure else (yield from read(second, now=now))
        return [answers[0].after(answer), *answers[1:]]

    def _ask(self, prompt: str, tokens: int) -> Flow[Answer]:
        if self._hung:
            return Answer(failure=self._hung[0].failure)
        if not self.summarizer.fits(prompt, self.summarizer.room(tokens, self.owner)):
            return Answer(failure="its window has no room for a request", too_long=True)
        answer = yield from self.summarizer.ask(prompt, tokens, self.config)
        if answer.is_down:  # The job's other requests would wait, and fail, in the same way.
            self._hung.append(answer)
        return answer

    def _from_cache(
        self, messages: Numbered, span: range, cached: Cached, tokens: int
    ) -> Flow[Part | None]:
        whole = "".join(
            prompts.tagged(*piece) for piece in _pieces([messages[at] for at in cached.edited])
        )
        material = whole and f"These were cut short above:\n<turns>\n{whole}</turns>\n"
        digest = self.backlog.digest
        subject = "the turns above" + (" that follow the digest" if digest.turns else "")
        subject += (
            ", not on the system prompt or recalled excerpts. Do not carry on, and call no tool"
        )
        prompt = prompts.for_notes(
            material,
            tokens,
            self.backlog.instructions,
            subject=subject,
            lapsed=bool(digest.said),
            now=True,
        )
        if cached.tokens + self.summarizer.count(prompt) * 1.15 + 30 > self.summarizer.room(
            tokens, self.owner
        ):
            return None
        request = bridged_question(cached.messages, prompt)
        answer = yield from self.summarizer.continuing(
            request, cached.tools, cached.kwargs, tokens, self.config
        )
        return Part(span.start, span.stop, [answer], tokens)

    def _revisions(self, unread: Mapping[int, Numbered]) -> Iterator[Flow[list[Part]]]:
        """Condense the oldest notes if they are many, and read the turns that were missed."""
        notes, most = self.backlog.digest.notes, self.backlog.sizes.notes
        sums = [*accumulate((self.backlog.count(n.text) for n in notes), initial=0)]
        excess = sums[-1] - int(most * _CONDENSE_TO) if sums[-1] > most * _CONDENSE_ABOVE else 0
        end = min(bisect_left(sums, excess * 1.5), len(notes), *unread)
        tokens = max(sums[end] - excess, sums[end] // 4)
        count = ceil(tokens / PART_TOKENS)
        cuts = sorted(
            {0, *(bisect_left(sums, sums[end] * n / count) for n in range(1, count)), end}
        )
        for start, stop in pairwise(cuts):
            yield self._condensed(
                start, stop, tokens * (sums[stop] - sums[start]) // (sums[end] or 1)
            )
        for at, messages in [*unread.items()][:_MOST_REREAD]:
            yield self._reread(at, messages)

    def _condensed(self, start: int, end: int, tokens: int) -> Flow[list[Part]]:
        text = "\n".join(notes.text for notes in self.backlog.digest.notes[start:end])
        answer = yield from self._ask(
            prompts.for_condensing(text, tokens, self.backlog.instructions), tokens
        )
        return [Part(start, end, [answer], tokens)]

    def _reread(self, at: int, messages: Numbered) -> Flow[list[Part]]:
        parts, _ = yield from replace(self, context=None).write(
            messages, [range(len(messages))], None, None
        )
        return [
            Part(at, at + 1, [answer for part in parts for answer in part.answers], parts[0].tokens)
        ]


def _pieces(messages: Numbered) -> list[Piece]:
    """What each message says. A document in a user's message is marked as one, by its own tags."""
    pieces = [(speaker_of(m), "" if voice_of(m) == "summary" else text_of(m)) for _, m in messages]
    return [
        (who, text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…")
        for who, text in pieces
    ]


def _halves(pieces: Sequence[Piece]) -> tuple[list[Piece], list[Piece]]:
    sums = [*accumulate((len(text) for _, text in pieces), initial=0)]
    at = max(bisect_left(sums, sums[-1] / 2) - 1, 0)
    speaker, text = pieces[at]
    cut = cut_near(text, sums[-1] // 2 - sums[at], sums[-1] // 8)
    return [*pieces[:at], (speaker, text[:cut])], [(speaker, text[cut:]), *pieces[at + 1 :]]
