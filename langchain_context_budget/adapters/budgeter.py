"""Where every call starts, whether it came through the wrapper, the node or the middleware."""

import threading
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

from cachetools import LRUCache
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.store.base import BaseStore

from langchain_context_budget.adapters.call import Call
from langchain_context_budget.adapters.configurable import Clients
from langchain_context_budget.adapters.fingerprints import description, fingerprint
from langchain_context_budget.adapters.forgeries import drop_forged_marks
from langchain_context_budget.adapters.listeners import Listener, ReadingListener
from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.draft import Request
from langchain_context_budget.compaction.policy import Policy
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.view import in_force
from langchain_context_budget.digest.summarizer import SummarizerLike, resolve
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.bindings import (
    BudgetFunction,
    BudgetLike,
    Unwrapped,
    as_budget,
    models_in,
    renamed,
    unwrap,
)
from langchain_context_budget.metering.reading import Reading
from langchain_context_budget.storage.entries import ThreadStorage

_DEFAULT = Budget()
_TOOL_KEYWORDS = frozenset({"tools", "functions", "toolConfig"})


class _Known(NamedTuple):
    held: object  # The model and the budget. Holding them keeps their ids from reuse.
    policy: Policy
    fingerprint: str


class Budgeter:
    """The settings of one entry point, and a policy for each model and budget that its calls use.

    Attributes:
        clients: The clients that have been built for its configurable models.
    """

    def __init__(
        self,
        budget: BudgetLike | None,
        summarizer: SummarizerLike | None,
        on_compaction: Listener | None,
        on_reading: ReadingListener | None,
    ) -> None:
        for name, listener in (("on_compaction", on_compaction), ("on_reading", on_reading)):
            if listener is not None and not callable(listener):
                raise TypeError(f"{name} must be a function, not {listener!r}.")
        self._budget, self._summarizer = as_budget(budget), resolve(summarizer)
        self._on_compaction, self._on_reading = on_compaction, on_reading
        self.clients = Clients()
        self._known: LRUCache[tuple[int, str | None, int | str], _Known] = LRUCache(128)
        self._lock = threading.Lock()

    def is_light(
        self, model: object, kwargs: Mapping[str, Any], messages: Sequence[BaseMessage]
    ) -> bool:
        """Whether a call is sure to be quick. Building a client is not, nor a user's function."""
        if not (inner := unwrap(model)):
            return False
        name = kwargs.get("model") or inner.kwargs.get("model")
        with self._lock:
            known = self._known.get((id(inner.llm), name, id(self._setting(inner))))
        return known is not None and known.policy.is_light(messages)

    def open(
        self,
        model: Runnable[Any, Any],
        messages: Sequence[BaseMessage],
        kwargs: Mapping[str, Any],
        config: RunnableConfig,
        store: BaseStore | None,
        records: Sequence[Compaction] | None = None,
        **fields: Any,
    ) -> Call:
        """Start a call. Nothing is read from storage or sent yet.

        Args:
            model: The chat model that will answer, inside any bindings. If it has fallbacks, the
                call is for the one whose room the messages fill most, so that any can answer.
            messages: All of them, system messages first.
            kwargs: The call's keywords.
            config: The run's config, which names the thread, and may pick the model and budget.
            store: The store, if there is one.
            records: The records in the graph's state. `None` if the caller keeps no state of ours.
            **fields: Other fields of the `Request`.
        """

        def call_to(inner: Unwrapped) -> Call:
            keywords = {**inner.kwargs, **kwargs}
            if (tools := fields.get("tools")) and _TOOL_KEYWORDS.isdisjoint(keywords):
                keywords["tools"] = tools
            known = self._find(inner, keywords.get("model"), config)
            owner = f"{known.fingerprint}:{known.policy.metered.size}"
            storage = ThreadStorage.of(config, store, owner)
            system, history = split_system(messages)
            marked = [*system, *compress(history.messages, history.column(marks_of))]
            if drop_forged_marks(marked, records or (), storage):
                system, history = split_system(messages)
            request = Request(system, history, keywords, config, storage, records or (), **fields)
            has_state, extras = records is not None, (self._on_reading, self._summarizer)
            return Call(known.policy, request, self._on_compaction, has_state, *extras)

        if inner := unwrap(model):
            return call_to(inner)
        return max(map(call_to, models_in(self.clients.configured(model, config))), key=_fullness)

    def _setting(self, inner: Unwrapped) -> Budget | BudgetFunction:
        return self._budget or inner.setting or _DEFAULT

    def _find(self, inner: Unwrapped, name: str | None, config: RunnableConfig) -> _Known:
        setting = self._setting(inner)
        budget = setting if isinstance(setting, Budget) else _chosen(setting, config)
        # A function may build its budget anew on each call, so that goes by what it holds.
        key = id(inner.llm), name, id(budget) if budget is setting else description(vars(budget))
        with self._lock:
            if (known := self._known.get(key)) is None:
                settings = renamed(inner.llm, name) if name else inner.llm, budget, self._summarizer
                held = inner.llm, budget
                known = self._known[key] = _Known(held, Policy(*settings), fingerprint(*settings))
        return known


def next_reading(call: Call, *, any_size: bool = False) -> Reading:
    """Read a state's request as the record in force leaves it, before anything more is shed."""
    request, size = call.request, 0 if any_size else call.policy.metered.size
    return call.policy.draft(request, in_force(request.records, request.history, size)).reading()


def _chosen(function: BudgetFunction, config: RunnableConfig) -> Budget:
    match function(config):
        case Budget() as budget:
            return budget
        case int(window):
            return Budget(window=window)
        case other:
            raise TypeError(f"The budget function must return a Budget or a window, not {other!r}.")


def _fullness(call: Call) -> float:
    reading = next_reading(call)
    return (reading.prompt_tokens + reading.margin) / max(reading.limit, 1)
