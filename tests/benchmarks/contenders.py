"""Each contender's set-up. Peers are imported on use, since they are optional."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    SummarizationMiddleware,
)
from langchain_core.messages import trim_messages
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore

import langchain_context_budget as ours
from tests.benchmarks.provider import REPLY, SUMMARY_ROOM

TRIGGER, KEEP = 0.8, 0.25


@dataclass(frozen=True)
class Setting:
    """What every contender is given.

    Attributes:
        tools: OpenAI schemas.
        system: The system message, in a list that may be empty.
        fixed: The tokens of those two.
        count: The counter of messages for peers that take one.
        result: What every tool runs. Without it a graph ends after one model call.
        outer: Middleware that an agent gets ahead of the contender's.
    """

    model: Any
    summarizer: Any
    window: int
    tools: Any = ()
    system: Any = ()
    fixed: int = 0
    count: Callable = count_tokens_approximately
    result: Callable | None = None
    outer: Any = ()
    checkpointer: Any = None
    store: Any = None

    @property
    def budget(self):
        return ours.Budget(window=self.window)

    def share(self, fraction):
        """A share of the room that the system prompt, the tools and the reply leave."""
        return max(int(fraction * (self.window - REPLY - self.fixed)), 1)

    def runnable_tools(self):
        return [
            StructuredTool(
                name=f["name"],
                description=f.get("description", ""),
                args_schema=f["parameters"],
                func=self.result,
            )
            for f in (tool["function"] for tool in self.tools)
        ]


def graph(s, *, model=None, before=None, state=MessagesState, view=lambda state: state["messages"]):
    """A plain graph, with an optional node ahead of the model's."""
    llm = model or s.model
    llm = llm.bind_tools(s.tools) if s.tools else llm

    def call(state):
        return {"messages": [llm.invoke([*s.system, *view(state)])]}

    async def acall(state):
        return {"messages": [await llm.ainvoke([*s.system, *view(state)])]}

    nodes = [*([("before", before)] if before else []), ("model", RunnableLambda(call, acall))]
    builder = StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0][0])
    if s.result:
        builder.add_node("tools", ToolNode(s.runnable_tools())).add_edge("tools", nodes[0][0])
        builder.add_conditional_edges("model", tools_condition)
    return builder.compile(checkpointer=s.checkpointer, store=s.store)


def agent(s, *middleware):
    return create_agent(
        s.model,
        s.runnable_tools(),
        system_prompt=next(iter(s.system), None),
        middleware=[*s.outer, *middleware],
        checkpointer=s.checkpointer,
        store=s.store,
    )


def wrapper(s):
    return graph(s, model=ours.BudgetedChatModel(s.model, budget=s.budget, summarizer=s.summarizer))


def node(s):
    compact = ours.CompactionNode(
        s.model,
        budget=s.budget,
        summarizer=s.summarizer,
        tools=s.tools,
        system_prompt=next(iter(s.system), None),
    )
    return graph(s, before=compact, state=ours.BudgetState)


def middleware(s):
    return agent(s, ours.ContextBudgetMiddleware(budget=s.budget, summarizer=s.summarizer))


def extractive(build, s):
    return build(replace(s, summarizer="extractive"))


def summarization(s):
    # It has no default trigger, and without one does nothing.
    trigger = ("fraction", TRIGGER)
    return agent(s, SummarizationMiddleware(s.model, summarizer=s.summarizer, trigger=trigger))


def _tuned(s):
    """The trigger is also compared with reported usage, so it includes the fixed part."""
    return {
        "summarizer": s.summarizer,
        "trigger": ("tokens", s.fixed + s.share(TRIGGER)),
        "trim_tokens_to_summarize": None,
    }


def summarization_tuned(s):
    def count(messages):
        return s.fixed + s.count(messages)

    keep = ("tokens", s.fixed + s.share(KEEP))
    return agent(s, SummarizationMiddleware(s.model, keep=keep, token_counter=count, **_tuned(s)))


def _backend():
    from deepagents.backends import StoreBackend

    return StoreBackend(store=InMemoryStore(), namespace=lambda _: ("files",))


def deepagents(s):
    from deepagents.middleware.summarization import create_summarization_middleware

    return agent(s, create_summarization_middleware(s.model, _backend(), summarizer=s.summarizer))


def deepagents_tuned(s):
    from deepagents.middleware import summarization as deep

    schemas = s.fixed - s.count(s.system)

    def count(messages, tools=None):
        return s.count(messages) + (schemas if tools else 0)

    tuned = _tuned(s) | {"keep": ("tokens", s.share(KEEP)), "token_counter": count}
    tuned["truncate_args_settings"] = {key: tuned[key] for key in ("trigger", "keep")}
    return agent(s, deep.SummarizationMiddleware(s.model, backend=_backend(), **tuned))


def context_editing(s):
    edit = ClearToolUsesEdit(trigger=s.share(TRIGGER), clear_tool_inputs=True)
    return agent(s, ContextEditingMiddleware(edits=[edit], token_counter=s.count))


class _Summarized(MessagesState):
    context: dict
    summarized_messages: list


def langmem(s):
    from langmem.short_term import SummarizationNode

    summarize = SummarizationNode(
        model=s.summarizer,
        max_tokens=s.share(1),
        max_tokens_before_summary=min(s.share(TRIGGER), s.share(1) - SUMMARY_ROOM),
        max_summary_tokens=SUMMARY_ROOM,
        token_counter=s.count,
    )
    return graph(
        s, before=summarize, state=_Summarized, view=lambda state: state["summarized_messages"]
    )


def trim(s):
    # An agent's latest user message is often out of reach, so a reply may start the history too.
    last = trim_messages(max_tokens=s.share(1), token_counter=s.count, start_on=("human", "ai"))
    return graph(s, view=lambda state: last.invoke(state["messages"]))


ENTRY_POINTS = {"wrapper": wrapper, "node": node, "middleware": middleware}
OURS = ENTRY_POINTS | {f"{n}-extractive": partial(extractive, b) for n, b in ENTRY_POINTS.items()}
PEERS = {
    "summarization": summarization,
    "summarization-tuned": summarization_tuned,
    "deepagents": deepagents,
    "deepagents-tuned": deepagents_tuned,
    "langmem": langmem,
    "context-editing": context_editing,
    "trim-messages": trim,
    "bare": graph,
}
CONTENDERS = OURS | PEERS


def installed(name):
    package = name.partition("-")[0]
    return package not in ("deepagents", "langmem") or find_spec(package) is not None
