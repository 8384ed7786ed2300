"""A thread's total in PostgreSQL's store and checkpointer."""

import os

import pytest

if not os.environ.get("CONTEXT_BUDGET_POSTGRES_URL"):
    pytest.skip("CONTEXT_BUDGET_POSTGRES_URL is not set", allow_module_level=True)

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.store.postgres import AsyncPostgresStore

from langchain_context_budget import Budget, aforget
from langchain_context_budget.testing import ScriptedChatModel
from tests.storage.test_postgres import url  # noqa: F401 (a fixture)
from tests.support.agents import agent_on, restart, thread


@pytest.mark.parametrize("with_store", [True, False])
async def test_the_total_survives_restarts_until_the_thread_is_deleted(entry, with_store, url):  # noqa: F811
    async with (
        AsyncPostgresSaver.from_conn_string(url) as saver,
        AsyncPostgresStore.from_conn_string(url) as store,
    ):
        readings, store = [], store if with_store else None
        options = {"budget": Budget(max_total_tokens=9_000), "on_reading": readings.append}
        agent = agent_on(entry, ScriptedChatModel(), checkpointer=saver, store=store, **options)
        for turn in range(5):
            restart() if turn % 2 else None
            state = await agent.ainvoke({"messages": "Hello."}, thread("one"))
        await saver.adelete_thread("one")
        await aforget("one", store) if store else None
        await agent.ainvoke({"messages": "Hello."}, thread("one"))

    used = [reply.usage_metadata["total_tokens"] for reply in state["messages"][1::2]]
    assert [reading.spent_tokens for reading in readings] == [*(sum(used[:n]) for n in range(5)), 0]
