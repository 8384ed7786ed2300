"""Measure how often automatic recall brings a question's evidence, and how often it acts unasked.

    python -m tests.benchmarks.evidence long_chats.jsonl.gz

The summarizer is useless on purpose: it replies "x". So this guards recall's gate and ranking, and
says nothing of answers.
"""

import argparse
import gzip
import json
import time
from collections import Counter
from statistics import median

from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages
from langgraph.graph import add_messages

from langchain_context_budget import Budget, CompactionNode, view
from langchain_context_budget.testing import ScriptedChatModel
from tests.benchmarks.provider import prompt_tokens, tokens
from tests.benchmarks.tables import table


def node_for(window, **options):
    model = ScriptedChatModel(window=window)
    budget = Budget(tokenizer=tokens)
    return CompactionNode(model, budget=budget, summarizer=lambda prompt: "x", **options)


def after(node, state, *messages):
    """The state once these messages have been added, and the node has run."""
    state = state | {"messages": [*state["messages"], *messages]}
    update = node.invoke(state, {"configurable": {"thread_id": "evidence"}})
    if "messages" in update:
        state["messages"] = add_messages([], update["messages"])
    return state | {"compactions": [*state["compactions"], *update.get("compactions", ())]}


def has_recalled(state, before):
    new = state["compactions"][len(before["compactions"]) :]
    return any(step["step"] == "recall" for record in new for step in record["steps"])


def evidence(chat, window):
    node, messages = node_for(window, keep_transcript=True), convert_to_messages(chat["messages"])
    state, tally = {"messages": [], "compactions": []}, Counter()
    for message in messages:
        if message.type == "ai":
            state["messages"].append(message)
            continue
        before, state = state, after(node, state, message)
        tally.update(turns=bool(before["compactions"]), unasked=has_recalled(state, before))
    state["messages"] += [AIMessage("I see.")] * (messages[-1].type == "human")
    for qa in chat["qa"]:
        asked = after(node, state, HumanMessage(qa["question"]))
        sent = "\n".join(message.text for message in view(asked))
        found = all(messages[at].text.strip() in sent for at in qa["evidence"])
        tally.update(questions=1, recalled=has_recalled(asked, state), found=found)
    return {
        "Chat": chat["id"],
        "Questions": tally["questions"],
        "With all their evidence": tally["found"],
        "Recalled for": tally["recalled"],
        "Ordinary turns after a fold": tally["turns"],
        "Recalled for, too": tally["unasked"],
    }


def speed(chats, keep_transcript):
    """Milliseconds of a user's turn with a million tokens shed, with recall and without."""
    said = [m for chat in chats for m in convert_to_messages(chat["messages"])]
    copies = range(10**6 // prompt_tokens(said) + 1)
    messages = [
        type(m)(f"{m.text} #{n}", id=f"{n}-{at}") for n in copies for at, m in enumerate(said)
    ]
    node = node_for(128_000, keep_transcript=keep_transcript)
    state = after(
        node, {"messages": messages, "compactions": []}, AIMessage("Yes."), HumanMessage("Go on.")
    )
    quiet = CompactionNode(
        ScriptedChatModel(window=128_000),
        budget=Budget(tokenizer=tokens, auto_recall=False),
        keep_transcript=keep_transcript,
    )
    added = []
    for n, qa in enumerate(chats[0]["qa"][:30]):
        turn, times = [AIMessage("Yes.", id=f"a{n}"), HumanMessage(qa["question"], id=f"q{n}")], []
        quiet.invoke(state | {"messages": [*state["messages"], *turn]})  # It hashes the new turn.
        for one in (quiet, node):
            start = time.process_time()
            one.invoke(
                state | {"messages": [*state["messages"], *turn]},
                {"configurable": {"thread_id": "evidence"}},
            )
            times.append((time.process_time() - start) * 1000)
        added.append(times[1] - times[0])
    return {
        "Transcript": "kept" if keep_transcript else "rewritten",
        "Messages": len(messages),
        "Added, median": median(added),
        "Most": max(added),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="chats with their questions, as gzipped JSON Lines")
    parser.add_argument("--window", type=int, default=8_000)
    options = parser.parse_args()
    with gzip.open(options.path) as lines:
        chats = [*map(json.loads, lines)]
    table(f"Evidence, window {options.window:,}", [evidence(c, options.window) for c in chats])
    table("Milliseconds added to a turn", [speed(chats, keep) for keep in (True, False)])


if __name__ == "__main__":
    main()
