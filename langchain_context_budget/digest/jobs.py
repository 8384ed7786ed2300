"""Pay for each part's notes once, and if asked, pay for them in the background.

Notes are stored under a hash of all that the summarizer could see for them, so a resent history, a
fork, a retry or another worker finds them. A running job has an entry too. That tells other workers
not to start the same job; and `forget` deletes it, which tells the job to leave nothing behind.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

from langchain_core.runnables import RunnableConfig

from langchain_context_budget.digest.answers import Answer
from langchain_context_budget.digest.backlog import Backlog, Numbered, Part
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.digest.writer import Cached, Writer
from langchain_context_budget.flow import Flow, drive, in_thread, start, until
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.storage.entries import ThreadStorage, logger

_ABANDONED_SECONDS = 120
"""After this long, another worker's job is taken to have died."""

_MOST_BACKGROUND = 32
_ENDING = 3


@dataclass(frozen=True)
class Written:
    """The notes that there are on a backlog.

    Attributes:
        parts: Those on its first messages, in order and with no gap.
        revised: The revisions of the old notes. `None` if they are still to be asked for.
        sliding: The client drops messages from the front of its history as it goes.
        known: Where earlier parts of such a history ended, past the last of `parts`.
    """

    parts: Sequence[Part] = ()
    revised: Sequence[Part] | None = None
    sliding: bool = False
    known: Sequence[int] = ()

    @property
    def end(self) -> int:
        """How many messages they cover."""
        return self.parts[-1].end if self.parts else 0


@dataclass(frozen=True)
class _Running:
    since: float = field(default_factory=time.monotonic)
    done: Future[None] = field(default_factory=Future)


