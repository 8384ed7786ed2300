"""Fold old turns into the digest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.digest import Digest
from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.compaction.goals import Goals, folded
from langchain_context_budget.compaction.marks import id_of, marks_of
from langchain_context_budget.compaction.originals import restore
from langchain_context_budget.compaction.summaries import Summaries
from langchain_context_budget.compaction.summarizer import Brief, Summary
from langchain_context_budget.compaction.turns import user_words
from langchain_context_budget.flow import Flow
from langchain_context_budget.metering.history import key_of

_TASK_CHARACTERS = 800
_LEAST_WORTH_A_SUMMARY = 300


class Postponed(Exception):
    """The summary is being written in the background, and the request fits meanwhile."""


@dataclass(frozen=True)
class Fold:
    """The step, with what it needs beyond the draft.

    Attributes:
        before: The draft as it was when this compaction began.
        optional: That draft fits, and nobody asked for a compaction.
        focus: What the summary should keep above all.
        requested: The user asked for it.
    """

    summaries: Summaries
    before: Draft
    optional: bool
    focus: str | None
    requested: bool

    def __call__(self, draft: Draft, goals: Goals) -> Flow[Shed | None]:
        """Fold all but the last `keep_turns`, or fewer where they do not fit under the mark."""
        outline = draft.outline
        start = _first_kept(draft, goals)
        gone = [at for at in range(start) if at not in outline.staying and at not in outline.ours]
        if not gone or not self._worthwhile(draft, goals, gone):
            return None
        digests = [m for m in draft.messages[:start] if marks_of(m).get("role") == "digest"]
        earlier = Digest.parse(digests[-1]) if digests else Digest()
        originals = yield from restore(draft.request, [draft.original(at) for at in gone])
        task = user_words(draft.messages[outline.task]) if outline.task is not None else ""
        count, sizes = draft.gauge.meter.count, goals.digest
        brief = Brief(
            originals, earlier.summary, task[:_TASK_CHARACTERS], self.focus, sizes.summary, count
        )
        keys = self.summaries.keys(brief, [key_of(message) for message in originals])

        def finish(covered: int, summary: Summary) -> Shed:
            end = start if covered == len(gone) else gone[covered]
            visible = [draft.messages[at] for at in outline.staying if at < end]
            visible += [*draft.request.preamble, *draft.system, *draft.messages[end:]]
            digest = earlier.extended(summary.text, originals[:covered], visible, sizes, count)
            view = folded(draft, end, *digest.render(recall=draft.request.toolset.recall))
            run = summary.run.copy()
            run["unread"] = [*dict.fromkeys(run["unread"] + _lost(originals[:covered]))]
            return Shed(draft.under(view), gone[:covered], summarizer=run)

        if draft.gauge.budget.background and not self.summaries.summarizer.free:
            if not self.optional:
                yield from self.summaries.wait(draft.request, keys)
            ready = yield from self.summaries.longest(draft.request, keys)
            if ready and not self.requested and _whole(draft, gone, ready[0], start):
                shed = finish(*ready)
                if shed.draft.fits:
                    return shed
            if self.optional:
                self.summaries.start(draft.request, brief, keys)
                raise Postponed
        return finish(len(gone), (yield from self.summaries.get(draft.request, brief, keys)))

    def _worthwhile(self, draft: Draft, goals: Goals, gone: Sequence[int]) -> bool:
        """Judged before the summary is paid for."""
        size = draft.cost(gone)
        if self.optional:
            growth = min(goals.digest.total - draft.cost(draft.outline.ours), size)
            return self.before.tokens - draft.tokens + size - growth >= goals.least_gain
        excess = draft.tokens + draft.estimate.margin - draft.room.limit
        return size >= min(excess, _LEAST_WORTH_A_SUMMARY)


def _first_kept(draft: Draft, goals: Goals) -> int:
    """Where the verbatim tail starts. It holds the newest turn, and nothing of an older digest."""
    outline = draft.outline
    turns = [turn for turn in outline.turns if turn.start > max(outline.ours, default=-1)]
    if not turns:
        return 0
    room = goals.low - goals.floor - goals.digest.total
    start = turns[-1].start
    for turn in reversed(turns[-max(draft.gauge.budget.keep_turns, 1) :]):
        room -= draft.cost(at for at in turn if at not in outline.staying)
        if room < 0:
            break
        start = turn.start
    return start


def _whole(draft: Draft, gone: Sequence[int], covered: int, start: int) -> bool:
    """Whether the first `covered` messages end with a turn, and past any older digest."""
    end = start if covered == len(gone) else gone[covered]
    return draft.outline.roles[end] != "tool" and end > max(draft.outline.ours, default=-1)


def _lost(messages: Sequence[BaseMessage]) -> list[str]:
    """Messages that were edited in the transcript, and whose originals could not be had."""
    return [id_of(message) for message in messages if "ref" in marks_of(message)]
