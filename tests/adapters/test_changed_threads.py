"""Threads that are paused, rewound, cleared or sent again whole, as applications do."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from langchain_context_budget import BudgetState, CompactionNode, ContextBudgetMiddleware
from langchain_context_budget.testing import ScriptedChatModel
from tests.adapters.test_inner_middleware import SECRET, Editing, redact
from tests.adapters.test_lifetimes import TURNS, around, built_once, question
from tests.adapters.test_lost_records import FACT, QUESTION, more, searching, with_fact
from tests.support.agents import agent_on, both, restart, run, thread
from tests.support.conversation import Prompts, digests, history, step, text

ONE = thread("1")


def compact(entry, graph, sync):
    return entry.compact(graph, ONE) if sync else asyncio.run(entry.acompact(graph, ONE))


def answering(model):
    return lambda state: {"messages": [model.invoke(state["messages"])]}


@both
@pytest.mark.parametrize("kind", ["middleware", "node"])
def test_compact_leaves_a_pending_interrupt_as_it_is(kind, sync):
    def pay() -> str:
        """Pay."""
        return interrupt("Sure?")

    model = ScriptedChatModel(window=50_000, replies=[step("", name="pay")[0], "Paid."])
    if kind == "middleware":
        ours = ContextBudgetMiddleware(summarizer=(prompts := Prompts()))
        graph = create_agent(model, [pay], middleware=[ours], checkpointer=InMemorySaver())
    else:
        ours = CompactionNode(model, summarizer=(prompts := Prompts()))
        builder = StateGraph(BudgetState).add_node("compact", ours)
        builder.add_node("model", answering(model)).add_node("tools", ToolNode([pay]))
        builder.add_edge(START, "compact").add_edge("compact", "model").add_edge("tools", "compact")
        graph = builder.add_conditional_edges("model", tools_condition).compile(InMemorySaver())
    [asked] = graph.invoke({"messages": history()}, ONE)["__interrupt__"]

    with pytest.raises(ValueError, match="waiting at an interrupt"):
        compact(ours, graph, sync)

    assert not prompts
    assert graph.invoke(Command(resume={asked.id: "Yes."}), ONE)["messages"][-2].text == "Yes."
    assert compact(ours, graph, sync)


def two_answers(first, second):
    node = CompactionNode(first, summarizer=Prompts())
    builder = StateGraph(BudgetState).add_node("compact", node).add_edge(START, "compact")
    for name, model in (("first", first), ("second", second)):
        builder.add_node(name, answering(model)).add_edge("compact", name)
    return node, builder.compile(InMemorySaver())


@both
def test_compact_folds_a_thread_whose_last_step_had_two_nodes(sync):
    node, graph = two_answers(*[ScriptedChatModel(window=50_000)] * 2)
    graph.invoke({"messages": history()}, ONE)

    record = compact(node, graph, sync)

    snapshot = graph.get_state(ONE)
    assert snapshot.values["compactions"] == [record] and digests(snapshot.values["messages"])
    assert not snapshot.next


def test_compact_has_no_node_run_twice():
    node, graph = two_answers(first := ScriptedChatModel(window=50_000), first)
    graph.invoke({"messages": history()}, ONE, interrupt_after=["compact"])
    snapshot = graph.get_state(ONE)
    graph.checkpointer.put_writes(snapshot.config, [("messages", ["Done."])], snapshot.tasks[0].id)

    with pytest.raises(ValueError, match=r"\['first'\] had finished"):
        node.compact(graph, ONE)


@both
def test_a_fork_recalls_its_own_past_and_nothing_of_the_branch_that_it_left(entry, sync):
    model = searching()
    graph = agent_on(entry, model, summarizer=Prompts(), checkpointer=InMemorySaver())
    run(graph, {"messages": with_fact()}, ONE, sync)
    fork = graph.get_state(ONE).config
    run(graph, {"messages": ["The Lisbon voucher is void.", *more(1)]}, ONE, sync)
    restart()
    run(graph, {"messages": more(2)[1:]}, fork, sync)
    run(graph, {"messages": [QUESTION]}, ONE, sync)
    assert FACT in model.requests[-1][-1].text and "void" not in text(model.requests[-1])


@both
@pytest.mark.parametrize("turns", [1, 40], ids=["at once", "after a new compaction"])
def test_nothing_comes_back_of_messages_that_were_cleared(entry, sync, turns):
    model = searching()
    graph = agent_on(entry, model, summarizer=Prompts(), checkpointer=InMemorySaver())
    run(graph, {"messages": with_fact()}, ONE, sync)
    fresh = ["Start again.", AIMessage("The Lisbon voucher is blue."), *more(1)[1 : 2 * turns]]
    run(graph, {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), *fresh]}, ONE, sync)
    for asked in ("What did we say earlier about the Lisbon voucher?", QUESTION):
        run(graph, {"messages": [asked]}, ONE, sync)
        assert FACT not in text(model.requests[-1]) and "is blue" in text(model.requests[-1])


@both
def test_a_deleted_message_does_not_come_back_as_a_redactor_had_left_it(sync):
    middleware = [Editing(redact), ContextBudgetMiddleware(summarizer=Prompts())]
    agent = create_agent(searching(), middleware=middleware, checkpointer=InMemorySaver())
    messages = with_fact()
    messages[3] = AIMessage(f"{FACT} {SECRET}", id="fact")
    state = run(agent, {"messages": [*messages, AIMessage("Yes?"), QUESTION]}, ONE, sync)
    assert f"{FACT} [card]" in state["messages"][-2].text
    state = run(agent, {"messages": [RemoveMessage(id="fact"), QUESTION]}, ONE, sync)
    assert FACT not in state["messages"][-2].text


@pytest.mark.parametrize("place", ["alone", "in a subgraph", "in one with a memory"])
@pytest.mark.parametrize("last", [None, 15], ids=["all", "the last few"])
def test_a_client_that_sends_its_history_again_repeats_no_turn(entry, place, last):
    model, prompts, shown = ScriptedChatModel(window=3_000), Prompts(), []
    saver = {"alone": InMemorySaver(), "in one with a memory": True}.get(place)
    graph = agent_on(entry, model, summarizer=prompts, checkpointer=saver)
    graph = graph if place == "alone" else around(graph)
    for n in range(TURNS):
        shown.append({"role": "user", "content": question(n), "id": f"question {n}"})
        reply = graph.invoke({"messages": shown[-(last or 0) :]}, ONE)["messages"][-1]
        shown.append({"role": "ai", "content": reply.text, "id": reply.id})
        asked = [m.text for m in model.requests[-1] if m.text.startswith("Question")]
        assert asked[1:] == [*map(question, range(n + 2 - len(asked), n + 1))]
    assert len(prompts) <= 2 * built_once()
    assert place == "alone" or len(graph.get_state(ONE).values["messages"]) == 2 * TURNS
