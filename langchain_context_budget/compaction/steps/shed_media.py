"""Shed the oldest media when a request passes a limit on bytes or on images."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from langchain_context_budget.compaction.draft import Draft, Shed, Targets
from langchain_context_budget.messages.attachments import is_media
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import Path

_LOW_WATER = 0.5

Placed = tuple[int, Path, int]


def shed_media(draft: Draft, targets: Targets) -> Shed | None:
    """Go down to half the limit, but take what the model has not seen only if it must go."""
    if draft.room.bulk(draft.estimate) <= 1:
        return None
    media = media_in(draft, range(len(draft.messages)))
    seen = sum(at < draft.outline.unseen for at, _, _ in media)

    def under(count: int) -> bool:
        bulk = draft.room.bulk(without_media(draft, media[:count]).draft.estimate)
        return bulk <= (_LOW_WATER if count < seen else 1)

    count = bisect_left(range(len(media)), True, key=under)
    return without_media(draft, media[:count]) if count else None


def media_in(draft: Draft, positions: Iterable[int]) -> list[Placed]:
    """The media blocks of these messages, oldest first, but for those of protected ones."""
    return [
        (at, path, place)
        for at in positions
        if at not in draft.outline.protected
        for path, place in _blocks(draft.messages[at].content, ["content"])
    ]


def without_media(draft: Draft, media: Sequence[Placed]) -> Shed:
    """Put a marker in the place of each."""
    splices = defaultdict(list)
    for at, path, place in media:
        marker = f"[Media shed, ref={ref_of(draft.original(at))}]"
        splices[at].append(Splice(path, place, place + 1, marker))
    return Shed.by(draft, splices)


def _blocks(content: Any, path: Path) -> Iterator[tuple[Path, int]]:
    for place, block in enumerate(content if isinstance(content, list) else ()):
        if is_media(block):
            yield path, place
        elif isinstance(block, dict) and block.get("type") == "tool_result":
            yield from _blocks(block.get("content"), [*path, place, "content"])
