"""An agent that runs its own tools, built on any entry point."""

import asyncio

import pytest
from langchain.agents import create_agent
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from langchain_context_budget import (
    BudgetedChatModel,
    BudgetState,
    CompactionNode,
    ContextBudgetMiddleware,
    recall_tool,
    view,
)
from langchain_context_budget.flow import drive
from langchain_context_budget.storage import originals
from langchain_context_budget.storage.entries import MEMORY, ORIGINALS, ThreadStorage
from langchain_context_budget.storage.ledger import forget_ledgers

both = pytest.mark.parametrize("sync", [True, False], ids=["sync", "async"])


def agent_on(entry, model, tools=(), *, checkpointer=None, store=None, **options):
    """A compiled graph with `recall` among its tools. `options` go to the entry point."""
    saving = {"checkpointer": checkpointer, "store": store}
    if entry == "middleware":
        return create_agent(model, tools, middleware=[ContextBudgetMiddleware(**options)], **saving)
    tools = [*tools, recall_tool()]
    graph = StateGraph(BudgetState).add_node("tools", ToolNode(tools))
    if entry == "wrapper":
        model, first = BudgetedChatModel(model, store=store, **options), "model"
    else:
        node = CompactionNode(model, tools=tools, keep_transcript=entry != "node", **options)
        first = "compact"
        graph.add_node("compact", node).add_edge("compact", "model")
    chain = view | model.bind_tools(tools) | (lambda reply: {"messages": [reply]})
    graph.add_node("model", chain).add_conditional_edges("model", tools_condition)
    return graph.add_edge(START, first).add_edge("tools", first).compile(**saving)


def run(agent, given, config=None, sync=True, **options):
    if sync:
        return agent.invoke(given, config, **options)
    return asyncio.run(agent.ainvoke(given, config, **options))


def restart():
    """Lose all that the process remembers."""
    MEMORY.clear()
    ORIGINALS.clear()
    forget_ledgers()


def thread(name):
    return {"configurable": {"thread_id": name}}


def stored(store):
    """Every entry that the package has put in a store."""
    return store.search(("context_budget",), limit=100_000)


def saved_messages(state, config, store):
    """The originals that a thread's records name."""
    storage, records = ThreadStorage.of(config, store), state["compactions"]
    found = drive(originals.load(storage, [record["id"] for record in records], records))
    return [message for entries in found.values() for _, message in entries]
