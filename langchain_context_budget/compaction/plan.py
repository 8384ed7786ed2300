"""Turn what the steps did into the draft to send, and the record of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_context_budget.budget import STEPS
from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.compaction.records import Compaction, Reason, Step
from langchain_context_budget.compaction.view import FORCING, stable_prefix
from langchain_context_budget.digest.answers import SummarizerRun
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.messages.marks import id_of, ref_of
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.spending import total
from langchain_context_budget.storage.formats import FORMAT


@dataclass(frozen=True)
class Plan:
    """The draft to send and, if it took a compaction, the record and the messages it touched."""

    draft: Draft
    record: Compaction | None = None
    touched: tuple[BaseMessage, ...] = ()


class Done(NamedTuple):
    """One step that acted: its name, the draft that it was given, and what it did."""

    name: str
    before: Draft
    shed: Shed


def plan_of(done: Sequence[Done], reason: Reason) -> Flow[Plan]:
    """Record these steps, and store the notes that they took out of the digest."""
    request = done[0].before.request
    touched = {s.before.name(at): s.before.original(at) for s in done for at in s.shed.touched}
    given = yield from request.given([*touched.values()])
    record = _record(done, reason, dict(zip(touched, map(ref_of, given), strict=True)))
    if notes := {key: text for step in done for key, text in step.shed.notes.items()}:
        record["notes"] = notes
    for key, text in notes.items():
        yield from request.storage.put("notes", key, text)
    return Plan(done[-1].shed.draft, record, tuple(touched.values()))


def _record(done: Sequence[Done], reason: Reason, refs: Mapping[str, str]) -> Compaction:
    first, last = done[0].before, done[-1].shed.draft
    request, history = first.request, first.request.history
    prefix = end = history.chains[-1] if history else ""
    if history and reason != "requested":  # Of two records, the wrapper takes the later prefix.
        prefix = stable_prefix(history, last.view.cut, last.view.prefix)
    view = replace(
        last.view.within(request.system, history),
        forced=last.view.forced or reason in FORCING,
        prefix=prefix,
        last=end,
        length=len(history),
        size=first.metered.size,
    ).to_json()
    newest = history.messages[-1].id if history else None
    return Compaction(
        type="compaction",
        format=FORMAT,
        # Workers that have calibrated apart agree on all but the tokens saved.
        id=hash_of(repr((request.storage.thread, newest, view | {"saved": 0}, last.view.digest))),
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        reason=reason,
        model=model_name(first.metered.llm),
        window=first.room.limits.window,
        limit=first.room.limit,
        tokens_before=first.tokens,
        tokens_after=last.tokens,
        steps=[_step(*step, refs) for step in done],
        digest=None
        if last.outline.digest is None
        else str(last.messages[last.outline.digest].content),
        summarizer=_summed([step.shed.summarizer for step in done if step.shed.summarizer]),
        view=view,
    )


def _step(name: str, before: Draft, shed: Shed, refs: Mapping[str, str]) -> Step:
    ids = [id_of(before.original(at)) for at in shed.touched]
    step = Step(step=name, ids=ids, freed=before.tokens - shed.draft.tokens)
    if (given := [refs[before.name(at)] for at in shed.touched]) != ids:
        step["refs"] = given
    if name not in (*STEPS, "excerpt", "reasoning"):  # A user's step may edit or drop.
        shown = {*shed.draft.origins}
        if edited := [
            id for id, at in zip(ids, shed.touched, strict=True) if before.origins[at] in shown
        ]:
            step["edited"] = edited
    if shed.documents:
        step["documents"] = dict(shed.documents)
    return step


def _summed(runs: Sequence[SummarizerRun]) -> SummarizerRun | None:
    """The account of the notes, with recall's question added to its figures."""
    if not runs:
        return None
    summed = runs[0].copy()
    for name in ("calls", "input_tokens", "output_tokens"):
        summed[name] = sum(run[name] for run in runs)
    summed["cost"] = total(run["cost"] for run in runs)
    return summed
