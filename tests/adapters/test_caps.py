"""A thread's cap holds, by the provider's own count, through every entry point."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.output_parsers import StrOutputParser
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetExceededError,
    ContextBudgetMiddleware,
    forget,
)
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, restart, stored, thread
from tests.support.billing import Till
from tests.support.providers import Anthropic, Failure, OpenAIChat, Reply
from tests.support.threads import history, prose

ENTRIES = ("wrapper", "middleware", "node", "transcript node")
ONE = thread("one")
DOWN = Failure(500, {"error": {"message": "Down."}})


@pytest.fixture(params=ENTRIES)
def entry(request):
    return request.param


@pytest.fixture
def server(serve):
    return serve(OpenAIChat, 3_000)


@pytest.fixture
def till(server):
    return Till(server)


@pytest.fixture
def llm(server):
    return server.model(max_tokens=100)


def capped(**settings):
    return Budget(window=3_000, **settings)


def say(agent, text="Hello.", config=ONE, how="invoke"):
    turn = {"messages": [("user", text)]}

    async def astream():
        return [part async for part in agent.astream(turn, config, stream_mode="messages")]

    if how == "ainvoke":
        return asyncio.run(agent.ainvoke(turn, config))
    if how == "astream":
        return asyncio.run(astream())
    if how == "stream":
        return [*agent.stream(turn, config, stream_mode="messages")]
    return agent.invoke(turn, config)


def until_refused(step):
    with pytest.raises(BudgetExceededError, match="thread's cap") as refusal:
        [step(turn) for turn in range(40)]
    return refusal.value


def spent(llm, store=None, config=ONE):
    """What a thread has spent, as the reading of a refusal gives it."""
    probe = BudgetedChatModel(llm, budget=capped(max_total_tokens=1), store=store)
    return until_refused(lambda _: probe.invoke("Hello.", config)).reading.spent_tokens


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


def test_a_resumed_run_is_charged_once(entry, server, llm, till):
    budget = capped(max_total_tokens=2_000)
    agent = agent_on(entry, llm, budget=budget, checkpointer=InMemorySaver())
    server.script(DOWN)
    with pytest.raises(Exception, match="Down"):
        say(agent)
    restart()
    agent.invoke(None, ONE)

    assert until_refused(lambda _: say(agent)).reading.spent_tokens == till.tokens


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


def test_a_reply_without_usage_is_counted(entry, server, till):
    llm = server.model(max_tokens=100, stream_usage=False)
    budget = capped(max_total_tokens=2_000)
    agent = agent_on(entry, llm, budget=budget, checkpointer=InMemorySaver())

    refusal = until_refused(lambda _: say(agent, prose(60), how="stream"))

    assert 0 < till.tokens <= refusal.reading.spent_tokens <= 2_000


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


async def drained(stream):
    return [chunk async for chunk in stream]


async def events(llm):
    await drained(await llm.astream_events("Hello.", ONE, version="v3"))
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


USES = {
    "stream": lambda llm: [*llm.stream("Hello.", ONE)],
    "astream": lambda llm: asyncio.run(drained(llm.astream("Hello.", ONE))),
    "events": lambda llm: llm.stream_events("Hello.", ONE, version="v3").output,
    "aevents": lambda llm: asyncio.run(events(llm)),
    "batch": lambda llm: llm.batch(["Hello.", "Again."], ONE),
}


@pytest.mark.parametrize("use", USES)
def test_the_wrappers_streams_are_committed_to_the_store(kind, use, serve):
    server, store = serve(kind), InMemoryStore()
    till, llm = Till(server), server.model(max_tokens=100)
    USES[use](BudgetedChatModel(llm, budget=capped(max_total_tokens=900), store=store))
    restart()

    assert spent(llm, store) == till.tokens > 0


def test_a_stream_that_is_dropped_is_charged_in_full(llm, till):
    stream = BudgetedChatModel(llm, budget=capped(max_total_tokens=900)).stream("Hello.", ONE)
    next(stream)
    stream.close()

    assert 100 < spent(llm) < 200


@pytest.mark.parametrize("ending", ["timeout", "cancellation"])
def test_a_call_that_is_cut_short_is_charged_in_full(ending, server):
    arrived, over = threading.Event(), threading.Event()
    server.answer = lambda request: (arrived.set(), over.wait(5), Reply("Late."))[-1]
    llm = server.model(max_tokens=100, timeout=0.1 if ending == "timeout" else None)
    wrapped = BudgetedChatModel(llm, budget=capped(max_total_tokens=900))

    async def cut_short():
        call = asyncio.create_task(wrapped.ainvoke("Hello.", ONE))
        await asyncio.to_thread(arrived.wait, 5)
        if ending == "cancellation":
            call.cancel()
        return await asyncio.gather(call, return_exceptions=True)

    assert isinstance(asyncio.run(cut_short())[0], BaseException)
    over.set()
    assert 100 < spent(llm) < 200


def test_cached_input_has_its_own_price(serve):
    server = serve(Anthropic)
    whole = server.whole
    usage = {
        "input_tokens": 10,
        "cache_read_input_tokens": 1_000,
        "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200},
        "output_tokens": 20,
    }
    server.whole = lambda *exchange: whole(*exchange) | {"usage": usage}
    llm = server.model(model="claude-haiku-4-5", max_tokens=100)
    wrapped = BudgetedChatModel(llm, budget=Budget(max_total_tokens=2_500))
    reading = until_refused(lambda _: wrapped.invoke(prose(1_200), ONE)).reading

    assert reading.spent_tokens == 1_330
    assert reading.spent_cost == pytest.approx((10 + 100 + 125 + 400 + 100) / 1e6)


def test_a_reply_from_langchains_cache_is_free(server, till):
    llm = server.model(max_tokens=100, cache=InMemoryCache())
    wrapped = BudgetedChatModel(llm, budget=capped(max_total_tokens=900))
    for _ in range(3):
        wrapped.invoke("Hello.", ONE)

    assert len(server.requests) == 1
    assert spent(llm) == till.tokens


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


@pytest.mark.parametrize("outer", ["middleware", "node"])
def test_a_wrapper_inside_another_entry_point_is_charged_once(outer, llm, till):
    wrapped = BudgetedChatModel(llm, budget=capped(max_total_tokens=2_000))
    agent = agent_on(outer, wrapped, checkpointer=InMemorySaver())

    assert until_refused(lambda _: say(agent)).reading.spent_tokens == till.tokens > 1_500


@pytest.mark.parametrize("kind", ["chain", "function"])
def test_a_summarizer_that_returns_text_is_charged_by_its_models_usage(kind, llm, till):
    summarizer = llm | StrOutputParser() if kind == "chain" else lambda text: llm.invoke(text).text
    wrapped = BudgetedChatModel(llm, budget=capped(max_total_tokens=30_000), summarizer=summarizer)
    wrapped.invoke(history(14), ONE)

    assert till.summaries
    assert spent(llm) == till.tokens


def test_a_summary_that_is_of_no_use_is_charged(llm, serve):
    other = serve(OpenAIChat)
    other.answer = lambda request: Reply("The parcel", stop="length")
    budget = capped(max_total_tokens=30_000)
    wrapped = BudgetedChatModel(llm, budget=budget, summarizer=other.model(max_tokens=100))

    assert wrapped.compact(history(8), ONE)["summarizer"]["failure"]
    assert spent(llm) == sum(request.tokens + 2 for request in other.requests)


def test_a_background_summary_that_is_never_applied_is_charged(llm, till):
    wrapped = BudgetedChatModel(llm, budget=capped(max_total_tokens=30_000, background=True))
    reply = wrapped.invoke(history(11), ONE)
    for worker in threading.enumerate():
        worker.join(5) if worker.name == "context-budget" else None

    assert till.summaries
    assert "compactions" not in reply.response_metadata
    assert spent(llm) == till.tokens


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


def test_recalls_short_call_is_charged(entry, llm, server, till):
    facts = (f"- Parcel {n} went to depot {n} on day {n}, and was checked there." for n in count())
    till.notes = lambda: f"<notes>\n{next(facts)}\n</notes><rules></rules>"
    budget = Budget(window=1_500, digest_words=30, max_total_tokens=10**6)
    readings, runs = [], Names()
    options = {"checkpointer": InMemorySaver(), "on_reading": readings.append}
    agent = agent_on(entry, llm, budget=budget, **options)
    for turn in range(16):
        say(agent, prose(330, turn))
    say(agent, "Which of those did I like best, back then?", ONE | {"callbacks": [runs]})

    assert "recall" in runs.names
    last = server.requests[-1]
    assert readings[-1].spent_tokens == till.tokens - last.tokens - till.answer(last).output_tokens


class Names(BaseCallbackHandler):
    def __init__(self):
        self.names = []

    def on_chat_model_start(self, serialized, messages, *, name=None, **kwargs):
        self.names.append(name)
