import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from langchain_context_budget import BudgetExceededError, BudgetState, CompactionNode, view
from langchain_context_budget.compaction.policy import Policy
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.conversation import (
    TASK,
    Prompts,
    chat,
    digests,
    graph_with,
    history,
    opening,
    prose,
    step,
    text,
)

THREAD = {"configurable": {"thread_id": "1"}}


@pytest.fixture
def model():
    return ScriptedChatModel(window=3_000, replies=["The answer."])


def agent(model, state=BudgetState, *, checkpointer=None, **options):
    node = CompactionNode(model, **{"summarizer": "extractive"} | options)

    def answer(state):
        return {"messages": [model.invoke(view(state))]}

    return graph_with(node, answer, state, checkpointer=checkpointer)


def test_a_state_under_the_trigger_gets_no_update(model):
    assert CompactionNode(model).invoke({"messages": history(3)}) == {}


def test_the_update_rewrites_messages_and_appends_a_record(model):
    messages = add_messages([], history())
    update = CompactionNode(model, summarizer="extractive").invoke({"messages": messages})
    rewritten = add_messages(messages, update["messages"])
    assert update["messages"][-1] is messages[-1]
    assert [digest.text for digest in digests(rewritten)] == [update["compactions"][0]["digest"]]
    assert rewritten[:2] == messages[:2] and rewritten[-4:] == messages[-4:]


@pytest.mark.parametrize("keep", [False, True])
def test_records_and_the_view_survive_a_strict_checkpoint(model, keep):
    saver = InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    first = agent(model, checkpointer=saver, keep_transcript=keep).invoke(
        {"messages": history()}, THREAD
    )
    restarted = agent(model, checkpointer=saver, keep_transcript=keep)
    state = restarted.invoke({"messages": ["More?"]}, THREAD)
    assert state["compactions"] == first["compactions"] != []
    assert text(model.requests[1]).startswith(text(model.requests[0]))
    assert (len(state["messages"]) == 85) == keep


@pytest.mark.parametrize("keep", [False, True])
async def test_the_stream_has_the_record_and_nothing_of_the_summarizer(model, keep):
    graph = agent(model, summarizer=ScriptedChatModel(replies=["Secret."]), keep_transcript=keep)
    stream = graph.astream({"messages": history()}, stream_mode=["messages", "custom"])
    parts = [part async for part in stream]
    assert "".join(data[0].text for mode, data in parts if mode == "messages") == "The answer."
    assert all(data[0].type == "AIMessageChunk" for mode, data in parts if mode == "messages")
    assert [data["type"] for mode, data in parts if mode == "custom"] == ["compaction"]
    events = [event async for event in graph.astream_events({"messages": history(41)})]
    tokens = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == "The answer."
    run = graph.stream_events({"messages": history(42)}, version="v3")
    assert [str(message.text) for message in run.messages] == ["The answer."]


def test_an_open_call_stays_at_the_tail_through_an_interrupt(model):
    call, _ = step("", name="write", body=prose(400))

    def tools(state):
        (pending,) = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(interrupt(pending), tool_call_id=pending["id"])]}

    node = CompactionNode(model, summarizer="extractive")
    graph = graph_with(node, tools, checkpointer=InMemorySaver())
    paused = graph.invoke({"messages": [*history(), call]}, THREAD)
    messages = graph.invoke(Command(resume="Approved."), THREAD)["messages"]
    assert paused["compactions"] and paused["__interrupt__"][0].value == call.tool_calls[0]
    assert messages[-2].tool_calls == call.tool_calls and messages[-1].text == "Approved."


def test_the_arguments_of_a_call_that_has_not_run_are_never_clipped(model):
    with pytest.raises(BudgetExceededError):
        agent(model).invoke({"messages": [*opening(), step("", body=prose(9_000))[0]]})


def test_tools_and_a_system_prompt_outside_the_state_are_counted(model):
    schema = {"name": "big", "description": prose(1_000), "parameters": {"type": "object"}}
    state = {"messages": history(12)}
    assert not CompactionNode(model, summarizer="extractive", tools=[schema]).invoke(state)
    for llm, tools in [(model, [schema]), (model.bind_tools([schema]), [])]:
        node = CompactionNode(llm, summarizer="extractive", tools=tools, system_prompt=prose(700))
        assert node.invoke(state)["compactions"]


def test_reported_usage_reveals_a_system_prompt_that_the_node_was_not_told_of():
    model = ScriptedChatModel(window=6_000, replies=[prose(60)])

    def answer(state):
        return {"messages": [model.invoke([("system", prose(2_000)), *state["messages"]])]}

    graph = graph_with(
        CompactionNode(model, summarizer="extractive"), answer, checkpointer=InMemorySaver()
    )
    for n in range(80):
        state = graph.invoke({"messages": [f"Question {n}?"]}, THREAD)
    assert state["compactions"] and not model.rejected


def test_documents_under_a_state_key_are_counted_and_shed(model):
    class State(BudgetState):
        docs: Annotated[list, operator.add]

    docs = [Document(f"{topic} {prose(900)}") for topic in ("Apples", "Refunds", "Pears", "Figs")]
    graph = agent(model, State, documents_key="docs")
    state = graph.invoke({"messages": ["How do refunds work?"], "docs": docs})
    assert docs[1] in state["docs"] and len(state["docs"]) == 2
    assert [message.text for message in state["messages"]] == [
        "How do refunds work?",
        "The answer.",
    ]


