"""Read conversations from files, as people save them."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.reporting.dialects import joined, looks_like_message, messages_in

MAX_BYTES = 200 * 2**20
"""The largest file, once it is decompressed."""

MAX_DEPTH = 64

_GZIP = b"\x1f\x8b"
_LISTS = ("messages", "input", "conversation", "conversations", "history", "chat_history")
_ENVELOPES = ("values", "channel_values", "request", "body")
_NAMES = ("id", "name", "title", "thread_id")
# Joining files with `cat` leaves their byte-order marks between the values.
_VALUE_START = re.compile(r"[^\s\ufeff]")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


@dataclass(frozen=True)
class Transcript:
    """One recorded conversation, and the tools that were bound in it."""

    name: str
    messages: Sequence[BaseMessage]
    tools: Sequence[Any] = ()


class TranscriptError(ValueError):
    """A transcript cannot be read. The message gives the file, the line and the cause."""


def read_transcripts(path: str | os.PathLike[str]) -> list[Transcript]:
    """The conversations in a JSON or JSON Lines file, gzipped or not. `-` is standard input."""
    name = "<stdin>" if path == "-" else os.fspath(path)
    values = [*_values(_text(path, name), name)]
    if not values:
        raise TranscriptError(f"{name}: line 1: it is empty")
    found = [*_conversations(values, name)]
    label = os.path.basename(name)
    return [
        replace(one, name=one.name or (label if len(found) == 1 else f"{label} #{number}"))
        for number, one in enumerate(found, 1)
    ]


def transcripts_in(value: Any) -> list[Transcript]:
    """The conversations in a list of messages, a graph's state, or a list of either."""
    found = enumerate(_conversations([("the transcript", value)], "replay"), 1)
    return [replace(one, name=one.name or f"conversation {number}") for number, one in found]


def _text(path: str | os.PathLike[str], name: str) -> str:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if data.startswith(_GZIP) and len(data) <= MAX_BYTES:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TranscriptError(f"{name}: its gzip data is damaged ({error})") from None
    except OSError as error:
        raise TranscriptError(f"{name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise TranscriptError(f"{name}: it holds more than {MAX_BYTES // 2**20} MiB; split it")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TranscriptError(f"{name}: line {line}: it is not UTF-8; save it as UTF-8") from None


def _values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value in a text, and where it starts. JSON is JSON Lines with one long line."""
    decode = json.JSONDecoder(strict=False).raw_decode
    line, start, end = 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            cause += f", near {text[max(error.pos - 12, start) : error.pos + 12]!r}"
            began = f", in the value that starts on line {line}" if line != error.lineno else ""
            raise TranscriptError(
                f"{name}: line {error.lineno}: not JSON: {cause}{began}"
            ) from None
        except (RecursionError, ValueError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else "a number is too long"
            raise TranscriptError(f"{name}: line {line}: {cause}") from None
        if _too_deep(value):
            raise TranscriptError(f"{name}: line {line}: {_TOO_DEEP}")
        yield f"line {line}", value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [item for nest in nests for item in nest]):
            return False
    return True


def _conversations(values: Sequence[tuple[str, Any]], name: str) -> Iterator[Transcript]:
    """Values that are messages make one conversation. Any others hold conversations."""
    if _is_message(values[0][1]):
        yield Transcript("", _messages(values, name))
        return
    for place, value in values:
        fields, items = _opened(value)
        if not items:
            cause = "it has no messages" if items is not None else _not_a_conversation(value)
            raise TranscriptError(f"{name}: {place}: {cause}")
        nested = _opened(items[0])[1] is not None and not _is_message(items[0])
        kind = "conversation" if nested else "message"
        places = [(f"{place}, {kind} {number}", item) for number, item in enumerate(items, 1)]
        if nested:
            yield from _conversations(places, name)
            continue
        if system := fields.get("system") or fields.get("instructions"):
            places.insert(0, (f"{place}, system", {"role": "system", "content": system}))
        tools = fields.get("tools") or fields.get("functions") or []
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise TranscriptError(f'{name}: {place}: "tools" is not a list of objects')
        titles = (str(fields[key]) for key in _NAMES if isinstance(fields.get(key), str | int))
        yield Transcript(next(titles, ""), _messages(places, name), tools)


def _opened(value: Any) -> tuple[Mapping[str, Any], Sequence[Any] | None]:
    """A conversation's own fields and its list, which is `None` if it is no conversation."""
    if isinstance(value, list | tuple):
        return {}, value
    if not isinstance(value, Mapping):
        return {}, None
    for key in _LISTS:
        if isinstance(value.get(key), list):
            return value, value[key]
    inner = next((value[key] for key in _ENVELOPES if isinstance(value.get(key), Mapping)), None)
    fields, items = _opened(inner)
    return {**value, **fields}, items


def _is_message(value: Any) -> bool:
    if isinstance(value, Mapping) and "role" not in value and _opened(value)[1] is not None:
        return False
    return isinstance(value, BaseMessage) or looks_like_message(value)


def _not_a_conversation(value: Any) -> str:
    if _is_message(value):
        return "it is a single message, among whole conversations"
    return 'it is not a message, a list of messages, or an object with a list of "messages"'


def _messages(items: Iterable[tuple[str, Any]], name: str) -> list[BaseMessage]:
    messages: list[BaseMessage] = []
    for place, item in items:
        try:
            messages += messages_in(item)
        except ValueError as error:
            raise TranscriptError(f"{name}: {place}: {error}") from None
    return [*joined(messages)]
