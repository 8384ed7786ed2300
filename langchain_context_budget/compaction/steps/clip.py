"""The last resort: cut the middle out of the largest texts of the newest turn."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_context_budget.compaction.draft import Draft, Shed, Targets
from langchain_context_budget.compaction.steps.shed_media import media_in, without_media
from langchain_context_budget.messages.attachments import attachment_in, is_screenshot
from langchain_context_budget.messages.blocks import (
    NOT_TEXT,
    Path,
    blocks_of,
    unwrapped,
    wrapped_results,
)
from langchain_context_budget.messages.cuts import cut_after, cut_before
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.messages.splices import (
    AS_TEXT,
    LEGACY_ARGUMENTS,
    Splice,
    clipping_marker,
)
from langchain_context_budget.messages.text import as_text, content_text, strings_in

_MARKER_TOKENS = 20
_NOTE_TOKENS = 45
_LEAST_TOKENS_A_MESSAGE = 100
_LONGEST_EXCERPT = 400
"""The characters of an argument that are shown. More would look like something to send again."""

_HEAD_SHARE = 0.65
_MOST_PARTS = 40
"""A result or a call with more blocks or arguments than this is clipped as one text."""


@dataclass(frozen=True)
class _Text:
    """A text that can be clipped, in the message at position `at`.

    Attributes:
        path: Where it is, or where the list is that holds `blocks`.
        blocks: The blocks that it is made of, which become one text block if it is clipped.
    """

    at: int
    path: Path
    text: str
    cost: int
    blocks: range | None = None
    is_argument: bool = False

    @property
    def marker_cost(self) -> int:
        return _NOTE_TOKENS if self.is_argument else _MARKER_TOKENS


def clip(draft: Draft, targets: Targets) -> Shed | None:
    """Clip the longest texts to one size, so that the short ones stay whole."""
    if draft.fits or not draft.messages:
        return None
    positions = sorted(draft.outline.clippable | results_beside_words(draft))
    goal = (targets.low + targets.high) // 2  # Room for a next turn, without another compaction.
    shed = lighter = _without_excess_media(draft, positions, goal)
    texts = [text for at in positions for text in _texts(lighter.draft, at)]
    room = sum(text.cost for text in texts) - (lighter.draft.tokens - goal)
    while texts and not shed.draft.fits:
        allowance = _allowance([text.cost for text in texts], room)
        splices: dict[int, list[Splice]] = defaultdict(list)
        for text in reversed(texts):  # Joining blocks moves those that follow.
            if text.cost > max(allowance, text.marker_cost):
                splices[text.at] += _clipped(text, allowance, ref_of(draft.original(text.at)))
        shed = Shed(lighter.draft.edited(splices), sorted({*splices, *lighter.touched}))
        if allowance <= _MARKER_TOKENS:
            break
        room = room * 3 // 4
    return shed if shed.touched else None


def results_beside_words(draft: Draft) -> set[int]:
    """The messages that hold a tool's result, and are protected for the user's words beside it.

    Anthropic's format allows such a message. Only the result in it is clipped.
    """
    outline = draft.outline
    asking = outline.protected - outline.fixed - outline.ours
    return {at for at in asking if outline.roles[at] == "tool"}


def _without_excess_media(draft: Draft, positions: Sequence[int], goal: int) -> Shed:
    """Shed the oldest media, as far as clipping all the text would not reach `goal`."""
    media = [one for one in media_in(draft, positions) if one.attachment.kind != "text"]
    written = [at for at in positions if not is_screenshot(draft.messages[at])]
    words = draft.cost(written) - sum(map(draft.estimate.media, written))
    most = goal + words - len(positions) * _LEAST_TOKENS_A_MESSAGE

    def enough(count: int) -> bool:
        return without_media(draft, media[:count]).draft.tokens <= most

    return without_media(draft, media[: bisect_left(range(len(media)), True, key=enough)])


def _texts(draft: Draft, at: int) -> Iterator[_Text]:
    message, count = draft.messages[at], draft.metered.meter.count
    if is_screenshot(message):
        return
    arguments = [
        _Text(at, path, text, count(text), is_argument=True) for path, text in _arguments(draft, at)
    ]
    results = [*wrapped_results(message.content, ["content"])]
    if isinstance(message.content, str):
        alone = not arguments and not vars(message).get("tool_calls")
        cost = draft.cost([at]) if alone else count(message.content)
        yield _Text(at, ["content"], message.content, cost)
    elif results or at in draft.outline.protected:
        for path, content in results:
            yield from _result_texts(draft, at, path, content)
        for place, block in enumerate(() if at in draft.outline.protected else blocks_of(message)):
            if isinstance(text := block.get("text"), str) and block is message.content[place]:
                yield _Text(at, ["content", place, "text"], text, count(text))
    elif message.type == "tool":
        yield from _result_texts(draft, at, ["content"], message.content)
    else:
        for path, text in strings_in(message.content, ["content"]):
            yield _Text(at, path, text, count(text))
    yield from arguments


def _result_texts(draft: Draft, at: int, path: Path, content: Any) -> Iterator[_Text]:
    """The texts of a tool's result. Blocks of data, and very many blocks, are taken as text."""
    count = draft.metered.meter.count
    strings = [*strings_in(content, path)]
    blocks = content if isinstance(content, list) else []
    if max(len(strings), len(blocks)) > _MOST_PARTS and all(map(_can_be_text, blocks)):
        text = content_text(blocks)
        cost = draft.cost([at]) if path == ["content"] else count(text) + len(blocks)
        yield _Text(at, path, text, cost, range(len(blocks)))
        return
    for place, block in enumerate(blocks):
        if _can_be_text(block) and not any(strings_in(block, [])) and (text := content_text(block)):
            yield _Text(at, path, text, count(text), range(place, place + 1))
    yield from (_Text(at, inner, text, count(text)) for inner, text in strings)


