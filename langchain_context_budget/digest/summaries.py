"""Pay for each summary once, and if asked, pay for it in the background.

A summary is stored under the hash of all that the summarizer read for it. So a resent history, a
fork, a retry or another worker finds it, and a history that has grown since finds its longest
summarized prefix.

A background job holds a lease: an entry beside the summaries, in memory and in the store. It tells
other workers not to start the same job. And `forget` deletes it with the rest of the thread, which
tells the job to leave nothing behind.
"""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from itertools import accumulate
from uuid import uuid4

from langchain_core.runnables import RunnableConfig

from langchain_context_budget.digest.summarizer import Brief, Summarizer, Summary
from langchain_context_budget.flow import Flow, Io, drive
from langchain_context_budget.messages.history import forget_histories, hash_of
from langchain_context_budget.storage.entries import ThreadStorage, logger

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

    def longest(
        self, storage: ThreadStorage, keys: Sequence[str]
    ) -> Flow[tuple[int, Summary] | None]:
        """The stored summary that covers the most messages, and how many it covers."""
        if self.summarizer.free:
            return None
        found = yield from storage.get("summaries", keys)
        if not found:
            return None
        key, stored = found.popitem()
        return keys.index(key) + 1, Summary(stored["text"], stored["run"] | {"reused": True})

    def wait(self, storage: ThreadStorage, keys: Sequence[str]) -> Flow[bool]:
        """Wait for any of these summaries that this process is writing. False if it is stuck."""
        if job := self._job(storage, keys):
            yield Io(lambda: wait([job], _PATIENCE), lambda: _until(job))
        return not job or job.done()

    def get(
        self, storage: ThreadStorage, config: RunnableConfig, brief: Brief, keys: Sequence[str]
    ) -> Flow[Summary]:
        """The summary of the whole brief, paying only for what has not been summarized before."""
        while not (mine := self._claim(storage, keys)) and (yield from self.wait(storage, keys)):
            pass
        try:
            summary, new = yield from self._complete(storage, config, brief, keys)
            if new and not self.summarizer.free and not summary.run["failure"]:
                yield from storage.put("summaries", keys[-1], asdict(summary))
            return summary
        finally:
            self._release(storage, keys, mine)

    def start(
        self, storage: ThreadStorage, config: RunnableConfig, brief: Brief, keys: Sequence[str]
    ) -> None:
        """Write it in a thread that ends with the job, unless a prefix is already being written."""
        if len(self._writing) >= _MOST_BACKGROUND or not (mine := self._claim(storage, keys)):
            return
        lease = uuid4().hex
        storage.memory.put(storage.thread, "leases", lease, "")

        def work() -> None:
            try:
                drive(self._prepare(storage, config, brief, keys, lease))
            except Exception as error:  # The call that needs the summary will meet it again.
                logger.warning("A background summary failed with %s.", type(error).__name__)
            finally:
                storage.memory.delete(storage.thread, "leases", lease)
                self._release(storage, keys, mine)

        try:
            # A thread even for async callers: their loop may end, or stand idle, between turns.
            threading.Thread(target=work, name="context-budget-summary", daemon=True).start()
        except RuntimeError:  # No thread can be had. A later call will summarize for itself.
            self._release(storage, keys, mine)

    def _prepare(
        self,
        storage: ThreadStorage,
        config: RunnableConfig,
        brief: Brief,
        keys: Sequence[str],
        lease: str,
    ) -> Flow[None]:
        key = keys[-1]
        others = yield from storage.get("leases", keys)
        if any(time.time() - since < _PATIENCE for since in others.values()):
            return
        shared = (yield from storage.put("leases", key, time.time())) and storage.store is not None

        def forgotten() -> Flow[bool]:
            here = storage.memory.get(storage.thread, "leases", lease) is None
            return here or (shared and (yield from storage.lacks("leases", key)))

        try:
            summary, new = yield from self._complete(storage, config, brief, keys)
            # A failure is kept too, or a summarizer that is down would be called on every turn.
            if new and not (yield from forgotten()):
                yield from storage.put("summaries", key, asdict(summary))
            if (yield from forgotten()):  # Asked again, since no store can check and write at once.
                yield from storage.delete("summaries", key)
                forget_histories()
        finally:
            yield from storage.delete("leases", key)

    def _complete(
        self, storage: ThreadStorage, config: RunnableConfig, brief: Brief, keys: Sequence[str]
    ) -> Flow[tuple[Summary, bool]]:
        """The summary, and whether any of it had to be written."""
        covered, stored = (yield from self.longest(storage, keys)) or (0, None)
        if stored and covered == len(keys):
            return stored, False
        if stored:
            brief = replace(brief, messages=brief.messages[covered:], previous=stored.text)
        summary = yield from self.summarizer.write(brief, config)
        if stored:
            old, run = stored.run, summary.run
            run["calls"] += old["calls"]
            run["input_tokens"] += old["input_tokens"]
            run["output_tokens"] += old["output_tokens"]
            run["unread"] = old["unread"] + run["unread"]
            run["failure"] = run["failure"] or old["failure"]
            run["trimmed"], run["reused"] = run["trimmed"] or old["trimmed"], True
        return summary, True

    def _job(self, storage: ThreadStorage, keys: Sequence[str]) -> Future[None] | None:
        jobs = (self._writing.get((storage.thread, key)) for key in keys)
        return next(filter(None, jobs), None)

    def _claim(self, storage: ThreadStorage, keys: Sequence[str]) -> Future[None] | None:
        with self._lock:
            if self._job(storage, keys):
                return None
            job = self._writing[storage.thread, keys[-1]] = Future[None]()
            job.set_running_or_notify_cancel()  # So that a waiter's cancellation cannot cancel it.
            return job

    def _release(
        self, storage: ThreadStorage, keys: Sequence[str], job: Future[None] | None
    ) -> None:
        if job:
            del self._writing[storage.thread, keys[-1]]
            job.set_result(None)


async def _until(job: Future[None]) -> None:
    await asyncio.wait([asyncio.wrap_future(job)], timeout=_PATIENCE)
