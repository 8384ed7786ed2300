"""What each kind of call is charged to its thread, by the provider's own count."""

import asyncio
import threading
from itertools import count

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.output_parsers import StrOutputParser
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
)
from tests.support.agents import agent_on, restart
from tests.support.billing import Till
from tests.support.capping import DOWN, ONE, capped, say, spent, until_refused
from tests.support.providers import Anthropic, OpenAIChat, Reply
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


def test_a_resumed_run_is_charged_once(entry, server, llm, till):
    budget = capped(max_total_tokens=2_000)
    agent = agent_on(entry, llm, budget=budget, checkpointer=InMemorySaver())
    server.script(DOWN)
    with pytest.raises(Exception, match="Down"):
        say(agent)
    restart()
    agent.invoke(None, ONE)

    assert until_refused(lambda _: say(agent)).reading.spent_tokens == till.tokens


def test_a_reply_without_usage_is_counted(entry, server, till):
    llm = server.model(max_tokens=100, stream_usage=False)
    budget = capped(max_total_tokens=2_000)
    agent = agent_on(entry, llm, budget=budget, checkpointer=InMemorySaver())

    refusal = until_refused(lambda _: say(agent, prose(60), how="stream"))

    assert 0 < till.tokens <= refusal.reading.spent_tokens <= 2_000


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


def test_recalls_short_call_is_charged(entry, llm, server, till):
    facts = (f"- Parcel {n} went to depot {n} on day {n}, and was checked there." for n in count())
    till.notes = lambda: f"<notes>\n{next(facts)}\n</notes><rules></rules>"
    budget = Budget(window=1_500, digest_words=30, max_total_tokens=10**6)
    readings, runs = [], Names()
    options = {"checkpointer": InMemorySaver(), "on_reading": readings.append}
    agent = agent_on(entry, llm, budget=budget, **options)
    for turn in range(30):  # Short ones: a long message stays whole, and leaves no room to recall.
        say(agent, prose(100, turn))
    say(agent, "Which of those did I like best, back then?", ONE | {"callbacks": [runs]})

    assert "recall" in runs.names
    last = server.requests[-1]
    assert readings[-1].spent_tokens == till.tokens - last.tokens - till.answer(last).output_tokens


class Names(BaseCallbackHandler):
    def __init__(self):
        self.names = []

    def on_chat_model_start(self, serialized, messages, *, name=None, **kwargs):
        self.names.append(name)
