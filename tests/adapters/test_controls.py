"""`measure`, `messages_key`, `recall=False`, `compact_tool`, and orders in a run's config."""

import asyncio
import operator
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import (
    CompactionNode,
    ContextBudgetMiddleware,
    compact_tool,
    recall_tool,
    view,
)
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, both, run, stored, thread
from tests.support.conversation import Prompts, digests, graph_with, history, step, text
from tests.support.threads import read_page

PROMPT = "You answer for the billing team. " * 20


def measured(entry, model, prompts):
    """An entry point, and a graph around it whose model has a system prompt and a tool."""
    if entry == "middleware":
        ours = ContextBudgetMiddleware(summarizer=prompts)
        options = {"system_prompt": PROMPT, "checkpointer": InMemorySaver()}
        return ours, create_agent(model, [read_page], middleware=[ours], **options)
    llm = model.bind_tools([read_page])
    options = {"system_prompt": PROMPT, "keep_transcript": entry != "node"}
    ours = CompactionNode(llm, summarizer=prompts, **options)

    def answer(state):
        return {"messages": [llm.invoke([("system", PROMPT), *view(state)])]}

    return ours, graph_with(ours, answer, checkpointer=InMemorySaver())


@both
@pytest.mark.parametrize("entry", ["node", "node keeping the transcript", "middleware"])
def test_measure_reads_a_thread_as_the_model_would_get_it(entry, sync):
    model, prompts, config = ScriptedChatModel(window=3_000), Prompts(), thread("1")
    ours, graph = measured(entry, model, prompts)

    def measure(*args, **options):
        return (
            ours.measure(*args, **options) if sync else asyncio.run(ours.ameasure(*args, **options))
        )

    empty = measure(graph, config)
    assert empty.system > 100 and empty.tools and not empty.history

    graph.update_state(config, {"messages": history()[1:]}, "model")
    before = graph.get_state(config)
    assert not measure(graph, config).fits
    assert graph.get_state(config) == before and not prompts and not model.requests

    state = graph.invoke({"messages": ["Go on."]}, config)
    reading, usage = measure(graph, config), state["messages"][-1].usage_metadata
    assert reading.fits and reading.digest
    assert reading.prompt_tokens == pytest.approx(usage["total_tokens"], rel=0.1)
    if entry == "middleware":
        assert measure(state, model=model).digest == pytest.approx(reading.digest, rel=0.1)
    else:
        assert measure(state, config) == reading


def test_measure_says_what_it_lacks():
    with pytest.raises(TypeError, match="model="):
        ContextBudgetMiddleware().measure({"messages": ["Hi"]})
    with pytest.raises(ValueError, match="messages_key"):
        CompactionNode(ScriptedChatModel()).measure({"chat": ["Hi"]})


@both
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("reducer", [add_messages, operator.add])
def test_messages_may_go_by_another_name(sync, keep, reducer):
    class State(TypedDict):
        chat: Annotated[list, reducer]
        messages: list
        compactions: Annotated[list, operator.add]

    model = ScriptedChatModel(
        replies=[step("", name="recall", query="ZX-81")[0], "Done."], window=3_000
    )
    tools = [recall_tool(messages_key="chat")]
    node = CompactionNode(
        model, tools=tools, summarizer=Prompts(), messages_key="chat", keep_transcript=keep
    )
    graph = StateGraph(State).add_node("compact", node)
    graph.add_node("model", lambda s: {"chat": [model.invoke(view(s, messages_key="chat"))]})
    graph.add_node("tools", ToolNode(tools, messages_key="chat"))
    graph.add_edge(START, "compact").add_edge("compact", "model").add_edge("tools", "compact")
    graph.add_conditional_edges("model", partial(tools_condition, messages_key="chat"))
    chat = history()
    chat[4] = AIMessage("The voucher is ZX-81, good until May.")
    state = run(graph.compile(), {"chat": chat, "messages": ["Not ours."]}, thread("1"), sync)
    assert digests(model.requests[0]) and bool(digests(state["chat"])) != keep
    assert "good until May" in state["chat"][-2].text and state["messages"] == ["Not ours."]
    assert node.measure(state).digest


