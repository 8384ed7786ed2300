"""The policy: every decision about when to shed, how far, and when to refuse.

A request passes through these stages, each of which most requests skip.

1. Restore. If the whole history is under the trigger again, it goes out whole.
2. Make room. Protected messages that can never fit are cut, or released once the user has moved on.
3. Shed. Over the trigger, the steps run in order until one reaches the low-water mark.
4. Prepare. With `background=True`, notes are started on the turns that will fold next.
5. Recall. A new user message is given the shed passages that it needs.

Throughout: no draft is returned unless it fits; a refusal comes before any summary is paid for;
turns stay or go whole; and without a new record the view stays as it was, so that each request
extends the one before.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable

from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.draft import Draft, Request, Shed, Targets, folded
from langchain_context_budget.compaction.plan import Done, Plan, plan_of
from langchain_context_budget.compaction.records import Compaction, Reason
from langchain_context_budget.compaction.refusal import refusal
from langchain_context_budget.compaction.steps.add_recalled import add_recalled
from langchain_context_budget.compaction.steps.clip import clip, results_beside_words
from langchain_context_budget.compaction.steps.custom import name_of, run_custom
from langchain_context_budget.compaction.steps.drop_reasoning import drop_stale_reasoning
from langchain_context_budget.compaction.steps.excerpt import excerpt
from langchain_context_budget.compaction.steps.fold_turns import Fold, shrink_digest
from langchain_context_budget.compaction.steps.shed_documents import (
    shed_documents,
    without_documents,
)
from langchain_context_budget.compaction.steps.shed_media import shed_media
from langchain_context_budget.compaction.steps.stub_results import stub_tool_results
from langchain_context_budget.compaction.view import View
from langchain_context_budget.digest.jobs import Jobs
from langchain_context_budget.digest.prompts import TOKENS_PER_WORD
from langchain_context_budget.digest.sections import Sizes
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.digest.writer import PART_TOKENS, RATIO
from langchain_context_budget.flow import HEAVY, Flow
from langchain_context_budget.messages.history import is_familiar
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.outline import Outline
from langchain_context_budget.messages.turns import leading_system, voice_of
from langchain_context_budget.metering.model import MeteredModel

STEPS: frozendict[str, Callable[[Draft, Targets], Shed | None]] = frozendict(
    media=shed_media, tool_results=stub_tool_results, documents=shed_documents, clip=clip
)
"""The steps by name, but for `turns`, which waits for a summarizer."""

# Shares of the free room, which is the limit less what cannot be shed; and bounds in tokens.
_NOTES, _MOST_NOTES = 0.32, 32_000
_SAID, _LEAST_SAID, _MOST_SAID = 0.05, 150, 2_000
_NAMES, _MOST_NAMES = 0.04, 2_000
_TAIL, _LEAST_TAIL = 0.12, 600
_LOW_WATER = 0.28
_LEAST_GAIN = 0.2
_WORTH_STARTING = 0.95

# Shares of the trigger.
_RESTORE_UNDER = 0.95
_PREPARE_FROM = 0.6
_PROTECTED_DOWN_TO = 0.7

_RECALLED, _LEAST_RECALLED, _MOST_RECALLED = 0.2, 60, 3_000
_RECALL_FRAME = 80
_CLIPPED = 50
_SHORT_MESSAGE = 100
_LEAST_WORTH_A_SUMMARY = 300
_PATIENCE = 30.0
"""Seconds that a request which fits waits for notes. It then goes out as it is."""


class _Postponed(Exception):
    """Notes are still being written, and the request fits meanwhile."""


class Policy:
    """The policy for one model. Safe to share between threads and tasks."""

    def __init__(
        self, llm: BaseChatModel, budget: Budget, summarizer: Runnable[Any, Any] | str | None
    ) -> None:
        self.metered = MeteredModel(llm, budget)
        self._summarizer = Summarizer(summarizer, self.metered)
        self._jobs = Jobs(self._summarizer)
        self._warm = False  # The window and the vocabulary have been found.

    def is_light(self, messages: Sequence[BaseMessage]) -> bool:
        """Whether metering these messages is sure to be quick. A user's tokenizer may not be."""
        if not self._warm or self.metered.budget.tokenizer:
            return False
        system = leading_system(messages)
        return is_familiar(system, messages[len(system) :])

    def draft(self, request: Request, record: Compaction | None = None) -> Draft:
        """The request as it stands under the record in force."""
        thread = request.storage.thread
        metered = self.metered.for_conversation(request.history, "" if thread == "none" else thread)
        return Draft(request, View.of(record), metered, metered.room(request.kwargs))

    def admit(
        self, draft: Draft, reason: Reason | None = None, focus: str | None = None
    ) -> Flow[Plan]:
        """Make a draft fit, or raise `BudgetExceededError`.

        Args:
            draft: The request under the record in force.
            reason: Why to compact even if the draft seems not to need it.
            focus: What the summary should keep above all.
        """
        easy, self._warm = draft.easy, True
        done: list[Done] = []
        if not reason and _may_restore(draft):
            yield HEAVY
            if done := _restore(draft):
                return (yield from plan_of(done, "restored"))
        if reason or not easy:
            yield HEAVY
            reason = reason or ("trigger" if draft.fits else "limit")
            done = yield from self._compact(draft, reason, focus)
            draft = done[-1].shed.draft if done else draft
        if draft.metered.budget.background and not done:
            yield from self._prepare(draft)
        if reason not in ("requested", "overflow") and (
            shed := (yield from self._recall(draft, done))
        ):
            reason = reason if done else "recall"
            done.append(Done("recall", draft, shed))
        return (yield from plan_of(done, reason)) if done and reason else Plan(draft)

    def _compact(self, draft: Draft, reason: Reason, focus: str | None) -> Flow[list[Done]]:
        """What was done to a draft. Nothing, if it fits and little would be gained."""
        budget = draft.metered.budget
        steps = ("turns",) if reason == "requested" and draft.fits else budget.steps
        if steps:
            start, targets, done = _make_room(draft)
            try:
                if targets.free >= 0 and (reason != "trigger" or draft.tokens >= targets.start):
                    done += yield from self._shed(start, targets, steps, reason, focus, bool(done))
            except _Postponed:
                return []
            paid = any(step.shed.summarizer for step in done)
            result = done[-1].shed.draft if done else draft
            slight = reason == "trigger" and not paid and result.tokens > targets.worthwhile
            if result.fits and not slight:
                return done
        if not draft.fits:
            raise refusal(draft)
        return []

    def _shed(
        self,
        draft: Draft,
        targets: Targets,
        steps: Sequence[Any],
        reason: Reason,
        focus: str | None,
        edited: bool,
    ) -> Flow[list[Done]]:
        """Run the steps in order, and stop at the first that gets there."""
        sent, done = draft, []
        for step in steps:
            if step == "turns":
                shed = yield from self._fold(draft, sent, targets, reason, focus)
            else:
                shed = (
                    STEPS[step](draft, targets)
                    if isinstance(step, str)
                    else run_custom(draft, step)
                )
            if shed:
                done.append(Done(name_of(step), draft, shed))
                draft = shed.draft
                # Too much media says nothing of tokens, which need only be under the trigger.
                if draft.easy if step == "media" else draft.fits and draft.tokens <= targets.low:
                    break
        if shed := shrink_digest(draft, targets):
            done.append(Done("digest", draft, shed))
            draft = shed.draft
        if (done or edited) and (shed := drop_stale_reasoning(draft)):
            done.append(Done("reasoning", draft, shed))
        return done

    def _fold(
        self, draft: Draft, sent: Draft, targets: Targets, reason: Reason, focus: str | None
    ) -> Flow[Shed | None]:
        """Fold all but the last turns, paying only for notes that have not been written already."""
        start, deepest = _tail(draft, targets, reason)
        outline, request, summarizer = draft.outline, draft.request, self._summarizer
        going = [at for at in range(start) if at not in outline.staying and at not in outline.ours]
        recalls = [at for at in outline.ours if at < start and outline.traits[at].ours == "recall"]
        if not going or not _is_worth_folding(
            draft, targets, draft.cost([*going, *recalls]), reason
        ):
            return None
        fold = Fold(draft, targets.digest, deepest, focus)
        storage, backlog, count = request.storage, fold.backlog, fold.count(start)
        can_wait = reason == "trigger"
        in_background = can_wait and draft.metered.budget.background and not summarizer.free
        patience = summarizer.patience(_PATIENCE)
        if not can_wait:  # What is being written in the background may be enough.
            yield from self._jobs.wait(storage, backlog, patience)
        ready = yield from self._jobs.ready(storage, backlog)
        if ready.parts and (reason != "requested" or ready.end >= count):
            shed = yield from fold.shed(ready, fold.start(ready.end), summarizer.name)
            enough = shed.draft.tokens <= (
                targets.start if ready.sliding else min(targets.worthwhile, targets.start)
            )
            if ready.end >= count or (enough and shed.draft.fits):
                return shed
        if in_background:
            yield from self._jobs.prepare(
                storage, backlog, ready, count, draft.metered, request.config
            )
            raise _Postponed
        cached = (
            (yield from fold.cached(sent, start))
            if summarizer.is_owner and reason != "overflow"
            else None
        )
        written = yield from self._jobs.write(
            storage,
            backlog,
            count,
            draft.metered,
            request.config,
            cached,
            patience=patience,
            can_wait=can_wait,
        )
        if not written:
            raise _Postponed
        start = start if written.end == count else fold.start(written.end)
        return (yield from fold.shed(written, start, summarizer.name))

    def _prepare(self, draft: Draft) -> Flow[None]:
        """Start on notes for the turns that will fold next, once there are enough for one part."""
        near = draft.tokens >= _PREPARE_FROM * draft.room.trigger
        if not near or self._summarizer.free or "turns" not in draft.metered.budget.steps:
            return
        yield HEAVY
        targets, request = _targets(draft), draft.request
        start, deepest = _tail(draft, targets, "trigger")
        fold = Fold(draft, targets.digest, deepest)
        ready, count = (
            (yield from self._jobs.ready(request.storage, fold.backlog)),
            fold.count(start),
        )
        if draft.cost(fold.positions[ready.end : count]) >= max(
            min(PART_TOKENS * RATIO, targets.free // 5), targets.free // 16, 1
        ):
            yield from self._jobs.prepare(
                request.storage, fold.backlog, ready, count, draft.metered, request.config
            )

    def _recall(self, draft: Draft, done: Sequence[Done]) -> Flow[Shed | None]:
        """Recall for the user's newest message, once, if anything was shed and there is room."""
        has_shed = done or draft.view.changes_history or draft.request.records
        if (
            not has_shed
            or not draft.metered.budget.auto_recall
            or not draft.messages
            or not voice_of(draft.messages[-1])
        ):
            return None
        yield HEAVY
        outline, at = draft.outline, draft.outline.newest
        if (
            at is None
            or at < outline.unseen
            or any(n > at for n in outline.unseen_results)
            or outline.roles[at] != "user"
        ):
            return None
        if any(
            marks_of(m).get("role") == "recall"
            for m in draft.messages[max(outline.unseen - 2, 0) :]
        ):
            return None
        spare = draft.room.limit - draft.tokens - draft.estimate.margin
        tokens = min(
            int(draft.room.limit * _RECALLED), _MOST_RECALLED, spare * 5 // 6 - _RECALL_FRAME
        )
        shed = (
            (yield from add_recalled(draft, at, tokens, self._summarizer))
            if tokens >= _LEAST_RECALLED
            else None
        )
        return shed if shed and shed.draft.fits else None


def _may_restore(draft: Draft) -> bool:
    view = draft.view
    return (
        view.changes_history and not view.forced and draft.tokens + view.saved <= draft.room.trigger
    )


def _restore(draft: Draft) -> list[Done]:
    """Go back to the whole history if it is under the trigger, as after one large prompt."""
    whole = draft.under(View(prefix=draft.view.prefix))
    if (
        not whole.fits
        or whole.tokens > _RESTORE_UNDER * draft.room.trigger
        or (whole.system, [*whole.messages]) == (draft.system, [*draft.messages])
    ):
        return []
    done = [Done("restore", draft, Shed(whole, []))]
    if shed := drop_stale_reasoning(whole):
        view = replace(shed.draft.view, forced=True)  # Or the next call would restore it again.
        done.append(Done("reasoning", whole, replace(shed, draft=whole.under(view))))
    return done


def _make_room(draft: Draft) -> tuple[Draft, Targets, list[Done]]:
    """Deal with protected messages that cannot fit, so that no thread is refused for good.

    Gives the draft to shed from, its targets, and what was done.
    """
    targets, outline = _targets(draft), draft.outline
    done: list[Done] = []
    trigger, newest = draft.room.trigger, outline.newest
    if targets.floor <= trigger and targets.free >= 0:
        return draft, targets, done
    excess = targets.floor - int(trigger * _PROTECTED_DOWN_TO)
    spoken = [at for at in outline.protected if outline.roles[at] == "user"]
    if targets.free < 0 and draft.metered.budget.oversized == "excerpt":
        for at in sorted(spoken, key=lambda at: -draft.cost([at])):
            if targets.free < 0 and (
                shed := excerpt(draft, at, max(draft.cost([at]) - excess, trigger // 8))
            ):
                done.append(Done("excerpt", draft, shed))
                excess -= draft.tokens - shed.draft.tokens
                draft, targets = shed.draft, _targets(shed.draft)
    if "turns" not in draft.metered.budget.steps:
        return draft, targets, done
    # What piles up goes oldest first, before it makes every call a compaction.
    results = [at for at in sorted(outline.kept) if draft.origins[at] in draft.protection.results]
    piled = sorted([*outline.reminders[:-1], *results[:-1]])
    going = [at for at, freed in zip(piled, _sums(draft, piled), strict=False) if freed < excess]
    if going:
        draft = draft.releasing(going)
        targets = _targets(draft)
    older = [
        at
        for at in draft.outline.protected
        if at in results or (newest is not None and at < newest)
    ]
    # A message that fitted before is not given up for a long new one, which is refused instead.
    passing = (
        max(draft.cost([newest]) - _SHORT_MESSAGE, 0)
        if newest is not None and newest >= outline.unseen
        else 0
    )
    for at in sorted(older, key=lambda at: (at < outline.unseen, -draft.cost([at]))):
        refused = at >= outline.unseen and draft.cost([at]) > _SHORT_MESSAGE
        if targets.free + (0 if refused else passing) < 0 and (refused or at < outline.unseen):
            draft = draft.releasing([at])
            targets = _targets(draft)
    return draft, targets, done


def _sums(draft: Draft, positions: Sequence[int]) -> Iterable[int]:
    return accumulate((draft.cost([at]) for at in positions), initial=0)


def _targets(draft: Draft) -> Targets:
    """The targets for a draft that has not been shed yet."""
    budget, outline = draft.metered.budget, draft.outline
    floor, margin = _floor(draft)
    free = draft.room.limit - floor - margin
    # What stays will have no reported usage behind it, so it will carry a full margin.
    recent = outline.turns[-max(budget.keep_turns, 1) :]
    sample = draft.under(folded(draft, recent[0].start if recent else 0)).estimate
    if free > 0 and (kept := sample.tokens - floor) > 0:
        free = free * kept // (kept + max(sample.margin - margin, 0))
    span = int(max(free, 0) * budget.trigger)
    # One long user message does not shrink the digest for good, unless it must.
    digest = _sizes(int((span + draft.cost(outline.held)) / 0.8), budget.digest_words).within(
        free * 3 // 5
    )
    room = int(span / 0.8)
    tail = max(int(room * _TAIL), min(span // 4, _LEAST_TAIL))
    low = floor + min(
        max(int(room * _LOW_WATER), _digest_cost(draft) + tail + span // 8), span * 3 // 4
    )
    start, worthwhile = floor + int(span * _WORTH_STARTING), draft.tokens - int(room * _LEAST_GAIN)
    return Targets(floor, free, floor + span, low, tail, start, worthwhile, digest)


def _sizes(room: int, words: int | None) -> Sizes:
    notes = int(words * TOKENS_PER_WORD) if words else min(int(room * _NOTES), _MOST_NOTES)
    said = min(max(int(room * _SAID), _LEAST_SAID), _MOST_SAID)
    return Sizes(notes, said, min(int(room * _NAMES), _MOST_NAMES), words)


def _floor(draft: Draft) -> tuple[int, int]:
    """The tokens and the margin of what cannot be shed."""
    least = without_documents(draft.under(folded(draft, len(draft.messages))))
    tokens, margin, outline = least.tokens, least.estimate.margin, least.outline
    if least.easy:
        return tokens, margin
    # A pin keeps its whole turn, but the rest of that turn can be clipped.
    left = tokens - _clipping_saves(
        least, (outline.staying - outline.protected) | results_beside_words(least)
    )
    return left, margin * left // tokens


def _clipping_saves(draft: Draft, positions: Iterable[int]) -> int:
    """The most tokens that clipping these messages would free, if the budget allows it."""
    if "clip" not in draft.metered.budget.steps:
        return 0
    return sum(max(draft.cost([at]) - _CLIPPED, 0) for at in positions)


def _tail(draft: Draft, targets: Targets, reason: Reason) -> tuple[int, int]:
    """Where the verbatim tail starts, and the latest that it could start.

    It holds the last `keep_turns` as far as they fit under the mark, and the newest in any case.
    While the request can fit with them, it also holds what the user is plainly working with: the
    reply that they are answering, and a long message of theirs from those turns.
    """
    outline, most = draft.outline, max(draft.metered.budget.keep_turns, 1)
    after = -1 if outline.digest is None else outline.digest
    own = [
        turn for turn in outline.turns[-most - 2 :] if turn.start > after and {*turn} - outline.ours
    ]
    if not own:
        return 0, 0
    room = targets.high - targets.floor
    for_unseen = max(room - targets.digest.total, targets.tail)
    digest = min(targets.digest.total, _digest_cost(draft) + targets.free // 8)
    for_work = (
        targets.free - digest if reason == "trigger" else max(room, targets.free * 9 // 10) - digest
    )
    answered = _answered(outline)
    kept = 0
    start = latest = next(at for at in own[-1] if at not in outline.ours)
    for back, turn in enumerate(reversed(own)):
        loose = [at for at in turn if at not in outline.staying]
        kept += (cost := draft.cost(loose))
        if outline.roles[turn.start] == "system":  # It would follow the digest.
            continue
        unseen, recent = turn.stop > outline.unseen, back < most
        least = kept - _clipping_saves(draft, outline.unseen_results.intersection(loose))
        pasted = (
            recent
            and cost > targets.tail
            and outline.is_users(turn[-1])
            and reason in ("trigger", "limit")
        )
        if (pasted and reason == "trigger") or ((pasted or answered in turn) and kept <= for_work):
            start = latest = turn.start
        elif recent and least <= (for_unseen if unseen else targets.tail):
            start = turn.start
            latest = start if unseen else latest
    return start, latest


def _answered(outline: Outline) -> int | None:
    """The assistant's reply that the user's new message answers."""
    earlier = (at for at in reversed(range(outline.unseen)) if at not in outline.ours)
    at = next(earlier, None) if (outline.newest or 0) >= outline.unseen else None
    return at if at is not None and outline.roles[at] == "assistant" else None


def _digest_cost(draft: Draft) -> int:
    return 0 if draft.outline.digest is None else draft.cost([draft.outline.digest])


def _is_worth_folding(draft: Draft, targets: Targets, size: int, reason: Reason) -> bool:
    """Whether to fold this many tokens, judged before the notes are paid for."""
    growth = min(targets.digest.total - _digest_cost(draft), size // 3)
    if reason == "trigger":
        return draft.tokens - size + growth <= targets.worthwhile
    excess = draft.tokens + draft.estimate.margin - draft.room.limit
    return size - min(growth, 0) >= min(excess, _LEAST_WORTH_A_SUMMARY)
