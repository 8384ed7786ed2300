"""Use the recall tool as a model does."""

import re

from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode

from langchain_context_budget import BudgetState, recall_tool

_MORE = re.compile(r"\n\[More follows: ref=(\w+@\d+)\]\Z")


def split_page(page):
    """A page's text, and the ref of the next page if there is one."""
    more = _MORE.search(page)
    return (page[: more.start()], more[1]) if more else (page, None)


def read_all(recall, ref):
    """Join all the pages of a ref. `recall` takes the tool's arguments as keywords."""
    pages = []
    while ref:
        text, ref = split_page(recall(ref=ref))
        pages.append(text)
    return "".join(pages)


def recaller(state, config=None, store=None):
    """A function that calls recall through a `ToolNode`, in a graph with this state and store."""
    builder = StateGraph(BudgetState).add_node("tools", ToolNode([recall_tool()]))
    graph = builder.add_edge(START, "tools").compile(store=store)

    def recall(**args):
        call = AIMessage("", tool_calls=[{"name": "recall", "args": args, "id": "recalling"}])
        given = {**state, "messages": [*state["messages"], call]}
        return graph.invoke(given, config)["messages"][-1].content

    return recall
