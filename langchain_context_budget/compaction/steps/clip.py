"""The last resort: cut the middle out of the largest texts of the newest turn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.draft import Draft, Shed, Targets
from langchain_context_budget.compaction.steps.shed_media import media_in, without_media
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import Path, as_text, content_text, strings_in

_MARKER_TOKENS = 20
_HEAD_SHARE = 0.65
_MOST_PARTS = 40
"""A message or a call with more blocks or arguments than this is clipped as one text."""


@dataclass(frozen=True)
class _Text:
    """A string at `path`, or the text of some `blocks` there, which it replaces once clipped."""

    at: int
    path: Path
    text: str
    cost: int
    blocks: range | None = None


def clip(draft: Draft, targets: Targets) -> Shed | None:
    """Give every text the same allowance, so that the short ones stay whole."""
    if draft.fits or not draft.messages:
        return None
    newest, positions = draft.outline.turns[-1], sorted(draft.outline.clippable)
    media = media_in(draft, positions)
    goal = (targets.low + targets.high) // 2  # Room for a next turn, without another compaction.
    excess = draft.tokens - goal
    words = draft.cost(positions) - sum(map(draft.estimate.media, positions))
    dropped = 0
    while dropped < len(media) and excess > words - len(positions) * _MARKER_TOKENS * 5:
        dropped += 1
        excess = without_media(draft, media[:dropped]).draft.tokens - goal
    lighter = without_media(draft, media[:dropped])
    texts = [text for at in positions for text in _texts(lighter.draft, at, newest)]
    room, shed = sum(text.cost for text in texts) - excess, lighter
    while texts and not shed.draft.fits:
        allowance = _allowance([text.cost for text in texts], room)
        splices: dict[int, list[Splice]] = defaultdict(list)
        for text in texts:
            if text.cost > max(allowance, _MARKER_TOKENS):
                splices[text.at] += _clipped(lighter.draft, text, allowance)
        shed = Shed(lighter.draft.edited(splices), sorted({*splices, *lighter.touched}))
        if allowance <= _MARKER_TOKENS:
            break
        room = room * 3 // 4
    return shed if shed.touched else None


def _texts(draft: Draft, at: int, newest: range) -> Iterator[_Text]:
    message, count = draft.messages[at], draft.metered.meter.count
    strings = [*strings_in(message.content, ["content"])]
    blocks = message.content if message.type == "tool" and isinstance(message.content, list) else []
    if max(len(strings), len(blocks)) > _MOST_PARTS and blocks and not draft.estimate.media(at):
        yield _Text(at, ["content"], content_text(blocks), draft.cost([at]), range(len(blocks)))
        return
    for place, block in enumerate(blocks):
        if not any(strings_in(block, [])):  # Data, such as a JSON block.
            text = content_text(block)
            yield _Text(at, ["content"], text, count(text), range(place, place + 1))
    # A call that has not run yet would run with whatever arguments it is left with.
    answered = {vars(draft.messages[later]).get("tool_call_id") for later in newest}
    calls = _arguments(message, answered if at in newest else None)
    alone = isinstance(message.content, str) and not vars(message).get("tool_calls")
    for path, text in (*strings, *calls):
        yield _Text(at, path, text, draft.cost([at]) if alone else count(text))


def _arguments(message: BaseMessage, answered: set[Any] | None) -> Iterator[tuple[Path, str]]:
    for kind in ("tool_calls", "invalid_tool_calls"):
        for place, call in enumerate(vars(message).get(kind, ())):
            args = call.get("args")
            if answered is not None and call.get("id") not in answered:
                continue
            if isinstance(args, dict) and len(args) <= _MOST_PARTS:
                yield from (([kind, place, "args", name], as_text(v)) for name, v in args.items())
            else:
                yield [kind, place, "args"], as_text(args)


def _allowance(costs: Sequence[int], room: int) -> int:
    """The cap on each cost at which they sum to `room`."""
    for done, cost in enumerate(sorted(costs)):
        if cost > (share := room // (len(costs) - done)):
            return max(share, 0)
        room -= cost
    return max(costs)


def _clipped(draft: Draft, text: _Text, allowance: int) -> list[Splice]:
    room = max(allowance - _MARKER_TOKENS, 0)
    characters = int(len(text.text) * room / text.cost)
    start = int(characters * _HEAD_SHARE)
    end = len(text.text) - (characters - start)
    marker = f"\n[{end - start:,} characters clipped, ref={ref_of(draft.original(text.at))}]\n"
    if text.blocks:
        left = text.text[:start] + marker + text.text[end:]
        return [Splice(text.path, text.blocks.start, text.blocks.stop, left)]
    return [Splice(text.path, start, end, marker)]
