"""A thread's cap holds, by the provider's own count, through every entry point."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import (
    BudgetedChatModel,
    BudgetExceededError,
    ContextBudgetMiddleware,
    forget,
)
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, restart, stored, thread
from tests.support.billing import Till
from tests.support.capping import DOWN, ONE, capped, say, spent, until_refused
from tests.support.providers import OpenAIChat, Reply
from tests.support.threads import history, prose


@pytest.fixture
def server(serve):
    return serve(OpenAIChat, 3_000)


@pytest.fixture
def till(server):
    return Till(server)


@pytest.fixture
def llm(server):
    return server.model(max_tokens=100)


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "stream", "astream"])
def test_a_thread_stops_at_its_cap_with_its_summaries_counted(entry, how, llm, till):
    budget = capped(max_total_tokens=16_000)
    agent = agent_on(entry, llm, budget=budget, checkpointer=InMemorySaver())

    refusal = until_refused(lambda turn: say(agent, prose(350, turn), how=how))

    assert till.summaries
    assert 16_000 - 3_000 < till.tokens <= 16_000
    assert refusal.reading.spent_tokens == till.tokens
    assert "max_total_tokens=16000" in str(refusal)
    assert f"{till.tokens:,} tokens" in str(refusal)


def test_a_cap_in_dollars(entry, llm, till):
    agent = agent_on(entry, llm, budget=capped(max_cost=0.03), checkpointer=InMemorySaver())

    refusal = until_refused(lambda turn: say(agent, prose(350, turn)))

    assert 0.03 - 0.007 < till.dollars <= 0.03
    assert refusal.reading.spent_cost == pytest.approx(till.dollars)


@pytest.mark.parametrize("with_store", [True, False])
def test_the_total_survives_restarts(entry, with_store, llm, till):
    saving = {"checkpointer": InMemorySaver(), "store": InMemoryStore() if with_store else None}

    def step(turn):
        restart()
        say(agent_on(entry, llm, budget=capped(max_total_tokens=2_000), **saving))

    assert until_refused(step).reading.spent_tokens == till.tokens > 1_000


def test_threads_have_a_cap_each_and_forget_lifts_it(entry, llm, till):
    store = InMemoryStore()
    agent = agent_on(entry, llm, budget=capped(max_total_tokens=600), store=store)
    until_refused(lambda _: say(agent))

    assert say(agent, config=thread("two"))
    assert forget("one", store) + forget("two", store) > 0
    assert not stored(store)
    assert say(agent)


def test_a_cap_needs_a_thread(entry, server, llm):
    with pytest.raises(ValueError, match=r"max_cost=1\) caps a thread.*thread_id"):
        say(agent_on(entry, llm, budget=capped(max_cost=1)), config={})
    assert not server.requests


@pytest.mark.parametrize("unknown", ["model", "summarizer", "function", "fallback"])
def test_an_unknown_price_is_an_error_from_the_first_call(entry, unknown, server, llm):
    own = server.model(model="home-made", max_tokens=100)
    summarizer = {"summarizer": own, "function": str.lower, "fallback": llm.with_fallbacks([own])}
    agent = agent_on(
        entry,
        own if unknown == "model" else llm,
        budget=capped(max_cost=1),
        summarizer=summarizer.get(unknown),
    )

    with pytest.raises(ValueError, match=r"needs the price of '(home-made|lower)'"):
        say(agent)
    assert not server.requests


def test_with_no_max_tokens_the_longest_reply_is_reserved(entry, server):
    agent = agent_on(entry, server.model(), budget=capped(max_total_tokens=30_000))

    with pytest.raises(BudgetExceededError, match=r"reply of up to 32,768.*model's max_tokens"):
        say(agent)
    assert not server.requests
    assert say(agent_on(entry, server.model(), budget=capped(max_total_tokens=40_000)))


def test_a_failing_store_stops_the_call_and_not_the_thread(entry, server, llm):
    class Flaky(InMemoryStore):
        down = True

        def batch(self, ops):
            if self.down:
                raise ConnectionError
            return super().batch(ops)

    store = Flaky()
    agent = agent_on(entry, llm, budget=capped(max_total_tokens=9_000), store=store)
    with pytest.raises(ConnectionError, match="spending"):
        say(agent)
    assert not server.requests
    store.down = False
    assert say(agent)


def test_a_call_waits_for_a_reservation_that_is_in_its_way(server, till):
    llm = server.model(max_tokens=600)
    wrapped = BudgetedChatModel(llm, budget=capped(max_total_tokens=1_000))

    assert len(wrapped.batch(["Hello."] * 6, ONE)) == 6
    assert spent(llm) == till.tokens


def test_another_worker_sees_a_reservation(server, till):
    arrived, over, store = threading.Event(), threading.Event(), InMemoryStore()
    till.answer = lambda request: (arrived.set(), over.wait(5), Reply("Done."))[-1]
    llm = server.model(max_tokens=600)
    wrapped = BudgetedChatModel(llm, budget=capped(max_total_tokens=1_000), store=store)
    with ThreadPoolExecutor() as pool:
        pool.submit(wrapped.invoke, "Hello.", ONE)
        arrived.wait(5)
        restart()
        with pytest.raises(BudgetExceededError):
            wrapped.invoke("Hello.", ONE)
        over.set()

    assert len(server.requests) == 1


def test_a_refusal_is_not_retried(llm):
    tries = []
    counting = ModelRetryMiddleware(initial_delay=0, on_failure="error")
    budget = ContextBudgetMiddleware(budget=capped(max_total_tokens=50))
    original = budget.wrap_model_call
    budget.wrap_model_call = lambda *call: tries.append(1) or original(*call)

    with pytest.raises(BudgetExceededError):
        say(create_agent(llm, middleware=[counting, budget]))
    assert tries == [1]


@pytest.mark.parametrize(("fallback", "answers"), [("gpt-4.1-mini", True), ("o1-pro", False)])
def test_an_inner_fallback_is_held_to_the_cap_at_its_own_price(fallback, answers, server, llm):
    other = server.model(model=fallback, max_tokens=100, use_responses_api=False)
    budget = ContextBudgetMiddleware(budget=capped(max_cost=0.01))
    agent = create_agent(llm, middleware=[budget, ModelFallbackMiddleware(other)])
    server.script(DOWN)

    if answers:
        assert say(agent)
    else:
        until_refused(lambda _: say(agent))
    assert len(server.requests) == 1 + answers


def test_excerpts_stand_in_for_a_summary_that_could_pass_the_cap(llm, server, till):
    wrapped = BudgetedChatModel(
        llm, budget=capped(max_total_tokens=3_000), summarizer=server.model()
    )
    [record] = wrapped.invoke(history(14), ONE).response_metadata["compactions"]

    assert record["summarizer"]["failure"] == "the thread's cap left no room for it"
    assert not till.summaries


def test_without_a_cap_or_a_listener_nothing_is_kept(entry):
    store = InMemoryStore()
    say(agent_on(entry, ScriptedChatModel(), store=store))

    assert not stored(store)
