"""Worker processes that continue any thread from PostgreSQL, and can stop in mid-compaction."""

import multiprocessing
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.store.base import PutOp
from langgraph.store.postgres import PostgresStore

from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, thread
from tests.support.conversation import prose, text

TURNS = 6
STAGES = ("summarizing", "stored summaries", "stored originals", "compacted", "answering")
"""The stages of a compaction. A worker reports each, and stops at the one that it is told to."""


@dataclass(frozen=True)
class Job:
    thread: str
    turn: int
    stop_at: str | None = None


def owners(text):
    """The threads whose words are in a text."""
    return {*re.findall(r"user_\d{3}", text)}


def question(name, turn):
    return f"{name} asks {turn}: {prose(170, turn)}"


def result(name, turn):
    return f"{prose(60, turn)} {name}_code_{turn} {prose(60)}"


def reply(name, turn):
    return f"{name} is answered {turn}."


@tool
def read(name: str, turn: int) -> str:
    """Read a note."""
    return result(name, turn)


@contextmanager
def connected(url, kind=PostgresStore):
    with PostgresSaver.from_conn_string(url) as saver, kind.from_conn_string(url) as store:
        yield saver, store


class Worker:
    """A process, and the pipe that takes it jobs and brings back `(event, detail)` pairs."""

    def __init__(self, url, entry):
        # Workers are killed by the dozen, and a fork server saves each successor its imports.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.warm_worker"])
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(url, entry, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(url, entry, pipe):
    job, compacted, sending = None, False, threading.Lock()

    def report(event, detail=None):
        with sending:  # Notes are written from several threads.
            pipe.send((event, detail))
        if event == job.stop_at:
            threading.Event().wait()

    class Store(PostgresStore):
        def batch(self, ops):
            results = super().batch(ops)
            if isinstance(op := ops[0], PutOp) and op.namespace[-1] != "summaries":
                # A job's mark is deleted once all of its parts are stored.
                finished = op.namespace[-1] == "jobs" and op.value is None
                report(f"stored {'summaries' if finished else op.namespace[-1]}")
            return results

    def summarize(prompt):
        report("summarizing", prompt)
        return f"Notes were read for {' and '.join(owners(prompt))}."

    def on_compaction(record):
        nonlocal compacted
        compacted = True
        report("compacted", record["id"])

    def answer(messages):
        report("answering" if compacted else "sent", text(messages))
        if messages[-1].type == "tool":
            return reply(job.thread, job.turn)
        call = {"name": "read", "args": {"name": job.thread, "turn": job.turn}}
        if job.turn == TURNS - 1:
            call = {"name": "recall", "args": {"query": "code_0"}}
        return AIMessage("", tool_calls=[call | {"id": f"call_{job.turn}"}])

    model = ScriptedChatModel(window=1_500, max_tokens=50, replies=answer)
    options = {"summarizer": summarize, "on_compaction": on_compaction}
    with connected(url, Store) as (saver, store):
        graph = agent_on(entry, model, [read], checkpointer=saver, store=store, **options)
        while True:
            job, compacted = pipe.recv(), False
            _take_turn(graph, job)
            report("done", len(model.rejected))


def _take_turn(graph, job):
    """Finish what a killed worker left, and ask the question unless that one saved it."""
    config, asked = thread(job.thread), question(job.thread, job.turn)
    state = graph.get_state(config)
    values = graph.invoke(None, config) if state.tasks else state.values
    if asked not in text(values.get("messages", ())):
        graph.invoke({"messages": [HumanMessage(asked)]}, config)
