"""The default node beside other nodes of its step, in a graph and in a subgraph."""

from typing import TypedDict

import pytest
from deepagents import DeepAgentState
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

from langchain_context_budget import BudgetState, CompactionNode
from langchain_context_budget.testing import ScriptedChatModel
from tests.adapters.test_lifetimes import TURNS, around, built_once, question, talk
from tests.support.agents import both, run, thread
from tests.support.conversation import Prompts, digests, graph_with, history

ASIDE = "From a branch."


def aside(state):
    return {"messages": [AIMessage(ASIDE)]}


def beside(name, model, prompts, *, sent=False):
    graph = StateGraph(BudgetState).add_node("compact", CompactionNode(model, summarizer=prompts))
    graph.add_node(name, aside)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_conditional_edges(START, lambda s: ["compact", Send(name, s) if sent else name])
    return graph.add_edge(["compact", name], "model").compile()


@pytest.mark.parametrize(("name", "sent"), [("retrieve", False), ("audit", True)])
def test_a_subgraph_leaves_its_parent_whole_and_is_as_cheap_as_standing_alone(name, sent):
    model, prompts = ScriptedChatModel(window=3_000), Prompts()
    messages = talk(around(beside(name, model, prompts, sent=sent)))["messages"]
    expected = [text for n in range(1, TURNS) for text in (question(n), ASIDE, "OK.")]
    assert [message.text for message in messages[3:]] == expected
    assert 0 < len(prompts) <= built_once() + 1
    assert len(digests(model.requests[-1])) == 1 and model.requests[-1][-1].text == ASIDE


@both
def test_a_digest_that_would_overwrite_a_message_of_the_parent_is_refused(sync):
    graph = around(beside("audit", ScriptedChatModel(window=3_000), Prompts()))
    with pytest.raises(ValueError, match="a message of the parent graph"):
        run(graph, {"messages": history()}, thread("1"), sync)
    kept = graph.get_state(thread("1")).values["messages"]
    assert [message.text for message in kept] == [message.text for message in history()]


def test_a_subgraph_with_no_reducer_leaves_no_digest_in_its_parent():
    class Plain(TypedDict):
        messages: list
        compactions: list

    def answer(state):
        return {"messages": [*state["messages"], model.invoke(state["messages"])]}

    model, prompts = ScriptedChatModel(window=3_000), Prompts()
    child = graph_with(CompactionNode(model, summarizer=prompts), answer, Plain)
    messages = talk(around(child, MessagesState))["messages"]
    assert len(messages) == 2 * TURNS and not digests(messages)
    assert 0 < len(prompts) <= built_once() + 1


def test_a_subgraph_whose_reducer_merges_equal_ids_still_has_its_digest():
    model, prompts = ScriptedChatModel(window=3_000), Prompts()

    class State(DeepAgentState):
        compactions: list

    def answer(state):
        return {"messages": [model.invoke(state["messages"])]}

    child = graph_with(CompactionNode(model, summarizer=prompts), answer, State)
    messages = talk(around(child))["messages"]
    assert digests(model.requests[-1])
    assert len(messages) == 2 * TURNS and not digests(messages)


@both
def test_a_message_is_kept_when_both_nodes_are_reached_by_send(sync):
    node = CompactionNode(ScriptedChatModel(window=3_000), summarizer="extractive")
    graph = StateGraph(BudgetState).add_node("compact", node).add_node("aside", aside)
    graph.add_conditional_edges(START, lambda s: [Send("aside", s), Send("compact", s)])
    state = run(graph.compile(InMemorySaver()), {"messages": history()}, thread("1"), sync)
    assert digests(state["messages"]) and state["messages"][-1].text == ASIDE
