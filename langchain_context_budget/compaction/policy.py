"""The policy: when to shed, in what order, and when to refuse.

1. No draft is returned unless it fits.
2. Protected messages are never dropped or edited, but for the documents marked in them. If they
   cannot fit, the refusal comes before any summary is paid for.
3. Turns stay or go whole.
4. Every change is in the record.
5. Without a new record the view stays as it was, so that each request extends the one before.
6. Under the trigger nothing is done.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable

from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.draft import Draft, Request, Shed, Targets, folded
from langchain_context_budget.compaction.records import Compaction, Reason, Step
from langchain_context_budget.compaction.refusal import refusal
from langchain_context_budget.compaction.steps.clip import clip
from langchain_context_budget.compaction.steps.drop_reasoning import drop_stale_reasoning
from langchain_context_budget.compaction.steps.fold_turns import (
    Postponed,
    fold_turns,
    shrink_digest,
)
from langchain_context_budget.compaction.steps.shed_documents import (
    shed_documents,
    without_documents,
)
from langchain_context_budget.compaction.steps.shed_media import shed_media
from langchain_context_budget.compaction.steps.stub_results import stub_tool_results
from langchain_context_budget.compaction.view import View, stable_prefix
from langchain_context_budget.digest.sections import Sizes
from langchain_context_budget.digest.summaries import Summaries
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.flow import HEAVY, Flow
from langchain_context_budget.messages.history import hash_of, is_familiar
from langchain_context_budget.messages.marks import id_of
from langchain_context_budget.messages.turns import leading_system
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.storage.formats import FORMAT

_LOW_WATER = 0.35
_CLIPPED = 50
_LEAST_TAIL = 600
_LEAST_GAIN = 0.35
_WORTH_STARTING = 0.95
_LEAST_WORTH_A_SUMMARY = 300

_Action = Callable[[Draft, Targets], Shed | Flow[Shed | None] | None]
_STEPS: dict[str, _Action] = {
    "media": shed_media,
    "tool_results": stub_tool_results,
    "documents": shed_documents,
    "clip": clip,
}


@dataclass(frozen=True)
class Plan:
    """The draft to send and, if it took a compaction, the record and the messages it touched."""

    draft: Draft
    record: Compaction | None = None
    touched: tuple[BaseMessage, ...] = ()


class Policy:
    """The policy for one model. Safe to share between threads and tasks."""

    def __init__(
        self, llm: BaseChatModel, budget: Budget, summarizer: Runnable[Any, Any] | str | None
    ) -> None:
        self.metered = MeteredModel(llm, budget)
        self._summaries = Summaries(Summarizer(summarizer, self.metered))
        self._warm = False  # The window and the vocabulary have been found.

    def is_light(self, messages: Sequence[BaseMessage]) -> bool:
        """Whether metering these messages is sure to be quick. A user's tokenizer may not be."""
        if not self._warm or self.metered.budget.tokenizer:
            return False
        system = leading_system(messages)
        return is_familiar(system, messages[len(system) :])

    def draft(self, request: Request, record: Compaction | None = None) -> Draft:
        """The request as it stands under the record in force."""
        room, view = self.metered.room(request.kwargs), View.of(record)
        return Draft(request, view, self.metered, room)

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
        edited = draft.view.last and draft.view.last not in draft.request.history
        if edited and not reason and (whole := draft.under(View())).easy:
            return Plan(whole)
        if easy and not reason:
            return Plan(draft)
        yield HEAVY
        reason = reason or ("trigger" if draft.fits else "limit")
        steps = ("turns",) if reason == "requested" and draft.fits else draft.metered.budget.steps
        targets = _targets(draft) if steps else None
        if (
            not targets
            or targets.free < 0
            or (reason == "trigger" and draft.tokens < targets.start)
        ):
            return _unchanged(draft)
        fold = partial(_fold, summaries=self._summaries, reason=reason, focus=focus)
        try:
            done = yield from _shed(draft, targets, steps, _STEPS | {"turns": fold})
        except Postponed:
            return Plan(draft)
        result = done[-1].shed.draft if done else draft
        paid = any(step.shed.summarizer for step in done)
        slight = reason == "trigger" and not paid and result.tokens > targets.worthwhile
        if not done or slight or not result.fits:
            return _unchanged(draft)
        touched = {s.before.name(at): s.before.original(at) for s in done for at in s.shed.touched}
        return Plan(result, _record(done, reason), tuple(touched.values()))


