"""After any refusal, timeout or cancellation, a short new message in that thread is answered."""

import asyncio
import random
import threading
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import Budget, BudgetExceededError
from langchain_context_budget.digest import summarizer as summarizing
from langchain_context_budget.flow import in_thread
from langchain_context_budget.storage import entries
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, restart, thread
from tests.support.billing import NOTES
from tests.support.threads import prose, read_page

PARTS = ("model", "summarizer", "store")
FAULTS = (
    *((part, how) for part in PARTS for how in ("raises", "times out", "is cancelled")),
    ("input", "oversized"),
    ("input", "nested"),
)
ONE = thread("one")


class Trouble:
    """Makes one part fail while `fault` is set."""

    def __init__(self):
        self.fault, self.struck, self.over = None, threading.Event(), threading.Event()
        self.cancel = None

    def at(self, part, result=None):
        fault, over, cancel = self.fault, self.over, self.cancel
        if fault and fault[0] == part:
            self.struck.set()
            if fault[1] == "is cancelled":
                cancel()
            if fault[1] != "raises" and fault != ("model", "times out"):
                over.wait(10)
            raise ConnectionError if fault[1] == "raises" else TimeoutError
        return result


class Store(InMemoryStore):
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def batch(self, ops):
        self.trouble.at("store")
        return super().batch(ops)

    async def abatch(self, ops):
        return await asyncio.wrap_future(in_thread(lambda: self.batch(ops)))


def nested_result(name):
    content = "the bottom"
    for _ in range(60):
        content = [{"type": "wrapped", "content": content}]
    call = {"name": "read_page", "args": {"page": 1}, "id": name}
    return [AIMessage("", tool_calls=[call]), ToolMessage(content, tool_call_id=name)]


async def say(agent, messages, trouble, sync):
    turn, loop = {"messages": messages}, asyncio.get_running_loop()
    call = asyncio.ensure_future(
        asyncio.to_thread(agent.invoke, turn, ONE) if sync else agent.ainvoke(turn, ONE)
    )
    trouble.cancel = lambda: loop.call_soon_threadsafe(call.cancel)
    return (await call)["messages"][-1]


@pytest.mark.parametrize("seed", range(4))
async def test_a_short_message_is_answered_whatever_came_before(entry, seed, monkeypatch):
    monkeypatch.setattr(summarizing, "_ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(summarizing, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(entries, "_REST_SECONDS", 0)
    rng, trouble = random.Random(f"{entry} {seed}"), Trouble()
    model = ScriptedChatModel(window=2_500, replies=lambda _: trouble.at("model", "Answered."))
    agent = agent_on(
        entry,
        model,
        [read_page],
        checkpointer=InMemorySaver(),
        store=Store(trouble),
        budget=Budget(background=seed == 2, max_total_tokens=10**9 if seed % 2 else None),
        summarizer=lambda prompt: trouble.at("summarizer", NOTES),
    )
    for at, fault in enumerate(rng.sample(FAULTS, len(FAULTS))):
        trouble.fault, trouble.over = fault, threading.Event()
        trouble.struck.clear()
        sync = fault[1] != "is cancelled" and rng.random() < 0.5
        with monkeypatch.context() as patch:
            if fault == ("store", "times out"):
                patch.setattr(entries, "_STORE_SECONDS", 0.01)
            for turn in range(20):  # A summarizer and a store are not needed on every turn.
                said = [HumanMessage(prose(5_000 if fault[1] == "oversized" else 450, turn + at))]
                said += nested_result(f"call {at}") if fault[1] == "nested" else ()
                with suppress(OSError, ValueError, BudgetExceededError, asyncio.CancelledError):
                    await say(agent, said, trouble, sync)
                if fault[0] == "input" or trouble.struck.is_set():
                    break
            else:
                pytest.fail(f"Nothing met the fault: {fault}")
        trouble.fault = None
        trouble.over.set()
        restart() if rng.random() < 0.3 else None

        question = f"Forget that. What is {at} + 2?"
        reply = await say(agent, [HumanMessage(question)], trouble, rng.random() < 0.5)

        assert reply.text == "Answered.", fault
        assert any(question in request[-1].text for request in model.requests), fault
    assert not model.rejected
