"""Edit a copy of a message. Every edit short of folding is a list of splices.

Records store splices, so what a splice means must never change.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage

from langchain_context_budget.messages.blocks import CALLS, REPLAYED
from langchain_context_budget.messages.marks import REF_LENGTH
from langchain_context_budget.messages.text import Path, as_text, calls_of, content_text, to_json

AS_TEXT = "as_text"
"""Ends the path of a splice that joins blocks into one text block, for later splices to cut."""

LEGACY_ARGUMENTS: Path = ["additional_kwargs", "function_call", "arguments"]
"""The path to the arguments of OpenAI's older kind of call, which are JSON in a string."""

_CALL_FIELDS = ("tool_calls", "invalid_tool_calls")
_NEVER_EMPTY = ("citations", "annotations", *REPLAYED)
_CLIPPED = re.compile(rf" characters clipped, ref=[0-9a-f]{{{REF_LENGTH}}}")


class Splice(NamedTuple):
    """Put `marker` in the place of `start` to `end` of what `path` leads to in a message.

    That is a string, a list of content blocks, or call arguments taken as their JSON.
    """

    path: Path
    start: int
    end: int
    marker: str


def clipping_marker(characters: int, ref: str) -> str:
    """The words that stand for clipped text."""
    return f"{characters:,} characters clipped, ref={ref}"


def holds_marker(value: Any) -> bool:
    """Whether call arguments hold our clipping marker, at any depth, and so must not be run."""
    return bool(_CLIPPED.search(as_text(value)))


def spliced(message: BaseMessage, splices: Iterable[Splice]) -> BaseMessage:
    """A copy of `message` with the splices made in order. All else in it is as it was."""
    fields, copies = vars(message), dict[int, Any]()
    for run in _runs(splices):
        # A message's hash leaves out its metadata, so an equal message may lack what was edited.
        with suppress(KeyError, json.JSONDecodeError):
            fields = _edited(fields, run[0].path, run, copies)
    edited = message.model_copy(update=fields)
    calls_changed = any(fields.get(name) is not vars(message).get(name) for name in _CALL_FIELDS)
    if isinstance(edited, AIMessage) and calls_changed:
        _repeat_calls(edited)
    return edited


def _runs(splices: Iterable[Splice]) -> Iterator[list[Splice]]:
    """Group the splices that work backwards through one value, as they can be made in one pass."""
    run: list[Splice] = []
    for splice in splices:
        if run and (splice.path != run[-1].path or splice.end > run[-1].start):
            yield run
            run = []
        run.append(splice)
    if run:
        yield run


def _edited(value: Any, path: Path, run: Sequence[Splice], copies: dict[int, Any]) -> Any:
    """Follow `path`, and make the splices at its end. Each container is copied only once."""
    if isinstance(value, str) and path:
        return to_json(_edited(json.loads(value), path, run, copies))
    if not path and (not isinstance(value, list) or _is_argument(run[0].path)):
        return _edited_text(as_text(value), run)
    if id(value) not in copies:
        value = value.copy()
        copies[id(value)] = value
    if not path or (isinstance(value, list) and path == [AS_TEXT]):
        # OpenAI takes a custom tool's output as it is, in the blocks of its Responses API.
        kind = "input_text" if "output" in run[0].path else "text"
        for _, start, end, marker in run:
            text = content_text(value[start:end]) if path else marker
            value[start:end] = [{"type": kind, "text": text}] if text else []
        return value
    value[path[0]] = _edited(value[path[0]], path[1:], run, copies)
    if path[0] in _NEVER_EMPTY and value[path[0]] == []:
        del value[path[0]]
    return value


def _is_argument(path: Path) -> bool:
    return path[0] in _CALL_FIELDS or path[:3] == LEGACY_ARGUMENTS or path[2:3] == ["input"]


def _edited_text(text: str, run: Sequence[Splice]) -> str | dict[str, str]:
    parts: list[str] = []
    kept = 0
    for splice in reversed(run):
        parts += text[kept : splice.start], splice.marker
        kept = splice.end
    text, path = "".join([*parts, text[kept:]]), run[0].path
    # Arguments that were cut as a whole must still be an object.
    if path == LEGACY_ARGUMENTS:
        return to_json({"clipped": text})
    whole = len(path) == 3 and (path[0] == "tool_calls" or path[2] == "input")
    return {"clipped": text} if whole else text


def _repeat_calls(message: AIMessage) -> None:
    """Providers repeat a call's arguments in other fields, and may send those instead."""
    if isinstance(message.content, list):
        args = {call["id"]: call["args"] for call in calls_of(message)}
        message.content = [_with_arguments(block, args) for block in message.content]
    raw = ("tool_calls", "function_call")
    message.additional_kwargs = {k: v for k, v in message.additional_kwargs.items() if k not in raw}
    if hasattr(message, "tool_call_chunks"):
        message.tool_call_chunks = []


def _with_arguments(block: Any, args: Mapping[Any, Any]) -> Any:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind == "non_standard" and "value" in block:
        return block | {"value": _with_arguments(block["value"], args)}
    if kind not in CALLS or (new := args.get(block.get("call_id") or block.get("id"))) is None:
        return block
    forms = {"args": new, "arguments": as_text(new), "partial_json": as_text(new)}
    if isinstance(new, dict):
        # A custom tool takes one string, which LangChain keeps as the call's only argument.
        forms["input"] = next(iter(new.values()), "") if kind == "custom_tool_call" else new
    return block | {name: form for name, form in forms.items() if name in block}