def _targets(draft: Draft) -> Targets:
    """The targets for a draft that has not been shed yet."""
    budget, turns = draft.metered.budget, draft.outline.turns
    floor, margin = _floor(draft)
    free = draft.room.limit - floor - margin
    # What stays will have no reported usage behind it, so it will carry a full margin.
    recent = turns[-max(budget.keep_turns, 1) :]
    sample = draft.under(folded(draft, recent[0].start if recent else 0)).estimate
    if free > 0 and (kept := sample.tokens - floor) > 0:
        free = free * kept // (kept + max(sample.margin - margin, 0))
    span = int(max(free, 0) * budget.trigger)
    # One long user message does not shrink the digest for good, unless it must.
    latest = draft.outline.latest
    passing = draft.cost([latest]) if latest and latest != draft.outline.task else 0
    digest = Sizes.of(span + passing, budget.digest_words).within(free * 3 // 5)
    high, low = floor + span, floor + int(span * _LOW_WATER)
    tail = max(low - floor - digest.total, min(span // 4, _LEAST_TAIL))
    start = floor + int(span * _WORTH_STARTING)
    worthwhile = draft.tokens - int(span * _LEAST_GAIN)
    return Targets(floor, free, high, low, tail, start, worthwhile, digest)


def _floor(draft: Draft) -> tuple[int, int]:
    """The tokens and the margin of what cannot be shed."""
    least = without_documents(draft.under(folded(draft, len(draft.messages))))
    tokens, margin, outline = least.tokens, least.estimate.margin, least.outline
    if least.easy:
        return tokens, margin
    # A pin keeps its whole turn, but the rest of that turn can be clipped.
    left = tokens - clipping_saves(least, outline.staying - outline.protected)
    return left, margin * left // tokens


def clipping_saves(draft: Draft, positions: Iterable[int]) -> int:
    """The most tokens that clipping these messages would free, if the budget allows it."""
    if "clip" not in draft.metered.budget.steps:
        return 0
    return sum(max(draft.cost([at]) - _CLIPPED, 0) for at in positions)


def _fold(
    draft: Draft, targets: Targets, *, summaries: Summaries, reason: Reason, focus: str | None
) -> Flow[Shed | None]:
    """Fold all but the last `keep_turns`, or more where those do not fit, if that is worth it."""
    outline, start = draft.outline, _first_kept(draft, targets)
    going = [at for at in range(start) if at not in outline.staying and at not in outline.ours]
    if not going or not _worthwhile(draft, targets, draft.cost(going), reason):
        return None
    return (
        yield from fold_turns(
            draft, targets, start=start, summaries=summaries, reason=reason, focus=focus
        )
    )


def _first_kept(draft: Draft, targets: Targets) -> int:
    """Where the verbatim tail starts. It holds the newest turn, and nothing of an older digest."""
    outline = draft.outline
    last_of_ours = max(outline.ours, default=-1)
    recent = outline.turns[-max(draft.metered.budget.keep_turns, 1) :]
    turns = [turn for turn in recent if turn.start > last_of_ours]
    if not turns:
        return 0
    # What the model has not read may take all the room under the trigger, clipped if need be.
    for_unseen = max(targets.high - targets.floor - targets.digest.total, targets.tail)
    kept, start = 0, turns[-1].start
    for turn in reversed(turns):
        loose = [at for at in turn if at not in outline.staying]
        kept += draft.cost(loose)
        least = kept - clipping_saves(draft, outline.unseen_results.intersection(loose))
        if least > (for_unseen if turn.stop > outline.unseen else targets.tail):
            break
        if outline.roles[turn.start] != "system":  # It would follow the digest.
            start = turn.start
    return start


def _worthwhile(draft: Draft, targets: Targets, size: int, reason: Reason) -> bool:
    """Whether to fold this many tokens, judged before the summary is paid for."""
    growth = min(targets.digest.total - draft.cost(draft.outline.ours), size)
    if reason == "trigger":
        return draft.tokens - size + growth <= targets.worthwhile
    excess = draft.tokens + draft.estimate.margin - draft.room.limit
    return size - min(growth, 0) >= min(excess, _LEAST_WORTH_A_SUMMARY)


class _Done(NamedTuple):
    name: str
    before: Draft
    shed: Shed


def _shed(
    draft: Draft, targets: Targets, order: Sequence[str], actions: Mapping[str, _Action]
) -> Flow[list[_Done]]:
    """Run the steps in order, and stop at the first that gets there."""
    done = []
    for name in order:
        outcome = actions[name](draft, targets)
        if shed := (yield from outcome) if isinstance(outcome, Generator) else outcome:
            done.append(_Done(name, draft, shed))
            draft = shed.draft
            # Too much media says nothing of tokens, which need only be under the trigger.
            if draft.easy if name == "media" else draft.fits and draft.tokens <= targets.low:
                break
    if shed := shrink_digest(draft, targets):
        done.append(_Done("digest", draft, shed))
        draft = shed.draft
    if done and (shed := drop_stale_reasoning(draft)):
        done.append(_Done("reasoning", draft, shed))
    return done


def _unchanged(draft: Draft) -> Plan:
    if not draft.fits:
        raise refusal(draft)
    return Plan(draft)


def _record(done: Sequence[_Done], reason: Reason) -> Compaction:
    first, last = done[0].before, done[-1].shed.draft
    request, history = first.request, first.request.history
    prefix = end = history.chains[-1] if history else ""
    if history and reason != "requested":  # Of two records, the wrapper takes the later prefix.
        prefix = stable_prefix(history, last.view.cut, last.view.prefix)
    kept, size = last.view.within(request.system, history), first.metered.size
    view = replace(kept, prefix=prefix, last=end, length=len(history), size=size).to_json()
    newest = history.messages[-1].id if history else None
    return Compaction(
        type="compaction",
        format=FORMAT,
        id=hash_of(repr((request.storage.thread, newest, view, last.view.digest))),
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        reason=reason,
        model=model_name(first.metered.llm),
        window=first.room.limits.window,
        limit=first.room.limit,
        tokens_before=first.tokens,
        tokens_after=last.tokens,
        steps=[_step(*step) for step in done],
        digest=last.view.digest,
        summarizer=next((shed.summarizer for _, _, shed in done if shed.summarizer), None),
        view=view,
    )


def _step(name: str, before: Draft, shed: Shed) -> Step:
    ids = [id_of(before.original(at)) for at in shed.touched]
    step = Step(step=name, ids=ids, freed=before.tokens - shed.draft.tokens)
    if shed.documents:
        step["documents"] = dict(shed.documents)
    return step
