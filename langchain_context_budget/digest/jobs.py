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

from langchain_context_budget.digest.answers import Answer
from langchain_context_budget.digest.backlog import Backlog, Numbered, Part
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.digest.writer import Cached, Writer
from langchain_context_budget.flow import Flow, drive, in_thread, start, until
from langchain_context_budget.messages.history import hash_of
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
    key: tuple[str, str]
    since: float = field(default_factory=time.monotonic)
    done: Future[None] = field(default_factory=Future)


class Jobs:
    """A summarizer behind a memo. Safe to share between threads and tasks."""

    def __init__(self, summarizer: Summarizer) -> None:
        self.summarizer = summarizer
        self._running: dict[tuple[str, str], _Running] = {}
        self._lock = threading.Lock()

    def ready(self, backlog: Backlog) -> Flow[Written]:
        """The notes that have been paid for already."""
        if self.summarizer.free:
            return Written(revised=())
        revisions, *ends = keys = [self._key(key) for key in backlog.keys]
        found = yield from backlog.storage.get("summaries", keys)
        longest = {found[key]["start"]: _part(found[key]) for key in ends if key in found}
        chain: list[Part] = []
        while part := longest.get(chain[-1].end if chain else 0):
            chain.append(part)
        if not backlog.digest.notes:
            return Written(chain, ()) if chain else (yield from self._slid(backlog))
        return Written(chain, [*map(_part, found[revisions])] if revisions in found else None)

    def wait(self, backlog: Backlog, seconds: float) -> Flow[bool]:
        """Wait for this process's job on the backlog until it is so old. False if it runs on."""
        if job := self._job(backlog):
            yield until(job.done, max(job.since + seconds - time.monotonic(), 0))
        return not job or job.done.done()

    def write(
        self, backlog: Backlog, end: int, cached: Cached | None, patience: float, *, can_wait: bool
    ) -> Flow[Written | None]:
        """Notes on at least the first `end` messages, paying only for those that nobody has.

        Args:
            cached: The conversation, if the summarizer can read those messages from its cache.
            patience: Seconds after which another call's job is no longer waited for.
            can_wait: The caller can do without them for now. It then gets `None` once its patience
                runs out, and the job goes on.
        """
        if self.summarizer.free:
            return Written([Part(0, end)], ())
        stalled = False
        while not (job := self._claim(backlog, end, beside_others=stalled)):
            stalled = not (yield from self.wait(backlog, patience))
            if stalled and can_wait:
                return None
        try:
            ready = yield from self.ready(backlog)
            if ready.parts and ready.end >= end:
                self._release(job)
                return ready
            work = yield from self._work(backlog, ready, end, cached)
            result = yield start(self._releasing(job, work), patience if can_wait else None)
        except BaseException:  # Cancelled: a retry must not wait for this job.
            self._release(job)
            raise
        return result.result() if result.done() else None

    def prepare(self, backlog: Backlog, ready: Written, end: int) -> Flow[None]:
        """Start on them in a thread, unless some worker has."""
        if len(self._running) >= _MOST_BACKGROUND or self._job(backlog):
            return
        others = yield from backlog.storage.get("jobs", [self._key(backlog.keys[ready.end])])
        if any(time.time() - since < _ABANDONED_SECONDS for since in others.values()):
            return
        # It keeps a failure too, or it would be tried again on every turn.
        work = yield from self._work(backlog, ready, end, None, keep_failures=True)
        if not (job := self._claim(backlog, end)):
            return
        try:
            # A thread even for async callers: their loop may end, or stand idle, between turns.
            in_thread(partial(drive, self._releasing(job, work))).add_done_callback(_report)
        except RuntimeError:  # No thread can be had. A later call will write them for itself.
            self._release(job)

    def _work(
        self,
        backlog: Backlog,
        ready: Written,
        end: int,
        cached: Cached | None,
        *,
        keep_failures: bool = False,
    ) -> Flow[Flow[Written]]:
        """Read what the job needs, which only the call itself can do, and give the job."""
        storage, ticket = backlog.storage, self._key(backlog.keys[ready.end])
        messages = yield from backlog.read(end)
        unread = (yield from _unread(backlog)) if ready.revised is None else None
        ticketed = yield from storage.put("jobs", ticket, time.time())
        cuts = {ready.end, *(at for at in ready.known[:-1] if at < end), max(end, ready.end)}
        spans = [range(*pair) for pair in pairwise(sorted(cuts))]
        context = None if ready.sliding else (yield from backlog.context())
        cached = None if ready.parts or ready.sliding else cached
        writer = Writer(self.summarizer, backlog, context)

        def job() -> Flow[Written]:
            parts, revised = yield from writer.write(messages, spans, unread, cached)
            kept = [part for part in parts if keep_failures or not part.failure]
            entries = self._entries(backlog, kept, ready.sliding)
            if revised and (keep_failures or not any(part.failure for part in revised)):
                entries[self._key(backlog.keys[0])] = [*map(asdict, revised)]
            yield from _save(storage, entries, ticket if ticketed else None)
            yield from storage.delete("jobs", ticket)
            return Written([*ready.parts, *parts], ready.revised or revised)

        return job()

    def _entries(self, backlog: Backlog, parts: Sequence[Part], sliding: bool) -> dict[str, Any]:
        """What to store for these parts. Those of a first fold can be found by their ending too."""
        entries: dict[str, Any] = {}
        for part in parts:
            entries[self._key(backlog.keys[part.end])] = asdict(part)
            if not backlog.digest.notes:
                entries[self._ending(backlog, part.end)] = {
                    "refs": backlog.refs[part.start : part.end],
                    "part": asdict(part) if sliding else None,
                }
        return entries

    def _slid(self, backlog: Backlog) -> Flow[Written]:
        """The notes for a history that is an earlier one without its first messages.

        Notes on messages that are no longer sent must not be shown, and such a client drops more on
        every call. So the parts are written once more, each with nothing else in view, and are then
        reused while they are whole. What is left of the first is quoted by code.
        """
        endings = {self._ending(backlog, end): end for end in range(1, len(backlog.refs) + 1)}
        found = yield from backlog.storage.get("summaries", [*endings])
        parts: list[Part] = []
        known: list[int] = []
        covered = 0
        for end, entry in sorted((endings[key], entry) for key, entry in found.items()):
            refs, stored = entry["refs"], entry["part"]
            start, whole = max(end - len(refs), 0), end >= len(refs)
            # Too little may be left of the first part to find it by.
            follows = start == covered if covered else start < _ENDING
            if not follows or refs[start - end :] != backlog.refs[start:end]:
                continue
            if stored and not known:
                if start > covered:
                    parts.append(Part(0, start))
                part = replace(_part(stored), start=start, end=end)
                parts.append(part if whole else Part(0, end))
            elif covered or not whole:
                known.append(end)
            else:
                continue
            covered = end
        return Written(parts, (), bool(parts or known), known)

    def _key(self, key: str) -> str:
        return hash_of(self.summarizer.name + key)

    def _ending(self, backlog: Backlog, end: int) -> str:
        return self._key(repr((backlog.instructions, backlog.refs[max(end - _ENDING, 0) : end])))

    def _job(self, backlog: Backlog) -> _Running | None:
        jobs = (self._running.get((backlog.storage.thread, key)) for key in backlog.keys)
        return next(filter(None, jobs), None) if self._running else None

    def _claim(self, backlog: Backlog, end: int, *, beside_others: bool = False) -> _Running | None:
        """Note a job as running, unless one on the same backlog is."""
        job = _Running((backlog.storage.thread, backlog.keys[end]))
        job.done.set_running_or_notify_cancel()  # So that a waiter's cancellation cannot cancel it.
        with self._lock:
            if not beside_others and self._job(backlog):
                return None
            self._running[job.key] = job
        return job

    def _releasing(self, job: _Running, work: Flow[Written]) -> Flow[Written]:
        try:
            return (yield from work)
        finally:
            self._release(job)

    def _release(self, job: _Running) -> None:
        with self._lock:
            if self._running.get(job.key) is job:
                del self._running[job.key]
            if not job.done.done():
                job.done.set_result(None)


