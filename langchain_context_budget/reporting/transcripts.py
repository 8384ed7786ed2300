"""Read conversations from files and folders, as people save them."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain_context_budget.reporting.plain import counted, inline
from langchain_context_budget.reporting.readers.catalog import conversations
from langchain_context_budget.reporting.readers.json_files import (
    JsonFile,
    files_in,
    is_folder,
    single_file,
)
from langchain_context_budget.reporting.readers.pairing import paired
from langchain_context_budget.reporting.readers.saved import (
    NoConversationError,
    Saved,
    Transcript,
    TranscriptError,
)

__all__ = ["Transcript", "TranscriptError", "read_transcripts", "transcripts_in"]

_MOST_NAMED = 5


def read_transcripts(path: str | os.PathLike[str]) -> list[Transcript]:
    """The conversations in a file, a folder or a zip archive. `-` is standard input.

    In a folder or an archive, files that hold no conversation are left out with a warning.

    Raises:
        TranscriptError: If any conversation cannot be read, or there is none.
    """
    name = os.fspath(path)
    if not is_folder(name):
        return _read(single_file(name))
    found, others, broken = [], [], []
    for file in files_in(name):
        try:
            found += _read(file)
        except NoConversationError as error:
            others.append(str(error))
        except TranscriptError as error:
            broken.append(str(error))
    if broken:
        raise TranscriptError(_first_few(broken))
    if not found:
        causes = _first_few(others) or "it has no .json, .jsonl, .ndjson or .traj file"
        raise TranscriptError(f"{name}: no conversation was found: {causes}")
    if others:
        left_out = f"Left out {counted(len(others), 'file')} with no conversation"
        warnings.warn(f"{left_out}: {inline(_first_few(others))}", stacklevel=2)
    return found


def transcripts_in(value: Any) -> list[Transcript]:
    """The conversations in a list of messages, a graph's state, or the JSON of a file."""
    with _errors_of("replay"):
        found = _whole([Saved("the transcript", value)])
    numbered = enumerate(found, 1)
    return [replace(one, name=one.name or f"conversation {number}") for number, one in numbered]


def _first_few(causes: Sequence[str]) -> str:
    more = len(causes) - _MOST_NAMED
    return "; ".join(causes[:_MOST_NAMED]) + (f"; and {more:,} more" if more > 0 else "")


def _read(file: JsonFile) -> list[Transcript]:
    """A file's conversations. Those with no name of their own, or the same one, are numbered."""
    with _errors_of(file.path):
        found = _whole(file.values())
    uses = Counter(one.name for one in found)
    for at, one in enumerate(found):
        numbered = uses[one.name] > 1 if one.name else len(found) > 1
        suffix = f" #{at + 1}" if numbered else ""
        found[at] = replace(one, name=(one.name or file.label) + suffix)
    return found


def _whole(values: Sequence[Saved]) -> list[Transcript]:
    """Every conversation in some values, or else an error."""
    found: list[Transcript] = []
    try:
        for one in conversations(values):
            if one.messages:
                found.append(replace(one, messages=paired(one.messages)))
    except NoConversationError as error:
        if not found:
            raise
        raise TranscriptError(error) from None
    if not found:
        raise NoConversationError(f"{values[0].place}: it has no messages")
    return found


@contextmanager
def _errors_of(name: str) -> Iterator[None]:
    try:
        yield
    except TranscriptError as error:
        raise type(error)(f"{name}: {error}") from None
