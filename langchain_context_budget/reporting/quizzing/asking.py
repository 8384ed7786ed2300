"""Play a recorded conversation, and put questions to it as it stood at some point.

A thread's state is a value here, so a question can be asked of a copy and leave no trace.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypedDict

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore

from langchain_context_budget.adapters.node import CompactionNode
from langchain_context_budget.compaction.records import Compaction, merge_records
from langchain_context_budget.compaction.view import view
from langchain_context_budget.messages.text import calls_of
from langchain_context_budget.messages.turns import role_of
from langchain_context_budget.reporting.recorded_calls import call_points


@dataclass(frozen=True)
class ThreadState:
    """All that a thread carries from one model call to the next."""

    messages: Sequence[BaseMessage] = ()
    compactions: Sequence[Compaction] = ()
    store: InMemoryStore = field(default_factory=InMemoryStore)

    def plus(self, messages: Sequence[BaseMessage]) -> ThreadState:
        """The same thread, further on."""
        return replace(self, messages=[*self.messages, *messages])

    def fork(self) -> ThreadState:
        """A copy with a store of its own."""
        store = InMemoryStore()
        for item in self.store.search((), limit=sys.maxsize):
            store.put(item.namespace, item.key, item.value)
        return replace(self, store=store)


type Prepare = Callable[[ThreadState], tuple[ThreadState, list[BaseMessage]]]
"""What happens ahead of a model call. It gives the new state, and the request."""


class _GraphState(TypedDict):
    """`BudgetState`, less the reducer that would copy every message on every call."""

    messages: list[BaseMessage]
    compactions: Annotated[list[Compaction], merge_records]


def through(node: CompactionNode, config: RunnableConfig) -> Prepare:
    """Prepare requests with a node that keeps the transcript, in a graph as a user would."""
    graph = StateGraph(_GraphState).add_node("compact", node).add_edge(START, "compact").compile()

    def prepare(state: ThreadState) -> tuple[ThreadState, list[BaseMessage]]:
        given: Any = {"messages": [*state.messages], "compactions": [*state.compactions]}
        after = graph.copy({"store": state.store}).invoke(given, config)
        return replace(state, compactions=after["compactions"]), view(after)

    return prepare


def play(
    messages: Sequence[BaseMessage],
    prepare: Prepare,
    respond: Callable[[int, list[BaseMessage]], BaseMessage],
    stops: Collection[int],
) -> Iterator[tuple[int, ThreadState]]:
    """Make a conversation's model calls in order, and give a copy of its state at each stop.

    Args:
        messages: The recording. Each message needs an id of its own.
        prepare: Runs ahead of each call.
        respond: Given a recorded reply's position and its request, it returns the reply to keep.
        stops: Lengths of the conversation. Play ends at the last.
    """
    state, done, calls = ThreadState(), 0, call_points(messages)
    for at in sorted({*stops, *(call for call in calls if call < max(stops))}):
        state, done = state.plus(messages[done:at]), at
        if at in stops:
            yield at, state.fork()
        if at in calls and at < max(stops):
            state, request = prepare(state)
            state, done = state.plus([respond(at, request)]), at + 1


def request_for(question: str, state: ThreadState, prepare: Prepare) -> list[BaseMessage]:
    """What the model would be sent if the user asked this next."""
    return prepare(state.fork().plus([HumanMessage(question, id="quiz-question")]))[1]


def pause_before(messages: Sequence[BaseMessage], length: int) -> int:
    """The greatest length, up to this one, at which the user could speak next; or 0."""
    open_calls: set[str] = set()
    pause = 0
    for number, message in enumerate(messages[:length], 1):
        if (role := role_of(message)) == "assistant":
            open_calls = {call["id"] for call in calls_of(message)}
        elif isinstance(message, ToolMessage):
            open_calls.discard(message.tool_call_id)
        elif role == "tool":  # In Anthropic's form, one message holds all the results.
            open_calls.clear()
        if role in ("assistant", "tool") and not open_calls:
            pause = number
    return pause
