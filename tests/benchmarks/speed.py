"""The time of metering, and the time that each contender adds to an agent's step."""

import asyncio
import gc
import random
import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import median, quantiles

from langchain_core.messages.utils import count_tokens_approximately
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_context_budget import Budget, BudgetedChatModel
from tests.benchmarks.contenders import CONTENDERS, agent, graph
from tests.benchmarks.provider import prompt_tokens
from tests.benchmarks.synthetic import excerpts, history, prose, setting, turn
from tests.benchmarks.tables import table
from tests.benchmarks.transcripts import load

ROOMY, TIGHT = 2_000_000, 16_000
STEPS = 16
REPEATS = 8  # Where a history lands in memory changes its times by half, so each is built anew.
BARE = {"bare graph": graph, "bare agent": agent}
RUNS_IN = {
    "wrapper": "bare graph",
    "node": "bare graph",
    "middleware": "bare agent",
    "summarization": "bare agent",
    "deepagents": "bare agent",
    "langmem": "bare graph",
}
"""Each is timed with its own default counter, against the same loop without it."""


@contextmanager
def timing(samples):
    """Append the block's processor time in milliseconds. Waiting for a core does not add to it."""
    gc.disable()
    start = time.process_time()
    try:
        yield
        samples.append((time.process_time() - start) * 1000)
    finally:
        gc.enable()


def shuffled(contenders, seed):
    return random.Random(seed).sample(list(contenders.items()), len(contenders))


def run(options):
    print("\n## Speed")
    table("Metering, median milliseconds", metering(excerpts(load(options.traces))))
    names = [name for name in options.contenders if name in RUNS_IN]
    added, whole = [], []
    for size in (100, 1_000, 10_000):
        for mode in ("sync", "async"):
            row = {"Messages": size, "Mode": mode}
            times = asyncio.run(steps(names, size, ROOMY, mode, REPEATS))
            bare = {name: median(times[name]) for name in BARE}
            added.append(row | bare | {n: excess(times[n], times[RUNS_IN[n]]) for n in names})
            if size > 100:
                times = asyncio.run(steps(names, size, TIGHT, mode, 1))
                whole.append(row | {name: median(samples) for name, samples in times.items()})
    table("Milliseconds added to a step under the trigger: median (quartiles)", added)
    table(f"A whole step after compacting into {TIGHT:,} tokens, median milliseconds", whole)


def excess(own, bare):
    """The differences between steps that were timed side by side."""
    low, middle, high = quantiles([a - b for a, b in zip(own, bare, strict=True)])
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def metering(write):
    openai = ChatOpenAI(model="gpt-4.1", api_key="unused")
    budgeted = BudgetedChatModel(openai, budget=Budget(window=ROOMY))
    counters = {
        "measure": lambda messages: budgeted.measure(messages).prompt_tokens,
        "count_tokens_approximately": count_tokens_approximately,
        "ChatOpenAI": openai.get_num_tokens_from_messages,
    }
    serde, messages = JsonPlusSerializer(), history(600, 305, write)
    for count in counters.values():
        count(messages)

    def next_turn():
        messages.extend(turn(305, write))
        return messages

    def compare(case, rounds, make):
        times = defaultdict(list)
        for seed in range(rounds):
            given = make()
            for name, count in shuffled(counters, seed):
                with timing(times[name]):
                    count(given)
        own, *peers = ((name, median(times[name])) for name in counters)
        gains = {f"Times as fast as {name}": taken / own[1] for name, taken in peers}
        return {"Case": case, "Tokens": prompt_tokens(given), **dict([own, *peers]), **gains}

    rows = [
        compare("Next turn, the same objects", 15, next_turn),
        compare(
            "Next turn, from a checkpoint",
            15,
            lambda: serde.loads_typed(serde.dumps_typed(next_turn())),
        ),
        compare("A first count", 5, lambda: history(6_000, 315, write)),
    ]
    before = counters["measure"](messages)
    messages[300].content += prose(400)
    noticed = counters["measure"](messages) - before
    print(f"\nAn edit in place of about 400 tokens raised the reading by {noticed}.")
    return rows


async def steps(names, size, window, mode, repeats):
    """The time of each step of a tool loop, by contender. Their loops take turns, a step each."""
    builders = BARE | {name: CONTENDERS[name] for name in names}
    times = {name: [] for name in builders}
    for repeat in range(repeats):
        loops = {
            name: _stepping(build(setting(window, STEPS + 2)), history(size - STEPS), mode)
            for name, build in shuffled(builders, repeat)
        }
        for step in range(-2, STEPS):  # The first steps count, and compact, the whole history.
            for name, loop in shuffled(loops, repeat * STEPS + step):
                with timing(times[name] if step >= 0 else []):
                    await anext(loop)
        for loop in loops.values():
            async for _ in loop:
                pass
    return times


async def _stepping(loop, messages, mode):
    arguments = {"messages": messages}, {"recursion_limit": 1_000}
    if mode == "sync":
        for update in loop.stream(*arguments):
            if "model" in update:
                yield
    else:
        async for update in loop.astream(*arguments):
            if "model" in update:
                yield
