"""Random threads with parallel branches, retries, restarts and resumed runs keep to their caps."""

import asyncio
import random

import openai
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import RetryPolicy

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetExceededError,
    BudgetState,
    CompactionNode,
    ContextBudgetMiddleware,
    view,
)
from tests.support.agents import restart, thread
from tests.support.billing import Till
from tests.support.providers import Failure, OpenAIChat, Reply
from tests.support.threads import prose

WINDOW, REPLY = 1_600, 60
RETRY = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False)


def graph_of(entry, branches, llm, budget, **saving):
    graph = StateGraph(BudgetState)
    for name in map(str, range(branches)):
        first = name
        if entry == "middleware":
            answer = create_agent(llm, middleware=[ContextBudgetMiddleware(budget=budget)])
        else:
            model = llm if entry == "node" else BudgetedChatModel(llm, budget=budget)
            answer = view | model | (lambda reply: {"messages": [reply]})
        graph.add_node(name, answer, retry_policy=RETRY)
        if entry == "node":
            node = CompactionNode(llm, budget=budget, keep_transcript=branches > 1)
            graph.add_node(first := f"compact {name}", node).add_edge(first, name)
        graph.add_edge(START, first)
    return graph.compile(**saving)


def test_no_thread_passes_its_cap_and_each_stops_within_a_call_of_it(serve):
    server = serve(OpenAIChat, WINDOW, strict=False)
    llm, seen = server.model(max_tokens=REPLY), {"summaries": 0, "resumed": 0}
    with asyncio.Runner() as loop:
        for seed in range(100):
            rng, luck = random.Random(seed), random.Random(-seed)
            entry, branches = ("wrapper", "middleware", "node")[seed % 3], rng.choice([1, 1, 2, 3])
            cap, in_dollars = rng.randrange(500, 6_000), rng.random() < 0.3
            limit = {"max_cost": cap * 2e-6} if in_dollars else {"max_total_tokens": cap}
            store, saver = rng.choice([None, InMemoryStore()]), InMemorySaver()
            budget = Budget(window=WINDOW, **limit)
            graph = graph_of(entry, branches, llm, budget, store=store, checkpointer=saver)

            def answer(request, luck=luck):
                down = Failure(503, {"error": {"message": "Down."}})
                return down if luck.random() < 0.25 else Reply(prose(luck.randrange(1, 50)))

            till, failed = Till(server, answer), False
            for step in range(100):
                turn = {"messages": [("user", prose(rng.randrange(200, 450), step))]}
                given, failed = (None if failed else turn, thread(f"thread {seed}")), False
                restart() if rng.random() < 0.3 else None
                try:
                    graph.invoke(*given) if seed % 2 else loop.run(graph.ainvoke(*given))
                except openai.InternalServerError:
                    failed = True
                    seen["resumed"] += 1
                except BudgetExceededError:
                    break

            used = till.dollars / 2e-6 if in_dollars else till.tokens
            assert used <= cap, seed
            # Parallel nodes reserve in one step, and one refusal stops all of their calls.
            calls = branches if entry == "node" else 1
            assert cap - used < calls * (WINDOW + 3 * REPLY * in_dollars), seed
            seen["summaries"] += till.summaries
    assert min(seen.values()) > 10, seen
    assert not server.rejections