def _unread(backlog: Backlog) -> Flow[dict[int, Numbered]]:
    """The turns behind each stand-in among the old notes."""
    found = {}
    for at, notes in enumerate(backlog.digest.notes):
        if notes.unread and (missed := (yield from backlog.reread(notes.unread))):
            found[at] = missed
    return found


def _save(storage: ThreadStorage, entries: Mapping[str, Any], ticket: str | None) -> Flow[None]:
    """Store a job's entries, unless `forget` has deleted its ticket."""

    def is_forgotten() -> Flow[bool]:
        if ticket is None:
            return False
        if storage.store is None:
            return not (yield from storage.get("jobs", [ticket]))
        return (yield from storage.lacks("jobs", ticket))

    if not (yield from is_forgotten()):
        for key, entry in entries.items():
            yield from storage.put("summaries", key, entry)
    if (yield from is_forgotten()):  # No store checks and writes at once.
        for key in entries:
            yield from storage.delete("summaries", key)


def _part(entry: Mapping[str, Any]) -> Part:
    answers = [Answer(**answer) for answer in entry["answers"]]
    return Part(entry["start"], entry["end"], answers, entry["tokens"], reused=True)


def _report(job: Future[Written]) -> None:
    if error := job.exception():  # The call that needs the notes will meet it again.
        logger.warning("A background summary failed with %s.", type(error).__name__)
