"""Keep the total that a thread has spent, where every worker can read it.

A store cannot add to a value atomically, so the total is a sum of rows that each have one writer.
A call takes a row that no other call is using, writes its reservation there before it leaves, and
then replaces that with what it spent. Later calls of the same process add to the same row. If a
worker dies in mid-call, its reservation stays, and counts in full.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from typing import Any
from uuid import uuid4

from cachetools import LRUCache

from langchain_context_budget.flow import Flow
from langchain_context_budget.metering.spending import Spend
from langchain_context_budget.storage.entries import ThreadStorage, on_forget

NOTHING = Spend()


@dataclass(frozen=True)
class Row:
    """One part of a thread's total.

    Attributes:
        version: Rises with each change, so that a slow read never undoes one.
        spent: What its finished calls spent.
        held: What is reserved for the call that has it.
        awaits: For a call that is made out of our sight, what is needed to know its reply.
    """

    version: int = 0
    spent: Spend = NOTHING
    held: Spend = NOTHING
    awaits: dict[str, Any] | None = None


class Ledger:
    """One thread's rows, as this process knows them. Safe to share between threads and tasks.

    Attributes:
        lock: Hold it to make several changes as one. No method waits while it is held.
        forgotten: Its thread has been deleted, so calls that run on write no more.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._rows: dict[str, Row] = {}
        self._own: set[str] = set()
        self._unsaved: set[str] = set()
        self._taken: dict[str, Future[None]] = {}
        self.forgotten = False

    @classmethod
    def of(cls, storage: ThreadStorage) -> Ledger:
        """The ledger of a thread."""
        place = storage.lasting_place
        ledgers = _only_copies if place is None else _copies
        with _lock:
            if (key := (storage.thread, place)) not in ledgers:
                ledgers[key] = cls()
            return ledgers[key]

    def total(self, *, running: bool, without: str | None = None) -> Spend:
        """All that is spent or held.

        Args:
            running: Count what is held for this process's running calls too.
            without: A row whose reservation is left out.
        """
        with self.lock:
            held = (
                row.held
                for name, row in self._rows.items()
                if name != without and (running or name not in self._taken)
            )
            return NOTHING.plus(*held, *(row.spent for row in self._rows.values()))

    def running(self) -> list[Future[None]]:
        """A future for the end of each of this process's calls that holds a reservation."""
        with self.lock:
            return [done for name, done in self._taken.items() if self._rows[name].held.tokens]

    def take(self) -> str:
        """Give the name of a row that is the caller's alone until `release`."""
        with self.lock:
            free = (name for name in self._own - self._taken.keys() if not self._rows[name].awaits)
            name = max(free, key=self._unsaved.__contains__, default=None) or str(uuid4())
            self._own.add(name)
            self._rows.setdefault(name, Row())
            return self._claim(name)

    def take_awaiting(self, wanted: Callable[[dict[str, Any]], bool]) -> dict[str, Row]:
        """Take the rows, of any worker, that await a reply and that are wanted."""
        with self.lock:
            return {
                self._claim(name): row
                for name, row in self._rows.items()
                if row.awaits and name not in self._taken and wanted(row.awaits)
            }

    def change(
        self,
        name: str,
        *,
        add: Spend = NOTHING,
        held: Spend = NOTHING,
        awaits: dict[str, Any] | None = None,
    ) -> None:
        """Add to what a taken row has spent, and replace its reservation."""
        with self.lock:
            row = self._rows[name]
            self._rows[name] = Row(row.version + 1, row.spent.plus(add), held, awaits)
            self._unsaved.add(name)

    def release(self, name: str) -> None:
        """Give a row back."""
        with self.lock:
            self._taken.pop(name).set_result(None)

    def load(self, storage: ThreadStorage) -> Flow[None]:
        """Read what other workers, and earlier processes, have written."""
        if storage.lasting_place is None:
            return
        with self.lock:
            busy = self._unsaved | self._taken.keys()
            saved = {name: row for name, row in self._rows.items() if name not in busy}
        found = yield from storage.rows()
        with self.lock:
            for name, fields in found.items():
                row = Row(**fields)
                if row.version > self._rows.get(name, Row()).version:
                    self._rows[name] = replace(row, spent=Spend(*row.spent), held=Spend(*row.held))
            for name in saved.keys() - found.keys() - self._taken.keys():
                if self._rows.get(name) is saved[name]:  # The thread was deleted, or has expired.
                    del self._rows[name]
                    self._own.discard(name)

    def save(self, storage: ThreadStorage, names: Sequence[str]) -> Flow[None]:
        """Write these taken rows."""
        for name in names if storage.lasting_place and not self.forgotten else ():
            row = self._rows[name]
            yield from storage.put_row(name, asdict(row))
            with self.lock:
                if self._rows[name] is row:
                    self._unsaved.discard(name)

    def _claim(self, name: str) -> str:
        self._taken[name] = Future()
        self._taken[name].set_running_or_notify_cancel()  # Or a cancelled waiter would cancel it.
        return name


_lock = threading.Lock()
_copies: LRUCache[tuple[str, str | None], Ledger] = LRUCache(10_000)
_only_copies: dict[tuple[str, str | None], Ledger] = {}
"""Those of threads with no store and no checkpointer. To evict one would lift its cap."""


@on_forget
def forget_ledgers(thread: str | None = None) -> None:
    """Drop this process's ledgers of one thread, or of all."""
    with _lock:
        for ledgers in (_copies, _only_copies):
            for key in [key for key in ledgers if thread in (None, key[0])]:
                ledgers.pop(key).forgotten = True
