"""Extreme inputs, memory and checkpoint size. Each case has a capped process, on Linux."""

import gc
import re
import resource
import signal
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import BudgetedChatModel
from tests.benchmarks.contenders import CONTENDERS, ENTRY_POINTS, agent, graph
from tests.benchmarks.synthetic import LOOKUP, history, prose, setting
from tests.benchmarks.tables import table

CAP, WINDOW, SMALL_WINDOW = 2 * 2**30, 128_000, 8_000
MB = 10**6


def run():
    builders = ENTRY_POINTS | {"bare graph": graph, "bare agent": agent}
    rows = [
        {"Input": case} | {name: capped(60, extreme, case, b) for name, b in builders.items()}
        for case in EXTREMES
    ]
    table("Extreme inputs under a 2 GB cap: outcome, processor time, peak memory", rows)
    table(
        "Memory above the start, through one wrapper",
        [{"Conversations: MB": capped(1_800, memory)}],
    )
    names = ("node", "summarization-tuned", "middleware")
    table("Kilobytes stored over 1,000 steps", [checkpoints(name) for name in names])


def capped(seconds, job, *arguments):
    """The job's result, from a fresh process that has 2 GB and this many seconds of processor."""
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context, _cap, (seconds,)) as pool:
        try:
            return pool.submit(job, *arguments).result()
        except BrokenExecutor:
            return f"died, or ran for over {seconds} s"


def _cap(seconds):
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _megabytes(field):
    return (
        int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / MB
    )


def _giant_result():
    messages = history(2)
    messages[-1].content = prose(13_000_000)[: 50 * MB]
    return messages, LOOKUP


def _with_schema(parameters):
    return history(2), {**LOOKUP, "function": {**LOOKUP["function"], "parameters": parameters}}


def _object(**properties):
    return {"type": "object", "properties": properties}


def _deep_schema():
    schema = {"type": "string"}
    for _ in range(5_000):
        schema = _object(inner=schema)
    return _with_schema(schema)


def _recursive_schema():
    branches = _object(left={"$ref": "#/$defs/tree"}, right={"$ref": "#/$defs/tree"})
    return _with_schema({**branches, "$defs": {"tree": branches}})


def _cyclic_schema():
    schema = _object()
    schema["properties"]["inner"] = schema
    return _with_schema(schema)


EXTREMES = {
    "A 50 MB tool result": _giant_result,
    "100,000 messages": lambda: (history(100_000), LOOKUP),
    "A schema 5,000 levels deep": _deep_schema,
    "A schema with a recursive `$ref`": _recursive_schema,
    "A schema that contains itself": _cyclic_schema,
}


def extreme(case, build):
    messages, tool = EXTREMES[case]()
    start = time.process_time()
    try:
        build(setting(WINDOW, tools=[tool])).invoke({"messages": messages})
        outcome = "handled"
    except Exception as error:
        outcome = (
            f"{type(error).__name__} ({str(error).splitlines()[0][:60] if str(error) else ''})"
        )
    return f"{outcome}, {time.process_time() - start:.1f} s, {_megabytes('VmHWM'):.0f} MB"


def memory(conversations=10_000):
    """Each conversation has a thread of its own, and is large enough to be compacted."""
    s = setting(SMALL_WINDOW)
    llm = BudgetedChatModel(s.model, budget=s.budget, summarizer=s.summarizer)
    llm.invoke(history(2))
    start, readings = _megabytes("VmRSS"), []
    for done in range(1, conversations + 1):
        llm.invoke(history(40, 320), {"configurable": {"thread_id": done}})
        if done % (conversations // 5) == 0:
            gc.collect()
            readings.append(f"{done:,}: {_megabytes('VmRSS') - start:.0f}")
    return "; ".join(readings)


class _Weighing(InMemorySaver):
    """Adds up what is stored, and lets old values go: a whole transcript's would fill memory."""

    total = latest = largest = 0

    def put(self, config, checkpoint, metadata, new_versions):
        self.blobs.clear()
        saved = super().put(config, checkpoint, metadata, new_versions)
        self.total += _size(self.blobs)
        self.latest = _size(self.serde.dumps_typed(checkpoint))
        self.largest = max(self.largest, self.latest)
        return saved


def _size(value):
    if isinstance(value, dict | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else 0


def checkpoints(name, steps=1_000):
    saver, store = _Weighing(), InMemoryStore()
    loop = CONTENDERS[name](setting(SMALL_WINDOW, steps, checkpointer=saver, store=store))
    config = {"configurable": {"thread_id": "thread"}, "recursion_limit": 10 * steps}
    loop.invoke({"messages": history(0)}, config, durability="sync")
    sizes = {
        "All checkpoints": saver.total + _size(saver.storage) + _size(saver.writes),
        "The latest": saver.latest,
        "The largest": saver.largest,
        "In the store": sum(_size(item.value) for item in store.search((), limit=10 * steps)),
    }
    return {"Contender": name} | {label: size / 1000 for label, size in sizes.items()}
