"""What recall searches: a conversation's messages, documents and notes, as text under a speaker."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.documents import documents_in, words_around
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.text import (
    calls_of,
    one_line,
    short_call_text,
    text_of,
)
from langchain_context_budget.messages.turns import role_of, speaker_of

NOTE = "note"
RECALL = "recall"


@dataclass(frozen=True, slots=True)
class Source:
    """One text that can be recalled.

    Attributes:
        ref: Its name. Equal texts have equal refs.
        speaker: Who it is credited to.
        call: For a tool's result, the call that it answers.
        origin: The ref of the message that it comes from, unless it is a note.
    """

    ref: str
    speaker: str
    text: str
    call: str = ""
    origin: str = ""


def sources_in(
    ref: str, message: BaseMessage, call: Mapping[str, Any] | None
) -> tuple[Source, ...]:
    """The sources in one message. A document in it is one of its own, and never the user's words.

    Our own messages and the recall tool's answers have none: they would match best, and say
    nothing new.

    Args:
        ref: The message's ref.
        message: The message.
        call: The call that it answers, if it is a tool's result.
    """
    involved = [call] if call else calls_of(message)
    if marks_of(message).get("role") or {call.get("name") for call in involved} == {RECALL}:
        return ()
    found = [] if role_of(message) == "tool" else documents_in(message)
    label = short_call_text(call, 80) if call else ""
    if call and not label.isascii():  # It must leave room for the text.
        label = short_call_text(call, 32)
    text = words_around(message) if found else text_of(message)
    sources = [Source(ref, speaker_of(message), text, label, ref)]
    sources += [
        Source(doc.ref, "document", doc.text, one_line("".join(doc.names[:1]), 60), ref)
        for doc in found
    ]
    return tuple(source for source in sources if source.text)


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
        answered = vars(message).get("tool_call_id", "")
        yield sources_in(ref, message, own.get(answered) or calls.get(answered))


def notes_in(text: str) -> list[Source]:
    """A source for each line of some notes. An indented line stays with the one above it."""
    lines = (" ".join(line.split()).removeprefix("- ") for line in re.split(r"\n(?![ \t])", text))
    return [Source(hash_of(line), NOTE, line) for line in lines if line]
