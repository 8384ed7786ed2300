"""Drive one conversation through any entry point, and check the guarantees on every call."""

import asyncio
import copy
import json
import random
import re
from itertools import count, pairwise

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.graph import START, StateGraph

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetState,
    CompactionNode,
    ContextBudgetMiddleware,
    view,
)
from langchain_context_budget.testing import ScriptedChatModel

ENTRIES = ("wrapper", "node", "node keeping the transcript", "middleware")
TASK = "Move the billing service to the new cluster."

_WORDS = "the service keeps a ledger of every order and sends it on to billing each night".split()  # noqa: SIM905
_ids = count()


def prose(words, seed=0):
    """Text of about one token a word."""
    return " ".join(random.Random(seed).choices(_WORDS, k=words)) + "."


def opening():
    return [SystemMessage("You are careful."), HumanMessage(TASK)]


def step(*results, name="read", **args):
    """An assistant message with a call for each result, and those results."""
    ids = [f"call_{next(_ids)}" for _ in results]
    calls = [{"id": id, "name": name, "args": args or {"file": id}} for id in ids]
    answers = [ToolMessage(r, tool_call_id=id) for id, r in zip(ids, results, strict=True)]
    return [AIMessage("", tool_calls=calls), *answers]


def chat(n, words=60):
    """An answer, and the user's next message."""
    return [AIMessage(f"Answer {n}: {prose(words, n)}"), HumanMessage(f"Question {n}?")]


def history(turns=40):
    return [*opening(), *(message for n in range(turns) for message in chat(n))]


def text(messages):
    return "\n".join(f"{m.text} {getattr(m, 'tool_calls', '')}" for m in messages)


def digests(messages):
    return [message for message in messages if message.text.startswith("<digest>")]


def part(sent, tag):
    """Each section of the digest that has this tag."""
    (digest,) = digests(sent)
    return re.findall(f"<{tag}>\n(.*?)\n</{tag}>", digest.text, re.DOTALL)


def steps(record):
    return [step["step"] for step in record["steps"]]


class Prompts(list):
    """A summarizer that keeps what it was asked."""

    def __call__(self, prompt):
        self.append(prompt)
        return f"Summary number {len(self)}."


def budgeted(window=3_000, **options):
    model, prompts = ScriptedChatModel(window=window), Prompts()
    return BudgetedChatModel(model, summarizer=prompts, **options), model, prompts


def graph_with(node, answer, state=BudgetState, **options):
    graph = StateGraph(state).add_node("compact", node).add_node("model", answer)
    return graph.add_edge(START, "compact").add_edge("compact", "model").compile(**options)


class Thread:
    """A conversation whose assistant turns are given, with a model call after each `send`.

    With `unprotected=True`, the test itself says which messages must stay.
    """

    def __init__(self, entry, window=3_000, *, summarizer=None, tools=(), sync=True, **settings):
        self.model = ScriptedChatModel(window=window, max_tokens=settings.pop("max_tokens", 100))
        self._unprotected = settings.pop("unprotected", False)
        self.summarizer = Prompts() if summarizer is None else summarizer
        self.transcript, self.records, self.state = [], [], {"messages": []}
        self.entry, self.sync, self._previous = entry, sync, []
        self._options = {
            "budget": Budget(**settings),
            "summarizer": self.summarizer,
            "on_compaction": self.records.append,
        }
        self.runnable = self._build(tools)

    def _build(self, tools):
        if self.entry == "wrapper":
            llm = BudgetedChatModel(self.model, **self._options)
            return llm.bind_tools(tools) if tools else llm
        if self.entry == "middleware":
            middleware = [ContextBudgetMiddleware(**self._options)]
            return create_agent(self.model, tools, middleware=middleware)
        keep = self.entry != "node"
        llm = self.model.bind_tools(tools)

        def answer(state):
            return {"messages": [llm.invoke(view(state) if keep else state["messages"])]}

        node = CompactionNode(self.model, tools=tools, keep_transcript=keep, **self._options)
        return graph_with(node, answer)

    def send(self, *messages):
        """Add messages, call the model, and return the request that it was sent."""
        self.transcript += messages
        history = [*self.state["messages"], *messages]
        untouched, known = copy.deepcopy(messages), len(self.records)
        given = history if self.entry == "wrapper" else self.state | {"messages": history}
        if self.sync:
            result = self.runnable.invoke(given)
        else:
            result = asyncio.run(self.runnable.ainvoke(given))
        if self.entry == "wrapper":
            self.state = {"messages": history}
        else:
            self.state = result | {"messages": result["messages"][:-1]}
            assert [r["id"] for r in result["compactions"]] == [r["id"] for r in self.records]
        assert messages == untouched
        sent = self.model.requests[-1]
        self._check(sent, self.records[known:])
        self._previous = sent
        return sent

    def rewind(self, transcript):
        """Replace the history, as a user who edits or deletes messages does."""
        self.transcript, self.state["messages"], self._previous = [*transcript], [*transcript], []

    def _check(self, sent, new_records):
        assert not self.model.rejected
        check_shape(sent, self.transcript)
        shown = {message.id: message for message in sent}
        users = [m for m in self.transcript if m.type == "human"]
        protected = [m for m in self.transcript if m.type == "system" or _pinned(m)]
        for message in () if self._unprotected else (*protected, *users[:1], *users[-1:]):
            if isinstance(message.content, str) and "<document" not in message.content:
                assert _wire(shown[message.id]) == _wire(message)
        recorded = {id for record in self.records for s in record["steps"] for id in s["ids"]}
        for message in self.transcript:
            unchanged = message.id in shown and _wire(shown[message.id]) == _wire(message)
            assert unchanged or message.id in recorded
        if not new_records:
            before = [*map(_wire, self._previous)]
            assert [*map(_wire, sent[: len(before)])] == before
        if not self.records:
            assert sent == self.transcript
        assert len(digests(sent)) <= 1
        for record in new_records:
            assert json.loads(json.dumps(record)) == record
            freed = sum(step["freed"] for step in record["steps"])
            assert record["tokens_before"] - freed == record["tokens_after"] <= record["limit"]


def check_shape(sent, transcript):
    """Shedding has added nothing that a strict provider rejects."""
    given = {(a.id, b.id) for a, b in pairwise(transcript)}
    for a, b in pairwise([SystemMessage("", id=None), *sent]):
        if (a.id, b.id) not in given and b.id != transcript[0].id:
            apart = [("human", "human"), ("ai", "ai"), ("tool", "human"), ("system", "ai")]
            assert (a.type, b.type) not in apart
            assert b.type != "system" or a.type == "system"
    waiting = set()
    for message in sent:
        assert message.content or message.tool_calls
        if message.type == "tool":
            waiting.remove(message.tool_call_id)
        else:
            assert not waiting
            waiting = {call["id"] for call in getattr(message, "tool_calls", ())}
    assert sent[-1].id == transcript[-1].id


def _pinned(message):
    return message.response_metadata.get("context_budget", {}).get("pinned")


def _wire(message):
    return message.type, message.content, getattr(message, "tool_calls", None)
