"""Have the summarizer write notes on a backlog, in requests that run side by side.

Writing is what takes the time, so a backlog is split into parts whose notes are each short.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, pairwise
from math import ceil
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from langchain_context_budget.digest import prompts
from langchain_context_budget.digest.answers import Answer
from langchain_context_budget.digest.backlog import Backlog, Numbered, Part
from langchain_context_budget.digest.pieces import (
    Piece,
    batches_of,
    even_cuts,
    halves,
    pieces_of,
    tagged_pieces,
)
from langchain_context_budget.digest.sections import newest_within
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.flow import Flow, together
from langchain_context_budget.messages.text import both_ends
from langchain_context_budget.messages.turns import bridged_question, is_nudge, user_words, voice_of
from langchain_context_budget.messages.wording import date_stamp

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
_MOST_REREAD = 4
_MOST_SPLITS = 5
_FRAME = 7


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


class _Setting(NamedTuple):
    """The user's last message and the last date given, at some point of a backlog."""

    request: BaseMessage | None = None
    date: str = ""

    def after(self, numbered: tuple[int, BaseMessage]) -> _Setting:
        if (message := numbered[1]).type == "tool":
            return self
        asks = voice_of(message) == "user" and not is_nudge(message)
        request = message if asks else self.request
        return _Setting(request, date_stamp(message.text) or self.date)


