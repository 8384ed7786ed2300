"""Edit a copy of a message. Every edit short of folding is a list of splices."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage

from langchain_context_budget.messages.blocks import CALLS
from langchain_context_budget.messages.marks import REF_LENGTH
from langchain_context_budget.messages.text import Path, as_text, to_json

_CLIPPED = re.compile(rf" characters clipped, ref=[0-9a-f]{{{REF_LENGTH}}}")


class Splice(NamedTuple):
    """Put `marker` in the place of `start` to `end` of what `path` leads to in a message.

    That is a string, a list of content blocks, or call arguments taken as their JSON.
    """

    path: Path
    start: int
    end: int
    marker: str


def holds_marker(value: Any) -> bool:
    """Whether call arguments hold our clipping marker, at any depth, and so must not be run."""
    return bool(_CLIPPED.search(as_text(value)))


def spliced(message: BaseMessage, splices: Iterable[Splice]) -> BaseMessage:
    """A copy of `message` with the splices made in order. All else in it is as it was."""
    fields = vars(message)
    for splice in splices:
        fields = _at(fields, splice.path, splice)
    edited = message.model_copy(update=fields)
    if isinstance(edited, AIMessage) and edited.tool_calls is not vars(message)["tool_calls"]:
        _repeat_calls(edited)
    return edited


def _at(value: Any, path: Sequence[str | int], splice: Splice) -> Any:
    if path:
        value = value.copy()
        value[path[0]] = _at(value[path[0]], path[1:], splice)
        return value
    if isinstance(value, list) and splice.path[0] == "content":
        marker = [{"type": "text", "text": splice.marker}] if splice.marker else []
        return [*value[: splice.start], *marker, *value[splice.end :]]
    text = as_text(value)
    text = text[: splice.start] + splice.marker + text[splice.end :]
    return {"clipped": text} if len(splice.path) == 3 and splice.path[0] == "tool_calls" else text


def _repeat_calls(message: AIMessage) -> None:
    """Providers repeat a call's arguments in other fields, and may send those instead."""
    args = {call["id"]: call["args"] for call in message.tool_calls}

    def repeated(block: Any) -> Any:
        if not isinstance(block, dict) or block.get("type") not in CALLS:
            return block
        new = args.get(block.get("call_id") or block.get("id"))
        if new is None:
            return block
        forms = {"input": new, "args": new, "arguments": to_json(new), "partial_json": to_json(new)}
        return block | {name: form for name, form in forms.items() if name in block}

    if isinstance(message.content, list):
        message.content = [repeated(block) for block in message.content]
    raw = ("tool_calls", "function_call")
    message.additional_kwargs = {k: v for k, v in message.additional_kwargs.items() if k not in raw}
    if hasattr(message, "tool_call_chunks"):
        message.tool_call_chunks = []
