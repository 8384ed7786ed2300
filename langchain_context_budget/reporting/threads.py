"""Get a checkpointed thread's whole conversation back, however it has been rewritten."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.view import read
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.turns import as_messages


@dataclass(frozen=True)
class Snapshot:
    """A rewrite: how many messages the conversation had by then, and what it left of them."""

    length: int
    shown: list[BaseMessage]


@dataclass(frozen=True)
class Thread:
    """A thread's messages as they were first written, its records, and each rewrite by its id."""

    messages: list[BaseMessage]
    records: list[Compaction]
    snapshots: dict[str, Snapshot]

    @classmethod
    def of(cls, graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> Thread:
        """Read it from the graph's checkpoints."""
        messages: list[BaseMessage] = []
        snapshots: dict[str, Snapshot] = {}
        records: list[Compaction] = []
        known: set[str | None] = set()
        length = 0
        for shown, records in reversed([*_turning_points(graph, config)]):
            messages += [
                message
                for at, message in enumerate(shown)
                if (message.id not in known if message.id else at >= length)
                and not marks_of(message).get("role")
            ]
            known.update(message.id for message in shown)
            length = len(shown)
            if records and records[-1]["view"] is None:
                snapshots.setdefault(records[-1]["id"], Snapshot(len(messages), shown))
        return cls(messages, records, snapshots)


State = tuple[list[BaseMessage], list[Compaction]]


def _turning_points(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig) -> Iterator[State]:
    """The newest state, then the states on either side of each rewrite, newest first.

    It follows parents, because `get_state_history` mixes in the checkpoints of other forks.
    """
    later: State | None = None
    at: RunnableConfig | None = config
    while at:
        snapshot = graph.get_state(at)
        messages = as_messages(read(snapshot.values, "messages") or [])
        state = messages, read(snapshot.values, "compactions") or []
        if later is None:
            yield state
        elif len(later[1]) > len(state[1]):
            yield from (later, state)
        if all(record["view"] for record in state[1]):
            return
        later, at = state, snapshot.parent_config
