"""What recall searches: a conversation's messages, documents and notes, as text under a speaker."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.documents import documents_in, words_around
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.results import results_in
from langchain_context_budget.messages.text import (
    call_text,
    calls_of,
    one_line,
    short_call_text,
    text_of,
)
from langchain_context_budget.messages.turns import role_of, speaker_of
lazy from langchain_context_budget.messages.outcomes import is_persons_answer, outcome_of
lazy from langchain_context_budget.messages.wording import CHANGE, date_stamp

NOTE = "note"
RECALL = "recall"

_SCANNED = 1_000
_HEADING = re.compile(r"#+ (.{1,80})|\*\*(.{1,80}?):?\*\*:?|(?![-*•] )(.{1,80})[:：]")


class CallText(NamedTuple):
    """A tool call, which is characters `start` to `end` of its message's text."""

    id: str | None
    name: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Source:
    """One text that can be recalled.

    Attributes:
        ref: Its name. Equal texts have equal refs.
        speaker: Who it is credited to.
        call: For a tool's result, the call that it answers.
        origin: The ref of the message that it comes from, unless it is a note.
        call_id: For a tool's result, that call's id.
        outcome: For a tool's own result, how the call ended, if it says.
        calls: The tool calls in it.
        date: The date that its message opens with, if any.
        corrects: It is the user's, and seems to change something that they had said.
    """

    ref: str
    speaker: str
    text: str
    call: str = ""
    origin: str = ""
    call_id: str | None = None
    outcome: str = ""
    calls: tuple[CallText, ...] = ()
    date: str = ""
    corrects: bool = False


def sources_in(
    ref: str, message: BaseMessage, call: Mapping[str, Any] | None
) -> tuple[Source, ...]:
    """The sources in one message. A document in it is one of its own, and never the user's words.

    Our own messages and the recall tool's answers have none: they would match best, and say
    nothing new.

    Args:
        ref: The message's ref.
        message: The message.
        call: The call that it answers, if it holds one tool's result.
    """
    involved = [call] if call else calls_of(message)
    if marks_of(message).get("role") or {call.get("name") for call in involved} == {RECALL}:
        return ()
    found = [] if role_of(message) == "tool" else documents_in(message)
    speaker, text = speaker_of(message), words_around(message) if found else text_of(message)
    if call:
        [result] = results_in(message)
        outcome = "" if is_persons_answer(call, result) else outcome_of(call, result)
        own = Source(ref, speaker, text, _label(call), ref, call.get("id"), outcome)
    else:
        own = Source(
            ref,
            speaker,
            text,
            origin=ref,
            calls=() if found else _call_texts(message, len(text)),
            date="" if speaker == "tool" else date_stamp(text),
            corrects=speaker == "user" and bool(CHANGE.search(text[:_SCANNED])),
        )
    documents = (
        Source(doc.ref, "document", doc.text, one_line("".join(doc.names[:1]), 60), ref)
        for doc in found
    )
    return tuple(source for source in (own, *documents) if source.text)


def sources_of(
    messages: Sequence[tuple[str, BaseMessage]],
    calls: Mapping[Any, Mapping[str, Any]] = frozendict(),
) -> Iterator[tuple[Source, ...]]:
    """The sources in each of these messages, which are given with their refs.

    Args:
        messages: The messages, in order. Some providers use a call's id again.
        calls: Calls that are not among them, by id. A stubbed result is saved before its call is.
    """
    own: dict[Any, Mapping[str, Any]] = {}
    for ref, message in messages:
        own.update((call.get("id"), call) for call in calls_of(message))
        results = results_in(message)
        answered = results[0].tool_call_id if len(results) == 1 else ""
        yield sources_in(ref, message, own.get(answered) or calls.get(answered))


def notes_in(text: str) -> list[Source]:
    """A source for each note, under the heading that it stood under, such as a date.

    An indented line stays with the one above it.
    """
    notes, heading = [], ""
    for written in re.split(r"\n(?![ \t])", text):
        line = " ".join(written.split())
        if found := _HEADING.fullmatch(line):
            heading = f"{next(filter(None, found.groups()))}: "
        elif line:
            notes.append(heading + line.removeprefix("- "))
        elif notes and notes[-1].startswith(heading):  # A blank line ends a list that has begun.
            heading = ""
    return [Source(hash_of(note), NOTE, note) for note in notes]


def _label(call: Mapping[str, Any]) -> str:
    """A call in few enough tokens to leave room for its result."""
    label = short_call_text(call, 80)
    return label if label.replace("…", "").isascii() else short_call_text(call, 32)


def _call_texts(message: BaseMessage, end: int) -> tuple[CallText, ...]:
    """Where the calls stand in a message's text, which ends with them, one to a line."""
    found = []
    for call in reversed(calls_of(message)):
        start = end - len(call_text(call))
        found.append(CallText(call.get("id"), str(call.get("name")), start, end))
        end = start - 1
    return tuple(found)
