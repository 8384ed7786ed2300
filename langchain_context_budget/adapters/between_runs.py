"""Write a compaction into a checkpointed thread from outside its runs."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.constants import END, START
from langgraph.errors import InvalidUpdateError
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot, StateUpdate

from langchain_context_budget.flow import Flow, io


def require_whole_step(snapshot: StateSnapshot) -> None:
    """Refuse a thread that stopped in mid-step, as `update_state` would start that step anew."""
    if snapshot.interrupts:
        raise ValueError(
            "This thread is waiting at an interrupt, which compacting it would discard. Resume it "
            "first."
        )
    if done := [task.name for task in snapshot.tasks if task.result is not None]:
        raise ValueError(
            f"This thread stopped in a step of which {done} had finished, and compacting it would "
            "run that again. Resume it first."
        )


def write_state(
    graph: Pregel[Any, Any, Any, Any], config: RunnableConfig, update: dict[str, Any]
) -> Flow[None]:
    """Update a thread, and leave what runs next as it was.

    LangGraph makes an update in the name of the last node, and refuses if several ended together.
    It is then made in any node's name, and the steps that follow from that are cleared.
    """
    try:
        yield io(graph.update_state, graph.aupdate_state, config, update)
    except InvalidUpdateError:
        if (yield io(graph.get_state, graph.aget_state, config)).next:
            raise
        node = next(name for name in graph.nodes if name != START)
        steps = [[StateUpdate(update, node)], [StateUpdate(None, END)]]
        yield io(graph.bulk_update_state, graph.abulk_update_state, config, steps)
