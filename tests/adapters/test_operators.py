"""What readings and records tell an operator."""

import asyncio
import time

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langsmith import get_current_run_tree, tracing_context

from langchain_context_budget import Budget, BudgetState, ContextBudgetMiddleware
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, restart, thread
from tests.support.billing import NOTES, Till
from tests.support.providers import OpenAIChat
from tests.support.threads import history, prose

ONE = thread("one")


@pytest.mark.parametrize("sync", [True, False])
def test_each_request_is_read_with_the_spending_before_it(entry, sync, serve):
    server, readings, served = serve(OpenAIChat, 3_000), [], []
    till = Till(server)

    async def listen(reading):
        readings.append(reading)
        served.append((till.tokens, pytest.approx(till.dollars)))

    options = {"budget": Budget(window=3_000), "on_reading": listen}
    agent = agent_on(entry, server.model(max_tokens=100), checkpointer=InMemorySaver(), **options)
    for n in range(8):
        turn = {"messages": [("user", prose(350, n))]}
        agent.invoke(turn, ONE) if sync else asyncio.run(agent.ainvoke(turn, ONE))

    assert till.summaries
    assert len(readings) == 8
    assert [(reading.spent_tokens, reading.spent_cost) for reading in readings] == served
    assert readings[-1].prompt_tokens == pytest.approx(server.requests[-1].tokens, rel=0.1)
    assert f"has spent {served[-1][0]:,} tokens ($" in str(readings[-1])


def test_a_reading_gives_no_spending_that_is_not_known(entry):
    readings = []
    agent = agent_on(
        entry, ScriptedChatModel(), checkpointer=InMemorySaver(), on_reading=readings.append
    )
    for _ in range(2):
        agent.invoke({"messages": "Hello."}, ONE)
    agent_on(entry, ScriptedChatModel(), on_reading=readings.append).invoke({"messages": "Hello."})

    assert readings[1].spent_tokens > 0
    assert readings[1].spent_cost is readings[2].spent_tokens is None


def test_a_listener_that_raises_stops_nothing(entry, caplog):
    agent = agent_on(entry, ScriptedChatModel(), on_reading=lambda reading: 1 / 0)

    assert agent.invoke({"messages": "Hello."})["messages"][-1].text == "OK."
    assert "on_reading raised" in caplog.text


def test_a_record_names_its_thread_its_agent_its_wait_and_its_cost(entry, serve):
    server, records = serve(OpenAIChat), []
    till = Till(server)
    agent = agent_on(
        entry,
        ScriptedChatModel(window=3_000),
        summarizer=server.model(max_tokens=100),
        on_compaction=records.append,
    )
    team = StateGraph(BudgetState).add_node("clerk", agent).add_edge(START, "clerk").compile()
    started = time.monotonic()
    team.invoke({"messages": history(14)}, thread(42))

    [record] = records
    assert (record["thread_id"], record["agent"]) == ("42", "clerk")
    assert 0 < record["waited"] < time.monotonic() - started
    assert record["summarizer"]["cost"] == pytest.approx(till.dollars) != 0


def test_who_made_a_record_does_not_change_its_id():
    records, messages = [], history(14)
    for name in ("first", None):
        restart()
        budget = ContextBudgetMiddleware(summarizer=lambda _: NOTES, on_compaction=records.append)
        agent = create_agent(ScriptedChatModel(window=3_000), middleware=[budget], name=name)
        agent.invoke({"messages": messages}, ONE)

    assert [record["agent"] for record in records] == ["first", None]
    assert records[0]["id"] == records[1]["id"]
    assert records[0]["summarizer"]["cost"] is None


def test_the_middlewares_own_span_holds_no_transcript():
    spans = []
    layers = [ContextBudgetMiddleware(on_reading=lambda _: spans.append(get_current_run_tree()))]
    with tracing_context(enabled="local"):
        create_agent(ScriptedChatModel(), middleware=layers).invoke({"messages": "My PIN is 7431."})
    assert spans[0].name == "SummarizationMiddleware.wrap_model_call"
    assert "7431" not in str(spans[0].inputs)