class Jobs:
    """A summarizer behind a memo. Safe to share between threads and tasks."""

    def __init__(self, summarizer: Summarizer) -> None:
        self.summarizer = summarizer
        self._running: dict[tuple[str, str], _Running] = {}
        self._lock = threading.Lock()

    def ready(self, storage: ThreadStorage, backlog: Backlog) -> Flow[Written]:
        """The notes that have been paid for already."""
        if self.summarizer.free:
            return Written(revised=())
        keys = [self._key(key) for key in backlog.keys]
        found = yield from storage.get("summaries", keys)
        parts = [_part(found[key]) for key in keys[1:] if key in found]
        longest = {part.start: part for part in parts}
        chain: list[Part] = []
        while part := longest.get(chain[-1].end if chain else 0):
            chain.append(part)
        if not backlog.digest.notes:
            return Written(chain, ()) if chain else (yield from self._slid(storage, backlog))
        return Written(chain, [*map(_part, found[keys[0]])] if keys[0] in found else None)

    def wait(self, storage: ThreadStorage, backlog: Backlog, seconds: float) -> Flow[bool]:
        """Wait for this process's job on the backlog until it is so old. False if it runs on."""
        if job := self._job(storage, backlog):
            yield until(job.done, max(job.since + seconds - time.monotonic(), 0))
        return not job or job.done.done()

    def write(
        self,
        storage: ThreadStorage,
        backlog: Backlog,
        end: int,
        owner: MeteredModel,
        config: RunnableConfig,
        cached: Cached | None,
        *,
        patience: float,
        can_wait: bool,
    ) -> Flow[Written | None]:
        """Notes on at least the first `end` messages, paying only for those that nobody has.

        Args:
            patience: Seconds after which another call's job is no longer waited for.
            can_wait: The caller can do without them for now. It then gets `None` once its patience
                runs out, and the job goes on.
        """
        if self.summarizer.free:
            return Written([Part(0, end)], ())
        while not (claim := self._claim(storage, backlog, end)):
            if not (yield from self.wait(storage, backlog, patience)):
                if can_wait:
                    return None
                claim = self._claim(storage, backlog, end, beside_others=True)
                break
        assert claim
        key, job = claim
        try:
            if (ready := (yield from self.ready(storage, backlog))).end >= end and ready.parts:
                self._release(key, job)
                return ready
            work = yield from self._work(storage, backlog, ready, end, owner, config, cached)
            result = yield start(self._releasing(key, job, work), patience if can_wait else None)
        except BaseException:  # Cancelled: a retry must not wait for this job.
            self._release(key, job)
            raise
        return result.result() if result.done() else None

    def prepare(
        self,
        storage: ThreadStorage,
        backlog: Backlog,
        ready: Written,
        end: int,
        owner: MeteredModel,
        config: RunnableConfig,
    ) -> Flow[None]:
        """Start on them in a thread, unless some worker has."""
        if len(self._running) >= _MOST_BACKGROUND or self._job(storage, backlog):
            return
        others = yield from storage.get("jobs", [self._key(backlog.keys[ready.end])])
        if any(time.time() - since < _ABANDONED_SECONDS for since in others.values()):
            return
        work = yield from self._work(
            storage, backlog, ready, end, owner, config, None, keep_failures=True
        )
        if not (claim := self._claim(storage, backlog, end)):
            return
        key, job = claim
        try:
            # A thread even for async callers: their loop may end, or stand idle, between turns.
            in_thread(partial(drive, self._releasing(key, job, work))).add_done_callback(_report)
        except RuntimeError:  # No thread can be had. A later call will write them for itself.
            self._release(key, job)

    def _work(
        self,
        storage: ThreadStorage,
        backlog: Backlog,
        ready: Written,
        end: int,
        owner: MeteredModel,
        config: RunnableConfig,
        cached: Cached | None,
        *,
        keep_failures: bool = False,
    ) -> Flow[Flow[Written]]:
        """Read what the job needs, which only the call itself can do, and give the job."""
        messages = yield from backlog.read(end)
        unread: dict[int, Numbered] | None = None
        if ready.revised is None:
            unread = {}
            for at, notes in enumerate(backlog.digest.notes):
                if notes.unread and (missed := (yield from backlog.reread(notes.unread))):
                    unread[at] = missed
        ticket = self._key(backlog.keys[ready.end])
        ticketed = yield from storage.put("jobs", ticket, time.time())
        cuts = sorted(
            {ready.end, *(at for at in ready.known[:-1] if at < end), max(end, ready.end)}
        )
        spans = [range(*pair) for pair in pairwise(cuts)]
        context = None if ready.sliding else (yield from backlog.context())
        writer = Writer(self.summarizer, backlog, owner, config, context)

        def forgotten() -> Flow[bool]:
            if storage.store is None:
                return ticketed and not (yield from storage.get("jobs", [ticket]))
            return ticketed and (yield from storage.lacks("jobs", ticket))

        def job() -> Flow[Written]:
            parts, revised = yield from writer.write(
                messages, spans, unread, None if ready.parts or ready.sliding else cached
            )
            # A background job keeps a failure too, or it would be tried again on every turn.
            entries = self._entries(
                backlog, [p for p in parts if keep_failures or not p.failure], ready.sliding
            )
            if revised and (keep_failures or not any(part.failure for part in revised)):
                entries[self._key(backlog.keys[0])] = [*map(asdict, revised)]
            for key, entry in entries.items() if not (yield from forgotten()) else ():
                yield from storage.put("summaries", key, entry)
            for key in (
                entries if (yield from forgotten()) else ()
            ):  # No store checks and writes at once.
                yield from storage.delete("summaries", key)
            yield from storage.delete("jobs", ticket)
            return Written([*ready.parts, *parts], ready.revised or revised)

        return job()

    def _entries(self, backlog: Backlog, parts: Sequence[Part], sliding: bool) -> dict[str, Any]:
        entries: dict[str, Any] = {
            self._key(backlog.keys[part.end]): asdict(part) for part in parts
        }
        for part in parts if not backlog.digest.notes else ():
            entry = {
                "refs": backlog.refs[part.start : part.end],
                "part": asdict(part) if sliding else None,
            }
            entries[self._ending(backlog, part.end)] = entry
        return entries

    def _slid(self, storage: ThreadStorage, backlog: Backlog) -> Flow[Written]:
        """The notes for a history that is an earlier one without its first messages.

        Notes on messages that are no longer sent must not be shown, and such a client drops more on
        every call. So the parts are written once more, each with nothing else in view, and are then
        reused while they are whole. What is left of the first is quoted by code.
        """
        endings = {self._ending(backlog, end): end for end in range(1, len(backlog.refs) + 1)}
        found = yield from storage.get("summaries", [*endings])
        parts: list[Part] = []
        known: list[int] = []
        for end, entry in sorted((endings[key], entry) for key, entry in found.items()):
            at, refs, stored = (
                max([0, *known, *(part.end for part in parts)]),
                entry["refs"],
                entry["part"],
            )
            start = max(end - len(refs), 0)
            if refs[start - end :] != backlog.refs[start:end] or start - at not in range(
                1 if at else _ENDING
            ):
                continue
            whole = end >= len(refs)
            if stored and not known:
                parts += [Part(0, start)] * (
                    start > at
                )  # Too little of a part is left to find it by.
                parts.append(
                    replace(_part(stored), start=start, end=end) if whole else Part(0, end)
                )
            elif at or not whole:
                known.append(end)
        return Written(parts, (), bool(parts or known), known)

    def _key(self, key: str) -> str:
        return hash_of(self.summarizer.name + key)

    def _ending(self, backlog: Backlog, end: int) -> str:
        return self._key(repr((backlog.instructions, backlog.refs[max(end - _ENDING, 0) : end])))

    def _job(self, storage: ThreadStorage, backlog: Backlog) -> _Running | None:
        jobs = (self._running.get((storage.thread, key)) for key in backlog.keys)
        return next(filter(None, jobs), None) if self._running else None

    def _claim(
        self, storage: ThreadStorage, backlog: Backlog, end: int, *, beside_others: bool = False
    ) -> tuple[tuple[str, str], _Running] | None:
        """Note a job as running, unless one on the same backlog is."""
        key, job = (storage.thread, backlog.keys[end]), _Running()
        job.done.set_running_or_notify_cancel()  # So that a waiter's cancellation cannot cancel it.
        with self._lock:
            if not beside_others and self._job(storage, backlog):
                return None
            self._running[key] = job
        return key, job

    def _releasing(self, key: tuple[str, str], job: _Running, work: Flow[Written]) -> Flow[Written]:
        try:
            return (yield from work)
        finally:
            self._release(key, job)

    def _release(self, key: tuple[str, str], job: _Running) -> None:
        with self._lock:
            if self._running.get(key) is job:
                del self._running[key]
            if not job.done.done():
                job.done.set_result(None)


def _part(entry: Mapping[str, Any]) -> Part:
    answers = [Answer(**answer) for answer in entry["answers"]]
    return Part(entry["start"], entry["end"], answers, entry["tokens"], reused=True)


def _report(job: Future[Written]) -> None:
    if error := job.exception():  # The call that needs the notes will meet it again.
        logger.warning("A background summary failed with %s.", type(error).__name__)
