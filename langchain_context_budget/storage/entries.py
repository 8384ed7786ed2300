"""Keep summaries, records and originals: in a LangGraph store, or in bounded memory.

An entry is `{"format": 1, "json": "..."}` under `("context_budget", thread, kind)`. The value is
ASCII JSON in a string because Postgres's `jsonb` refuses NUL and lone surrogates.
"""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakSet

from cachetools import LRUCache
from langchain_core.runnables import RunnableConfig
from langgraph.store.base import BaseStore, GetOp, Op, PutOp, SearchOp, TTLConfig

from langchain_context_budget.flow import Flow, Io, adrive, drive, io
from langchain_context_budget.messages.history import forget_histories, hash_of
from langchain_context_budget.storage.formats import FORMAT, check_format

Kind = Literal["summaries", "notes", "jobs", "records", "originals", "leases"]

logger = logging.getLogger("langchain_context_budget")

_ROOT = "context_budget"
_MEMORY_BYTES = 32 * 2**20
_BYTES_PER_ENTRY = 400
_BATCH = 1_000


class Memory:
    """The most recently used entries, by thread, kind and key. Safe to share between threads."""

    def __init__(self, size: int = _MEMORY_BYTES) -> None:
        self._entries: LRUCache[tuple[str, str, str], str] = LRUCache(
            size, lambda text: len(text) + _BYTES_PER_ENTRY
        )
        self._lock = threading.Lock()
        with _memories_lock:
            _memories.add(self)

    def get(self, thread: str, kind: str, key: str) -> str | None:
        """An entry, if it is still here."""
        with self._lock:
            return self._entries.get((thread, kind, key))

    def put(self, thread: str, kind: str, key: str, text: str) -> bool:
        """Keep an entry. False if it alone is larger than the memory."""
        if fits := len(text) + _BYTES_PER_ENTRY <= self._entries.maxsize:
            with self._lock:
                self._entries[thread, kind, key] = text
        return fits

    def delete(self, thread: str, kind: str, key: str) -> None:
        """Drop an entry, if it is here."""
        with self._lock:
            self._entries.pop((thread, kind, key), None)

    def forget(self, thread: str) -> None:
        """Drop one thread's entries."""
        with self._lock:
            for key in [key for key in self._entries if key[0] == thread]:
                del self._entries[key]


_memories: WeakSet[Memory] = WeakSet()
_memories_lock = threading.Lock()

ORIGINALS = Memory()
"""Originals that no store took. All nodes share it, so that `recall` can find them."""


@dataclass(frozen=True)
class ThreadStorage:
    """One thread's entries. Memory takes those that there is no store for, or that it refuses."""

    thread: str
    store: BaseStore | None
    memory: Memory

    @classmethod
    def of(cls, config: RunnableConfig, store: BaseStore | None, memory: Memory) -> ThreadStorage:
        """The storage of the thread that a call belongs to."""
        settings = config.get("configurable", {})
        return cls(_label(settings.get("thread_id", settings.get("session_id"))), store, memory)

    def get(self, kind: Kind, keys: Sequence[str]) -> Flow[dict[str, Any]]:
        """The entries that can be had, in the order of `keys`."""
        memory = self._memory(kind)
        found = {key: memory.get(self.thread, kind, key) for key in keys}
        missing = [key for key, text in found.items() if text is None]
        refresh = self._ttl.get("refresh_on_read", True)
        for start in range(0, len(missing), _BATCH):
            asked = missing[start : start + _BATCH]
            ops = [GetOp(self._space(kind), key, refresh) for key in asked]
            if (items := (yield from self._try(ops))) is None:
                break
            for item in filter(None, items):
                check_format(item.value)
                found[item.key] = item.value["json"]
        return {key: json.loads(text) for key, text in found.items() if text is not None}

    def put(self, kind: Kind, key: str, value: Any) -> Flow[bool]:
        """Keep an entry. False if the store failed, or there is none and memory is too small."""
        text = json.dumps(value)
        entry = {"format": FORMAT, "json": text}
        op = PutOp(self._space(kind), key, entry, index=False, ttl=self._ttl.get("default_ttl"))
        if (yield from self._try([op])) is not None:
            return True
        return self._memory(kind).put(self.thread, kind, key, text) and self.store is None

    def delete(self, kind: Kind, key: str) -> Flow[None]:
        """Drop an entry, wherever it is."""
        self._memory(kind).delete(self.thread, kind, key)
        yield from self._try([PutOp(self._space(kind), key, None)])

    def lacks(self, kind: Kind, key: str) -> Flow[bool]:
        """Whether the store answers that it has no such entry. One that fails has not said so."""
        return (yield from self._try([GetOp(self._space(kind), key)])) == [None]

    @property
    def _ttl(self) -> TTLConfig:
        """A store applies its expiry settings in `put` and `get`, but not in `batch`."""
        return getattr(self.store, "ttl_config", None) or TTLConfig()

    def _space(self, kind: Kind) -> tuple[str, ...]:
        return _ROOT, self.thread, kind

    def _memory(self, kind: Kind) -> Memory:
        return ORIGINALS if kind == "originals" else self.memory

    def _try(self, ops: Sequence[Op]) -> Flow[list[Any] | None]:
        if self.store is None:
            return None
        try:
            return list((yield _batch(self.store, ops)))
        except Exception as error:
            logger.warning("The store failed with %s; going on without it.", type(error).__name__)
            return None


_forgetters: list[Callable[[str], object]] = []


def on_forget[F: Callable[[str], object]](callback: F) -> F:
    """Have `forget` call this with the thread's label, `ThreadStorage.thread`. Can decorate."""
    _forgetters.append(callback)
    return callback


def forget(thread_id: object, store: BaseStore | None = None) -> None:
    """Delete all that this package holds for a thread, in `store` and in this process.

    The thread's checkpoints, which hold its records, are the checkpointer's to delete. A summary
    that is being written in the background, by any worker, is thrown away when it arrives.

    Raises:
        Exception: Whatever the store raises, so that a failed deletion is never taken for done.
    """
    drive(_forget(_label(thread_id), store))


async def aforget(thread_id: object, store: BaseStore | None = None) -> None:
    """The async form of `forget`."""
    await adrive(_forget(_label(thread_id), store))


def _forget(thread: str, store: BaseStore | None) -> Flow[None]:
    with _memories_lock:
        memories = list(_memories)
    for memory in memories:
        memory.forget(thread)
    forget_histories()
    for callback in _forgetters:
        callback(thread)
    while store is not None and (
        items := (yield _batch(store, [SearchOp((_ROOT, thread), limit=100)]))[0]
    ):
        yield _batch(store, [PutOp(item.namespace, item.key, None) for item in items])


def _batch(store: BaseStore, ops: Sequence[Op]) -> Io:
    return io(store.batch, store.abatch, ops)


def _label(thread_id: object) -> str:
    """A namespace label may not hold a dot, and a thread id may hold anything."""
    return "none" if thread_id is None else hash_of(str(thread_id))
