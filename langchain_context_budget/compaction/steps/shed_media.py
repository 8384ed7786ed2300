"""Shed the oldest media when a request passes a limit on bytes, images, pages or files."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.draft import Draft, Shed, Targets
from langchain_context_budget.messages.attachments import Attachment, attachment_in, is_screenshot
from langchain_context_budget.messages.blocks import Path, blocks_of, placed_blocks
from langchain_context_budget.messages.splices import Splice

_LOW_WATER = 0.5
_NO_SCREENSHOT = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAHAAAAAQAQAAAADmb8a8AAAAhElEQVR42mP8z4AMmBhI4f5kYGBgYGj4x8DAwMDwj+l/"
    "A4r09489FQ+P80s8lnGX3viQieWvvn2riPpV7ov5F/7+YWJs/FvJ8cWBgUGBgWkTAwszA/Px76wMDAwfdjLwMzD9+M9w"
    "oOEFAwPDBwaG/wxMjM2MBxteMOozGjAaNrMwUuBmAG2uJzZ1HuzRAAAAAElFTkSuQmCC"
)
"""A small image of the words "Screenshot removed", for where a provider takes no text."""


@dataclass(frozen=True)
class Media:
    """A file in the message at position `at`, and the splice that takes it out."""

    at: int
    attachment: Attachment
    removal: Splice


def shed_media(draft: Draft, targets: Targets) -> Shed | None:
    """Shed the oldest files of the kinds that a limit counts, down to half of that limit.

    What the model has not seen goes only if the request cannot leave with it.
    """
    if _bulk(draft) <= 1:
        return None
    media = media_in(draft, range(len(draft.messages)))
    gone = _protected_in_the_way(draft, media)
    shed = without_media(draft, gone)
    while _bulk(shed.draft) > 1 and (more := _over_the_limit(draft, gone, media)):
        gone, media = [*gone, *more], _but(media, more)
        shed = without_media(draft, gone)
    return shed if gone else None


def media_in(draft: Draft, positions: Iterable[int]) -> list[Media]:
    """The files in these messages that may be shed, oldest first."""
    kept = draft.outline.protected | draft.outline.ours
    return [one for at in positions if at not in kept for one in _media_at(draft, at)]


def without_media(draft: Draft, media: Sequence[Media]) -> Shed:
    """Put a marker that names it in the place of each file."""
    splices = defaultdict(list)
    for one in media:
        splices[one.at].append(one.removal)
    return Shed.by(draft, splices)


def _media_at(draft: Draft, at: int) -> list[Media]:
    message = draft.messages[at]
    return [Media(at, *found) for found in (*_screenshots(message), *_files(message))]


def _protected_in_the_way(draft: Draft, others: Sequence[Media]) -> list[Media]:
    """The files of earlier protected messages, if no request could leave with them.

    Those of a message that was refused go first. Those that the model has seen are not given up
    for a new message's, which is refused instead.
    """
    outline, gone = draft.outline, list[Media]()
    newest = outline.newest or 0
    earlier = sorted(at for at in outline.protected if at < newest)
    refused = [at for at in earlier if at >= outline.unseen]
    brings_more = newest >= outline.unseen and _media_at(draft, newest)
    seen = [] if brings_more else [at for at in earlier if at < outline.unseen]
    for files in filter(None, (_media_at(draft, at) for at in (*refused, *seen))):
        if _bulk(without_media(draft, [*gone, *others]).draft) <= 1:
            break
        gone += files
    return gone


def _bulk(draft: Draft) -> float:
    return draft.room.bulk(draft.estimate)


def _but(media: Sequence[Media], others: Sequence[Media]) -> list[Media]:
    ids = {*map(id, others)}
    return [one for one in media if id(one) not in ids]


def _over_the_limit(draft: Draft, gone: Sequence[Media], media: Sequence[Media]) -> list[Media]:
    """The files to shed, besides those gone, for the limit that is passed by most."""

    def bulk_without(more: Iterable[Media]) -> float:
        return _bulk(without_media(draft, [*gone, *more]).draft)

    now = bulk_without([])
    kinds = {
        kind
        for kind in {one.attachment.kind for one in media}
        if bulk_without(one for one in media if one.attachment.kind == kind) < now
    }
    counted = [one for one in media if one.attachment.kind in kinds] or [*media]
    least = bulk_without(counted)  # What these files cannot lower, such as another limit.
    seen = sum(one.at < draft.outline.unseen for one in counted)

    def enough(count: int) -> bool:
        return bulk_without(counted[:count]) <= max(_LOW_WATER if count < seen else 1, least)

    return counted[: bisect_left(range(len(counted)), True, key=enough)]


def _files(message: BaseMessage) -> Iterator[tuple[Attachment, Splice]]:
    # OpenAI refuses a reasoning item without the item that it led to, such as a generated image.
    reasoned = any(str(block.get("id")).startswith("rs_") for block in blocks_of(message))
    if is_screenshot(message) or reasoned:
        return
    for path, at, block in placed_blocks(message.content, ["content"]):
        if attachment := attachment_in(block):
            yield attachment, Splice(path, at, at + 1, f"[Media shed: {attachment.label}]")


def _screenshots(message: BaseMessage) -> Iterator[tuple[Attachment, Splice]]:
    """The images that answer OpenAI's computer tool, in each form that its client takes."""
    urls: list[tuple[Path, object]] = []
    if is_screenshot(message):
        urls.append((["content"], message.content))
    for path, at, block in placed_blocks(message.content, ["content"]):
        inner = block.get("value")
        if isinstance(inner, dict) and inner.get("type") == "computer_call_output":
            url = inner.get("output", {}).get("image_url")
            urls.append(([*path, at, "value", "output", "image_url"], url))
        elif is_screenshot(message):
            urls.append(([*path, at, "image_url"], block.get("image_url")))
    for path, url in urls:
        if isinstance(url, str) and url != _NO_SCREENSHOT:
            yield Attachment("image", "", ""), Splice(path, 0, len(url), _NO_SCREENSHOT)
