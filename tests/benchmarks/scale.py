"""How each feature's time grows with its input, then the limits and the footprint."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage, convert_to_openai_messages

from langchain_context_budget import Budget, BudgetedChatModel, documents, recall_tool
from langchain_context_budget.reporting.replay import replay
from langchain_context_budget.reporting.transcripts import read_transcripts
from langchain_context_budget.testing import ScriptedChatModel
from tests.benchmarks import limits
from tests.benchmarks.contenders import ENTRY_POINTS, OURS, agent
from tests.benchmarks.speed import timing
from tests.benchmarks.synthetic import Instant, history, prose, setting, turn
from tests.benchmarks.tables import table

WINDOW = 16_000
IMPORTS = (
    "from langchain_core.language_models import BaseChatModel",
    "from langchain_context_budget import BudgetedChatModel",
    "from langgraph.graph import StateGraph",
    "from langchain_context_budget import CompactionNode",
    "from langchain.agents import create_agent",
    "from langchain_context_budget import ContextBudgetMiddleware",
)
"""What the user of each entry point imports anyway, and then the entry point."""


def run(options):
    print("\n## Scale")
    with tempfile.TemporaryDirectory() as folder:
        rows = [growth(*feature) for feature in features(Path(folder))]
    table("A usual size and ten times that, best of three, milliseconds", rows)
    table("Importing, best of three", [*map(import_time, IMPORTS)])
    limits.run()


def features(folder):
    """Each feature's name, usual size, and a function from a size to the job to time."""
    for name, build in ENTRY_POINTS.items():
        yield f"{name}: messages compacted at once", 1_000, partial(_at_once, build)
        yield f"{name}: steps of a tool loop", 100, partial(_loop, build)
    yield "bare agent: steps of a tool loop", 100, partial(_loop, agent)
    yield "extractive digest: messages", 1_000, partial(_at_once, OURS["wrapper-extractive"])
    yield "a tool result: backslashes", 100_000, _backslashes
    yield "a message: documents", 500, _documents
    yield "one call among live conversations of 85k tokens: conversations", 15, _among_others
    yield "streaming: tokens in the reply", 1_000, _streaming
    yield "recall: messages searched", 1_000, _recall
    yield "replay: messages", 200, lambda n: partial(replay, history(n), WINDOW, progress=False)
    yield "reading a transcript: messages", 1_000, partial(_reading, folder)


def growth(feature, size, prepare):
    usual, tenfold = (_best(prepare, n) for n in (size, size * 10))
    return {
        "Feature": feature,
        "Size": size,
        "Usual": usual,
        "Tenfold": tenfold,
        "Growth": tenfold / usual,
    }


def _best(prepare, size):
    samples = []
    for _ in range(3):
        job = prepare(size)
        with timing(samples):
            job()
    return min(samples)


def _at_once(build, size):
    return partial(build(setting(WINDOW)).invoke, {"messages": history(size)})


def _loop(build, size):
    loop = build(setting(WINDOW, size))
    return partial(loop.invoke, {"messages": history(0)}, {"recursion_limit": 10 * size})


def _backslashes(size):
    call, result = turn()
    result.content = "\\" * size
    return partial(
        OURS["wrapper"](setting(WINDOW)).invoke, {"messages": [*history(2), call, result]}
    )


def _documents(size):
    asked = HumanMessage(f"{documents(prose(80) for _ in range(size))} Which order is late?")
    return partial(OURS["wrapper"](setting(size * 25)).invoke, {"messages": [asked]})


def _among_others(size):
    llm = BudgetedChatModel(Instant(window=200_000))
    first, *others = (history(170, 1_000) for _ in range(size))
    for messages in (first, *others):
        llm.invoke(messages)
    return partial(llm.invoke, [*first, *turn()])


def _streaming(size):
    model = ScriptedChatModel(replies=[AIMessage(prose(size))])
    llm, messages = BudgetedChatModel(model, budget=Budget(window=model.window)), history(10)
    return lambda: list(llm.stream(messages))


def _recall(size):
    state = _at_once(OURS["middleware-extractive"], size)()
    query = f"What was the cost of {state['messages'][2].text.split()[-1]}"
    return partial(recall_tool().invoke, {"query": query, "state": state})


def _reading(folder, size):
    path = folder / "transcript.json"
    path.write_text(json.dumps(convert_to_openai_messages(history(size))), "utf-8")
    return partial(read_transcripts, path)


def import_time(statement):
    code = f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
    seconds = (float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))
    return {"Statement": statement, "Milliseconds": min(seconds) * 1000}
