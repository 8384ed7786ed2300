"""Find the record in force for a caller that keeps no state of ours.

A record is filed under the chain hash of its basis. Asking a store for every hash of a long history
on every call would be slow, so each lookup leaves a bookmark, and the next asks only from there.
"""

from __future__ import annotations

from langchain_context_budget.compaction.draft import Request
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.view import basis_of, in_force
from langchain_context_budget.flow import Flow


def look_up(request: Request, scope: int) -> Flow[Compaction | None]:
    """The newest record that was made for a prefix of this history, at this scope."""
    shelf, history = request.shelf, request.history
    if not history:
        return None
    keys = []
    for chain in reversed(history.chains):
        keys.append(key := f"{scope}:{chain}")
        if (bookmark := shelf.memory.get(shelf.thread, "bookmarks", key)) is not None:
            keys += filter(None, [bookmark])
            break
    found = yield from shelf.get("records", keys)
    record = in_force([*reversed(found.values())], history)
    here = f"{scope}:{history.chains[basis_of(history)]}"
    shelf.memory.put(shelf.thread, "bookmarks", here, _key(record) if record else "")
    return record


def file(request: Request, record: Compaction) -> Flow[None]:
    """Store a record for later calls to find."""
    yield from request.shelf.put("records", _key(record), record)


def _key(record: Compaction) -> str:
    assert record["view"]
    return f"{record['view']['scope']}:{record['view']['basis']}"
