"""Threads that another library compacted go on under this one, and the other way round."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from langchain_context_budget import Budget
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, thread
from tests.support.conversation import Prompts, digests, history, part, step, text
from tests.support.providers import OpenAIChat
from tests.support.threads import prose

SUMMARY = "The user wants order 7 sent to Lisbon."
CONFIG = thread("1")


def carry_on(entry, saver):
    """Go on with a thread until it has been folded. Gives the last request."""
    model = ScriptedChatModel(window=3_000)
    agent = agent_on(entry, model, checkpointer=saver, summarizer=Prompts())
    for turn in range(20):
        agent.invoke({"messages": [prose(150, turn)]}, CONFIG)
    assert digests(model.requests[-1]) and not model.rejected
    assert all(text(request).count(SUMMARY) == 1 for request in model.requests)
    return model.requests[-1]


def test_the_summary_of_summarization_middleware_becomes_notes(entry):
    saver, summarizer = InMemorySaver(), ScriptedChatModel(replies=[SUMMARY])
    theirs = SummarizationMiddleware(summarizer, trigger=("messages", 20), keep=("messages", 4))
    before = create_agent(ScriptedChatModel(), middleware=[theirs], checkpointer=saver)
    assert SUMMARY in before.invoke({"messages": history()[1:]}, CONFIG)["messages"][0].text
    assert SUMMARY in "".join(part(carry_on(entry, saver), "notes"))


def test_the_summary_of_langmem_stays(entry):
    short_term = pytest.importorskip("langmem.short_term")

    class State(MessagesState):
        context: dict

    saver = InMemorySaver()
    theirs = short_term.SummarizationNode(
        model=ScriptedChatModel(replies=[SUMMARY]),
        max_tokens=5_000,
        max_tokens_before_summary=3_000,
        output_messages_key="messages",
    )
    before = StateGraph(State).add_node("summarize", theirs).add_edge(START, "summarize")
    state = before.compile(saver).invoke({"messages": history()[1:]}, CONFIG)
    assert SUMMARY in state["messages"][0].text
    assert SUMMARY in carry_on(entry, saver)[0].text


def test_a_thread_goes_on_without_this_package(entry, serve):
    saver, budget = InMemorySaver(), Budget(window=3_000)
    ours = agent_on(entry, ScriptedChatModel(), checkpointer=saver, budget=budget)
    kept = ours.invoke({"messages": [*history(), *step(prose(4_000))]}, CONFIG)["messages"]
    # The serializer names the module of each class that it stores, and imports it to read.
    stored = repr((saver.storage, saver.blobs, saver.writes))
    assert "langchain_core" in stored and "langchain_context_budget" not in stored

    server = serve(OpenAIChat)
    state = create_agent(server.model(), checkpointer=saver).invoke({"messages": "Go on."}, CONFIG)
    assert state["messages"][:-2] == kept and not server.rejections
    assert ("<digest>" in server.requests[0].text) == (entry == "node")
