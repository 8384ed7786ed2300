"""Hold a capped thread against a loopback provider, and read what it has spent."""

import asyncio

import pytest

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetExceededError,
)
from tests.support.agents import thread
from tests.support.providers import Failure

ONE = thread("one")
DOWN = Failure(500, {"error": {"message": "Down."}})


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
