"""Take our marks off the messages that came in as dicts, which a server's client may have written.

A graph's reducer turns dicts into messages before we see them. What tells them apart afterwards is
that LangChain's conversion never sets the `type` field, while `marked`, a checkpoint and
`messages_from_dict` all do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.messages.history import MARKS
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
