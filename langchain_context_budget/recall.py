"""The tool that gets back what was shed."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated, Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.prebuilt import InjectedState

from langchain_context_budget.compaction import originals
from langchain_context_budget.compaction.documents import documents_in
from langchain_context_budget.compaction.marks import marks_of, ref_of
from langchain_context_budget.compaction.passages import Source, answer
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.storage import ORIGINALS, Shelf
from langchain_context_budget.compaction.text import Count, calls_of, pieces, text_of
from langchain_context_budget.compaction.toolset import RECALL, RECALL_DESCRIPTION
from langchain_context_budget.compaction.turns import Outline, as_messages, role_of
from langchain_context_budget.compaction.view import read
from langchain_context_budget.events import current_runtime
from langchain_context_budget.flow import Flow, adrive, drive
from langchain_context_budget.metering.history import History
from langchain_context_budget.metering.meter import Meter

_MOST_TOKENS = 1_300
"""Under 1,500 for tokenizers that count a little higher than ours."""

_LEAST_TOKENS = 150
_FOOTER_TOKENS = 20


def recall_tool() -> BaseTool:
    """A tool with which the model reads shed text again, by `ref` or by `query`.

    It reads the state and the store of the graph that runs it, so it sees its own thread only.
    Bind it from the first request: adding a tool later breaks the prompt cache, and the signatures
    of Claude's thinking.
    """
    count = Meter(None).count

    def recall(
        config: RunnableConfig,
        query: str = "",
        ref: str = "",
        page: int = 1,
        state: Annotated[Any, InjectedState] = None,
    ) -> str:
        return drive(_recall(state, config, query, ref, page, count))

    async def arecall(
        config: RunnableConfig, query: str = "", ref: str = "", page: int = 1, state: Any = None
    ) -> str:
        return await adrive(_recall(state, config, query, ref, page, count))

    return StructuredTool.from_function(
        recall, arecall, RECALL, RECALL_DESCRIPTION, metadata={"readOnlyHint": True}
    )


def _recall(
    state: Any, config: RunnableConfig, query: str, ref: str, page: int, count: Count
) -> Flow[str]:
    if state is None:
        raise ValueError(
            "recall reads a graph's state. Run it in a ToolNode, or pass "
            "state={'messages': history} with its arguments."
        )
    if not (ref := ref.strip().removeprefix("ref=")) and not query.strip():
        return "Give a ref or a query."
    messages = as_messages(read(state, "messages") or [])
    records: list[Compaction] = read(state, "compactions") or [
        record for m in messages for record in m.response_metadata.get("compactions", ())
    ]
    runtime = current_runtime()
    shelf = Shelf.of(config, runtime.store if runtime else None, ORIGINALS)
    saved = yield from originals.load(shelf, _saved_in(messages, records), records)
    history = History.of(messages)
    present = zip(map(ref_of, messages, history.keys), messages, strict=True)
    entries = [
        *saved,
        *(entry for entry in present if not marks_of(entry[1]).keys() & {"ref", "role"}),
    ]
    tokens = _MOST_TOKENS
    if records:
        tokens = max(min(tokens, records[-1]["limit"] // 8), _LEAST_TOKENS)
    if ref:
        return _page(_find(ref, entries), ref, page, tokens, count)
    latest = Outline.of(history).latest
    asking = None if latest is None else messages[latest]
    sources = [Source(ref, role_of(m), text_of(m)) for ref, m in _searchable(entries, asking)]
    return answer(query, sources, tokens, count) or "Nothing in this conversation matches."


def _saved_in(messages: Sequence[BaseMessage], records: Sequence[Compaction]) -> list[str]:
    edited = [marks["saved_in"] for marks in map(marks_of, messages) if "saved_in" in marks]
    return [*dict.fromkeys([*(record["id"] for record in records), *edited])]


def _find(ref: str, entries: Sequence[tuple[str, BaseMessage]]) -> str | None:
    """The text of the message or the document that has this ref, or this id."""
    for name, message in entries:
        if ref in (name, message.id):
            return text_of(message)
    found = (found for _, message in entries for found in documents_in(message))
    return next((document.text for document in found if document.ref == ref), None)


def _page(text: str | None, ref: str, page: int, tokens: int, count: Count) -> str:
    if text is None:
        return f"Nothing with ref={ref[:40]} can be had in this conversation. Try a query."
    start = max(page, 1) - 1
    pages = [*islice(pieces(text, tokens - _FOOTER_TOKENS, count), start, start + 2)]
    if not pages:
        return f"There is no page {page}." if text else "It was empty."
    return pages[0] + (f"\n[More follows: page={start + 2}]" if pages[1:] else "")


def _searchable(
    entries: Sequence[tuple[str, BaseMessage]], asking: BaseMessage | None
) -> Iterator[tuple[str, BaseMessage]]:
    """The question and earlier recalls would match best, and tell the model nothing."""
    recalls: set[str | None] = set()
    for ref, message in entries:
        own = {call.get("id") for call in calls_of(message) if call.get("name") == RECALL}
        recalls |= own
        if own and len(own) == len(calls_of(message)):
            continue
        answers_one = message.type == "tool" and vars(message)["tool_call_id"] in recalls
        if not answers_one and (message is not asking or documents_in(message)):
            yield ref, message
