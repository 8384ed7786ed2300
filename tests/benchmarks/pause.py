"""Measure how long calls wait on summaries, with and without `Budget(background=True)`.

    python -m tests.benchmarks.pause

The model is scripted and answers at once; the summarizer sleeps. A call lasts from the user's
message until its request reaches the model. It has waited for a summary if it made a compaction,
for as long as that summary was being written while it lasted.
"""

import argparse
import asyncio
import time

from langchain_core.messages import HumanMessage

import tests.conftest  # noqa: F401 (it finds tiktoken's vocabulary)
from langchain_context_budget import Budget
from langchain_context_budget.testing import ScriptedChatModel
from tests.benchmarks.tables import table
from tests.support.agents import agent_on
from tests.support.conversation import prose


def measure(entry, sync, background, options):
    arrivals, summaries, records, calls = [], [], [], []

    def summarize(prompt):
        start = time.perf_counter()
        time.sleep(options.summary)
        summaries.append((start, time.perf_counter()))
        return prose(150)

    def answer(messages):
        arrivals.append(time.perf_counter())
        return prose(options.words // 2, len(arrivals))

    graph = agent_on(
        entry,
        ScriptedChatModel(window=options.window, replies=answer),
        budget=Budget(background=background),
        summarizer=summarize,
        on_compaction=records.append,
    )
    state, waited = {"messages": []}, 0.0
    with asyncio.Runner() as runner:
        for turn in range(options.turns):
            state["messages"].append(HumanMessage(prose(options.words // 2, -turn)))
            start, known = time.perf_counter(), len(records)
            state = graph.invoke(state) if sync else runner.run(graph.ainvoke(state))
            calls.append(arrivals[-1] - start)
            if len(records) > known:
                waited += sum(max(min(b, arrivals[-1]) - max(a, start), 0) for a, b in summaries)
            if background:  # Otherwise nothing happens between turns.
                time.sleep(options.turn)
    del calls[0]  # It pays for imports.
    return {
        "compactions": len(records),
        "summaries": len(summaries),
        "waited, s": waited,
        "all calls, s": sum(calls),
        "longest call, s": max(calls),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=45)
    parser.add_argument("--window", type=int, default=8_000)
    parser.add_argument("--words", type=int, default=400, help="in a question and its answer")
    parser.add_argument("--turn", type=float, default=1, help="seconds between turns")
    parser.add_argument("--summary", type=float, default=2, help="seconds that a summary takes")
    parser.add_argument("--entries", nargs="+", default=["wrapper", "node", "middleware"])
    options = parser.parse_args()
    rows = [
        {"entry": entry, "calls": "sync" if sync else "async", "background": str(background)}
        | measure(entry, sync, background, options)
        for entry in options.entries
        for sync in (True, False)
        for background in (False, True)
    ]
    table(f"{options.turns} turns of {options.words} words, window {options.window:,}", rows)


if __name__ == "__main__":
    main()
