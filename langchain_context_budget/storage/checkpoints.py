"""Keep entries in a graph's checkpointer, for a thread that has no store.

Each entry is the one checkpoint of a namespace of its own. So the thread's own checkpoints do not
grow, pruning them loses no entry, and `delete_thread` deletes the entries with them.
"""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint

from langchain_context_budget.flow import Flow, io


def write(
    saver: BaseCheckpointSaver[Any], thread_id: object, name: str, entry: dict[str, Any]
) -> Flow[None]:
    """Keep an entry under this name."""
    checkpoint, versions = empty_checkpoint(), {"entry": saver.get_next_version(None, None)}
    checkpoint["channel_values"], checkpoint["channel_versions"] = {"entry": entry}, {**versions}
    metadata = {"source": "update", "step": -1, "parents": {}}
    yield io(saver.put, saver.aput, _place(thread_id, name), checkpoint, metadata, versions)


def read(saver: BaseCheckpointSaver[Any], thread_id: object, name: str) -> Flow[Any]:
    """The entry of this name, or `None`."""
    checkpoint = yield io(saver.get, saver.aget, _place(thread_id, name))
    return checkpoint and checkpoint["channel_values"].get("entry")


def _place(thread_id: object, name: str) -> RunnableConfig:
    return {"configurable": {"thread_id": str(thread_id), "checkpoint_ns": name}}
