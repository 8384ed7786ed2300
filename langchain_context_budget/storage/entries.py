"""Keep a thread's summaries, notes, records, originals and spending: in a store, or in memory.

An entry is `{"format": 2, "json": "..."}` under `("context_budget", thread, kind)`. The value is
ASCII JSON in a string because Postgres's `jsonb` refuses NUL and lone surrogates.
"""

import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args
from uuid import uuid4
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.store.base import BaseStore, GetOp, Op, PutOp, SearchOp, TTLConfig
from langgraph.store.memory import InMemoryStore

from langchain_context_budget.flow import Flow, Io, adrive, drive, io, threaded, within
from langchain_context_budget.internals import checkpointer_of, hands_to_executor
from langchain_context_budget.messages.history import forget_histories, hash_of
from langchain_context_budget.storage import checkpoints
from langchain_context_budget.storage.formats import FORMAT, check_format
from langchain_context_budget.storage.memory import Memory

Kind = Literal["summaries", "notes", "jobs", "records", "originals", "spending"]

logger = logging.getLogger("langchain_context_budget")

_ROOT = "context_budget"
_SPENDING = f"{_ROOT}:spending"
_BATCH = 1_000
_MOST_ROWS = 1_000_000
_STORE_SECONDS = 5.0
_FORGET_SECONDS = 60.0
_REST_SECONDS = 30.0
"""How long a store that has timed out is left alone, so that one call does not wait many times."""

MEMORY = Memory(64 * 2**20)
"""Entries that no store took. They outlive the wrapper, node or middleware that made them."""

ORIGINALS = Memory(32 * 2**20)
"""Originals that nothing else took. They are large, and would crowd out the rest."""


@dataclass
class _StoreStatus:
    name: str = field(default_factory=lambda: uuid4().hex)
    resting_until: float = 0.0


_stores: WeakKeyDictionary[BaseStore, _StoreStatus] = WeakKeyDictionary()


@dataclass(frozen=True)
class ThreadStorage:
    """One thread's entries.

    What there is no store for, or what the store refuses, goes to memory. Originals cannot be made
    again, so they go to the graph's checkpointer too, if it has one.

    Attributes:
        thread: The thread's label.
        owner: Names the settings and the store. Only their own summaries and records are found in
            memory. The other kinds are the whole thread's, so that `recall` finds them.
        config: The config of the call, which leads to the checkpointer.
    """

    thread: str
    store: BaseStore | None
    owner: str
    config: RunnableConfig = field(repr=False, compare=False)

    @classmethod
    def of(
        cls, config: RunnableConfig, store: BaseStore | None, owner: object = ""
    ) -> ThreadStorage:
        """The storage of the thread that a call belongs to."""
        label = _label(_thread_id(config))
        return cls(label, store, f"{owner}:{'' if store is None else _status(store).name}:", config)

    @property
    def thread_id(self) -> object:
        """The config's `thread_id`, or failing that its `session_id`, or `None`."""
        return _thread_id(self.config)

    @property
    def lasting_place(self) -> str | None:
        """Names the store, or else the checkpointer. `None` if nothing outlasts the process."""
        if self.store is not None:
            return _status(self.store).name
        return None if (saver := self._saver) is None else f"checkpointer {id(saver)}"

    @property
    def memory(self) -> Memory:
        """The process's memory, for what is of no use to another worker."""
        return MEMORY

    def get(self, kind: Kind, keys: Sequence[str]) -> Flow[dict[str, Any]]:
        """The entries that can be had, in the order of `keys`."""
        memory = _memory(kind)
        found = {key: memory.get(self.thread, kind, self._own(kind, key)) for key in keys}
        missing = [key for key, text in found.items() if text is None]
        refresh = self._ttl.get("refresh_on_read", True)
        for start in range(0, len(missing), _BATCH) if self.store is not None else ():
            asked = missing[start : start + _BATCH]
            ops = [GetOp(self._space(kind), key, refresh) for key in asked]
            if (items := (yield from self._try(ops))) is None:
                break
            found |= {item.key: _text(item.value) for item in filter(None, items)}
        for key in missing if kind == "originals" else ():
            if found[key] is None and (entry := (yield from self._checkpointed(key))):
                found[key] = _text(entry)
        return {key: json.loads(text) for key, text in found.items() if text is not None}

    def put(self, kind: Kind, key: str, value: Any) -> Flow[bool]:
        """Keep an entry. False if only memory took it from a failing store, or if nothing did."""
        text = json.dumps(value)
        entry = {"format": FORMAT, "json": text}
        if (yield from self._try([self._put(kind, key, entry)])) is not None:
            return True
        kept = _memory(kind).put(self.thread, kind, self._own(kind, key), text)
        if kind == "originals" and (yield from self._checkpointed(key, entry)):
            return True
        return kept and self.store is None

    def delete(self, kind: Kind, key: str) -> Flow[None]:
        """Drop an entry from memory and from the store."""
        _memory(kind).delete(self.thread, kind, self._own(kind, key))
        yield from self._try([PutOp(self._space(kind), key, None)])

    def lacks(self, kind: Kind, key: str) -> Flow[bool]:
        """Whether the store answers that it has no such entry. One that fails has not said so."""
        return (yield from self._try([GetOp(self._space(kind), key)])) == [None]

    def rows(self) -> Flow[dict[str, Any]]:
        """The rows of the thread's spending, from its lasting place. A failure is raised."""
        if self.store is not None:
            search = SearchOp(self._space("spending"), limit=_MOST_ROWS)
            [items] = yield _batch(self.store, [search], _STORE_SECONDS)
            entries = {item.key: item.value for item in items}
        else:
            assert self._saver
            wait = checkpoints.read_rows(self._saver, self.thread_id, _SPENDING)
            texts = yield within(_STORE_SECONDS, wait)
            entries = {key: json.loads(text) for key, text in texts.items()}
        return {key: json.loads(_text(entry)) for key, entry in entries.items()}

    def put_row(self, key: str, row: Any) -> Flow[None]:
        """Write one of those rows. A failure is raised."""
        entry = {"format": FORMAT, "json": json.dumps(row)}
        if self.store is not None:
            yield _batch(self.store, [self._put("spending", key, entry)], _STORE_SECONDS)
        else:
            assert self._saver
            # As a string, which PostgreSQL's checkpointer overwrites, where it would add a blob.
            text = json.dumps(entry)
            wait = checkpoints.write_row(self._saver, self.thread_id, _SPENDING, key, text)
            yield within(_STORE_SECONDS, wait)

    @property
    def _saver(self) -> BaseCheckpointSaver[Any] | None:
        named = self.config.get("configurable", {}).get("thread_id") is not None
        return checkpointer_of(self.config) if named else None

    def _put(self, kind: Kind, key: str, entry: dict[str, Any]) -> PutOp:
        return PutOp(self._space(kind), key, entry, index=False, ttl=self._ttl.get("default_ttl"))

    @property
    def _ttl(self) -> TTLConfig:
        """A store applies its expiry settings in `put` and `get`, but not in `batch`."""
        return getattr(self.store, "ttl_config", None) or TTLConfig()

    def _space(self, kind: Kind) -> tuple[str, ...]:
        return _ROOT, self.thread, kind

    def _own(self, kind: Kind, key: str) -> str:
        return self.owner + key if kind in ("summaries", "records") else key

    def _try(self, ops: Sequence[Op]) -> Flow[list[Any] | None]:
        """The store's results, or `None` if there is no store, or if it fails or is too slow."""
        if self.store is None or time.monotonic() < _status(self.store).resting_until:
            return None
        try:
            return list((yield _batch(self.store, ops, _STORE_SECONDS)))
        except Exception as error:
            if isinstance(error, TimeoutError):
                _status(self.store).resting_until = time.monotonic() + _REST_SECONDS
            logger.warning("The store failed with %s; going on without it.", type(error).__name__)
            return None

    def _checkpointed(self, key: str, entry: dict[str, Any] | None = None) -> Flow[Any]:
        """Read originals from the checkpointer, or write `entry` there. `None` if that fails."""
        thread_id = self.thread_id
        if (saver := self._saver) is None:
            return None
        try:
            if entry is None:
                return (yield from checkpoints.read(saver, thread_id, f"{_ROOT}:{key}"))
            yield from checkpoints.write(saver, thread_id, f"{_ROOT}:{key}", entry)
        except Exception as error:
            logger.warning("The checkpointer failed with %s on originals.", type(error).__name__)
            return None
        return entry


