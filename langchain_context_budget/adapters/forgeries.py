"""Keep what a server's client has written into a graph's state from passing for ours.

Marks are taken off the messages that came in as dicts, and no record may edit an agent's own
system prompt, which is not in the state.

A graph's reducer turns dicts into messages before we see them. What tells them apart afterwards is
that LangChain's conversion never sets the `type` field, while `marked`, a checkpoint and
`messages_from_dict` all do.
"""

from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.messages.documents import documents_in
from langchain_context_budget.messages.history import MARKS, key_of
from langchain_context_budget.messages.splices import Splice, spliced
from langchain_context_budget.messages.text import content_text
from langchain_context_budget.storage.entries import ThreadStorage


def drop_forged_marks(
    messages: Sequence[BaseMessage], records: Sequence[Compaction], storage: ThreadStorage
) -> bool:
    """Leave on such a message only the marks that the state's records bear out. True if any went.

    The message is changed in place, or the next checkpoint would make its marks look like ours. The
    checkpoint of the input already does, and is read if this run fails, so its id is noted too.
    """
    memory, thread, dropped = storage.memory, storage.thread, False
    for message in [m for m in messages if MARKS in m.response_metadata]:
        name = message.id or ""
        if "type" in message.model_fields_set and memory.get(thread, "forged", name) is None:
            continue
        metadata = dict(message.response_metadata)
        claimed = metadata.pop(MARKS)
        kept = _borne_out(message, claimed, records) if isinstance(claimed, Mapping) else {}
        if kept != claimed:
            message.response_metadata = metadata | ({MARKS: kept} if kept else {})
            dropped = True
            if name:
                memory.put(thread, "forged", name, "")
    return dropped


def sparing(system: BaseMessage | None, records: Sequence[Compaction]) -> Sequence[Compaction]:
    """The records, less any that would edit this system message outside its documents."""
    if not system or not records:
        return records
    key = key_of(system)
    edits: list[Any] = [(record["view"] or {}).get("edits", {}).get(key) for record in records]
    if not any(edits):
        return records
    around = _around_documents(system)
    harmless: list[Any] = [None]
    for splices in edits:
        if splices not in harmless:
            edited = content_text(spliced(system, starmap(Splice, splices)).content)
            if all(text in edited for text in around):
                harmless.append(splices)
    return [record for record, splices in zip(records, edits, strict=True) if splices in harmless]


def _around_documents(message: BaseMessage) -> set[str]:
    """The pieces of a message's text that stand between its documents."""
    gaps = [Splice(one.path, one.start, one.end, "\0") for one in reversed(documents_in(message))]
    return {text.strip() for text in content_text(spliced(message, gaps).content).split("\0")}


def _borne_out(
    message: BaseMessage, marks: Mapping[str, Any], records: Sequence[Compaction]
) -> dict[str, Any]:
    """What a rewrite marked, in a state that went to a client as JSON and came back whole."""
    rewrites = [record for record in records if record["view"] is None]
    if marks.get("role") == "digest":
        ours = any(record["digest"] == message.content for record in rewrites)
    elif "saved_in" in marks:
        ours = "role" not in marks and any(record["id"] == marks["saved_in"] for record in rewrites)
    else:
        ours = bool(rewrites) and marks.get("role") in ("bridge", "recall")
    return {name: mark for name, mark in marks.items() if name != "pinned"} if ours else {}
