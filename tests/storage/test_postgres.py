"""LangGraph's checkpointer and store on a real server, which `.ci/services` starts."""

# ruff: noqa: E402 (the drivers need not be installed where there is no server)

import asyncio
import os
import random
import re
import threading
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from uuid import uuid4

import pytest

URL = os.environ.get("CONTEXT_BUDGET_POSTGRES_URL")
if not URL:
    pytest.skip("CONTEXT_BUDGET_POSTGRES_URL is not set", allow_module_level=True)

import psycopg
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.store.postgres import AsyncPostgresStore, PostgresStore

from langchain_context_budget import Budget, aforget, forget, view
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.testing import ScriptedChatModel
from tests.support import workers
from tests.support.agents import agent_on, restart, saved_messages, stored, thread
from tests.support.conversation import Prompts, chat, digests, opening, text
from tests.support.recalling import read_all, recaller
from tests.support.workers import STAGES, TURNS, Job, Worker, connected, owners

ENTRIES = ("wrapper", "node", "middleware")
PATIENCE = 300
"""Seconds after which a test that would hang fails."""


@pytest.fixture
def url():
    """A database of the test's own."""
    name = f"test_{uuid4().hex}"
    with psycopg.connect(URL, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        with connected(url := psycopg.conninfo.make_conninfo(URL, dbname=name)) as (saver, store):
            saver.setup()
            store.setup()
        yield url
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def history(said="The code is kiln_7.", turns=45):
    talk = [message for n in range(turns) for message in chat(n)]
    return [*opening(), AIMessage(said, id="said"), HumanMessage("Noted."), *talk]


def share(url, entry, names):
    """Deal turns at random to four workers, killing some. Gives each thread's events, by job."""
    rng, log = random.Random(0), defaultdict(list)
    ready, busy = [(name, 0) for name in names], {}
    pool = [Worker(url, entry) for _ in range(4)]
    try:
        while ready or busy:
            while ready and (idle := [worker for worker in pool if worker not in busy]):
                name, turn = ready.pop(rng.randrange(len(ready)))
                job = Job(name, turn, rng.choice(STAGES) if rng.random() < 0.4 else None)
                busy[worker := rng.choice(idle)] = job
                log[name].append([("taken", worker.process.pid)])
                worker.pipe.send(job)
            pipes = wait([worker.pipe for worker in busy], PATIENCE)
            assert pipes
            for worker in [worker for worker in busy if worker.pipe in pipes]:
                job, (event, detail) = busy[worker], worker.pipe.recv()
                log[job.thread][-1].append((event, detail))
                if event == job.stop_at:
                    worker.kill()
                    pool[pool.index(worker)] = Worker(url, entry)
                    ready.append((job.thread, job.turn))
                elif event == "done" and job.turn + 1 < TURNS:
                    ready.append((job.thread, job.turn + 1))
                if event in ("done", job.stop_at):
                    del busy[worker]
    finally:
        for worker in pool:
            worker.kill()
    return log


def details(jobs, *events):
    return [detail for job in jobs for event, detail in job if event in events]


def check_messages(name, state, saved):
    """Each message exists once, in the transcript or among the saved originals."""
    ids = [message.id for message in saved]
    assert len(ids) == len({*ids})
    kept = [m for m in state["messages"] if m.id not in ids and "role" not in marks_of(m)]
    *_, recalled, last = state["messages"]
    expected = Counter([recalled.text])
    for turn in range(TURNS):
        expected.update([workers.question(name, turn), "", workers.reply(name, turn)])
        expected.update([workers.result(name, turn)] if turn < TURNS - 1 else [])
    assert Counter(message.text for message in (*saved, *kept)) == expected
    assert f"{name}_code_0" in recalled.text
    assert last.text == workers.reply(name, TURNS - 1)
    return {message.id for message in (*saved, *kept)}


def check_records(state, jobs, ids):
    """The log has every compaction that took effect, once, and accounts for all that has gone."""
    logged = [record["id"] for record in state["compactions"]]
    finished = [job for job in jobs if job[-1][0] == "done"]
    assert len(logged) == len({*logged})
    assert {*details(finished, "compacted")} <= {*logged} <= {*details(jobs, "compacted")}
    steps = [step for record in state["compactions"] for step in record["steps"]]
    folded = [id for step in steps if step["step"] == "turns" for id in step["ids"]]
    assert sorted(folded) == sorted(ids - {message.id for message in view(state)}) != []


def check_summaries(jobs):
    """No turn goes to the summarizer again once a summary of it is in the store."""
    covered = set()
    for job in jobs:
        read = set()
        for event, prompt in job:
            if event == "summarizing":
                read |= {*re.findall(r"<(?:user|assistant)>user_\d+ [a-z ]+ \d", prompt)}
                assert not read & covered
            elif event == "stored summaries":
                covered, read = covered | read, set()
    assert covered


@pytest.mark.parametrize("entry", ["node", "middleware"])
def test_four_workers_that_are_killed_in_mid_compaction_finish_a_hundred_threads(url, entry):
    log = share(url, entry, [f"user_{n:03}" for n in range(100)])
    kills = Counter(job[-1][0] for jobs in log.values() for job in jobs if job[-1][0] != "done")
    print(f"{entry}: {kills.total()} kills, {dict(kills)}")
    assert {*kills} == {*STAGES} - ({"stored originals"} if entry == "middleware" else set())
    assert len(log) == 100
    with connected(url) as (saver, store):
        graph = agent_on(entry, ScriptedChatModel(), checkpointer=saver, store=store)
        for name, jobs in log.items():
            snapshot = graph.get_state(thread(name))
            state = snapshot.values
            assert not snapshot.tasks
            assert details(jobs, "done") == [0] * TURNS  # Each says how many were rejected.
            assert len({*details(jobs, "taken")}) > 1
            ids = check_messages(name, state, saved_messages(state, thread(name), store))
            check_records(state, jobs, ids)
            check_summaries(jobs)
            assert owners(str(details(jobs, "sent", "answering", "summarizing"))) == {name}


@pytest.mark.parametrize("entry", ENTRIES)
def test_text_that_jsonb_refuses_is_stored_and_comes_back_whole(url, entry, caplog):
    said = "NUL \0, half a pair \ud83d, \\u0000, 汉字 and 🙂."
    with connected(url) as (_, store):
        graph = agent_on(
            entry, ScriptedChatModel(window=3_000), store=store, summarizer=lambda _: said
        )
        state = graph.invoke({"messages": history(said)}, config := thread("a.b\0%_'"))
        assert stored(store)
        assert read_all(recaller(state, config, store), "said") == said
    assert not caplog.text


def test_a_wrapper_continues_from_anothers_compaction(url):
    prompts, messages, models = Prompts(), history(), []
    for _ in range(2):
        with connected(url) as (_, store):
            models.append(ScriptedChatModel(window=3_000))
            graph = agent_on("wrapper", models[-1], store=store, summarizer=prompts)
            messages = graph.invoke({"messages": [*messages, "Go on."]}, thread("1"))["messages"]
    first, second = (model.requests[0] for model in models)
    assert digests(first)
    assert text(second).startswith(text(first))
    assert sum("kiln_7.</assistant>" in prompt for prompt in prompts) == 1


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("background", [False, True])
async def test_the_async_store_serves_a_thread_from_compaction_to_aforget(url, entry, background):
    call = AIMessage("", tool_calls=[{"name": "recall", "args": {"query": "kiln_7"}, "id": "r"}])
    model = ScriptedChatModel(window=4_000, replies=["OK.", call, "OK."])
    options = {"summarizer": (prompts := Prompts()), "budget": Budget(background=background)}
    for messages in (history(turns=43), ["What was the code?"]):
        async with (
            AsyncPostgresSaver.from_conn_string(url) as saver,
            AsyncPostgresStore.from_conn_string(url) as store,
        ):
            graph = agent_on(entry, model, checkpointer=saver, store=store, **options)
            state = await graph.ainvoke({"messages": messages}, thread("1"))
            for job in [t for t in threading.enumerate() if t.name == "context-budget"]:
                await asyncio.to_thread(job.join, PATIENCE)
    assert [bool(digests(sent)) for sent in model.requests] == [not background, True, True]
    assert sum("kiln_7.</assistant>" in prompt for prompt in prompts) == 1
    assert "The code is kiln_7." in state["messages"][-2].text
    async with AsyncPostgresStore.from_conn_string(url) as store:
        assert await store.asearch(("context_budget",))
        await aforget("1", store)
        assert not await store.asearch(("context_budget",))


@pytest.mark.parametrize("entry", ENTRIES)
def test_forget_leaves_no_row_of_the_thread(url, entry):
    with connected(url) as (saver, store):
        model = ScriptedChatModel(window=3_000)
        graph = agent_on(entry, model, checkpointer=saver, store=store, summarizer=Prompts())
        graph.invoke({"messages": history()}, thread("12"))
        kept = stored(store)
        graph.invoke({"messages": history()}, thread("1"))
        assert len(stored(store)) > len(kept) > 0
        forget("1", store)
        assert sorted(map(repr, stored(store))) == sorted(map(repr, kept))


def test_entries_expire_as_the_store_is_set_to(url):
    with PostgresStore.from_conn_string(url, ttl={"default_ttl": 90}) as store:
        graph = agent_on("node", ScriptedChatModel(window=3_000), store=store, summarizer=Prompts())
        graph.invoke({"messages": history()}, thread("1"))
    with psycopg.connect(url) as db:
        assert db.execute("SELECT DISTINCT ttl_minutes FROM store").fetchall() == [(90,)]


def recalling_model():
    call = AIMessage("", tool_calls=[{"name": "recall", "args": {"ref": "said"}, "id": "r"}])
    return ScriptedChatModel(window=3_000, replies=["OK.", call, "OK."])


def test_a_connection_that_breaks_costs_no_message(url):
    with connected(url) as (saver, store):
        store.conn.close()
        model = recalling_model()
        graph = agent_on("node", model, checkpointer=saver, store=store, summarizer=Prompts())
        graph.invoke({"messages": history()}, thread("1"))
        restart()
        state = graph.invoke({"messages": ["What was the code?"]}, thread("1"))
    assert "The code is kiln_7." in state["messages"][-2].text


async def test_with_no_store_the_checkpointer_keeps_the_originals(url):
    model = recalling_model()
    with connected(url) as (saver, _):
        graph = agent_on("node", model, checkpointer=saver, summarizer=Prompts())
        graph.invoke({"messages": history()}, thread("1"))
    restart()
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        graph = agent_on("node", model, checkpointer=saver, summarizer=Prompts())
        state = await graph.ainvoke({"messages": ["What was the code?"]}, thread("1"))
        assert "The code is kiln_7." in state["messages"][-2].text
        await saver.adelete_thread("1")
        assert not [checkpoint async for checkpoint in saver.alist(None)]
