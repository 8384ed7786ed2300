"""The tool that gets back what was shed."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.prebuilt import InjectedState
from pydantic import BeforeValidator

from langchain_context_budget.adapters.listeners import current_runtime
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.toolset import RECALL, RECALL_DESCRIPTION
from langchain_context_budget.compaction.view import read, view
from langchain_context_budget.flow import Flow, adrive, drive
from langchain_context_budget.messages.documents import documents_in
from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import marks_of, ref_of
from langchain_context_budget.messages.text import (
    Count,
    call_text,
    calls_of,
    head,
    one_line,
    text_of,
)
from langchain_context_budget.messages.turns import Outline, as_messages, role_of
from langchain_context_budget.metering.meter import Meter
from langchain_context_budget.recall.passages import Source, answer
from langchain_context_budget.storage import originals
from langchain_context_budget.storage.entries import ORIGINALS, ThreadStorage
from langchain_context_budget.storage.originals import Original

_MOST_TOKENS = 1_450
"""As counted for an unknown model, which is somewhat above OpenAI's count."""

_LEAST_TOKENS = 150
_NOTE_TOKENS = 25
_LONGEST_QUERY = 1_000
_REF = re.compile(r"(?:ref=)?(.*?)(?:@(\d{1,12}))?", re.DOTALL)
_INCOMPLETE = "\n[Some earlier text could not be read from storage.]"

_Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else str(value))]
"""Models send null for the argument that they do not mean, and a number for an id of digits."""


def recall_tool() -> BaseTool:
    """A tool with which the model reads shed text again, by `ref` or by `query`.

    It reads the state and the store of the graph that runs it, so it sees its own thread only.
    Bind it from the first request: adding a tool later breaks the prompt cache, and the signatures
    of Claude's thinking.
    """
    count = Meter(None).count

    def recall(
        config: RunnableConfig,
        query: _Text = "",
        ref: _Text = "",
        state: Annotated[Any, InjectedState] = None,
    ) -> str:
        return drive(_recall(state, config, query, ref, count))

    async def arecall(
        config: RunnableConfig, query: str = "", ref: str = "", state: Any = None
    ) -> str:
        return await adrive(_recall(state, config, query, ref, count))

    return StructuredTool.from_function(
        recall, arecall, RECALL, RECALL_DESCRIPTION, metadata={"readOnlyHint": True}
    )


def _recall(state: Any, config: RunnableConfig, query: str, ref: str, count: Count) -> Flow[str]:
    if state is None:
        raise ValueError(
            "recall reads a graph's state. Run it in a ToolNode, or pass "
            "state={'messages': history} with its arguments."
        )
    query, ref = query.strip()[:_LONGEST_QUERY], ref.strip()
    if not ref and not query:
        return "Give a ref or a query."
    messages = as_messages(read(state, "messages") or [])
    records: list[Compaction] = read(state, "compactions") or [
        record for m in messages for record in m.response_metadata.get("compactions", ())
    ]
    room = records[-1]["limit"] // 8 if records else _MOST_TOKENS
    tokens = max(min(room, _MOST_TOKENS), _LEAST_TOKENS) - _NOTE_TOKENS
    history = History.of(messages)
    present = [*zip(map(ref_of, messages, history.keys, strict=False), messages, strict=True)]
    if ref and (page := _page(ref, [e for e in present if not _edited(e[1])], tokens, count)):
        return page

    runtime = current_runtime()
    storage = ThreadStorage.of(config, runtime.store if runtime else None, ORIGINALS)
    needed = {record["id"] for record in records if record["view"] is None}
    needed.update(originals.saved_in(messages))
    ids = [*dict.fromkeys([*(record["id"] for record in records), *needed])]
    found = yield from originals.load(storage, ids, records)
    saved = [entry for entries in found.values() for entry in entries]
    note = "" if needed <= found.keys() else _INCOMPLETE
    if ref and (page := _page(ref, saved, tokens, count)):
        return page
    if not query:
        return f"Nothing has ref={one_line(ref, 40)!a}. Try a query.{note}"

    shown = view({"messages": messages, "compactions": records})
    latest = Outline.of(history).latest
    asking = None if latest is None else messages[latest]
    sources = [*_sources(_in_order(present, saved), shown, asking)]
    return (answer(query, sources, tokens, count) or "Nothing in this conversation matches.") + note


def _edited(message: BaseMessage) -> bool:
    return "ref" in marks_of(message)


def _page(ref: str, entries: Sequence[Original], tokens: int, count: Count) -> str | None:
    """A page of the text that has this ref, if there is one.

    The next page's ref says where it starts, so pages join whatever happens between them: a
    compaction, a change of window, or another worker with another tokenizer.
    """
    parts = _REF.fullmatch(ref)
    assert parts
    name, start = parts[1], int(parts[2] or 0)
    if not (found := _find(name, entries)):
        return None
    name, text = found
    if start >= len(text):
        return f"That text ends at {len(text)}." if text else "It was empty."
    page = head(text[start : start + tokens * 6], tokens, count)
    end = start + len(page)
    return page + (f"\n[More follows: ref={name}@{end}]" if end < len(text) else "")


def _find(name: str, entries: Sequence[Original]) -> tuple[str, str] | None:
    """The ref and the text of the message or the document that has this ref, or this id."""
    for ref, message in entries:
        if name in (ref, message.id):
            return ref, text_of(message)
    found = (found for _, message in entries for found in documents_in(message))
    return next(((name, document.text) for document in found if document.ref == name), None)


def _in_order(present: Sequence[Original], saved: Sequence[Original]) -> list[Original]:
    """The conversation before any rewrite: stubs are whole, and the digest is its turns again."""
    whole = dict(saved)
    edited = {ref for ref, message in present if _edited(message)}
    kept = {(ref, message.id) for ref, message in present}
    folded = [(ref, m) for ref, m in saved if ref not in edited and (ref, m.id) not in kept]
    entries: list[Original] = []
    for ref, message in present:
        if marks_of(message).get("role"):
            entries, folded = entries + folded, []
        else:
            entries.append((ref, whole.get(ref, message) if _edited(message) else message))
    return folded + entries


def _sources(
    entries: Sequence[Original], shown: Sequence[BaseMessage], asking: BaseMessage | None
) -> Iterator[Source]:
    """All but the question and earlier recalls, which would match best and say nothing new."""
    in_view = set(map(id, shown))
    # A stubbed result is saved before its call is, and some providers use a call's id again.
    calls = {call.get("id"): call for _, m in reversed(entries) for call in calls_of(m)}
    for ref, message in entries:
        own = calls_of(message)
        calls.update((call.get("id"), call) for call in own)
        answered = [calls.get(vars(message)["tool_call_id"])] if message.type == "tool" else []
        involved = [call for call in (*own, *answered) if call]
        if involved and all(call.get("name") == RECALL for call in involved):
            continue
        if (text := text_of(message)) and (message is not asking or documents_in(message)):
            asked = call_text(involved[0]) if answered and involved else ""
            label = one_line(asked, 80 if asked.isascii() else 24)  # It must leave room for text.
            yield Source(ref, role_of(message), text, label, id(message) in in_view)
