"""Mark retrieved documents, and find them again in a message."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html import escape, unescape
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.attachments import is_media
from langchain_context_budget.messages.blocks import DOCUMENTS, placed_blocks
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.messages.marks import REF_LENGTH, marks_of
from langchain_context_budget.messages.splices import Splice, spliced
from langchain_context_budget.messages.text import Path, content_text, strings_in

_OPENING = '<document ref="'
_TAG = re.compile(rf'<(/?)document ref="([0-9a-f]{{{REF_LENGTH}}})"((?: \w+="[^"<>]*")*)>')
_NAMES = ("id", "source", "title")
_LONGEST_GAP = 2_000
_MOST_MISSES = 16
"""Each false lead may cost a pass over the text, so only this many are followed."""


def documents(docs: Iterable[Document | str]) -> str:
    """Retrieved documents as text in which each can be shed on its own.

    Put the result wherever text goes: a prompt variable, a message or a tool's result.
    """
    if isinstance(docs, Document | str):
        docs = [docs]
    return "\n".join(_tagged(Document(doc) if isinstance(doc, str) else doc) for doc in docs)


@dataclass(frozen=True)
class Found:
    """A document in a message: `start` to `end` of the string or list of blocks at `path`.

    Attributes:
        names: What it could be cited as: its id, source or title.
        block: The content block, if the document is one.
    """

    path: Path
    start: int
    end: int
    text: str
    names: list[str]
    block: dict[str, Any] | None = None

    @property
    def ref(self) -> str:
        """What `recall` knows it by."""
        return _ref(self.text)


def may_hold_documents(message: BaseMessage) -> bool:
    """Whether a message is worth searching for documents. It is quick, and mostly says no."""
    content = message.content
    plain = isinstance(content, str) and vars(message).get("artifact") is None
    return not plain or _OPENING in content


def documents_in(message: BaseMessage) -> list[Found]:
    """The documents of one message, in order. An assistant's quotations of them do not count."""
    if message.type in ("ai", "AIMessageChunk") or not may_hold_documents(message):
        return []
    blocks = [*_blocks(message)]
    found = [*blocks, *_marked(message, {(*block.path, block.start) for block in blocks})]
    return sorted(found, key=lambda one: [*one.path, one.start]) or [*_retrieved(message)]


def words_around(message: BaseMessage) -> str:
    """What a message says apart from its documents."""
    if not (found := documents_in(message)):
        return content_text(message.content)
    removals = [Splice(one.path, one.start, one.end, "") for one in reversed(found)]
    return content_text(spliced(message, removals).content).strip()


def _ref(text: str) -> str:
    return hash_of(text)[:REF_LENGTH]


def _names(fields: dict[str, Any]) -> dict[str, str]:
    return {name: str(fields[name]) for name in _NAMES if isinstance(fields.get(name), str | int)}


def _tagged(doc: Document) -> str:
    # Both tags hold a hash of the text, so the text cannot close the document early.
    ref = _ref(doc.page_content)
    names = _names({"id": doc.id, **doc.metadata})
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in names.items())
    return f'{_OPENING}{ref}"{attributes}>\n{doc.page_content}\n</document ref="{ref}">'


def _marked(message: BaseMessage, blocks: set[tuple[str | int, ...]]) -> Iterator[Found]:
    """The documents that `documents()` wrote, outside the blocks that are documents themselves."""
    for path, text in strings_in(message.content, ["content"]):
        if _OPENING in text and blocks.isdisjoint(tuple(path[:n]) for n in range(len(path))):
            yield from _between_tags(text, path, marks_of(message).get("ref"))


def _between_tags(text: str, path: Path, edited_ref: str | None) -> Iterator[Found]:
    """Tags count only if they hold the hash of what is between them, or if we clipped that."""
    tags = [*_TAG.finditer(text)]
    closings = defaultdict(list)
    for at, tag in enumerate(tags):
        if tag[1]:
            closings[tag[2]].append(at)
    end = misses = 0
    for at, opening in enumerate(tags):
        later = closings[opening[2]]
        if opening[1] or opening.start() < end or not later or later[-1] < at:
            continue
        closing = tags[later[bisect(later, at)]]
        nested = closing is not tags[at + 1]
        if nested and misses >= _MOST_MISSES:
            continue
        body = text[opening.end() + 1 : closing.start() - 1]
        if _ref(body) == opening[2] or (edited_ref and f"clipped, ref={edited_ref}]" in body):
            end = closing.end()
            names = [unescape(name) for name in opening[3].split('"')[1::2]]
            yield Found(path, opening.start(), end, body, names)
        else:
            misses += nested


def _blocks(message: BaseMessage) -> Iterator[Found]:
    for path, at, block in placed_blocks(message.content, ["content"]):
        if block.get("type") in DOCUMENTS and not is_media(block):
            yield Found(path, at, at + 1, content_text(block), [*_names(block).values()], block)


def _retrieved(message: BaseMessage) -> Iterator[Found]:
    """The documents of a retriever tool's result, which has the originals as its artifact."""
    artifact, text, start = vars(message).get("artifact"), message.content, 0
    if not isinstance(artifact, list | tuple) or not isinstance(text, str):
        return
    misses = 0
    for doc in artifact:
        fields = vars(doc) if isinstance(doc, Document) else doc  # A checkpoint leaves a dict.
        body = fields.get("page_content") if isinstance(fields, dict) else None
        if not body or not isinstance(body, str):
            continue
        reach = len(text) if misses < _MOST_MISSES else start + 2 * len(body) + _LONGEST_GAP
        if (at := text.find(body, start, reach)) < 0:
            misses += 1
            continue
        start = at + len(body)
        names = _names({"id": fields.get("id"), **(fields.get("metadata") or {})})
        yield Found(["content"], at, start, body, [*names.values()])
