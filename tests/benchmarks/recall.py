"""Measure what the recall tool gets back.

    python -m tests.benchmarks.recall TRACES [refs] [questions] [speed]

The models are scripted, the summarizer is the extractive one, and tokens are o200k's.
"""

import argparse
import json
import random
import re
import time
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import tiktoken
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from nltk.stem import PorterStemmer
from rank_bm25 import BM25Okapi

from langchain_context_budget import (
    Budget,
    BudgetState,
    CompactionNode,
    ContextBudgetMiddleware,
    recall_tool,
    view,
)
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.testing import ScriptedChatModel
from tests.benchmarks.needs import holds, text_of
from tests.benchmarks.tables import table
from tests.benchmarks.transcripts import load
from tests.support.conversation import step
from tests.support.recalling import read_all, recaller

QUESTIONS = Path(__file__).with_name("recall_questions.jsonl")
SAMPLE = 20
SMALL_WINDOW = 3_500

_VALUE = re.compile(r"[\w.-]*(?:/[\w.-]+){2,}|\b(?=[\w-]*\d)(?=[\w-]*[A-Za-z])\w[\w-]{4,}\w", re.A)
_stem = cache(PorterStemmer().stem)


def encode(text):
    return tiktoken.get_encoding("o200k_base").encode_ordinary(text)


def compacted(conversation, entry, window):
    """The state and the store at the last call of a conversation."""
    model = ScriptedChatModel(window=window, custom_get_token_ids=encode)
    options, store = {"budget": Budget(), "summarizer": "extractive"}, InMemoryStore()
    if entry == "middleware":
        middleware = [ContextBudgetMiddleware(**options)]
        graph = create_agent(model, conversation.tools, middleware=middleware)
    else:
        node = CompactionNode(model, tools=[*conversation.tools, recall_tool()], **options)
        graph = (
            StateGraph(BudgetState).add_node(node).add_edge(START, "compact").compile(store=store)
        )
    state, done = {"messages": conversation.system}, 0
    for at in conversation.calls:
        state = graph.invoke(
            state | {"messages": state["messages"] + conversation.messages[done:at]}
        )
        if entry == "middleware":
            state["messages"].pop()
        done = at
    return state, store


def is_whole(text, message):
    calls = getattr(message, "tool_calls", ())
    strings = [value for call in calls for value in call["args"].values() if isinstance(value, str)]
    return all(s in text for s in (message.text, *strings)) if calls else text == message.text


def refs(conversations):
    rows = []
    for entry in ("node", "middleware"):
        tally, largest = Counter(), 0
        for conversation in conversations:
            state, store = compacted(conversation, entry, conversation.window("quarter"))
            recall, answers = recaller(state, store=store), []
            ids = {
                id for record in state["compactions"] for s in record["steps"] for id in s["ids"]
            }
            shed = [m for m in conversation.messages if m.id in ids and text_of([m])]
            tally["compacted"] += bool(shed)
            tally["shed texts"] += len(shed)
            tally["whole by ref"] += sum(is_whole(read_all(recall, ref_of(m)), m) for m in shed)
            shown, said = text_of(view(state)), text_of(shed)
            values = sorted({*_VALUE.findall(said)})
            random.Random(0).shuffle(values)
            gone = (value for value in values if holds(said, value) and not holds(shown, value))
            for _, value in zip(range(SAMPLE), gone, strict=False):
                answers.append(recall(query=value))
                tally["ids and paths"] += 1
                tally["found by query"] += holds(answers[-1], value)
            largest = max(largest, *(len(encode(answer)) for answer in answers), 0)
        rows.append({"entry": entry, **tally, "largest answer": largest})
    table(f"Shed text in {len(conversations)} conversations", rows)


def words(text):
    """Stemmed words, and Chinese by character and by pair."""
    found = [_stem(word) for word in re.findall(r"[a-z0-9]+", text.lower())]
    for run in re.findall(r"[\u4e00-\u9fff]+", text):
        found += [*run, *map(str.__add__, run, run[1:])]
    return found


def bm25(question, messages, tokens):
    """The best single messages that fit, with nothing spent on saying who wrote them."""
    ranks = BM25Okapi([words(m.text) for m in messages]).get_scores(words(question))
    chosen = []
    for at in sorted(range(len(messages)), key=lambda at: -ranks[at]):
        if (cost := len(encode(messages[at].text + "\n"))) <= tokens:
            chosen.append(messages[at].text)
            tokens -= cost
    return "\n".join(chosen)


def questions(conversations):
    """In the small window, BM25 is spared the messages that are still in view."""
    asked = defaultdict(list)
    for row in map(json.loads, QUESTIONS.read_text("utf-8").splitlines()):
        asked[row["conversation"]].append(row)
    tallies = defaultdict(Counter)
    for conversation in (c for c in conversations if c.id in asked):
        messages = conversation.messages
        small, _ = compacted(conversation, "middleware", SMALL_WINDOW)
        shown = {message.id for message in view(small)}
        folded = [m for m in messages if m.id not in shown]
        settings = {
            "small window": (small, folded, small["compactions"][-1]["limit"] // 8),
        }
        for name, (state, searched, tokens) in settings.items():
            for row in asked[conversation.id]:
                question = row["question"]
                evidence = [m.text for m in searched if int(m.id[1:]) in row["evidence"]]
                if not evidence:
                    continue
                recall = recaller(
                    state | {"messages": [*state["messages"], HumanMessage(question)]}
                )
                tally = tallies[name, row["split"]]
                tally.update(questions=1, evidence=len(evidence))
                answers = {
                    "recall": recall(query=question),
                    "BM25": bm25(question, searched, tokens),
                }
                for who, answer in answers.items():
                    tally[f"found by {who}"] += sum(text.strip() in answer for text in evidence)
                    tally[f"tokens, {who}"] += len(encode(answer))
    rows = [
        {"room": name, "chats": split}
        | {k: n // tally["questions"] if "tokens" in k else n for k, n in tally.items()}
        for (name, split), tally in sorted(tallies.items())
    ]
    table("Plain questions", rows)


def speed(conversations):
    """The best of three, on the conversations' own messages repeated."""
    texts = [m.text for c in conversations for m in c.messages if m.type == "tool"]
    history, size = [], 0
    while size < 10**7:
        size += len(text := texts[len(history) // 2 % len(texts)])
        history += step(text)
    joined = "\n".join(texts)
    giant = step((joined * (5 * 10**7 // len(joined) + 1))[: 5 * 10**7])
    rows = []
    for name, messages in {"10 MB history": history, "one 50 MB result": giant}.items():
        recall = recaller({"messages": [HumanMessage("Go."), *messages]})
        asks = {
            "ref": {"ref": f"{ref_of(messages[-1])}@{len(messages[-1].text) // 2}"},
            "path": {"query": "/testbed/setup.py"},
            "question": {"query": "Why did the migration test fail with an import error?"},
        }
        rows.append({"CPU seconds": name})
        for kind, args in asks.items():
            marks = [time.process_time()]
            marks += [recall(**args) and time.process_time() for _ in range(3)]
            rows[-1][kind] = min(map(float.__sub__, marks[1:], marks))
    table("Speed", rows)


def main():
    sections = {section.__name__: section for section in (refs, questions, speed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    conversations = load(options.traces)
    for name in options.sections or sections:
        sections[name](conversations)


if __name__ == "__main__":
    main()
