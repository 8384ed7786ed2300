"""Price a file from the data at hand: its pixels, its pages or its seconds.

No URL is fetched and no path is opened: what cannot be read is priced as a usual item of its kind.
"""

import io
import math
from typing import Any

lazy from PIL import Image
lazy from pypdf import PdfReader
lazy from tinytag import TinyTag

from langchain_context_budget.messages.attachments import Attachment
from langchain_context_budget.metering.families import Family

_UNKNOWN_IMAGE = (2048, 1536)
_SCANNED_PAGE = 765
_UNKNOWN_PAGES = 5
_UNKNOWN_SECONDS = 60
_PAGES_READ = 8
_VIDEO_TOKENS_A_SECOND = 300


def media_cost(attachment: Attachment, family: Family) -> tuple[int, str, int]:
    """The tokens that a file costs as media, any text in it that is charged too, and its pages."""
    data = attachment.decoded()
    match attachment.kind:
        case "image":
            return family.image(*_dimensions(data), attachment.detail), "", 0
        case "pdf":
            pages, text, scanned = _read_pdf(data, with_text=family.reads_pdf_text)
            return pages * max(family.page, scanned * _SCANNED_PAGE), text, pages
        case "audio":
            return math.ceil(_seconds(data) * family.audio_second), "", 0
        case "video":
            return math.ceil(_seconds(data) * _VIDEO_TOKENS_A_SECOND), "", 0
        case "text":
            return 0, data.decode("utf-8", "replace") or str(attachment.data), 0


# Each reader raises errors of its own on a damaged file, which is the provider's to refuse.
def _dimensions(data: bytes) -> tuple[int, int]:
    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP", "BMP")) as image:
            return image.size
    except Exception:
        return _UNKNOWN_IMAGE


def _seconds(data: bytes) -> float:
    try:
        tag = TinyTag.get(file_obj=io.BytesIO(data), tags=False)
    except Exception:
        return _UNKNOWN_SECONDS
    # A recording that was streamed claims the greatest length that its header can hold.
    room = len(data) * 8 / (tag.bitrate * 1_000) if tag.bitrate else math.inf
    return min(tag.duration or _UNKNOWN_SECONDS, room)


def _read_pdf(data: bytes, *, with_text: bool) -> tuple[int, str, bool]:
    """The number of pages; and, judging by a few, their text and whether they are scans."""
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
