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

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable

from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.draft import Draft, Request, Shed, Targets
from langchain_context_budget.compaction.plan import Done, Plan, plan_of
from langchain_context_budget.compaction.records import Compaction, Reason
from langchain_context_budget.compaction.refusal import refusal
from langchain_context_budget.compaction.steps.clip import clip
from langchain_context_budget.compaction.steps.shed_documents import shed_documents
from langchain_context_budget.compaction.steps.shed_media import shed_media
from langchain_context_budget.compaction.steps.stub_results import stub_tool_results
from langchain_context_budget.compaction.view import FORCING, View
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.flow import HEAVY, Flow
from langchain_context_budget.messages.history import is_familiar
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.turns import leading_system, voice_of
from langchain_context_budget.metering.model import MeteredModel
lazy from langchain_context_budget.compaction.steps.add_recalled import add_recalled
lazy from langchain_context_budget.compaction.steps.custom import name_of, run_custom
lazy from langchain_context_budget.compaction.steps.drop_reasoning import drop_stale_reasoning
lazy from langchain_context_budget.compaction.steps.excerpt import excerpt
lazy from langchain_context_budget.compaction.steps.fold_turns import Fold, shrink_digest
lazy from langchain_context_budget.compaction.targets import (
    digest_cost,
    floor_of,
    tail_of,
    targets_for,
)
lazy from langchain_context_budget.digest.jobs import Jobs
lazy from langchain_context_budget.digest.writer import PART_TOKENS, RATIO

STEPS: frozendict[str, Callable[[Draft, Targets], Shed | None]] = frozendict(
    media=shed_media, tool_results=stub_tool_results, documents=shed_documents, clip=clip
)
"""The steps by name, but for `turns`, which waits for a summarizer."""

# Shares of the trigger.
_RESTORE_UNDER = 0.95
_PREPARE_FROM = 0.6
_PROTECTED_DOWN_TO = 0.7

