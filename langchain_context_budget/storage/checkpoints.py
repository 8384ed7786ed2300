"""Keep entries in a graph's checkpointer, for a thread that has no store.

Each entry is a checkpoint in a namespace of ours. So the thread's own checkpoints do not grow,
pruning them loses no entry, and `delete_thread` deletes the entries with them.
"""

from collections.abc import Iterable
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    Checkpoint,
    CheckpointTuple,
    empty_checkpoint,
)

from langchain_context_budget.flow import Flow, Io, io


def write(
    saver: BaseCheckpointSaver[Any], thread_id: object, name: str, entry: dict[str, Any]
) -> Flow[None]:
    """Keep an entry under this name."""
    yield _put(saver, thread_id, name, empty_checkpoint(), entry)


def read(saver: BaseCheckpointSaver[Any], thread_id: object, name: str) -> Flow[Any]:
    """The entry of this name, or `None`."""
    checkpoint = yield io(saver.get, saver.aget, _place(thread_id, name))
    return checkpoint and checkpoint["channel_values"].get("entry")


def write_row(
    saver: BaseCheckpointSaver[Any], thread_id: object, name: str, key: str, text: str
) -> Io:
    """Keep one of several texts under this name, in place of any with the same key, a UUID."""
    return _put(saver, thread_id, name, {**empty_checkpoint(), "id": key}, text)


def read_rows(saver: BaseCheckpointSaver[Any], thread_id: object, name: str) -> Io:
    """Gives the texts of this name, by key."""
    place = _place(thread_id, name)

    def by_key(found: Iterable[CheckpointTuple]) -> dict[str, str]:
        return {one.checkpoint["id"]: one.checkpoint["channel_values"]["entry"] for one in found}

    async def arun() -> dict[str, str]:
        return by_key([one async for one in saver.alist(place)])

    return Io(lambda: by_key(saver.list(place)), arun)


def _put(
    saver: BaseCheckpointSaver[Any],
    thread_id: object,
    name: str,
    checkpoint: Checkpoint,
    entry: object,
) -> Io:
    versions = {"entry": saver.get_next_version(None, None)}
    checkpoint["channel_values"], checkpoint["channel_versions"] = {"entry": entry}, {**versions}
    metadata = {"source": "update", "step": -1, "parents": {}}
    return io(saver.put, saver.aput, _place(thread_id, name), checkpoint, metadata, versions)


def _place(thread_id: object, name: str) -> RunnableConfig:
    return {"configurable": {"thread_id": str(thread_id), "checkpoint_ns": name}}
