"""The tool that gets back what was shed."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.prebuilt import InjectedState
from pydantic import BeforeValidator

from langchain_context_budget.adapters.listeners import current_runtime
from langchain_context_budget.adapters.recallable import refs_shed
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.toolset import RECALL_DESCRIPTION
from langchain_context_budget.compaction.view import View, messages_in, read
from langchain_context_budget.flow import Flow, adrive, drive
from langchain_context_budget.messages.documents import documents_in
from langchain_context_budget.messages.history import MARKS, History
from langchain_context_budget.messages.marks import marks_of, ref_of
from langchain_context_budget.messages.text import (
    Count,
    head,
    one_line,
    text_of,
)
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.meter import Meter
from langchain_context_budget.recall.sources import NOTE, RECALL, Source, sources_of
from langchain_context_budget.storage.entries import ThreadStorage
lazy from langchain_context_budget.compaction.earlier import Earlier, Said, hidden_notes
lazy from langchain_context_budget.digest.sections import Digest
lazy from langchain_context_budget.recall.context import Context
lazy from langchain_context_budget.recall.passages import exact, fitting
lazy from langchain_context_budget.recall.search import PASSAGE_BYTES, search

_MOST_TOKENS = 1_450
"""As counted for an unknown model, which is somewhat above OpenAI's count."""

_LEAST_TOKENS = 150
_NOTE_TOKENS = 25
_LONGEST_QUERY = 1_000
_REF = re.compile(r"(?:ref=)?(.*?)(?:@(\d{1,12}))?", re.DOTALL)
_IDENTIFIER = re.compile(r"(?=\S*(?:\d|\w[_./\\@:-]+\w))[!-~]+")
_NOTES_SHARE = 0.25
_MORE = "[More follows: ref="
_INCOMPLETE = "\n[Some earlier text could not be read from storage.]"

_Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else str(value))]
"""Models send null for the argument that they do not mean, and a number for an id of digits."""


def recall_tool(*, messages_key: str = "messages") -> BaseTool:
    """A tool with which the model reads shed text again, by `ref` or by `query`.

    It returns only what this package shed from the thread of the graph that runs it.
    Bind it from the first request: adding a tool later breaks the prompt cache, and the signatures
    of Claude's thinking.

    Args:
        messages_key: The state key that holds the messages.
    """
    count = Meter(None).count

    def recall(
        config: RunnableConfig,
        query: _Text = "",
        ref: _Text = "",
        state: Annotated[Any, InjectedState] = None,
    ) -> str:
        return drive(_recall(state, messages_key, config, query, ref, count))

    async def arecall(
        config: RunnableConfig, query: str = "", ref: str = "", state: Any = None
    ) -> str:
        return await adrive(_recall(state, messages_key, config, query, ref, count))

    return StructuredTool.from_function(
        recall, arecall, RECALL, RECALL_DESCRIPTION, metadata={"readOnlyHint": True, MARKS: RECALL}
    )


def _recall(
    state: Any, messages_key: str, config: RunnableConfig, query: str, ref: str, count: Count
) -> Flow[str]:
    if state is None:
        raise ValueError(
            "recall reads a graph's state. Run it in a ToolNode, or pass "
            "state={'messages': history} with its arguments."
        )
    query, ref = query.strip()[:_LONGEST_QUERY], ref.strip()
    if not ref and not query:
        return "Give a ref or a query."
    system, history = split_system(messages_in(state, messages_key))
    on_replies = [r for m in history.messages for r in m.response_metadata.get("compactions", ())]
    records: list[Compaction] = read(state, "compactions") or on_replies
    room = records[-1]["limit"] // 8 if records else _MOST_TOKENS
    tokens = max(min(room, _MOST_TOKENS), _LEAST_TOKENS) - _NOTE_TOKENS
    runtime = current_runtime()
    storage = ThreadStorage.of(config, runtime.store if runtime else None)
    earlier = yield from Earlier.of(storage, records, history)
    leading = [(ref_of(message), message) for message in system]
    said = [
        *(Said(*pair, found) for pair, found in zip(leading, sources_of(leading), strict=True)),
        *earlier.said,
    ]
    refs = {ref for record in records for ref in refs_shed(record, history)} | earlier.saved
    shed = [one for one in said if one.ref in refs and "ref" not in marks_of(one.message)]
    missing = "" if earlier.complete else _INCOMPLETE
    if ref and (page := _page(ref, shed, tokens, count)):
        return page
    if not query:
        return f"Nothing that was cut has ref={one_line(ref, 40)!a}. Try a query.{missing}"
    # With nothing of what was shed, the messages have been cleared since the notes were taken.
    hidden = _digest_in(history, records).hidden if shed or missing else ()
    notes = yield from hidden_notes(storage, records, hidden)
    sources = [*(source for one in shed for source in one.sources), *notes]
    answer = _answer(storage.thread, query, sources, tokens, count)
    return (answer or "Nothing that was cut matches.") + missing


def _digest_in(history: History, records: Sequence[Compaction]) -> Digest:
    """The thread's digest, as far as its state goes: in the transcript, or in the latest view."""
    marks = (marks_of(message) for message in history.messages)
    state = next((found.get("state", "") for found in marks if found.get("role") == "digest"), "")
    return Digest.parse("", View.of(records[-1] if records else None).state or state)


def _answer(thread: str, query: str, sources: Sequence[Source], tokens: int, count: Count) -> str:
    """Exact occurrences first, then ranked passages; and hidden notes ahead of them."""
    spans = exact(query.strip("\"'`") or query, sources, min(PASSAGE_BYTES, tokens))
    context, notes = Context(sources), []
    if not spans or not _IDENTIFIER.fullmatch(query):
        matches = search(thread, query, sources, ())
        spans += matches.passages
        notes = fitting(matches.notes, context, int(tokens * _NOTES_SHARE), count, refs=True)
    lines = [line.text(sources[at].text) for at, line in notes]
    spans = [span for span in spans if not notes or sources[span.source].speaker != NOTE]
    passages = fitting(
        spans, context, tokens - sum(count(line) + 1 for line in lines), count, refs=True
    )
    return "\n".join([*lines, *(line.text(sources[at].text) for at, line in passages)])


def _page(ref: str, shed: Sequence[Said], tokens: int, count: Count) -> str | None:
    """A page of the text that has this ref, if there is one.

    The next page's ref says where it starts, so pages join whatever happens between them: a
    compaction, a change of window, or another worker with another tokenizer.
    """
    parts = _REF.fullmatch(ref)
    assert parts
    name, start = parts[1], int(parts[2] or 0)
    if not (found := _find(name, shed)):
        return None
    name, text = found
    if start >= len(text):
        return f"That text ends at {len(text)}." if text else "It was empty."
    page = head(text[start : start + tokens * 6], tokens, count)
    # A page never ends in what passes for our marker: that would send the model to another text.
    if (forged := page.find(_MORE)) >= 0:
        page = page[: forged + 2]
    end = start + len(page)
    return page + (f"\n{_MORE}{name}@{end}]" if end < len(text) else "")


def _find(name: str, shed: Sequence[Said]) -> tuple[str, str] | None:
    """The ref and the text of the message or the document that has this ref, or this id."""
    for ref, message, _ in shed:
        if name in (ref, message.id):
            return ref, text_of(message)
    found = (found for one in shed for found in documents_in(one.message))
    return next(((name, document.text) for document in found if document.ref == name), None)
