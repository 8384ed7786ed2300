"""Remember records for a caller that resends the whole history and does not hand them back.

Each is kept under the chain hash of its prefix. Asking a store for every hash of a long history on
every call would be slow, so each lookup leaves a bookmark, and the next asks only from there.
"""

from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.adapters.recallable import account_of
from langchain_context_budget.compaction.draft import Request
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.view import View, in_force, stable_prefix
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.documents import documents_in
from langchain_context_budget.messages.history import History, hash_of


def remember(request: Request, record: Compaction) -> Flow[None]:
    """Keep a record for later calls that extend this request's history."""
    pairs = zip(request.history.chains, request.history.messages, strict=True)
    sources = {chain: _sources(m) for chain, m in pairs if vars(m).get("artifact") is not None}
    entry = {**record, "sources": sources}
    previous: Any = yield from look_up(request, View.of(record).size)
    if previous and previous["id"] == record["id"]:
        entry = {**previous, **entry}
    elif previous:
        entry["earlier"] = account_of(previous, request.history)
    yield from request.storage.put("records", _key(record), entry)


def look_up(request: Request, size: int) -> Flow[Compaction | None]:
    """The newest record that was made for a prefix of this history, at this size."""
    storage, history = request.storage, request.history
    if not history:
        return None
    keys: list[str] = []
    record = None
    for at in reversed(range(len(history))):
        keys.append(key := f"{size}:{history.chains[at]}")
        bookmark = storage.memory.get(storage.thread, "bookmarks", storage.owner + key)
        if bookmark is not None or not at:
            found = yield from storage.get("records", [*keys, *filter(None, [bookmark])])
            own = [r for r in reversed(found.values()) if _agree(r.pop("sources", {}), history)]
            record, keys = in_force(own, history), []
            if record or not bookmark:  # Otherwise it marks a record of another branch.
                break
    here = f"{storage.owner}{size}:{stable_prefix(history)}"
    storage.memory.put(storage.thread, "bookmarks", here, _key(record) if record else "")
    return record


def _sources(message: BaseMessage) -> str:
    """A retriever's artifact names its documents. A record may repeat those, and no chain does."""
    return hash_of(repr([(found.start, found.names) for found in documents_in(message)]))


def _agree(sources: dict[str, Any], history: History) -> bool:
    """Whether a record's documents have the same names here, where the text is the same."""
    return all(
        _sources(history.messages[history.position(chain)]) == names
        for chain, names in sources.items()
        if chain in history
    )


def _key(record: Compaction) -> str:
    view = View.of(record)
    return f"{view.size}:{view.prefix}"
