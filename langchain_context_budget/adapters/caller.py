"""Budget the calls of someone who resends the whole history, and keeps no state of ours.

So records are kept here, each under the chain hash of its prefix. Asking a store for every hash of
a long history on every call would be slow, so each lookup leaves a bookmark, and the next asks only
from there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.store.base import BaseStore

from langchain_context_budget.adapters.call import ModelCall
from langchain_context_budget.adapters.callbacks import Watcher
from langchain_context_budget.adapters.listeners import Listener, announce
from langchain_context_budget.adapters.policies import Policies
from langchain_context_budget.compaction.draft import Draft, Request
from langchain_context_budget.compaction.policy import Policy
from langchain_context_budget.compaction.records import Compaction, describe
from langchain_context_budget.compaction.view import View, in_force, stable_prefix
from langchain_context_budget.flow import Flow, Io
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.reading import Reading
from langchain_context_budget.storage.entries import Memory, ThreadStorage


@dataclass(frozen=True)
class Caller:
    """What `BudgetedChatModel` does. Copies with other `tools` share all that it remembers."""

    llm: BaseChatModel
    policies: Policies
    store: BaseStore | None
    on_compaction: Listener | None
    memory: Memory = field(default_factory=Memory)
    tools: Sequence[Any] = ()

    def policy(self, kwargs: dict[str, Any]) -> Policy:
        """The policy for the model that will answer a call with these keywords."""
        return self.policies.of(self.llm, kwargs.get("model"))

    def measure(self, messages: list[BaseMessage], kwargs: dict[str, Any]) -> Reading:
        """Read a request as it is given."""
        return self.policy(kwargs).draft(self._request(messages, {}, kwargs)).reading()

    def call(
        self,
        messages: list[BaseMessage],
        config: RunnableConfig | None,
        kwargs: dict[str, Any],
        send: Callable[[list[BaseMessage], RunnableConfig], Io],
        *,
        streams: bool = False,
    ) -> Flow[tuple[Any, ModelCall]]:
        """Make one call with `send`, and give its result and the account of it."""
        request = self._request(messages, ensure_config(config), kwargs)
        call = ModelCall(self.policy(kwargs), request, partial(self._publish, request))

        def attempt(draft: Draft, watcher: Watcher) -> Io:
            config = request.config.copy()
            config["callbacks"] = watcher.beside(config.get("callbacks"))
            if call.records:
                notes = [describe(record) for record in call.records]
                config["metadata"] = {**config.get("metadata", {}), "compactions": notes}
                if call.records[-1]["reason"] == "overflow":
                    config.pop("run_id", None)  # The refused attempt has used it.
            return send([*draft.system, *draft.messages], config)

        record = yield from _look_up(request, call.policy.metered.size)
        return (yield from call.run(record, attempt, streams=streams)), call

    def compact(
        self,
        messages: list[BaseMessage],
        config: RunnableConfig | None,
        kwargs: dict[str, Any],
        focus: str | None,
    ) -> Flow[Compaction | None]:
        """Fold the old turns, for later calls to find."""
        request, policy = (
            self._request(messages, ensure_config(config), kwargs),
            self.policy(kwargs),
        )
        record = yield from _look_up(request, policy.metered.size)
        plan = yield from policy.admit(policy.draft(request, record), "requested", focus)
        if plan.record:
            yield from self._publish(request, plan.record)
        return plan.record

    def _request(
        self, messages: list[BaseMessage], config: RunnableConfig, kwargs: dict[str, Any]
    ) -> Request:
        if self.tools and not kwargs.keys() & {"tools", "functions", "toolConfig"}:
            kwargs = {"tools": self.tools, **kwargs}  # The inner model keeps them in a field.
        storage = ThreadStorage.of(config, self.store, self.memory)
        return Request(*split_system(messages), kwargs, config, storage, tools=self.tools)

    def _publish(self, request: Request, record: Compaction) -> Flow[None]:
        yield from request.storage.put("records", _key(record), record)
        yield from announce(record, request.config, self.on_compaction)


def _look_up(request: Request, size: int) -> Flow[Compaction | None]:
    """The newest record that was made for a prefix of this history, at this size."""
    storage, history = request.storage, request.history
    if not history:
        return None
    keys: list[str] = []
    record = None
    for at in reversed(range(len(history))):
        keys.append(key := f"{size}:{history.chains[at]}")
        bookmark = storage.memory.get(storage.thread, "bookmarks", key)
        if bookmark is not None or not at:
            found = yield from storage.get("records", [*keys, *filter(None, [bookmark])])
            record, keys = in_force([*reversed(found.values())], history), []
            if record or not bookmark:  # Otherwise it marks a record of another branch.
                break
    here = f"{size}:{stable_prefix(history)}"
    storage.memory.put(storage.thread, "bookmarks", here, _key(record) if record else "")
    return record


def _key(record: Compaction) -> str:
    view = View.of(record)
    return f"{view.size}:{view.prefix}"
