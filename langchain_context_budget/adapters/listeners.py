"""Tell everyone who listens about a compaction."""

import inspect
from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import adispatch_custom_event, dispatch_custom_event
from langchain_core.runnables import RunnableConfig
from langgraph.runtime import Runtime, get_runtime

from langchain_context_budget.compaction.records import Compaction, describe
from langchain_context_budget.flow import Flow, blocking, io
from langchain_context_budget.metering.reading import Reading
from langchain_context_budget.storage.entries import logger

type Listener = Callable[[Compaction], Any]
type ReadingListener = Callable[[Reading], Any]


def current_runtime() -> Runtime[Any] | None:
    """The runtime of the graph that this code runs in, if it runs in one."""
    try:
        return get_runtime()
    except RuntimeError, KeyError:
        return None


def announce(record: Compaction, config: RunnableConfig, listener: Listener | None) -> Flow[None]:
    """Send a record to the log, the `custom` stream, the trace and the user's listener."""
    if "originals" in record:  # They are in it only for the checkpoint to keep.
        record = record.copy()
        del record["originals"]
    failed = record["summarizer"] and record["summarizer"]["failure"]
    (logger.warning if failed else logger.info)("%s", describe(record))
    if runtime := current_runtime():
        runtime.stream_writer(record)
    if getattr(config.get("callbacks"), "parent_run_id", None):  # Without one, dispatch raises.
        yield io(dispatch_custom_event, adispatch_custom_event, "compaction", record, config=config)
    if listener is None:
        return
    try:
        if inspect.iscoroutinefunction(listener):
            yield io(blocking(listener), listener, record)
        else:
            yield io(listener, _on_the_loop(listener), record)
    except Exception:
        logger.exception("on_compaction raised. The call goes on.")


def _on_the_loop(listener: Listener) -> Listener:
    async def call(record: Compaction) -> None:
        listener(record)

    return call
