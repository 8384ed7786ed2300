"""Replace tool results that can be had again with stubs, oldest first."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from langchain_core.messages import ToolMessage

from langchain_context_budget.compaction.draft import Draft, Shed, Targets
from langchain_context_budget.compaction.steps.shed_media import media_in
from langchain_context_budget.messages.attachments import is_screenshot
from langchain_context_budget.messages.blocks import NOT_TEXT, blocks_of
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.messages.outcomes import is_persons_answer, outcome_of, was_edited
from langchain_context_budget.messages.results import place_of, results_in
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import (
    calls_of,
    content_text,
    short_call_text,
    strings_in,
    to_json,
)

_STUB = "[Result of "
_STUB_TOKENS = 45
_LONGEST_CALL = 120
_LONGEST_CAPTION = 300
_MOST_NAMES = 10


class _Result(NamedTuple):
    """A result that may be stubbed.

    Attributes:
        at: Where the message stands that holds it, perhaps among others.
        again: The advice on calling the tool again, if that is safe or has been done.
    """

    at: int
    shown: ToolMessage
    call: Mapping[str, Any]
    again: str


def stub_tool_results(draft: Draft, targets: Targets) -> Shed | None:
    """Stub results until the low-water mark is reached."""
    budget, turns = draft.metered.budget, draft.outline.turns
    excess = draft.tokens - targets.low
    gains = [
        (one, gain) for one in _refetchable(draft) if (gain := _gain(draft, one)) > _STUB_TOKENS
    ]
    if sum(gain for _, gain in gains) < excess and "turns" in budget.steps and budget.keep_turns:
        # Older turns will fold anyway, and that may let the recent ones stay verbatim.
        recent = turns[-budget.keep_turns :][0].start if turns else 0
        gains = [(result, gain) for result, gain in gains if result.at < recent]
    splices: dict[int, list[Splice]] = {}
    for result, gain in gains:
        if excess <= 0:
            break
        excess -= gain
        splices.setdefault(result.at, []).extend(_stubbed(draft, result))
    return Shed.by(draft, splices) if splices else None


def _gain(draft: Draft, result: _Result) -> int:
    """The tokens that a stub would free. Results in one message share its cost by their length."""
    message, cost = draft.messages[result.at], draft.cost([result.at])
    if result.shown is not message:
        cost = cost * len(str(result.shown.content)) // len(str(message.content))
    return cost - _STUB_TOKENS


def _refetchable(draft: Draft) -> Iterator[_Result]:
    """The results that the model has read, and can recall or get again."""
    outline, toolset = draft.outline, draft.request.toolset
    answered = []
    calls: dict[Any, Mapping[str, Any]] = {}
    for at, message in enumerate(draft.messages):
        calls |= {call.get("id"): call for call in calls_of(message)}
        for result in results_in(message):
            if call := calls.get(result.tool_call_id):
                answered.append((at, result, call, to_json([call.get("name"), call.get("args")])))
    last = {signature: at for at, _, _, signature in answered}
    for at, result, call, signature in answered:
        if at >= outline.unseen or at in outline.protected or _must_stay(call, result):
            continue
        if call.get("name") in (*draft.metered.budget.refetchable, *toolset.read_only):
            yield _Result(at, result, call, "Call again if it is needed.")
        elif last[signature] > at:
            yield _Result(at, result, call, "The same call was made again later.")
        elif toolset.recall:
            yield _Result(at, result, call, "")


def _must_stay(call: Mapping[str, Any], result: ToolMessage) -> bool:
    return (
        content_text(result.content).startswith(_STUB)
        or is_persons_answer(call, result)
        or was_edited(result)
        or is_screenshot(result)
        or any(block.get("type") in NOT_TEXT for block in blocks_of(result))
    )


def _stubbed(draft: Draft, result: _Result) -> list[Splice]:
    """The splices that put a stub in the place of a result."""
    message, original = draft.messages[result.at], draft.original(result.at)
    path, length = place_of(result.shown, message)
    media = [
        one
        for one in media_in(draft, [result.at])
        if one.attachment.kind != "text" and one.removal.path[: len(path)] == path
    ]
    written = sum(len(text) for _, text in strings_in(result.shown.content, []))
    if 0 < written <= _LONGEST_CAPTION and 0 < len(media) <= _MOST_NAMES:
        return [one.removal for one in media]  # A caption often holds the file's only name.
    # `recall` returns text, so it is offered only for that.
    recall = bool(draft.request.toolset.recall and (written or not media))
    parts = [f"{_STUB}{short_call_text(result.call, _LONGEST_CALL)} shed"]
    parts[0] += f", ref={ref_of(original)}." if written or not media else "."
    whole = {one.tool_call_id: one for one in results_in(original)}
    if outcome := outcome_of(result.call, whole.get(result.shown.tool_call_id, result.shown)):
        parts.append(f"It {outcome}.")
    if labels := [*dict.fromkeys(one.attachment.label for one in media)]:
        more = " and more" if len(labels) > _MOST_NAMES else ""
        parts.append(f"It held: {', '.join(labels[:_MOST_NAMES])}{more}.")
    if recall:
        parts.append(
            f"Use {draft.request.toolset.recall} to read {'its text only' if media else 'it'}."
        )
    if result.again and (media or not recall):
        parts.append(result.again)
    return [Splice(path, 0, length, f"{' '.join(parts)}]")]
