"""Pay for each summary once, and if asked, pay for it in the background.

A summary is stored under the hash of all that the summarizer read for it. So a resent history, a
fork, a retry or another worker finds it, and a history that has grown since finds its longest
summarized prefix.

A background job holds a lease: an entry beside the summaries, in memory and in the store. It tells
other workers not to start the same job. And `forget` deletes it with the rest of the thread, which
tells the job to leave nothing behind.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from itertools import accumulate
from uuid import uuid4

from langchain_context_budget.compaction.draft import Request
from langchain_context_budget.compaction.storage import logger
from langchain_context_budget.compaction.summarizer import Brief, Summarizer, Summary
from langchain_context_budget.flow import Flow, Io, drive
from langchain_context_budget.metering.history import forget_histories, hash_of

_PATIENCE = 120
"""Seconds to wait for another call's summary, which may be stuck, or in a worker that has died."""

_MOST_BACKGROUND = 32


class Summaries:
    """A summarizer behind a memo. Safe to share between threads and tasks."""

    def __init__(self, summarizer: Summarizer) -> None:
        self.summarizer = summarizer
        self._writing: dict[tuple[str, str], Future[None]] = {}
        self._lock = threading.Lock()

    def keys(self, brief: Brief, refs: Sequence[str]) -> list[str]:
        """The key of the summary of each prefix of the brief, given its messages' hashes."""
        seed = hash_of(repr((self.summarizer.name, brief.previous, brief.task, brief.focus)))
        return [*accumulate(refs, lambda key, ref: hash_of(key + ref), initial=seed)][1:]

    def longest(self, request: Request, keys: Sequence[str]) -> Flow[tuple[int, Summary] | None]:
        """The stored summary that covers the most messages, and how many it covers."""
        if self.summarizer.free:
            return None
        found = yield from request.shelf.get("summaries", keys)
        if not found:
            return None
        key, stored = found.popitem()
        return keys.index(key) + 1, Summary(stored["text"], stored["run"] | {"reused": True})

    def wait(self, request: Request, keys: Sequence[str]) -> Flow[bool]:
        """Wait for any of these summaries that this process is writing. False if it is stuck."""
        if job := self._job(request, keys):
            yield Io(lambda: wait([job], _PATIENCE), lambda: _until(job))
        return not job or job.done()

    def get(self, request: Request, brief: Brief, keys: Sequence[str]) -> Flow[Summary]:
        """The summary of the whole brief, paying only for what has not been summarized before."""
        while not (mine := self._claim(request, keys)) and (yield from self.wait(request, keys)):
            pass
        try:
            summary, new = yield from self._complete(request, brief, keys)
            if new and not self.summarizer.free and not summary.run["failure"]:
                yield from request.shelf.put("summaries", keys[-1], asdict(summary))
            return summary
        finally:
            self._release(request, keys, mine)

    def start(self, request: Request, brief: Brief, keys: Sequence[str]) -> None:
        """Write it in a thread that ends with the job, unless a prefix is already being written."""
        if len(self._writing) >= _MOST_BACKGROUND or not (mine := self._claim(request, keys)):
            return
        shelf, lease = request.shelf, uuid4().hex
        shelf.memory.put(shelf.thread, "leases", lease, "")

        def work() -> None:
            try:
                drive(self._prepare(request, brief, keys, lease))
            except Exception as error:  # The call that needs the summary will meet it again.
                logger.warning("A background summary failed with %s.", type(error).__name__)
            finally:
                shelf.memory.delete(shelf.thread, "leases", lease)
                self._release(request, keys, mine)

        try:
            # A thread even for async callers: their loop may end, or stand idle, between turns.
            threading.Thread(target=work, name="context-budget-summary", daemon=True).start()
        except RuntimeError:  # No thread can be had. A later call will summarize for itself.
            self._release(request, keys, mine)

    def _prepare(
        self, request: Request, brief: Brief, keys: Sequence[str], lease: str
    ) -> Flow[None]:
        shelf, key = request.shelf, keys[-1]
        others = yield from shelf.get("leases", keys)
        if any(time.time() - since < _PATIENCE for since in others.values()):
            return
        shared = (yield from shelf.put("leases", key, time.time())) and shelf.store is not None

        def forgotten() -> Flow[bool]:
            here = shelf.memory.get(shelf.thread, "leases", lease) is None
            return here or (shared and (yield from shelf.lacks("leases", key)))

        try:
            summary, new = yield from self._complete(request, brief, keys)
            # A failure is kept too, or a summarizer that is down would be called on every turn.
            if new and not (yield from forgotten()):
                yield from shelf.put("summaries", key, asdict(summary))
            if (yield from forgotten()):  # Asked again, since no store can check and write at once.
                yield from shelf.delete("summaries", key)
                forget_histories()
        finally:
            yield from shelf.delete("leases", key)

    def _complete(
        self, request: Request, brief: Brief, keys: Sequence[str]
    ) -> Flow[tuple[Summary, bool]]:
        """The summary, and whether any of it had to be written."""
        covered, stored = (yield from self.longest(request, keys)) or (0, None)
        if stored and covered == len(keys):
            return stored, False
        if stored:
            brief = replace(brief, messages=brief.messages[covered:], previous=stored.text)
        summary = yield from self.summarizer.write(brief, request.config)
        if stored:
            old, run = stored.run, summary.run
            run["calls"] += old["calls"]
            run["input_tokens"] += old["input_tokens"]
            run["output_tokens"] += old["output_tokens"]
            run["unread"] = old["unread"] + run["unread"]
            run["failure"] = run["failure"] or old["failure"]
            run["trimmed"], run["reused"] = run["trimmed"] or old["trimmed"], True
        return summary, True

    def _job(self, request: Request, keys: Sequence[str]) -> Future[None] | None:
        jobs = (self._writing.get((request.shelf.thread, key)) for key in keys)
        return next(filter(None, jobs), None)

    def _claim(self, request: Request, keys: Sequence[str]) -> Future[None] | None:
        with self._lock:
            if self._job(request, keys):
                return None
            job = self._writing[request.shelf.thread, keys[-1]] = Future[None]()
            job.set_running_or_notify_cancel()  # So that a waiter's cancellation cannot cancel it.
            return job

    def _release(self, request: Request, keys: Sequence[str], job: Future[None] | None) -> None:
        if job:
            del self._writing[request.shelf.thread, keys[-1]]
            job.set_result(None)


async def _until(job: Future[None]) -> None:
    await asyncio.wait([asyncio.wrap_future(job)], timeout=_PATIENCE)
