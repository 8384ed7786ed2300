"""Run a shedding step of the user's own, and hold it to the guarantees."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.budget import SheddingStep
from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import calls_of, content_text, to_json
from langchain_context_budget.messages.turns import role_of

_FIXED = (
    "type",
    "name",
    "tool_calls",
    "invalid_tool_calls",
    "tool_call_id",
    "additional_kwargs",
    "status",
)


class _Broken(Exception):
    """What a step did that it may not."""


def name_of(step: object) -> str:
    """What records and errors call a step."""
    step = getattr(step, "func", step)  # A `partial` goes by its function's name.
    return step if isinstance(step, str) else getattr(step, "__name__", type(step).__name__)


def run_custom(draft: Draft, step: SheddingStep) -> Shed | None:
    """Give the step copies of the messages, and turn what it returns into edits and dropped turns.

    Raises:
        ValueError: If it breaks a guarantee.
    """
    outline = draft.outline
    given = [
        message.model_copy(update={"id": message.id or f"message-{at}"})
        for at, message in enumerate(draft.messages)
    ]
    locked = outline.protected | outline.ours
    copies = [
        m.model_copy(
            update={name: deepcopy(vars(m)[name]) for name in vars(m).keys() & {"content", *_FIXED}}
        )
        for m in given
    ]
    result = step(copies, frozenset(str(given[at].id) for at in locked | outline.staying))
    if result is None:
        return None
    try:
        returned = _matched(given, result)
        dropped = {*range(len(given))} - returned.keys()
        splices = {
            at: found for at, new in returned.items() if (found := [*_splices(given[at], new)])
        }
        if not locked.isdisjoint(splices) or not (locked | outline.staying).isdisjoint(dropped):
            raise _Broken("changed or left out a protected message")
        turns = ({*turn} - outline.ours for turn in outline.turns)
        if any(turn & dropped and turn - dropped for turn in turns):
            raise _Broken("left out part of a turn, and a tool call goes with all its results")
        if len(given) - 1 in dropped:
            raise _Broken("left out the newest turn")
    except _Broken as broken:
        raise ValueError(
            f"The step {name_of(step)!r} in Budget(steps=...) {broken}. Nothing was sent."
        ) from None
    # Passages that were recalled for a message go with it. A rewrite puts them in the transcript.
    going = (at for turn in outline.turns if not dropped.isdisjoint(turn) for at in turn)
    dropped = {at for at in going if draft.origins[at] is not None}
    edited = draft.edited(splices)
    view = replace(edited.view, dropped=[*edited.view.dropped, *map(draft.name, sorted(dropped))])
    return Shed(draft.under(view), sorted({*dropped, *splices})) if dropped or splices else None


def _matched(given: Sequence[BaseMessage], result: Any) -> dict[int, BaseMessage]:
    """What came back, by the position that it was given in."""
    if not isinstance(result, Sequence) or not all(isinstance(m, BaseMessage) for m in result):
        raise _Broken(f"returned {type(result).__name__}, not a list of messages or None")
    places, returned = iter(range(len(given))), {}
    for message in result:
        if (at := next((at for at in places if given[at].id == message.id), None)) is None:
            raise _Broken("added or reordered a message, or changed its id")
        returned[at] = message
    return returned


def _splices(old: BaseMessage, new: BaseMessage) -> Iterator[Splice]:
    if changed := [name for name in _FIXED if vars(old).get(name) != vars(new).get(name)]:
        raise _Broken(f"changed a message's {changed[0]}, and may change only its content")
    before, after = old.content, new.content
    if before == after:
        return
    if not content_text(after).strip() and not (role_of(new) == "assistant" and calls_of(new)):
        raise _Broken("left a message empty")
    if isinstance(before, str):
        after = _text(after)
        start = _shared(before, after)
        end = _shared(before[start:][::-1], after[start:][::-1])
        yield Splice(["content"], start, len(before) - end, after[start : len(after) - end])
    elif isinstance(after, str):
        yield Splice(["content"], 0, len(before), after)
    else:
        changes = SequenceMatcher(
            None, [*map(to_json, before)], [*map(to_json, after)]
        ).get_opcodes()
        for kind, start, end, first, last in reversed(changes):
            if kind != "equal":
                yield Splice(["content"], start, end, _text(after[first:last]))


def _shared(one: str, other: str) -> int:
    """How many characters two texts begin with in common."""
    return sum(takewhile(bool, map(eq, one, other)))


def _text(content: Any) -> str:
    blocks = content if isinstance(content, list) else [content]
    if not all(isinstance(block, str) or block.get("type") == "text" for block in blocks):
        raise _Broken("added a content block that is not text")
    return content_text(content)