_RECALLED, _LEAST_RECALLED, _MOST_RECALLED = 0.2, 60, 3_000
_RECALL_FRAME = 80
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
            draft = _beyond_guess(draft)
            reason = reason or ("trigger" if draft.fits else "limit")
            done = yield from self._compact(draft, reason, focus)
            draft = done[-1].shed.draft if done else draft
        if draft.metered.budget.background and not done:
            yield from self._prepare(draft)
        if reason not in FORCING and (shed := (yield from self._recall(draft, done))):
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
            elif isinstance(step, str):
                shed = STEPS[step](draft, targets)
            else:
                shed = run_custom(draft, step)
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
        start, deepest = tail_of(draft, targets, reason)
        if not _is_worth_folding(draft, targets, start, reason):
            return None
        summarizer, jobs = self._summarizer, self._jobs
        fold = Fold(draft, targets.digest, deepest, focus)
        backlog, count = fold.backlog, fold.count(start)
        can_wait, patience = reason == "trigger", summarizer.patience(_PATIENCE)

        if not can_wait:  # What is being written in the background may be enough.
            yield from jobs.wait(backlog, patience)
        ready = yield from jobs.ready(backlog)
        if ready.parts and (reason != "requested" or ready.end >= count):
            shed = yield from fold.shed(ready, fold.start(ready.end), summarizer.name)
            enough = targets.start if ready.sliding else min(targets.worthwhile, targets.start)
            if ready.end >= count or (shed.draft.tokens <= enough and shed.draft.fits):
                return shed
        if can_wait and draft.metered.budget.background and not summarizer.free:
            yield from jobs.prepare(backlog, ready, count)
            raise _Postponed

        from_cache = summarizer.is_owner and reason != "overflow"
        cached = (yield from fold.cached(sent, start)) if from_cache else None
        written = yield from jobs.write(backlog, count, cached, patience, can_wait=can_wait)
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
        targets = targets_for(draft)
        start, deepest = tail_of(draft, targets, "trigger")
        fold = Fold(draft, targets.digest, deepest)
        ready = yield from self._jobs.ready(fold.backlog)
        count = fold.count(start)
        one_part = max(min(PART_TOKENS * RATIO, targets.free // 5), targets.free // 16, 1)
        if draft.cost(fold.positions[ready.end : count]) >= one_part:
            yield from self._jobs.prepare(fold.backlog, ready, count)

    def _recall(self, draft: Draft, done: Sequence[Done]) -> Flow[Shed | None]:
        """Recall for the user's newest message, once, if anything was shed and there is room."""
        if not draft.metered.budget.auto_recall or not (done or _has_shed(draft)):
            return None
        if not (draft.messages and voice_of(draft.messages[-1])):
            return None
        yield HEAVY
        spare = draft.room.limit - draft.tokens - draft.estimate.margin
        share = min(int(draft.room.limit * _RECALLED), _MOST_RECALLED)
        tokens = min(share, spare * 5 // 6 - _RECALL_FRAME)
        if (at := _awaiting_recall(draft)) is None or tokens < _LEAST_RECALLED:
            return None
        shed = yield from add_recalled(draft, at, tokens, self._summarizer)
        return shed if shed and shed.draft.fits else None


def _has_shed(draft: Draft) -> bool:
    """Whether the thread has shed anything. A parent graph may keep a rewrite and no record."""
    marks = filter(None, draft.request.history.column(marks_of))
    rewritten = any(found.keys() - {"pinned"} for found in marks)
    return rewritten or draft.view.changes_history or bool(draft.request.records)


def _awaiting_recall(draft: Draft) -> int | None:
    """The user's new message, unless work on it has begun or it has had its recall."""
    outline, at = draft.outline, draft.outline.newest
    if at is None or at < outline.unseen or outline.roles[at] != "user":
        return None
    begun = any(result > at for result in outline.unseen_results)
    recent = draft.messages[max(outline.unseen - 2, 0) :]
    return None if begun or any(marks_of(m).get("role") == "recall" for m in recent) else at


def _may_restore(draft: Draft) -> bool:
    view = draft.view
    return (
        view.changes_history and not view.forced and draft.tokens + view.saved <= draft.room.trigger
    )


def _restore(draft: Draft) -> list[Done]:
    """Go back to the whole history if it is under the trigger, as after one large prompt."""
    whole = draft.under(View(prefix=draft.view.prefix))
    same = (whole.system, [*whole.messages]) == (draft.system, [*draft.messages])
    if same or not whole.fits or whole.tokens > _RESTORE_UNDER * draft.room.trigger:
        return []
    done = [Done("restore", draft, Shed(whole, []))]
    # Nothing differs from the transcript now, but its replies were signed under the old view.
    if shed := drop_stale_reasoning(whole, first_edit=0):
        view = replace(shed.draft.view, forced=True)  # Or the next call would restore it again.
        done.append(Done("reasoning", whole, replace(shed, draft=whole.under(view))))
    return done


def _beyond_guess(draft: Draft) -> Draft:
    """The draft in the least room that holds it, if only a guess at the limit would refuse it."""
    if draft.room.limit == draft.room.known or _make_room(draft)[1].free >= 0:
        return draft
    least = sum(floor_of(draft)) + _SHORT_MESSAGE
    room = draft.metered.room(draft.request.kwargs, least=least)
    return Draft(draft.request, draft.view, draft.metered, room)


def _make_room(draft: Draft) -> tuple[Draft, Targets, list[Done]]:
    """Deal with protected messages that cannot fit, so that no thread is refused for good.

    Gives the draft to shed from, its targets, and what was done.
    """
    targets = targets_for(draft)
    if targets.floor <= draft.room.trigger and targets.free >= 0:
        return draft, targets, []
    budget, done = draft.metered.budget, list[Done]()
    excess = targets.floor - int(draft.room.trigger * _PROTECTED_DOWN_TO)
    if budget.oversized == "excerpt":
        spoken = [at for at in draft.outline.protected if draft.outline.roles[at] == "user"]
        for at in sorted(spoken, key=lambda at: -draft.cost([at])):
            tokens = max(draft.cost([at]) - excess, draft.room.trigger // 8)
            if targets.free < 0 and (shed := excerpt(draft, at, tokens)):
                done.append(Done("excerpt", draft, shed))
                excess -= draft.tokens - shed.draft.tokens
                draft, targets = shed.draft, targets_for(shed.draft)
    if "turns" in budget.steps:
        draft, targets = _release(draft, targets, excess)
    return draft, targets, done


def _release(draft: Draft, targets: Targets, excess: int) -> tuple[Draft, Targets]:
    """Stop protecting what has piled up, and then older messages that leave no room."""
    outline, newest = draft.outline, draft.outline.newest
    # Reminders and kept results go oldest first, before they make every call a compaction.
    results = [at for at in sorted(outline.kept) if draft.origins[at] in draft.protection.results]
    piled = sorted([*outline.reminders[:-1], *results[:-1]])
    freed = accumulate((draft.cost([at]) for at in piled), initial=0)
    if going := [at for at, before in zip(piled, freed, strict=False) if before < excess]:
        draft = draft.releasing(going)
        targets = targets_for(draft)
    # A message that fitted before is not given up for a long new one, which is refused instead.
    is_new = newest is not None and newest >= outline.unseen
    passing = max(draft.cost([newest or 0]) - _SHORT_MESSAGE, 0) if is_new else 0
    older = [at for at in draft.outline.protected if at in results or at < (newest or 0)]
    for at in sorted(older, key=lambda at: (at < outline.unseen, -draft.cost([at]))):
        if at < outline.unseen:
            must_go = targets.free + passing < 0
        else:  # It was refused, and the user has moved on.
            must_go = targets.free < 0 and draft.cost([at]) > _SHORT_MESSAGE
        if must_go:
            draft = draft.releasing([at])
            targets = targets_for(draft)
    return draft, targets


def _is_worth_folding(draft: Draft, targets: Targets, start: int, reason: Reason) -> bool:
    """Whether to fold all before `start`, judged before the notes are paid for."""
    outline = draft.outline
    going = [at for at in range(start) if at not in outline.staying and at not in outline.ours]
    if not going:
        return False
    recalls = [at for at in outline.ours if at < start and outline.traits[at].ours == "recall"]
    size = draft.cost([*going, *recalls])
    growth = min(targets.digest.total - digest_cost(draft), size // 3)
    if reason == "trigger":
        return draft.tokens - size + growth <= targets.worthwhile
    excess = draft.tokens + draft.estimate.margin - draft.room.limit
    return size - min(growth, 0) >= min(excess, _LEAST_WORTH_A_SUMMARY)