@dataclass(frozen=True)
class Writer:
    """One job for the summarizer.

    Attributes:
        context: The task, and the request ahead of the backlog. With `None` it is shown nothing but
            the turns, so that the notes hold for any history that has them.
    """

    summarizer: Summarizer
    backlog: Backlog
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
        return [*chain(*written[: len(new)])], [*chain(*written[len(new) :])]

    def _notes(
        self, messages: Numbered, span: range, cached: Cached | None, *, now: bool
    ) -> Flow[list[Part]]:
        """Notes on one span: in one request if the cache has it, and else in parts."""
        pieces = pieces_of(messages[span.start : span.stop])
        costs = [self.summarizer.count(text) + _FRAME for _, text in pieces]
        if cached:
            wanted = min(self._allowance(sum(costs) // _OWN_RATIO), 2 * _MOST_TOKENS)
            part = yield from self._from_cache(messages, span, cached, wanted)
            part = part or (yield from self._from_cache(messages, span, cached, wanted * 2 // 3))
            if part and not part.failure:
                return [part]

        count, tokens, room = self._division(sum(costs))
        cuts = even_cuts([turn for turn, _ in messages[span.start : span.stop]], costs, count)
        parts = {start: Part(span.start + start, span.start + end) for start, end in pairwise(cuts)}
        requests: list[tuple[int, Flow[list[Answer]]]] = []
        settings = [*accumulate(messages[: span.stop], _Setting.after, initial=_Setting())]
        for start, end in pairwise(cuts):
            batches = [*batches_of(pieces[start:end], costs[start:end], room)]
            for first, batch in batches:
                at = span.start + start + first
                context = self._context(settings[at], at, room // 3)
                last = now and end == len(pieces) and batch is batches[-1][1]
                requests.append((start, self._read(batch, context, tokens, now=last)))

        skipped = max(len(requests) - _MOST_REQUESTS, 0)
        replies = [[Answer(failure="there was too much to read")]] * skipped
        replies += yield from together([flow for _, flow in requests[skipped:]], AT_ONCE)
        answers: dict[int, list[Answer]] = defaultdict(list)
        for (start, _), some in zip(requests, replies, strict=True):
            answers[start] += some
        return [replace(part, answers=answers[at], tokens=tokens) for at, part in parts.items()]

    def _division(self, size: int) -> tuple[int, int, int]:
        """For turns of this size: how many parts, and what each may write and read at a time."""
        total = self._allowance(size // RATIO)
        count = min(ceil(total / PART_TOKENS), AT_ONCE) if total > _SHORT_ENOUGH else 1
        # Past that many parts, each grows only for a very large fold: the call waits for it.
        most = max(count * PART_TOKENS, _SHORT_ENOUGH, min(size // 30, count * _MOST_TOKENS))
        total = min(total, most)
        room = self._room(total // count)
        count = max(count, ceil(size / max(room, 1)))
        return count, max(total // count, min(total, _LEAST_TOKENS // 2)), room

    def _limit(self, tokens: int) -> int:
        """The most that a prompt may take, for a reply of `tokens`."""
        return self.summarizer.room(tokens, self.backlog.owner)

    def _allowance(self, tokens: int) -> int:
        return max(min(max(tokens, _LEAST_TOKENS), int(self.backlog.sizes.notes * _ONE_FOLD)), 1)

    def _room(self, tokens: int) -> int:
        """The tokens of turns that one request can hold, beside its instructions and context."""
        frame = prompts.for_notes("", tokens, self.backlog.instructions, lapsed=True, now=True)
        left = int(self._limit(tokens) * 0.9) - self.summarizer.count(frame)
        return left - min(left // 3, 4 * _CONTEXT_TOKENS)

    def _context(self, setting: _Setting, start: int, room: int) -> str:
        """What the summarizer is told of the conversation ahead of a part."""
        if self.context is None:
            return ""
        backlog, count = self.backlog, self.summarizer.count
        tokens = min(room // 3, _CONTEXT_TOKENS)
        asked = self.context[1] if setting.request is None else user_words(setting.request)
        request = both_ends(asked, tokens, count)
        is_first = not start and not backlog.digest.turns  # Its own turns begin with the task.
        task = "" if is_first else both_ends(self.context[0], tokens, count)
        lines = backlog.digest.text.split("\n")
        if backlog.digest.now and not start:
            lines.append(f"(In hand: {backlog.digest.now})")
        if setting.date:
            lines.append(f"(The last date given: {setting.date})")
        said = "\n".join(map(str, backlog.digest.said))
        context = {
            "task": task,
            "earlier_notes": "\n".join(newest_within(lines, tokens, count)),
            "user_said": said if count(said) <= room - 2 * tokens else "",
            "request": request if request != task else "",
        }
        return "".join(prompts.tagged(tag, text) for tag, text in context.items())

    def _read(
        self, pieces: Sequence[Piece], context: str, tokens: int, *, now: bool, splits: int = 0
    ) -> Flow[list[Answer]]:
        """Ask for notes on some turns, and if they prove too long, on each half of them."""
        if sum(len(text) for _, text in pieces) == 0:
            return [Answer("<notes></notes><rules></rules>")]
        material = f"{context}<turns>\n{tagged_pieces(pieces)}</turns>\n"
        prompt = prompts.for_notes(
            material, tokens, self.backlog.instructions, lapsed="<user_said>" in context, now=now
        )
        answer = yield from self._ask(prompt, tokens)
        if not answer.too_long or splits == _MOST_SPLITS:
            return [answer]
        first, second = halves(pieces)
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
        if not self.summarizer.fits(prompt, self._limit(tokens)):
            return Answer(failure="its window has no room for a request", too_long=True)
        answer = yield from self.summarizer.ask(prompt, tokens, self.backlog.config)
        if answer.is_down:  # The job's other requests would wait, and fail, in the same way.
            self._hung.append(answer)
        return answer

    def _from_cache(
        self, messages: Numbered, span: range, cached: Cached, tokens: int
    ) -> Flow[Part | None]:
        """Ask at the end of the conversation itself. `None` if that leaves no room to write."""
        backlog = self.backlog
        whole = tagged_pieces(pieces_of([messages[at] for at in cached.edited]))
        prompt = prompts.for_notes(
            whole and f"These were cut short above:\n<turns>\n{whole}</turns>\n",
            tokens,
            backlog.instructions,
            subject=prompts.TURNS_AFTER_DIGEST if backlog.digest.turns else prompts.TURNS_ABOVE,
            lapsed=bool(backlog.digest.said),
            now=True,
        )
        if cached.tokens + self.summarizer.count(prompt) * 1.15 + 30 > self._limit(tokens):
            return None
        request = bridged_question(cached.messages, prompt)
        answer = yield from self.summarizer.continuing(
            request, cached.tools, cached.kwargs, tokens, backlog.config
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
        inner = (bisect_left(sums, sums[end] * n / count) for n in range(1, count))
        for start, stop in pairwise(sorted({0, *inner, end})):
            share = tokens * (sums[stop] - sums[start]) // (sums[end] or 1)
            yield self._condensed(start, stop, share)
        for at, messages in [*unread.items()][:_MOST_REREAD]:
            yield self._reread(at, messages)

    def _condensed(self, start: int, end: int, tokens: int) -> Flow[list[Part]]:
        text = "\n".join(notes.text for notes in self.backlog.digest.notes[start:end])
        task, _ = self.context or ("", "")
        task = both_ends(task, _CONTEXT_TOKENS // 2, self.summarizer.count)
        context = prompts.tagged("task", task) + prompts.tagged("now", self.backlog.digest.now)
        prompt = prompts.for_condensing(text, context, tokens, self.backlog.instructions)
        return [Part(start, end, [(yield from self._ask(prompt, tokens))], tokens)]

    def _reread(self, at: int, messages: Numbered) -> Flow[list[Part]]:
        writer = replace(self, context=None)
        parts, _ = yield from writer.write(messages, [range(len(messages))], None, None)
        answers = [answer for part in parts for answer in part.answers]
        return [Part(at, at + 1, answers, parts[0].tokens)]
