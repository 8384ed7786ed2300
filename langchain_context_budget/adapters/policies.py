"""Find the policy for the model that will answer a call."""

import threading

from cachetools import LRUCache

from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.policy import Policy
from langchain_context_budget.digest.summarizer import SummarizerLike, resolve
from langchain_context_budget.metering.bindings import renamed, unwrap


class Policies:
    """A policy for each model that one adapter's calls go to, since each has its own window."""

    def __init__(self, budget: Budget | None, summarizer: SummarizerLike | None) -> None:
        if not isinstance(budget, Budget | None):
            raise TypeError(f"budget must be a Budget, as in Budget(window=8_000), not {budget!r}.")
        self._budget, self._summarizer = budget, resolve(summarizer)
        self._known: LRUCache[tuple[int, str | None], tuple[object, Policy]] = LRUCache(32)
        self._lock = threading.Lock()

    def of(self, model: object, name: str | None = None) -> Policy:
        """The policy for a chat model, or for the one that a call's `model=` keyword names."""
        with self._lock:
            if (key := (id(model), name)) not in self._known:
                if not (inner := unwrap(model)):
                    raise TypeError(f"Expected a chat model, not {type(model).__name__}.")
                llm = renamed(inner.llm, name) if name else inner.llm
                policy = Policy(llm, self._budget or inner.budget or Budget(), self._summarizer)
                self._known[key] = model, policy  # Holding the model keeps its id from reuse.
            return self._known[key][1]
