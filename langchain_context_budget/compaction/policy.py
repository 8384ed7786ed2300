"""The policy: when to shed, in what order, and when to refuse.

1. No draft is returned unless it fits.
2. Protected messages are never dropped or edited, but for the documents marked in them. If they
   cannot fit, the refusal comes before any summary is paid for.
3. Turns stay or go whole.
4. Every change is in the record.
5. Without a new record the view stays as it was, so that each request extends the one before.
6. Under the trigger nothing is done.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from cachetools import LRUCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable

from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.draft import Draft, Request, Shed
from langchain_context_budget.compaction.goals import Goals
from langchain_context_budget.compaction.marks import id_of
from langchain_context_budget.compaction.records import FORMAT, Compaction, Reason, Step
from langchain_context_budget.compaction.refusal import refusal
from langchain_context_budget.compaction.steps.clip import clip
from langchain_context_budget.compaction.steps.documents import shed_documents
from langchain_context_budget.compaction.steps.media import shed_media
from langchain_context_budget.compaction.steps.reasoning import drop_stale_reasoning
from langchain_context_budget.compaction.steps.tool_results import stub_tool_results
from langchain_context_budget.compaction.steps.turns import Postponed, fold_turns, shrink_digest
from langchain_context_budget.compaction.summaries import Summaries
from langchain_context_budget.compaction.summarizer import Summarizer, SummarizerLike, resolve
from langchain_context_budget.compaction.turns import leading_system
from langchain_context_budget.compaction.view import View, basis_of
from langchain_context_budget.flow import HEAVY, Flow
from langchain_context_budget.metering.gauge import Gauge
from langchain_context_budget.metering.history import hash_of, is_familiar
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.runs import renamed, unwrap

_Action = Callable[[Draft, Goals], Shed | Flow[Shed | None] | None]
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
        self.gauge = Gauge(llm, budget)
        self._summaries = Summaries(Summarizer(summarizer, self.gauge))
        self._warm = False  # The window and the vocabulary have been found.

    def is_light(self, messages: Sequence[BaseMessage]) -> bool:
        """Whether metering these messages is sure to be quick. A user's tokenizer may not be."""
        if not self._warm or self.gauge.budget.tokenizer:
            return False
        system = leading_system(messages)
        return is_familiar(system, messages[len(system) :])

    def draft(self, request: Request, record: Compaction | None = None) -> Draft:
        """The request as it stands under the record in force."""
        return Draft(request, View.of(record), self.gauge, self.gauge.room(request.kwargs))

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
        if easy and not reason:
            return Plan(draft)
        yield HEAVY
        reason = reason or ("trigger" if draft.fits else "limit")
        steps = ("turns",) if reason == "requested" and draft.fits else draft.gauge.budget.steps
        goals = Goals.of(draft) if steps else None
        if not goals or goals.free < 0 or (reason == "trigger" and draft.tokens < goals.start):
            return _unchanged(draft)
        fold = partial(fold_turns, summaries=self._summaries, reason=reason, focus=focus)
        try:
            done = yield from _shed(draft, goals, steps, _STEPS | {"turns": fold})
        except Postponed:
            return Plan(draft)
        result = done[-1].shed.draft if done else draft
        paid = any(step.shed.summarizer for step in done)
        slight = reason == "trigger" and not paid and result.tokens > goals.worthwhile
        if not done or slight or not result.fits:
            return _unchanged(draft)
        touched = {s.before.name(at): s.before.original(at) for s in done for at in s.shed.touched}
        return Plan(result, _record(done, reason), tuple(touched.values()))


class Policies:
    """A policy for each model that one adapter's calls go to, since each has its own window."""

    def __init__(self, budget: Budget | None, summarizer: SummarizerLike | None) -> None:
        if not isinstance(budget, Budget | None):
            raise TypeError(f"budget must be a Budget, as in Budget(window=8_000), not {budget!r}.")
        self._budget, self._summarizer = budget, resolve(summarizer)
        self._known: LRUCache[tuple[int, str | None], tuple[object, Policy]] = LRUCache(32)
        self._lock = threading.Lock()

    def of(self, model: object, name: str | None = None) -> Policy:
        """The policy for a chat model, or for the one that a call's `model=` keyword names."""
        with self._lock:
            if (key := (id(model), name)) not in self._known:
                if not (inner := unwrap(model)):
                    raise TypeError(f"Expected a chat model, not {type(model).__name__}.")
                llm = renamed(inner.llm, name) if name else inner.llm
                policy = Policy(llm, self._budget or inner.budget or Budget(), self._summarizer)
                self._known[key] = model, policy  # Holding the model keeps its id from reuse.
            return self._known[key][1]


class _Done(NamedTuple):
    name: str
    before: Draft
    shed: Shed


def _shed(
    draft: Draft, goals: Goals, order: Sequence[str], actions: Mapping[str, _Action]
) -> Flow[list[_Done]]:
    """Run the steps in order, and stop at the first that gets there."""
    done = []
    for name in order:
        outcome = actions[name](draft, goals)
        if shed := (yield from outcome) if isinstance(outcome, Generator) else outcome:
            done.append(_Done(name, draft, shed))
            draft = shed.draft
            # Too much media says nothing of tokens, which need only be under the trigger.
            if draft.easy if name == "media" else draft.fits and draft.tokens <= goals.low:
                break
    if shed := shrink_digest(draft, goals):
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
    tip = history.chains[-1] if history else ""
    basis = tip
    if history and reason != "requested":  # Of two records, the wrapper takes the later basis.
        basis = basis_of(history, last.view.cut, last.view.basis)
    view = replace(last.view.within(request.system, history), basis=basis).to_json()
    view |= {"tip": tip, "length": len(history), "scope": first.gauge.scope}
    newest = history.messages[-1].id if history else None
    return Compaction(
        type="compaction",
        format=FORMAT,
        id=hash_of(repr((request.shelf.thread, newest, view, last.view.digest))),
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        reason=reason,
        model=model_name(first.gauge.llm),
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
