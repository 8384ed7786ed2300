"""Put in the place of each configurable model the client that a run's config picks."""

import copy
import threading
from collections.abc import Callable
from typing import Any

from cachetools import LRUCache
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import merge_configs
lazy from langchain.chat_models import init_chat_model
lazy from langchain_core.runnables import RunnableWithFallbacks
lazy from langchain_core.runnables.configurable import DynamicRunnable

from langchain_context_budget import internals
from langchain_context_budget.adapters.fingerprints import description
from langchain_context_budget.metering.bindings import is_wrapper

type Model = Runnable[Any, Any]


class Clients:
    """The clients that configs have picked.

    LangChain builds a new one for every call. These are kept, and with them what their policies
    have looked up and learned.
    """

    def __init__(self) -> None:
        self._built: LRUCache[tuple[int, str], tuple[object, Model]] = LRUCache(128)
        self._lock = threading.Lock()

    def configured(self, model: Model, config: RunnableConfig) -> Model:
        """`model` with nothing left to configure."""
        if isinstance(model, RunnableBindingBase):
            config = merge_configs(model.config, config)
            return _with(model, bound=self.configured(model.bound, config))
        if isinstance(model, RunnableWithFallbacks):
            first, *others = (self.configured(part, config) for part in model.runnables)
            return _with(model, runnable=first, fallbacks=others)
        if is_wrapper(model):
            return _with(model, llm=self.configured(vars(model)["llm"], config))
        if isinstance(model, DynamicRunnable):
            return self.configured(self._prepared(model, config), config)
        if internals.is_configurable_model(model):
            return self._initialized(model, config)
        return model

    def _prepared(self, model: DynamicRunnable[Any, Any], config: RunnableConfig) -> Model:
        """For `llm.configurable_fields(...)` and `llm.configurable_alternatives(...)`."""
        given = config.get("configurable", {})
        values = {spec.id: given[spec.id] for spec in model.config_specs if spec.id in given}
        client = self._kept(model, values, lambda: model.prepare(config)[0])
        return client.with_config(model.config) if model.config else client

    def _initialized(self, model: Model, config: RunnableConfig) -> Model:
        """For `init_chat_model(configurable_fields=...)`, of which each `bind_tools` is a copy."""
        values, operations = internals.configuration_of(model, config)
        if not values.get("model"):
            raise ValueError(
                "The configurable model has no default, and this run's config names none. Pass "
                "config={'configurable': {'model': ...}}."
            )
        client = self._kept(None, values, lambda: init_chat_model(**values))
        for name, args, kwargs in operations:
            client = getattr(client, name)(*args, **kwargs)
        return client

    def _kept(self, source: object, values: dict[str, Any], build: Callable[[], Model]) -> Model:
        key = id(source), description(values)
        with self._lock:
            if key not in self._built:
                self._built[key] = source, build()  # Holding the source keeps its id from reuse.
            return self._built[key][1]


def _with(model: Model, **parts: Any) -> Model:
    other = copy.copy(model)
    vars(other).update(parts)
    return other
