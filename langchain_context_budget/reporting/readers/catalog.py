"""The formats that are read, and how a file's format is told from its content."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from langchain_context_budget.reporting.readers import (
    bedrock_logs,
    chatgpt,
    claude_code,
    codex,
    langfuse_traces,
    langsmith_runs,
    otel_spans,
    swe_agents,
)
from langchain_context_budget.reporting.readers.dialects import has_role
from langchain_context_budget.reporting.readers.message_lists import (
    is_message,
    opened,
    transcript_of,
)
from langchain_context_budget.reporting.readers.saved import (
    NoConversationError,
    Saved,
    Transcript,
    TranscriptError,
    described,
    numbered,
    reading,
)

type Reader[T] = tuple[Callable[[dict[str, Any]], bool], Callable[[T], Iterable[Transcript]]]
"""A test of whether an object is in a format, and the function that reads that format."""

LOGS: tuple[Reader[Sequence[Saved]], ...] = (
    (claude_code.is_line, claude_code.read),
    (codex.is_line, codex.read),
    (langsmith_runs.is_run, langsmith_runs.read),
    (langfuse_traces.is_record, langfuse_traces.read),
    (otel_spans.is_record, otel_spans.read),
    (bedrock_logs.is_record, bedrock_logs.read),
)
"""Formats that spread a conversation over many values. One such value decides for them all."""

DOCUMENTS: tuple[Reader[Saved], ...] = (
    (chatgpt.is_conversation, chatgpt.read),
    (swe_agents.is_swe_agent, swe_agents.read_swe_agent),
    (swe_agents.is_mini, swe_agents.read_mini),
)
"""Formats in which one value holds a conversation. Any other value must be a list of messages."""


def conversations(values: Sequence[Saved]) -> Iterator[Transcript]:
    """The conversations in the values of a file, or in the items of a list."""
    if read := _reader(LOGS, values):
        yield from read(values)
    elif is_message(values[0].value):
        yield _listed(Saved(values[0].place, {}), values)
    else:
        for saved in values:
            with reading(saved.place):
                yield from _held_by(saved)


def _held_by(saved: Saved) -> Iterable[Transcript]:
    if read := _reader(DOCUMENTS, [saved]):
        return read(saved)
    fields, items = opened(saved.value)
    if items is None and is_message(saved.value):
        raise ValueError("it is a single message, among whole conversations")
    if items is None:
        raise NoConversationError(
            f"{saved.place}: it is {described(saved.value)}, which is not a message, "
            'an object with a list of "messages", or a known log, export or trace'
        )
    if not items:
        return ()
    values = numbered(saved.place, "message" if is_message(items[0]) else "item", items)
    if is_message(items[0]) and not _reader(LOGS, values):
        return [_listed(Saved(saved.place, fields), values)]
    return conversations(values)


def _reader[T](
    table: Iterable[Reader[T]], values: Sequence[Saved]
) -> Callable[[T], Iterable[Transcript]] | None:
    objects = [value for _, value in values if isinstance(value, dict)]
    return next((read for recognizes, read in table if any(map(recognizes, objects))), None)


def _listed(holder: Saved, messages: Sequence[Saved]) -> Transcript:
    """Read a list of messages. If none has a role, it is some other data and not a broken list."""
    try:
        return transcript_of(holder, messages)
    except TranscriptError as error:
        if any(has_role(value) for _, value in messages):
            raise
        raise NoConversationError(error) from None
