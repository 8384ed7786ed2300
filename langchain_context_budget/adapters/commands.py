"""Compactions and deletions that are asked for from within a run: by the agent, or by a client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.store.base import BaseStore
from langgraph.types import interrupt

from langchain_context_budget.adapters.listeners import current_runtime
from langchain_context_budget.flow import Flow, io
from langchain_context_budget.messages.history import MARKS
from langchain_context_budget.storage.entries import aforget, forget

_KEY = "context_budget_command"
_LONGEST_FOCUS = 1_000
_DESCRIPTION = (
    "Replace the older turns of this conversation with notes, to free room. Call it when you have "
    "finished a piece of work and no longer need its details. `focus` says what to keep."
)
_DONE = "Any older turns are folded into notes from here on. Carry on."


@dataclass(frozen=True)
class Order:
    """What was asked for, and for a compaction, what its notes should keep above all."""

    action: Literal["compact", "forget"]
    focus: str | None = None


def compact_tool() -> BaseTool:
    """A tool with which an agent folds its own history, when it has finished a piece of work.

    The wrapper, the node or the middleware does the folding, ahead of the next request.
    """

    def compact(focus: str | None = None) -> tuple[str, dict[str, Any]]:
        return _DONE, {MARKS: "compact", "focus": (focus or "")[:_LONGEST_FOCUS]}

    return StructuredTool.from_function(
        compact, name="compact", description=_DESCRIPTION, response_format="content_and_artifact"
    )


def agents_order(messages: Sequence[BaseMessage]) -> Order | None:
    """The compaction that the agent's last calls asked for, if they did.

    It is read from a result's artifact, which the text of no other tool's result can imitate.
    """
    for message in reversed(messages):
        if message.type == "ai":
            break
        artifact = message.artifact if isinstance(message, ToolMessage) else None
        if isinstance(artifact, dict) and artifact.get(MARKS) == "compact":
            return Order("compact", str(artifact.get("focus") or "") or None)
    return None


def clients_order(config: RunnableConfig) -> Order | None:
    """What a run was started for, if that is not an answer. A summarizer's run takes no orders."""
    given = config.get("configurable", {}).get(_KEY)
    if given is None or config.get("metadata", {}).get("lc_source") == "summarization":
        return None
    if given in ("compact", "forget"):
        return Order(given)
    if isinstance(given, Mapping) and [*given] == ["compact"] and isinstance(given["compact"], str):
        return Order("compact", given["compact"])
    raise ValueError(f'{_KEY} must be "compact", {{"compact": focus}} or "forget", not {given!r}.')


def forget_and_stop(config: RunnableConfig, store: BaseStore | None = None) -> Flow[None]:
    """Forget the run's thread, in the graph's store and in `store`, and end the run there."""
    thread_id = config.get("configurable", {}).get("thread_id")
    with var_child_runnable_config.set(config):
        runtime = current_runtime()
    if thread_id is None or runtime is None:
        raise ValueError(f'{_KEY}="forget" is for a graph\'s run on a thread. Call forget().')
    deleted = 0
    for one in {runtime.store, store}:
        deleted += yield io(forget, aforget, thread_id, one)
    stop_run(config, {"forgotten": deleted})


def stop_run(config: RunnableConfig, outcome: dict[str, Any]) -> None:
    """End a run with an interrupt. LangGraph sets the context only for a chain's first step."""
    with var_child_runnable_config.set(config):
        interrupt(outcome)
