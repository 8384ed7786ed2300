"""Replace tool results that can be had again with stubs, oldest first."""

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import ToolMessage

from langchain_context_budget.compaction.draft import Draft, Shed, Targets
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.messages.outcomes import is_persons_answer, outcome_of
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import (
    call_text,
    calls_of,
    content_text,
    one_line,
    to_json,
)

_STUB = "[Result of "
_STUB_TOKENS = 45


def stub_tool_results(draft: Draft, targets: Targets) -> Shed | None:
    """Stub results until the low-water mark is reached."""
    budget, turns = draft.metered.budget, draft.outline.turns
    excess = draft.tokens - targets.low
    results = {at: (call, advice) for at, call, advice in _refetchable(draft)}
    gains = {at: draft.cost([at]) - _STUB_TOKENS for at in results}
    gains = {at: gain for at, gain in gains.items() if gain > _STUB_TOKENS}
    if sum(gains.values()) < excess and "turns" in budget.steps and budget.keep_turns:
        # Older turns will fold anyway, and that may let the recent ones stay verbatim.
        recent = turns[-budget.keep_turns :][0].start if turns else 0
        gains = {at: gain for at, gain in gains.items() if at < recent}
    splices = {}
    for at, gain in gains.items():
        if excess <= 0:
            break
        excess -= gain
        splices[at] = [
            Splice(["content"], 0, len(draft.messages[at].content), _stub(draft, at, *results[at]))
        ]
    return Shed.by(draft, splices) if splices else None


def _refetchable(draft: Draft) -> Iterator[tuple[int, Mapping[str, Any], str]]:
    """Each result that may go, with its call and how to get it back."""
    outline, toolset = draft.outline, draft.request.toolset
    answered = []
    for turn in outline.turns:
        calls = {call.get("id"): call for call in calls_of(draft.messages[turn.start])}
        for at in turn:
            message = draft.messages[at]
            if isinstance(message, ToolMessage) and (call := calls.get(message.tool_call_id)):
                answered.append((at, call, to_json([call.get("name"), call.get("args")])))
    last = {signature: at for at, _, signature in answered}
    for at, call, signature in answered:
        stubbed = content_text(draft.messages[at].content).startswith(_STUB)
        if at >= outline.unseen or at in outline.protected or stubbed:
            continue
        if is_persons_answer(call, draft.messages[at]):
            continue
        if toolset.recall:
            yield at, call, "Use recall to read it."
        elif call.get("name") in (*draft.metered.budget.refetchable, *toolset.read_only):
            yield at, call, "Call again if it is needed."
        elif last[signature] > at:
            yield at, call, "The same call was made again later."


def _stub(draft: Draft, at: int, call: Mapping[str, Any], advice: str) -> str:
    original = draft.original(at)
    ended = f" It {outcome}." if (outcome := outcome_of(call, original)) else ""
    return f"{_STUB}{one_line(call_text(call), 60)} shed, ref={ref_of(original)}.{ended} {advice}]"
