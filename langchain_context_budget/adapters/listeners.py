"""Tell everyone who listens about a compaction or a reading."""

import inspect
from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import adispatch_custom_event, dispatch_custom_event
from langchain_core.runnables import RunnableConfig
lazy from langgraph.runtime import Runtime, get_runtime

from langchain_context_budget.compaction.draft import Request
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


def origin_of(request: Request) -> tuple[str | None, str | None]:
    """The thread that a request belongs to, and the agent that makes it."""
    thread_id, metadata = request.storage.thread_id, request.config.get("metadata", {})
    *outer, _ = metadata.get("langgraph_checkpoint_ns", "").split("|")
    nodes = [part.partition(":")[0] for part in outer if ":" in part]
    agent = metadata.get("lc_agent_name") or (nodes[-1] if nodes else None)
    return None if thread_id is None else str(thread_id), agent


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
    if listener:
        yield from tell("on_compaction", listener, record)


def tell[T](name: str, listener: Callable[[T], Any], news: T) -> Flow[None]:
    """Call a user's listener, sync or async. If it raises, that is logged under its `name`."""
    try:
        if inspect.iscoroutinefunction(listener):
            yield io(blocking(listener), listener, news)
        else:
            yield io(listener, _on_the_loop(listener), news)
    except Exception:
        logger.exception("%s raised. The call goes on.", name)


def _on_the_loop[T](listener: Callable[[T], Any]) -> Callable[[T], Any]:
    async def call(news: T) -> None:
        listener(news)

    return call
