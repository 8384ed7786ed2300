"""Recognize media in any provider's dialect, and read its size from the data at hand.

No URL is fetched and no path is opened: what cannot be read is priced as a usual item of its kind.
"""

from __future__ import annotations

import base64
import io
import math
import mimetypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from langchain_context_budget.metering.families import Family

Kind = Literal["image", "audio", "video", "pdf", "text"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file", "document", "document_url", "media"), "pdf"),
    **dict.fromkeys(("inline_data", "inlineData", "file_data", "fileData"), "pdf"),
    "image_generation_call": "image",
    "text-plain": "text",
}
_INNER = (*_KINDS, "source")
_DATA = ("base64", "data", "bytes", "file_data", "image_url", "url", "result", *_KINDS)
_REFERENCES = ("id", "file_id", "file_uri", "fileUri", "s3Location", "url")
_MIME = ("mime_type", "mimeType", "media_type")
_TEXT_TYPES = ("text/", "json", "xml", "yaml", "javascript")
_TEXT_FORMATS = ("txt", "md", "csv", "html")

_UNKNOWN_IMAGE = (2048, 1536)
_SCANNED_PAGE = 765
_UNKNOWN_PAGES = 5
_UNKNOWN_SECONDS = 60
_PAGES_READ = 8
_VIDEO_TOKENS_A_SECOND = 300


@dataclass(frozen=True)
class Attachment:
    """A file in a content block. `data` is base64 or bytes, and empty for a URL or an id."""

    kind: Kind
    data: str | bytes
    detail: str

    def decoded(self) -> bytes:
        """The file's bytes; none if the base64 is broken."""
        if isinstance(self.data, bytes):
            return self.data
        try:
            return base64.b64decode(self.data + "==", altchars=b"-_")
        except ValueError:
            return b""

    @property
    def size(self) -> int:
        """Bytes on the wire."""
        return len(self.data) * 4 // 3 if isinstance(self.data, bytes) else len(self.data)


def is_media(block: object) -> bool:
    """Whether a content block is an image, audio, video or PDF. Text documents are not."""
    attachment = attachment_in(block)
    return attachment is not None and attachment.kind != "text"


def attachment_in(block: object) -> Attachment | None:
    """The file that a content block carries, unless it is spelt out as plain text."""
    if not isinstance(block, Mapping):
        return None
    name = block.get("type") or next((k for k in _KINDS if isinstance(block.get(k), Mapping)), None)
    if name == "non_standard":
        return attachment_in(block.get("value"))
    if not isinstance(name, str) or name not in _KINDS:
        return None
    # The dialects differ mostly in how deep they nest the same few fields.
    fields = dict(block)
    for key in _INNER:
        if isinstance(inner := fields.get(key), Mapping):
            fields |= inner
    if fields.get("source_type", fields.get("type")) in ("text", "content"):
        return None
    data = next((fields[key] for key in _DATA if isinstance(fields.get(key), str | bytes)), "")
    if not data and fields.keys().isdisjoint(_REFERENCES):
        return None  # A tool's own record that happens to say "file" or "image".
    mime = next((str(fields[key]) for key in _MIME if fields.get(key)), "")
    if isinstance(data, str) and data.startswith("data:"):
        mime, _, data = data[5:].partition(",")
    elif isinstance(data, str) and ":" in data[:10]:
        mime, data = mime or mimetypes.types_map.get(data[data.rfind(".") :], ""), ""
    kind = _KINDS[name]
    if kind == "pdf":
        kind = "text" if fields.get("format") in _TEXT_FORMATS else _kind_of(mime)
    if not data and (kind == "text" or "text" in fields or "content" in fields):
        return None
    extras = fields.get("extras")
    detail = fields.get("detail") or (extras.get("detail") if isinstance(extras, Mapping) else "")
    return Attachment(kind, data, str(detail))


def media_cost(attachment: Attachment, family: Family) -> tuple[int, str]:
    """The tokens that a file costs as media, and any text in it that is charged as well."""
    data = attachment.decoded()
    match attachment.kind:
        case "image":
            return family.image(*_dimensions(data), attachment.detail), ""
        case "pdf":
            pages, text, scanned = _read_pdf(data, with_text=family.reads_pdf_text)
            return pages * max(family.page, scanned * _SCANNED_PAGE), text
        case "audio":
            return math.ceil(_seconds(data) * family.audio_second), ""
        case "video":
            return math.ceil(_seconds(data) * _VIDEO_TOKENS_A_SECOND), ""
        case "text":
            return 0, data.decode("utf-8", "replace") or str(attachment.data)


def _kind_of(mime: str) -> Kind:
    if any(mark in mime for mark in _TEXT_TYPES) and "officedocument" not in mime:
        return "text"
    return _KINDS.get(mime.partition("/")[0], "pdf")


# Each reader raises errors of its own on a damaged file, which is the provider's to refuse.
def _dimensions(data: bytes) -> tuple[int, int]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP", "BMP")) as image:
            return image.size
    except Exception:
        return _UNKNOWN_IMAGE


def _seconds(data: bytes) -> float:
    from tinytag import TinyTag

    try:
        tag = TinyTag.get(file_obj=io.BytesIO(data), tags=False)
    except Exception:
        return _UNKNOWN_SECONDS
    # A recording that was streamed claims the greatest length that its header can hold.
    room = len(data) * 8 / (tag.bitrate * 1_000) if tag.bitrate else math.inf
    return min(tag.duration or _UNKNOWN_SECONDS, room)


def _read_pdf(data: bytes, *, with_text: bool) -> tuple[int, str, bool]:
    """The number of pages; and, judging by a few, their text and whether they are scans."""
    from pypdf import PdfReader

    if b"%PDF" not in data[:1024]:
        return _UNKNOWN_PAGES, "", with_text
    try:
        pages: Any = PdfReader(io.BytesIO(data)).pages
        step = math.ceil(len(pages) / _PAGES_READ)
        read = range(0, len(pages) if with_text else 0, step)
        text = "".join(pages[at].extract_text() * min(step, len(pages) - at) for at in read)
        return len(pages), text, not text.strip() and any(len(pages[at].images) for at in read)
    except Exception:
        return _UNKNOWN_PAGES, "", with_text
