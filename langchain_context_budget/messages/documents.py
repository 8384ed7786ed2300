"""Mark retrieved documents, and find them again in a message."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html import escape, unescape
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.attachments import is_media
from langchain_context_budget.messages.blocks import DOCUMENTS
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.messages.marks import REF_LENGTH
from langchain_context_budget.messages.text import Path, content_text, strings_in

_OPENING = '<document ref="'
_TAG = re.compile(rf'<(/?)document ref="([0-9a-f]{{{REF_LENGTH}}})"((?: \w+="[^"<>]*")*)>')
_NAMES = ("id", "source", "title")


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
    """

    path: Path
    start: int
    end: int
    text: str
    names: list[str]

    @property
    def ref(self) -> str:
        """What `recall` knows it by."""
        return _ref(self.text)


def may_hold_documents(message: BaseMessage) -> bool:
    """A quick test, which most messages fail."""
    content = message.content
    plain = isinstance(content, str) and vars(message).get("artifact") is None
    return not plain or _OPENING in content


def documents_in(message: BaseMessage) -> list[Found]:
    """The documents of one message, in order. An assistant's quotations of them do not count."""
    if message.type in ("ai", "AIMessageChunk") or not may_hold_documents(message):
        return []
    return [*_blocks(message.content, ["content"])] or [*_marked(message)] or [*_retrieved(message)]


def words_around(message: BaseMessage) -> str:
    """What a message says apart from its documents."""
    text = content_text(message.content)
    if not (found := documents_in(message)):
        return text
    parts, start = [], 0
    for document in found:
        if (at := text.find(document.text, start)) >= 0:
            parts.append(text[start:at])
            start = at + len(document.text)
    return _TAG.sub("", "".join([*parts, text[start:]])).strip()


def _ref(text: str) -> str:
    return hash_of(text)[:REF_LENGTH]


def _names(fields: dict[str, Any]) -> dict[str, str]:
    return {name: str(fields[name]) for name in _NAMES if isinstance(fields.get(name), str | int)}


def _tagged(doc: Document) -> str:
    # The closing tag repeats a hash of the text, so the text cannot close the document early.
    ref = _ref(doc.page_content)
    names = _names({"id": doc.id, **doc.metadata})
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in names.items())
    return f'{_OPENING}{ref}"{attributes}>\n{doc.page_content}\n</document ref="{ref}">'


def _marked(message: BaseMessage) -> Iterator[Found]:
    for path, text in strings_in(message.content, ["content"]):
        opening = None
        for tag in _TAG.finditer(text) if _OPENING in text else ():
            if not tag[1]:
                opening = opening or tag
            elif opening and tag[2] == opening[2]:
                names = [unescape(name) for name in opening[3].split('"')[1::2]]
                body = text[opening.end() + 1 : tag.start() - 1]
                yield Found(path, opening.start(), tag.end(), body, names)
                opening = None


def _blocks(content: Any, path: Path) -> Iterator[Found]:
    for at, block in enumerate(content if isinstance(content, list) else ()):
        if not isinstance(block, dict):
            continue
        if block.get("type") in DOCUMENTS and not is_media(block):
            yield Found(path, at, at + 1, content_text(block), [*_names(block).values()])
        elif block.get("type") == "tool_result":
            yield from _blocks(block.get("content"), [*path, at, "content"])


def _retrieved(message: BaseMessage) -> Iterator[Found]:
    """A retriever tool's result is its documents joined, with the originals as the artifact."""
    artifact, text, start = vars(message).get("artifact"), message.content, 0
    if not isinstance(artifact, list | tuple) or not isinstance(text, str):
        return
    for doc in artifact:
        fields = vars(doc) if isinstance(doc, Document) else doc  # A checkpoint leaves a dict.
        body = fields.get("page_content") if isinstance(fields, dict) else None
        if isinstance(body, str) and body and (at := text.find(body, start)) >= 0:
            start = at + len(body)
            names = _names({"id": fields.get("id"), **(fields.get("metadata") or {})})
            yield Found(["content"], at, start, body, [*names.values()])
