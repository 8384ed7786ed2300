"""One checkpointed conversation with tools, through each of the package's entry points."""

import random

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from langchain_context_budget import (
    BudgetedChatModel,
    BudgetState,
    CompactionNode,
    ContextBudgetMiddleware,
    view,
)

TASK = "Track order 7 for me."
WORDS = ("order", "parcel", "left", "the", "north", "depot", "on", "time", "after", "a", "check")


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words)) + "."


def chat(thread, turns):
    thread.say(TASK)
    for turn in range(turns):
        thread.say(prose(200, turn))
    return thread


def history(turns):
    said = [(AIMessage("Noted."), HumanMessage(prose(200, turn))) for turn in range(turns)]
    return [HumanMessage(TASK), *(message for turn in said for message in turn)]


def read_page(page: int) -> str:
    """Read one page of the shipping log."""
    return prose(300, page)


class Thread:
    def __init__(self, graph):
        self.graph = graph
        self.config = {"configurable": {"thread_id": "one"}, "recursion_limit": 1_000}

    def say(self, content):
        return self.graph.invoke({"messages": [HumanMessage(content)]}, self.config)["messages"][-1]

    def stream(self, content):
        """Yield the text of the reply as the user would see it arrive."""
        turn = {"messages": [HumanMessage(content)]}
        for chunk, _ in self.graph.stream(turn, self.config, stream_mode="messages"):
            yield chunk.text

    @property
    def records(self):
        state = self.graph.get_state(self.config).values
        if "compactions" in state:
            return state["compactions"]
        on_replies = (m.response_metadata.get("compactions", ()) for m in state["messages"])
        return [record for records in on_replies for record in records]


def wrapper(llm, tools=(), **settings):
    llm = BudgetedChatModel(llm, **{"summarizer": "extractive"} | settings)
    return Thread(create_agent(llm, tools, checkpointer=InMemorySaver()))


def middleware(llm, tools=(), around=(), **settings):
    budget = ContextBudgetMiddleware(**{"summarizer": "extractive"} | settings)
    return Thread(
        create_agent(llm, tools, middleware=[*around, budget], checkpointer=InMemorySaver())
    )


def node(llm, tools=(), **settings):
    bound = llm.bind_tools(tools) if tools else llm
    shown = view if settings.get("keep_transcript") else lambda state: state["messages"]
    compact = CompactionNode(llm, tools=tools, **{"summarizer": "extractive"} | settings)
    graph = StateGraph(BudgetState)
    graph.add_node("compact", compact)
    graph.add_node("model", lambda state: {"messages": [bound.invoke(shown(state))]})
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "compact").add_edge("compact", "model").add_edge("tools", "compact")
    graph.add_conditional_edges("model", tools_condition)
    return Thread(graph.compile(checkpointer=InMemorySaver()))


def transcript_node(llm, tools=(), **settings):
    return node(llm, tools, keep_transcript=True, **settings)


# The node runs ahead of the call, so only these two see a provider's answer.
CALLERS = (wrapper, middleware)
ENTRY_POINTS = (*CALLERS, node, transcript_node)
