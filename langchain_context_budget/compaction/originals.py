"""Save the messages that a rewrite takes out of the transcript, and get them back.

One entry holds all that one compaction took, under the record's id. So a thread can reach only
what its own records name, even if two graphs that share a store use the same thread id.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from langchain_core.messages import BaseMessage, message_to_dict, messages_from_dict

from langchain_context_budget.compaction.draft import Request
from langchain_context_budget.compaction.marks import marks_of, ref_of
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.storage import Shelf
from langchain_context_budget.flow import Flow


def save(shelf: Shelf, record: Compaction, messages: Iterable[BaseMessage]) -> Flow[None]:
    """Save them in the store, or in the record itself if the store fails."""
    dumped = [[ref_of(message), message_to_dict(message)] for message in messages]
    if not (yield from shelf.put("originals", record["id"], dumped)):
        record["originals"] = json.dumps(dumped, default=str)


def load(
    shelf: Shelf, ids: Sequence[str], records: Iterable[Compaction]
) -> Flow[list[tuple[str, BaseMessage]]]:
    """What these compactions took, with each message's ref, as far as it can still be had."""
    inline = {r["id"]: json.loads(r["originals"]) for r in records if "originals" in r}
    found = inline | (yield from shelf.get("originals", [i for i in ids if i not in inline]))
    entries = [entry for name in ids for entry in found.get(name, ())]
    return [(ref, messages_from_dict([dumped])[0]) for ref, dumped in entries]


def restore(request: Request, messages: Sequence[BaseMessage]) -> Flow[list[BaseMessage]]:
    """These messages, with the original in the place of each that an earlier rewrite edited."""
    ids = {marks["saved_in"] for marks in map(marks_of, messages) if "saved_in" in marks}
    saved = dict((yield from load(request.shelf, [*ids], request.records))) if ids else {}
    return [saved.get(marks_of(message).get("ref", ""), message) for message in messages]
