"""Find the JSON files of a folder or an archive, and decode the values in each."""

import gzip
import io
import json
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO
lazy from compression import zstd  # Python can be built without it.

from langchain_context_budget.reporting.readers.saved import (
    DECODER,
    MAX_DEPTH,
    NoConversationError,
    Saved,
    TranscriptError,
    too_deep,
)

MAX_BYTES = 512 * 2**20
"""The largest file once it is decompressed, and the most that is read from one archive."""

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_JSON_NAME = re.compile(r"(?i)\.(?:json|jsonl|ndjson|traj)(?:\.gz|\.zst)?$")
# Claude Code keeps its tools' long outputs beside its logs.
_PASSED_OVER = re.compile(r"(?:^|/)(?:\.[^./]|tool-results/)")
_CHATGPT_CONVERSATIONS = re.compile(r"(?:^|/)conversations(?:-\d+)?\.json$")
# Joining files with `cat` leaves their byte-order marks between the values.
_VALUE_START = re.compile(r"[^\s\ufeff]")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


@dataclass(frozen=True)
class JsonFile:
    """A file of JSON or JSON Lines. Errors give its `path`, and reports its shorter `label`."""

    path: str
    label: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]

    def values(self) -> list[Saved]:
        """Each JSON value in the file, of which there is at least one."""
        if values := [*_values(self._text())]:
            return values
        raise NoConversationError("line 1: it is empty")

    def _text(self) -> str:
        try:
            with self.open() as file:
                data = file.read(MAX_BYTES + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise TranscriptError(f"its zip data is damaged ({error})") from None
        except OSError as error:
            raise TranscriptError(error.strerror or error) from None
        except RuntimeError as error:  # How `zipfile` refuses a password or a rare compression.
            raise TranscriptError(error) from None
        if len(data) > MAX_BYTES or len(data := _decompressed(data)) > MAX_BYTES:
            raise TranscriptError(_too_large())
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise TranscriptError(f"line {line}: it is not UTF-8; save it as UTF-8") from None


def is_folder(path: str) -> bool:
    """Whether a path is a folder or a zip archive."""
    return path != "-" and (os.path.isdir(path) or path.lower().endswith(".zip"))


def single_file(path: str) -> JsonFile:
    """The file at a path, or standard input for `-`."""
    if path == "-":
        return JsonFile("<stdin>", "<stdin>", lambda: nullcontext(sys.stdin.buffer))
    return JsonFile(path, os.path.basename(path), partial(_binary, path))


def files_in(path: str) -> Iterator[JsonFile]:
    """The JSON files in a folder or a zip archive, at any depth, in order of name."""
    try:
        yield from _in_folder(Path(path)) if os.path.isdir(path) else _in_archive(path)
    except zipfile.BadZipFile as error:
        raise TranscriptError(f"{path}: its zip data is damaged ({error})") from None
    except OSError as error:
        raise TranscriptError(f"{error.filename or path}: {error.strerror}") from None


def _decompressed(data: bytes) -> bytes:
    if data.startswith(_GZIP):
        try:
            return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise TranscriptError(f"its gzip data is damaged ({error})") from None
    if data.startswith(_ZSTD):
        try:
            return zstd.ZstdFile(io.BytesIO(data)).read(MAX_BYTES + 1)
        except (zstd.ZstdError, EOFError) as error:
            raise TranscriptError(f"its zstd data is damaged ({error})") from None
    return data


def _binary(path: str | Path) -> IO[bytes]:
    return open(path, "rb")


def _in_folder(root: Path) -> Iterator[JsonFile]:
    def refuse(error: OSError) -> None:
        raise error

    paths = (folder / name for folder, _, names in root.walk(on_error=refuse) for name in names)
    for name in _chosen(path.relative_to(root).as_posix() for path in paths if path.is_file()):
        yield JsonFile(str(root / name), name, partial(_binary, root / name))


def _in_archive(path: str) -> Iterator[JsonFile]:
    with zipfile.ZipFile(path) as archive:
        names = _chosen(archive.namelist())
        if sum(archive.getinfo(name).file_size for name in names) > MAX_BYTES:
            raise TranscriptError(f"{path}: {_too_large()}")
        for name in names:
            yield JsonFile(f"{path}/{name}", name, partial(archive.open, name))


def _chosen(names: Iterable[str]) -> list[str]:
    """The names to read. The rest of a ChatGPT export is account data and uploaded files."""
    shown = sorted(name for name in names if not _PASSED_OVER.search(name))
    pages = {_folder(name) for name in shown if os.path.basename(name) == "chat.html"}
    exports = tuple(pages & {*map(_folder, filter(_CHATGPT_CONVERSATIONS.search, shown))})
    return [
        name
        for name in shown
        if (_CHATGPT_CONVERSATIONS if name.startswith(exports) else _JSON_NAME).search(name)
    ]


def _folder(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _too_large() -> str:
    return f"it holds more than {MAX_BYTES // 2**20} MiB; split it"


def _values(text: str) -> Iterator[Saved]:
    """Each JSON value in a text, and where it starts. JSON is JSON Lines with one long line."""
    line, start, end = 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            cause += f", near {text[max(error.pos - 12, start) : error.pos + 12]!r}"
            began = f", in the value that starts on line {line}" if line != error.lineno else ""
            raise TranscriptError(f"line {error.lineno}: not JSON: {cause}{began}") from None
        except (RecursionError, ValueError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else "a number is too long"
            raise TranscriptError(f"line {line}: {cause}") from None
        if too_deep(value):
            raise TranscriptError(f"line {line}: {_TOO_DEEP}")
        yield Saved(f"line {line}", value)