@pytest.mark.parametrize("key", ["", None, "compactions", "docs"])
def test_a_wrong_messages_key_is_an_error_at_construction(key):
    with pytest.raises(ValueError, match="messages_key"):
        CompactionNode(ScriptedChatModel(), messages_key=key, documents_key="docs")


@both
def test_without_recall_no_tool_is_added_or_named(sync):
    model = ScriptedChatModel(window=3_000)
    agent = create_agent(
        model, middleware=[ContextBudgetMiddleware(recall=False, summarizer=Prompts())]
    )
    results = [message for page in range(20) for message in step(read_page(page))]
    state = run(agent, {"messages": [*history(1), *results]}, sync=sync)
    assert not agent.nodes["tools"].bound.tools_by_name and state["compactions"]
    assert "recall" not in text(model.requests[-1])
    with pytest.raises(TypeError, match="recall"):
        ContextBudgetMiddleware(recall="no")


@both
def test_an_agent_folds_its_own_history_once(entry, sync):
    calls = [
        step("", name="compact", focus="the ledger's owner")[0],
        step("", name="read_page", page=1)[0],
    ]
    model, prompts, records = (
        ScriptedChatModel(window=50_000, replies=[*calls, "Done."]),
        Prompts(),
        [],
    )
    tools = [compact_tool(), read_page]
    agent = agent_on(entry, model, tools, summarizer=prompts, on_compaction=records.append)
    run(agent, {"messages": history()}, thread("1"), sync)
    assert [bool(digests(request)) for request in model.requests] == [False, True, True]
    assert [record["reason"] for record in records] == ["requested"]
    assert "the ledger's owner" in prompts[0]


def test_another_tools_text_does_not_fold_the_history(entry):
    model, words = ScriptedChatModel(window=50_000), compact_tool().invoke({})
    agent_on(entry, model).invoke({"messages": [*history(), *step(words, name="compact")]})
    assert len(model.requests) == 1 and not digests(model.requests[0])


def ordering(command):
    return {"configurable": {"thread_id": "1", "context_budget_command": command}}


@both
def test_a_run_can_compact_or_forget_its_thread_and_call_no_model(entry, sync):
    model, prompts, store = ScriptedChatModel(window=50_000), Prompts(), InMemoryStore()
    agent = agent_on(entry, model, checkpointer=InMemorySaver(), store=store, summarizer=prompts)
    run(agent, {"messages": history()}, thread("1"), sync)
    stop = {"interrupt_after": ["compact"]} if "node" in entry else {}
    run(agent, {"messages": []}, ordering({"compact": "the ledger's owner"}), sync, **stop)
    assert len(model.requests) == 1 and "the ledger's owner" in prompts[0]

    run(agent, {"messages": ["Go on."]}, thread("1"), sync)
    assert len(model.requests) == 2 and digests(model.requests[1])
    entries = len(stored(store))
    (stopped,) = run(agent, {"messages": []}, ordering("forget"), sync)["__interrupt__"]
    assert stopped.value["forgotten"] >= entries > 0
    assert not stored(store) and len(model.requests) == 2


def test_an_unknown_command_is_an_error(entry):
    with pytest.raises(ValueError, match="context_budget_command"):
        agent_on(entry, ScriptedChatModel()).invoke({"messages": ["Hi"]}, ordering("tidy"))


def test_a_form_does_not_ask_for_records_but_a_caller_may_pass_them(entry):
    model, prompts = ScriptedChatModel(window=3_000), Prompts()
    agent = agent_on(entry, model, summarizer=prompts)
    assert [*agent.get_input_jsonschema()["properties"]] == ["messages"]
    state, paid = agent.invoke({"messages": history()}), len(prompts)
    again = agent.invoke(
        state | {"messages": [*state["messages"], HumanMessage("Go on.")]}, thread("2")
    )
    assert again["compactions"] == state["compactions"]
    assert len(prompts) == paid or entry == "wrapper"