_forgetters: list[Callable[[str], object]] = []


def on_forget[F: Callable[[str], object]](callback: F) -> F:
    """Have `forget` call this with the thread's label, `ThreadStorage.thread`. Can decorate."""
    _forgetters.append(callback)
    return callback


def forget(thread_id: object, store: BaseStore | None = None) -> int:
    """Delete all that this package holds for a thread, in `store` and in this process.

    What is in the thread's checkpointer is the checkpointer's to delete. A summary that is being
    written in the background, by any worker, is thrown away when it arrives.

    Args:
        thread_id: The config's `thread_id` or `session_id`. `None` names all calls with neither.
        store: The store that those calls used.

    Returns:
        The number of entries that were deleted.

    Raises:
        Exception: Whatever the store raises, or `TimeoutError` if it hangs, so that a failed
            deletion is never taken for done.
    """
    return drive(_forget(_label(thread_id), store))


async def aforget(thread_id: object, store: BaseStore | None = None) -> int:
    """The async form of `forget`."""
    return await adrive(_forget(_label(thread_id), store))


def _forget(thread: str, store: BaseStore | None) -> Flow[int]:
    kinds = [*MEMORY.forget(thread), *ORIGINALS.forget(thread)]
    deleted = sum(kind in get_args(Kind) for kind in kinds)
    forget_histories()
    for callback in _forgetters:
        callback(thread)
    search = [SearchOp((_ROOT, thread), limit=100)]
    while store is not None and (items := (yield _batch(store, search, _FORGET_SECONDS))[0]):
        deletions = [PutOp(item.namespace, item.key, None) for item in items]
        yield _batch(store, deletions, _FORGET_SECONDS)
        deleted += len(items)
    return deleted


def _memory(kind: Kind) -> Memory:
    return ORIGINALS if kind == "originals" else MEMORY


def _status(store: BaseStore) -> _StoreStatus:
    return _stores.get(store) or _stores.setdefault(store, _StoreStatus())


def _text(entry: dict[str, Any]) -> str:
    check_format(entry)
    return str(entry["json"])


def _batch(store: BaseStore, ops: Sequence[Op], seconds: float) -> Io:
    """Ask a store, within a time limit. That costs a thread, which `InMemoryStore` is not worth.

    A hung call keeps its thread. So a sync store gets one of ours, and none of the few that the
    event loop has for all its conversations.
    """
    wait = io(store.batch, store.abatch, ops)
    if type(store) is InMemoryStore:
        return wait
    return within(seconds, threaded(wait.run) if hands_to_executor(store) else wait)


def _thread_id(config: RunnableConfig) -> object:
    settings = config.get("configurable", {})
    thread_id = settings.get("thread_id")
    return settings.get("session_id") if thread_id is None else thread_id


def _label(thread_id: object) -> str:
    """A namespace label may not hold a dot, and a thread id may hold anything."""
    return "none" if thread_id is None else hash_of(str(thread_id))
