import asyncio
import threading
from itertools import count

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import Budget, forget
from langchain_context_budget.digest import jobs as noting
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, stored, thread
from tests.support.conversation import Thread, digests, opening, prose, step, text

PATIENCE = 60
"""Seconds after which a test that would hang fails. Nothing that passes waits this long."""

_names = count()


def jobs():
    return [t for t in threading.enumerate() if t.name == "context-budget"]


class Gate:
    """A summarizer that does not answer until it is let go."""

    def __init__(self):
        self.prompts, self.asked, self.open = [], threading.Event(), threading.Event()
        self.error = None

    def __call__(self, prompt):
        self.prompts.append(prompt)
        self.asked.set()
        assert self.open.wait(PATIENCE)
        if self.error:
            raise self.error
        return f"Summary number {len(self.prompts)}."

    def finish(self):
        self.open.set()
        for job in jobs():
            job.join(PATIENCE)
        assert not jobs()

    def times_read(self, words):
        return sum(prompt.count(words) for prompt in self.prompts)


class Chat:
    """One thread, which any of several workers can continue."""

    def __init__(self, entry, gate, sync, store=None):
        self.entry, self.gate, self.sync, self.store = entry, gate, sync, store
        self.name, self.turns, self.records = f"background-{next(_names)}", 0, []
        self.model, self.saver = ScriptedChatModel(window=4_000), InMemorySaver()
        self.change_worker()

    def change_worker(self):
        self.graph = agent_on(
            self.entry,
            self.model,
            checkpointer=self.saver,
            store=self.store,
            budget=Budget(background=True, trigger=0.6, auto_recall=False),
            summarizer=self.gate,
            on_compaction=self.records.append,
        )

    def next(self, words):
        self.turns += 1
        said = HumanMessage(f"Turn {self.turns} says: {prose(words, self.turns)}")
        return {"messages": [said]}, thread(self.name)

    def say(self, words=150):
        if self.sync:
            self.graph.invoke(*self.next(words))
        else:
            asyncio.run(self._say(words))
        assert not self.model.rejected
        return self.model.requests[-1]

    async def _say(self, words):
        await self.graph.ainvoke(*self.next(words))
        assert asyncio.all_tasks() == {asyncio.current_task()}

    def until_folded(self):
        while not digests(sent := self.say()):
            self.gate.finish()
            assert self.turns < 30
        return sent

    def until_a_job_starts(self):
        while not jobs():
            assert self.turns < 30
            self.say()
        assert self.gate.asked.wait(PATIENCE)


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.finish()


@pytest.fixture(params=[True, False], ids=["sync", "async"])
def chat(request, entry, gate):
    chat = Chat(entry, gate, request.param, InMemoryStore())
    chat.until_a_job_starts()
    return chat


@pytest.fixture
def waiting(monkeypatch):
    """Set when a call starts to wait for a summary that is being written."""
    event, wait = threading.Event(), noting.Jobs.wait

    def noted(*args):
        if args[-1]:
            event.set()
        return wait(*args)

    monkeypatch.setattr(noting.Jobs, "wait", noted)
    return event


def test_calls_go_on_while_the_summary_is_written_and_a_later_one_applies_it(chat, gate):
    before = chat.model.requests[-1]
    for _ in range(8):
        assert chat.say()[: len(before)] == before
    assert not chat.records
    gate.finish()
    chat.say()  # What was written covers too few of the turns by now.
    gate.finish()
    sent = chat.say()
    assert "Summary number 1." in text(digests(sent))
    assert gate.times_read("<user>Turn 2 says") == len(chat.records) == 1
    assert chat.records[0]["summarizer"]["reused"]
    for turn in range(1, chat.turns + 1):
        whole = any(message.text.startswith(f"Turn {turn} says") for message in sent)
        assert whole or gate.times_read(f"<user>Turn {turn} says")


def test_a_call_that_would_not_fit_waits_for_the_job_and_repeats_none_of_it(chat, gate, waiting):
    calls = len(chat.model.requests)
    caller = threading.Thread(target=chat.say, args=[2_400])
    caller.start()
    assert waiting.wait(PATIENCE)
    assert len(chat.model.requests) == calls
    gate.finish()
    caller.join(PATIENCE)
    assert digests(chat.model.requests[calls])
    assert gate.times_read("<user>Turn 2 says") == 1


def test_a_long_thread_has_nothing_summarized_twice_and_leaves_no_thread_behind(chat, gate):
    for _ in range(30):
        gate.finish()
        chat.say()
    assert len(chat.records) >= 3
    assert all(record["reason"] == "trigger" for record in chat.records)
    assert max(gate.times_read(f"<user>Turn {n} says") for n in range(chat.turns)) == 1


def test_a_job_is_not_wasted_when_the_user_speaks_again(entry, gate):
    talk = Thread(entry, 4_000, summarizer=gate, background=True, trigger=0.6, steps=["turns"])
    talk.send(*opening(), AIMessage("Ready."), HumanMessage("Read them all."))
    while not jobs():
        talk.send(*step(f"Result {len(talk.model.requests)}: {prose(120)}"))
    gate.finish()
    talk.send(AIMessage("Done."), HumanMessage("Now the next thing."))
    while not talk.records:
        gate.finish()
        talk.send(*step(prose(120)))
    assert gate.times_read("Result 1:") == 1


def test_another_worker_neither_repeats_the_job_nor_misses_its_result(chat, gate):
    running = jobs()
    chat.change_worker()
    chat.say()
    assert jobs() == running
    gate.finish()
    chat.until_folded()
    assert gate.times_read("<user>Turn 2 says") == 1


def test_the_job_of_a_worker_that_died_is_taken_over(chat, gate, monkeypatch):
    monkeypatch.setattr(noting, "_ABANDONED_SECONDS", 0)
    gate.asked.clear()
    chat.change_worker()
    chat.say()
    assert gate.asked.wait(PATIENCE)


def test_a_job_that_fails_falls_back_and_is_not_tried_on_every_turn(chat, gate):
    gate.error = TimeoutError("the secret error text")
    gate.finish()
    assert "secret" not in text(chat.until_folded())
    assert chat.records[0]["summarizer"]["failure"] == "it raised TimeoutError"
    assert gate.times_read("<user>Turn 2 says") == 2  # It is retried once.


def test_a_job_does_not_undo_forget(chat, gate):
    forget(chat.name, chat.store)
    gate.finish()
    assert not stored(chat.store)


def test_a_job_does_not_undo_another_workers_forget(chat, gate):
    for item in stored(chat.store):
        chat.store.delete(item.namespace, item.key)
    gate.finish()
    assert not stored(chat.store)


def test_a_job_does_not_undo_forget_where_there_is_no_store(entry, gate):
    chat = Chat(entry, gate, sync=True)
    chat.until_a_job_starts()
    forget(chat.name)
    gate.finish()
    chat.until_folded()
    assert gate.times_read("<user>Turn 2 says") == 2


async def test_cancelling_a_call_that_waits_leaves_the_job_to_the_next(entry, gate, waiting):
    chat = Chat(entry, gate, sync=True)
    chat.until_a_job_starts()
    call = asyncio.create_task(chat.graph.ainvoke(*chat.next(2_400)))
    assert await asyncio.to_thread(waiting.wait, PATIENCE)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert not chat.records
    gate.finish()
    await chat.graph.ainvoke(None, thread(chat.name))
    assert digests(chat.model.requests[-1])
    assert gate.times_read("<user>Turn 2 says") == 1
    assert asyncio.all_tasks() == {asyncio.current_task()}