def test_a_state_without_compactions_is_told_so(model):
    with pytest.warns(UserWarning, match="BudgetState"):
        assert digests(agent(model, MessagesState).invoke({"messages": history()})["messages"])
    with pytest.raises(ValueError, match="BudgetState"):
        agent(model, MessagesState, keep_transcript=True).invoke({"messages": history()})


class Appending(TypedDict):
    messages: Annotated[list, operator.add]
    compactions: list


class Typed(BaseModel):
    messages: Annotated[list, add_messages]
    compactions: Annotated[list, operator.add] = []


@pytest.mark.parametrize("schema", [Appending, Typed])
def test_other_reducers_and_state_classes_are_rewritten_rightly(model, schema):
    graph = agent(model, schema)
    state = graph.invoke({"messages": history()})
    state = graph.invoke(state | {"messages": [*state["messages"], *history()[3:]]})
    assert state["messages"][:-1] == model.requests[-1]
    assert len(digests(state["messages"])) == 1 and len(state["compactions"]) == 2


def beside(model, name, state=BudgetState):
    graph = StateGraph(state).add_node("compact", CompactionNode(model, summarizer="extractive"))
    graph.add_node(name, lambda state: {"messages": [AIMessage("From a branch.")]})
    return graph.add_edge(START, "compact").add_edge(START, name).compile()


@pytest.mark.parametrize("name", ["a_runs_first", "z_runs_last"])
@pytest.mark.parametrize("loop", [False, True])
def test_a_parallel_nodes_message_is_kept_in_its_place(model, name, loop):
    turns = [message for n in range(30) for message in step(prose(90, n))]
    given = [*opening(), *chat(1), *turns] if loop else history()
    messages = beside(model, name).invoke({"messages": given})["messages"]
    assert [m.text for m in messages[-3:]] == [given[-2].text, given[-1].text, "From a branch."]
    assert messages[1].text == TASK and messages[3:4] == digests(messages)
    assert not loop or messages[5].text == "Question 1?"


def test_a_rewrite_that_could_lose_a_parallel_message_is_refused(model):
    with pytest.raises(ValueError, match="keep_transcript=True"):
        beside(model, "other", Appending).invoke({"messages": history()})


def test_recalled_passages_that_cannot_be_inserted_are_skipped(model, monkeypatch):
    admit = Policy.admit

    def recalling(self, draft, reason, focus):
        plan = yield from admit(self, draft, "requested", focus)
        plan.record["reason"] = "recall"
        return plan

    monkeypatch.setattr(Policy, "admit", recalling)
    state = beside(model, "other", Appending).invoke({"messages": history(20)})
    assert state["messages"][:-1] == history(20) and "compactions" not in state


@pytest.mark.parametrize("keep", [True, False])
def test_a_subgraph_loses_no_message_and_doubles_no_record(model, keep):
    child = agent(model, keep_transcript=keep)
    parent = StateGraph(BudgetState).add_node("child", child).add_edge(START, "child")
    graph = parent.compile(InMemorySaver())
    graph.invoke({"messages": history()}, THREAD)
    for n in range(3):
        state = graph.invoke({"messages": [HumanMessage(f"Later {n}?")]}, THREAD)
        assert len(digests(model.requests[-1])) == 1 and model.requests[-1][1].text == TASK
    ids = [record["id"] for record in state["compactions"]]
    assert len(ids) == len(set(ids)) and (len(ids) == 1 or not keep)
    assert [m.text for m in state["messages"][:82]] == [m.text for m in history()]
    assert not model.rejected


class Replaced(TypedDict):
    messages: list
    compactions: list


@pytest.mark.parametrize("schema", [BudgetState, Appending, Replaced])
@pytest.mark.parametrize("subgraphs", [False, True])
def test_no_digest_is_streamed_from_a_subgraph_whatever_its_reducer(model, schema, subgraphs):
    parent = (
        StateGraph(BudgetState).add_node("child", agent(model, schema)).add_edge(START, "child")
    )
    parts = parent.compile().stream(
        {"messages": history()}, stream_mode="messages", subgraphs=subgraphs, version="v2"
    )
    assert "".join(part["data"][0].text for part in parts) == "The answer."
    assert digests(model.requests[0])


@pytest.mark.parametrize("keep", [False, True])
async def test_compact_folds_a_checkpointed_thread_on_demand(keep):
    model, prompts = ScriptedChatModel(window=50_000), Prompts()
    node = CompactionNode(model, summarizer=prompts, keep_transcript=keep)
    graph = graph_with(
        node, lambda s: {"messages": [model.invoke(view(s))]}, checkpointer=InMemorySaver()
    )
    graph.invoke({"messages": history()}, THREAD)
    record = await node.acompact(graph, THREAD, focus="the migration")
    assert node.compact(graph, THREAD) is None and graph.get_state(THREAD).next == ()
    assert graph.invoke({"messages": ["More?"]}, THREAD)["compactions"] == [record]
    assert digests(model.requests[-1]) and "the migration" in prompts[0]
