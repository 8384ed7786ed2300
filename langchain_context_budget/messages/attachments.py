"""Find the file that a content block carries, in any provider's dialect."""

import base64
import mimetypes
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.blocks import MEDIA, MediaKind

_INNER = (*MEDIA, "source")
_DATA = ("base64", "data", "bytes", "file_data", "image_url", "url", "result", *MEDIA)
_REFERENCES = ("id", "file_id", "file_uri", "fileUri", "s3Location", "url")
_MIME = ("mime_type", "mimeType", "media_type")
_NAMES = ("filename", "file_name", "display_name", "title", "name")
_LOCATIONS = ("url", "image_url", "document_url", "file_url", "file_uri", "fileUri", "file_id")
_LONGEST_NAME = 200
_TEXT_TYPES = ("text/", "json", "xml", "yaml", "javascript")
_TEXT_FORMATS = ("txt", "md", "csv", "html")


@dataclass(frozen=True)
class Attachment:
    """A file in a content block. `data` is base64 or bytes, and empty for a URL or an id."""

    kind: MediaKind
    data: str | bytes
    detail: str
    name: str = ""

    @property
    def label(self) -> str:
        """What to call it in text, as in `image chart.png`."""
        return f"{'file' if self.kind in ('pdf', 'text') else self.kind} {self.name}".strip()

    def decoded(self) -> bytes:
        """The file's bytes; none if the base64 is broken."""
        if isinstance(self.data, bytes):
            return self.data
        try:
            return base64.b64decode(self.data.replace("-", "+").replace("_", "/") + "==")
        except ValueError:
            return b""

    @property
    def size(self) -> int:
        """Bytes on the wire."""
        return len(self.data) * 4 // 3 if isinstance(self.data, bytes) else len(self.data)


def is_screenshot(message: BaseMessage) -> bool:
    """Whether a message answers OpenAI's computer tool, which takes an image and nothing else."""
    return message.additional_kwargs.get("type") == "computer_call_output"


def content_of(message: BaseMessage) -> str | list[Any]:
    """A message's content, but with a block for a screenshot that is given as a bare URL."""
    if isinstance(message.content, str) and is_screenshot(message):
        return [{"type": "input_image", "image_url": message.content}]
    return message.content


def is_media(block: object) -> bool:
    """Whether a content block is an image, audio, video or PDF. Text documents are not."""
    attachment = attachment_in(block)
    return attachment is not None and attachment.kind != "text"


def attachment_in(block: object) -> Attachment | None:
    """The file that a content block carries, unless it is spelt out as plain text."""
    if not isinstance(block, Mapping):
        return None
    name = block.get("type") or next((k for k in MEDIA if isinstance(block.get(k), Mapping)), None)
    if name == "non_standard":
        return attachment_in(block.get("value"))
    if not isinstance(name, str) or name not in MEDIA:
        return None
    if name == "text-plain" and "text" in block and "base64" not in block:
        return None  # Said early, since a message may hold thousands.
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
    kind = MEDIA[name]
    if kind == "pdf":
        kind = "text" if fields.get("format") in _TEXT_FORMATS else _kind_of(mime)
    if not data and (kind == "text" or "text" in fields or "content" in fields):
        return None
    extras = fields.get("extras")
    detail = fields.get("detail") or (extras.get("detail") if isinstance(extras, Mapping) else "")
    return Attachment(kind, data, str(detail), _name_in(fields))


def _name_in(fields: Mapping[str, Any]) -> str:
    """A file's name, or the last part of its URL. The query may hold a key, and is left out."""
    places = [
        p for p in (fields, fields.get("extras"), fields.get("metadata")) if isinstance(p, Mapping)
    ]
    names = [name for key in _NAMES for place in places if isinstance(name := place.get(key), str)]
    for key in _LOCATIONS:
        if isinstance(url := fields.get(key), str) and not url.startswith("data:"):
            names.append(unquote(re.split(r"[?#]", url, maxsplit=1)[0].rpartition("/")[2]))
    name = next((name for name in names if 0 < len(name) <= _LONGEST_NAME), "")
    return " ".join(name.split()).replace("[", "(").replace("]", ")")


def _kind_of(mime: str) -> MediaKind:
    if any(mark in mime for mark in _TEXT_TYPES) and "officedocument" not in mime:
        return "text"
    return MEDIA.get(mime.partition("/")[0], "pdf")
