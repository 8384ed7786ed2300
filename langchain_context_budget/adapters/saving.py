"""Save shed messages that a kept transcript does not hold, so that `recall` can return them.

A prompt template adds documents that are in no transcript, and middleware may rewrite a message
on its way to the model, as by redacting it.
"""

from collections.abc import Iterator, Sequence

from langchain_core.messages import BaseMessage

from langchain_context_budget.adapters.listeners import current_runtime
from langchain_context_budget.adapters.recallable import refs_shed
from langchain_context_budget.compaction.draft import Request
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.flow import Flow
from langchain_context_budget.internals import Channels, channels_of, checkpointer_of
from langchain_context_budget.messages.documents import documents_in
from langchain_context_budget.messages.marks import marked, marks_of, ref_of
from langchain_context_budget.storage import originals
from langchain_context_budget.storage.entries import ThreadStorage


def save_for_recall(
    request: Request, record: Compaction, touched: Sequence[BaseMessage]
) -> Flow[None]:
    """Save them as the model was given them, and say so in the record."""
    if not touched or not request.toolset.recall:
        return
    channels = channels_of(request.config)
    transcript = [*_messages_in(channels)]
    lacking = _unsaved(request, record) - {*map(ref_of, transcript)} if channels else set()
    shed = [m for m in touched if "role" not in marks_of(m) and (lacking or documents_in(m))]
    given = yield from request.given(shed)
    kept = [m for m in given if documents_in(m) or (m.content and ref_of(m) in lacking)]
    if not kept:
        return
    if checkpointer_of(request.config):  # Ids last, so one that goes missing has been deleted.
        ids = {message.id for message in transcript if message.id}
        kept = [marked(m, is_copy=True) if m.id in ids else m for m in kept]
    record["saved"] = True
    runtime = current_runtime()  # `recall` reads the graph's store, and not a wrapper's own.
    storage = ThreadStorage.of(request.config, runtime.store) if runtime else request.storage
    yield from originals.save(storage, record, kept)


def _unsaved(request: Request, record: Compaction) -> set[str]:
    """The refs of what a record shed, less those that an earlier one has saved."""
    refs = {*refs_shed(record, request.history)}
    for earlier in request.records:
        if earlier.get("saved"):
            refs.difference_update(refs_shed(earlier, request.history))
    return refs


def _messages_in(channels: Channels) -> Iterator[BaseMessage]:
    """The messages in a graph's state, under whatever key."""
    for channel in channels.values():
        if channel.is_available() and isinstance(value := channel.get(), list):
            yield from (item for item in value if isinstance(item, BaseMessage))