def _can_be_text(block: Any) -> bool:
    attachment = attachment_in(block)
    is_file = attachment is not None and attachment.kind != "text"
    return not is_file and unwrapped(block).get("type") not in NOT_TEXT


def _arguments(draft: Draft, at: int) -> Iterator[tuple[Path, str]]:
    """The arguments of the calls that have run. Any other would run with what it was left."""
    message, newest = draft.messages[at], draft.outline.turns[-1]
    fields = vars(message)
    answered = {id for later in newest for id in _answered_by(draft, later)}
    if not (fields.get("tool_calls") or fields.get("invalid_tool_calls")):
        legacy = message.additional_kwargs.get("function_call")
        if isinstance(legacy, dict) and "arguments" in legacy and at < newest[-1]:
            yield from _values(LEGACY_ARGUMENTS, _parsed(legacy["arguments"]))
        # A history in Anthropic's own format has its calls only as blocks.
        for place, block in enumerate(blocks_of(message)):
            is_call = block.get("type") == "tool_use" and block is message.content[place]
            if is_call and (at not in newest or block.get("id") in answered):
                yield from _values(["content", place, "input"], block.get("input"))
        return
    for kind in ("tool_calls", "invalid_tool_calls"):
        for place, call in enumerate(fields[kind]):
            if at not in newest or call.get("id") in answered:
                yield from _values([kind, place, "args"], call.get("args"))


def _answered_by(draft: Draft, at: int) -> Iterator[Any]:
    yield vars(draft.messages[at]).get("tool_call_id")
    yield from (block.get("tool_use_id") for block in blocks_of(draft.messages[at]))


def _parsed(arguments: Any) -> Any:
    """JSON arguments as an object, if they can be clipped one by one."""
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(args := json.loads(arguments), dict) and len(args) <= _MOST_PARTS:
            return args
    return arguments


def _values(path: Path, args: Any) -> Iterator[tuple[Path, str]]:
    if isinstance(args, dict) and len(args) <= _MOST_PARTS:
        yield from (([*path, name], as_text(value)) for name, value in args.items())
    else:
        yield path, as_text(args)


def _allowance(costs: Sequence[int], room: int) -> int:
    """The cap on each cost at which they sum to `room`."""
    for done, cost in enumerate(sorted(costs)):
        if cost > (share := room // (len(costs) - done)):
            return max(share, 0)
        room -= cost
    return max(costs)


def _clipped(text: _Text, allowance: int, ref: str) -> list[Splice]:
    """The splices that clip a text. They go into the record, so they hold none of it."""
    path, size = text.path, len(text.text)
    characters = size * max(allowance - text.marker_cost, 0) // text.cost
    if text.is_argument:
        characters = min(characters, _LONGEST_EXCERPT)
    head = int(characters * _HEAD_SHARE)
    start, end = cut_before(text.text, head), cut_after(text.text, size - (characters - head))
    marker = clipping_marker(end - start, ref)
    if text.is_argument:
        note = f"[{marker}. This note is not the argument: never reuse it."
        return [
            Splice(path, size, size, "]"),
            Splice(path, start, end, "… It ended: …" if end < size else "…" * bool(start)),
            Splice(path, 0, 0, f"{note} It began: " if start else note),
        ]
    if not text.blocks:
        return [Splice(path, start, end, f"\n[{marker}]\n")]
    return [
        Splice([*path, AS_TEXT], text.blocks.start, text.blocks.stop, ""),
        Splice([*path, text.blocks.start, "text"], start, end, f"\n[{marker}]\n"),
    ]
