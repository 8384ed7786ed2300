"""Measure waiting, and the cost of summarizing for oneself, beside `SummarizationMiddleware`.

    python -m tests.benchmarks.simulated TRACES

The summarizer is simulated. It writes 60 tokens a second, and as much as a frontier model did on
average: for us so much for each word that it is allowed, and for the peer, whose prompt gives no
limit, a fixed amount. A step of the agent takes five seconds. The clock runs `--speed` times as
fast.
"""

import argparse
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import chain
from math import inf
from pathlib import Path

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage

from langchain_context_budget import Budget, BudgetedChatModel
from langchain_context_budget.testing import ScriptedChatModel
from tests.benchmarks.contenders import Setting, summarization_tuned
from tests.benchmarks.playback import CACHED, OUTPUT
from tests.benchmarks.provider import REPLY, Strict, prompt_tokens
from tests.benchmarks.synthetic import prose
from tests.benchmarks.tables import ratio, table
from tests.benchmarks.transcripts import halves, load

TOKENS_A_SECOND = 60
STEP_SECONDS = 5
PEER_TOKENS = 940
TOKENS_A_WORD = 1.21


class Simulated:
    """A summarizer that takes its time, and notes when it was writing."""

    def __init__(self, speed):
        self.speed, self.spans, self.lock = speed, [], threading.Lock()

    def __call__(self, messages):
        words = re.search(r"at most (\d+) words", messages[-1].text)
        tokens = int(int(words[1]) * TOKENS_A_WORD) if words else PEER_TOKENS
        start = time.perf_counter()
        time.sleep(tokens / TOKENS_A_SECOND / self.speed)
        with self.lock:
            self.spans.append((start, start + tokens / TOKENS_A_SECOND / self.speed))
        return AIMessage(prose(tokens))

    def busy(self, start, end):
        """The simulated seconds between these times in which it was writing anything."""
        total = 0
        for first, last in sorted(self.spans):
            total += max(min(last, end) - max(first, start), 0)
            start = max(start, last)
        return total * self.speed


def session(conversations, tokens):
    """One task, then the tool calls of recorded coding runs, end to end."""
    runs = [c for c in conversations if c.kind == "coding" and c.messages[1].tool_calls]
    steps = chain.from_iterable(run.messages[1 : run.calls[-1]] for run in runs)
    messages, size = [runs[0].task], 0
    for at, message in enumerate(steps):
        if size > tokens and message.type == "ai":
            break
        messages.append(message.model_copy(update={"id": f"step-{at}"}))
        size += prompt_tokens([message])
    return messages


def waited(contender, messages, window, speed):
    writing = Simulated(speed)
    summarizer = Strict(answer=writing, window=10**6, bill=lambda **tokens: None)
    model = Strict(answer=lambda request: AIMessage("-"), window=window, bill=lambda **tokens: None)
    records, calls = [], []
    if contender == "peer":
        agent = summarization_tuned(Setting(model, summarizer, window, count=prompt_tokens))
    else:
        budget = Budget(background=contender == "background")
        llm = BudgetedChatModel(
            model, budget=budget, summarizer=summarizer, on_compaction=records.append
        )
    kept, done = [], 0
    for at in (at for at, message in enumerate(messages) if message.type == "ai"):
        start, known = time.perf_counter(), len(records)
        if contender == "peer":
            kept, done = (
                agent.invoke({"messages": [*kept, *messages[done:at]]})["messages"][:-1],
                at,
            )
        else:
            llm.invoke(messages[:at], {"configurable": {"thread_id": f"{contender}-{window}"}})
        if contender == "peer" or len(records) > known:
            calls.append((start, time.perf_counter()))
        if contender == "background":  # For the others, nothing happens between steps.
            time.sleep(STEP_SECONDS / speed)
    return sum(writing.busy(*call) for call in calls)


def own_cost(contender, conversation, window):
    """The bill, in fresh input tokens, of a model that writes its own summaries."""
    bill, writing, messages = Counter(), Simulated(inf), conversation.messages

    def answer(request):
        asked = re.match(r"Take notes|Shorten these|<role>", request[-1].text)
        bill.update(written=prompt_tokens([reply := writing(request)]) if asked else 0)
        return reply if asked else messages[at]

    model = Strict(answer=answer, window=window, max_tokens=REPLY, bill=bill.update)
    idle = ScriptedChatModel(window=10**9, custom_get_token_ids=lambda text: [])
    agent = summarization_tuned(
        Setting(idle, model, window, fixed=conversation.size(), count=prompt_tokens)
    )
    llm = (model if contender == "peer" else BudgetedChatModel(model)).bind_tools(
        conversation.tools
    )
    kept, done = [], 0
    for at in conversation.calls:
        kept, done = [*kept, *messages[done:at]], at
        if contender == "peer":
            kept = agent.invoke({"messages": kept})["messages"][:-1]
        with suppress(ContextOverflowError):  # A rejected request is free, which favours the peer.
            llm.invoke(
                [*conversation.system, *kept],
                {"configurable": {"thread_id": f"{conversation.id}-{window}"}},
            )
    return CACHED * bill["cached"] + bill["fresh"] + OUTPUT * bill["written"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path)
    parser.add_argument("--speed", type=float, default=10)
    options = parser.parse_args()
    conversations, rows = load(options.traces), []
    for window, windows in ((16_000, 8), (128_000, 3)):
        messages = session(conversations, window * windows)
        peer, *ours = (
            waited(name, messages, window, options.speed)
            for name in ("peer", "default", "background")
        )
        rows.append(
            {
                "Window": window,
                "Messages": len(messages),
                "Peer": peer,
                "Ours": ours[0],
                "Ours / peer": ratio(ours[0], peer),
                "In the background": ours[1],
                "That / peer": ratio(ours[1], peer),
            }
        )
    table("Simulated seconds of waiting", rows)
    half_of, rows = halves(conversations), []
    runs = [c for c in conversations if c.kind == "coding" and half_of[c.source] == "report"][::2]
    for window in (16_000, 32_000):
        peer, ours = (sum(own_cost(name, c, window) for c in runs) for name in ("peer", "ours"))
        rows.append(
            {
                "Window": window,
                "Runs": len(runs),
                "Peer": peer,
                "Ours": ours,
                "Ours / peer": ours / peer,
            }
        )
    table("Cost when the model summarizes for itself", rows)


if __name__ == "__main__":
    main()
