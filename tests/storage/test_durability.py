"""What is kept when there is no store or it hangs, and what `forget` reports."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import forget
from langchain_context_budget.storage import entries
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, restart, stored, thread
from tests.support.conversation import Prompts, digests, history, opening, step

RESULT = "The kiln cracked at dawn."


def worker(entry, replies=("OK.",), **options):
    model = ScriptedChatModel(window=3_000, replies=replies)
    return agent_on(entry, model, summarizer=Prompts(), **options), model


def with_result():
    return [*opening(), *step(f"Line one.\n{RESULT}\nLine three."), *history()[2:]]


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("sync", [True, False])
async def test_with_only_a_checkpointer_recall_works_after_a_restart(durability, sync):
    saver, config = InMemorySaver(), thread("1")
    replies = ["OK.", step("", name="recall", query="kiln")[0], AIMessage("OK.")]
    graph, model = worker("node", replies, checkpointer=saver)
    for messages in (with_result(), ["Look it up."]):
        restart()
        if sync:
            graph.invoke({"messages": messages}, config, durability=durability)
        else:
            await graph.ainvoke({"messages": messages}, config, durability=durability)
        assert len(model.requests) > 1 or RESULT not in str(saver.get(config)["channel_values"])
    assert RESULT in model.requests[-1][-1].text
    assert all("messages" in snapshot.values for snapshot in graph.get_state_history(config))
    saver.delete_thread("1")
    assert not [*saver.list(None)]


def test_no_event_carries_originals_that_only_the_record_could_keep():
    class Refusing(InMemoryStore):
        def batch(self, ops):
            if any(isinstance(op, PutOp) for op in ops):
                raise ConnectionError
            return super().batch(ops)

    heard = []
    graph, _ = worker("node", store=Refusing(), on_compaction=heard.append)
    assert RESULT in graph.invoke({"messages": with_result()})["compactions"][0]["originals"]
    assert heard and "originals" not in heard[0]


class Hanging(InMemoryStore):
    def __init__(self):
        super().__init__()
        self.asked, self.released = 0, threading.Event()

    def batch(self, ops):
        self.asked += 1
        self.released.wait(20)
        raise ConnectionError

    async def abatch(self, ops):
        self.asked += 1
        await asyncio.sleep(20)


@pytest.mark.parametrize("sync", [True, False])
async def test_a_store_that_hangs_is_waited_for_once(entry, sync, monkeypatch):
    monkeypatch.setattr(entries, "_STORE_SECONDS", 0.05)
    store = Hanging()
    graph, model = worker(entry, store=store)
    given = {"messages": history()}
    graph.invoke(given) if sync else await graph.ainvoke(given)
    store.released.set()
    assert digests(model.requests[-1]) and store.asked <= 1


class HangingInExecutor(Hanging):
    """Async in the way that `PostgresStore` is."""

    async def abatch(self, ops):
        return await asyncio.get_running_loop().run_in_executor(None, self.batch, ops)


async def test_a_sync_store_that_hangs_holds_up_no_other_conversation(entry, monkeypatch):
    monkeypatch.setattr(entries, "_STORE_SECONDS", 0.05)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    store = HangingInExecutor()
    calls = [worker(entry, store=one)[0].ainvoke({"messages": history()}) for one in (store, None)]
    try:
        await asyncio.wait_for(asyncio.gather(*calls), 15)
    finally:
        store.released.set()
    assert store.asked


@pytest.mark.parametrize("store", [InMemoryStore, lambda: None], ids=["a store", "no store"])
def test_forget_says_how_much_it_deleted(entry, store):
    store = store()
    graph, _ = worker(entry, store=store)
    graph.invoke({"messages": history()}, {"configurable": {"conversation": "7"}})
    assert forget("7", store) == 0
    assert forget(None, store) > 0 == forget(None, store)
    assert not store or not stored(store)


def test_forget_tells_caches_which_thread_to_drop(monkeypatch):
    monkeypatch.setattr(entries, "_forgetters", [])
    told = []
    entries.on_forget(told.append)
    forget("7")
    assert told == [entries.ThreadStorage.of(thread("7"), None).thread]
