"""Remember records for a caller that resends the whole history and does not hand them back.

Each is kept under the chain hash of its prefix. Asking a store for every hash of a long history on
every call would be slow, so each lookup leaves a bookmark, and the next asks only from there.
"""

from langchain_context_budget.compaction.draft import Request
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.view import View, in_force, stable_prefix
from langchain_context_budget.flow import Flow


def remember(request: Request, record: Compaction) -> Flow[None]:
    """Keep a record for later calls that extend this request's history."""
    yield from request.storage.put("records", _key(record), record)


def look_up(request: Request, size: int) -> Flow[Compaction | None]:
    """The newest record that was made for a prefix of this history, at this size."""
    storage, history = request.storage, request.history
    if not history:
        return None
    keys: list[str] = []
    record = None
    for at in reversed(range(len(history))):
        keys.append(key := f"{size}:{history.chains[at]}")
        bookmark = storage.memory.get(storage.thread, "bookmarks", key)
        if bookmark is not None or not at:
            found = yield from storage.get("records", [*keys, *filter(None, [bookmark])])
            record, keys = in_force([*reversed(found.values())], history), []
            if record or not bookmark:  # Otherwise it marks a record of another branch.
                break
    here = f"{size}:{stable_prefix(history)}"
    storage.memory.put(storage.thread, "bookmarks", here, _key(record) if record else "")
    return record


def _key(record: Compaction) -> str:
    view = View.of(record)
    return f"{view.size}:{view.prefix}"
