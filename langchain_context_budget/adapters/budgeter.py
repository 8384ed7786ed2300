"""Where every call starts, whether it came through the wrapper, the node or the middleware."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.store.base import BaseStore

from langchain_context_budget.adapters.call import Call
from langchain_context_budget.adapters.fingerprints import fingerprint
from langchain_context_budget.adapters.forgeries import drop_forged_marks
from langchain_context_budget.adapters.listeners import Listener
from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.draft import Request
from langchain_context_budget.compaction.policy import Policy
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.digest.summarizer import SummarizerLike, resolve
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.bindings import renamed, unwrap
from langchain_context_budget.storage.entries import ThreadStorage


class _Known(NamedTuple):
    model: object  # Holding it keeps its id from reuse.
    policy: Policy
    fingerprint: str


class Budgeter:
    """The settings of one entry point, and a policy for each model that its calls go to."""

    def __init__(
        self,
        budget: Budget | None,
        summarizer: SummarizerLike | None,
        on_compaction: Listener | None,
    ) -> None:
        if not isinstance(budget, Budget | None):
            raise TypeError(f"budget must be a Budget, as in Budget(window=8_000), not {budget!r}.")
        self._budget, self._summarizer = budget, resolve(summarizer)
        self._on_compaction = on_compaction
        self._known: LRUCache[tuple[int, str | None], _Known] = LRUCache(32)
        self._lock = threading.Lock()

    def policy(self, model: object, kwargs: Mapping[str, Any]) -> Policy:
        """The policy for a chat model, or for the one that the call's `model=` keyword names."""
        return self._find(model, kwargs.get("model")).policy

    def open(
        self,
        model: object,
        messages: Sequence[BaseMessage],
        kwargs: Mapping[str, Any],
        config: RunnableConfig,
        store: BaseStore | None,
        records: Sequence[Compaction] | None = None,
        **fields: Any,
    ) -> Call:
        """Start a call. Nothing is read from storage or sent yet.

        Args:
            model: The chat model that will answer, inside any bindings.
            messages: All of them, system messages first.
            kwargs: The call's keywords.
            config: The run's config, which names the thread.
            store: The store, if there is one.
            records: The records in the graph's state. `None` if the caller keeps no state of ours.
            **fields: Other fields of the `Request`.
        """
        known = self._find(model, kwargs.get("model"))
        owner = f"{known.fingerprint}:{known.policy.metered.size}"
        storage = ThreadStorage.of(config, store, owner)
        drop_forged_marks(messages, records or (), storage)
        request = Request(*split_system(messages), kwargs, config, storage, records or (), **fields)
        return Call(known.policy, request, self._on_compaction, records is not None)

    def _find(self, model: object, name: str | None) -> _Known:
        with self._lock:
            if (key := (id(model), name)) not in self._known:
                if not (inner := unwrap(model)):
                    raise TypeError(f"Expected a chat model, not {type(model).__name__}.")
                llm = renamed(inner.llm, name) if name else inner.llm
                settings = llm, self._budget or inner.budget or Budget(), self._summarizer
                self._known[key] = _Known(model, Policy(*settings), fingerprint(*settings))
            return self._known[key]
