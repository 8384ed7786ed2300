"""Call the rest of an agent's middleware: for real, or only to see what it would send."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langsmith import tracing_context

from langchain_context_budget.flow import Flow, Io, in_thread
from langchain_context_budget.metering.bindings import unwrap

if TYPE_CHECKING:
    from langchain.agents.middleware import ModelRequest

_DRY_RUN = "context_budget_dry_run"


class Intercepted(BaseException):
    """Ends a run with what it was started for. Retries and fallbacks catch only `Exception`."""


def intercepting(wait: Io) -> Io:
    """The same wait, which gives the arguments of its `Intercepted`, or `None` if there is none."""

    def run() -> Any:
        try:
            wait.run()
        except Intercepted as stop:
            return stop.args

    async def arun() -> Any:
        try:
            await wait.arun()
        except Intercepted as stop:
            return stop.args

    return Io(run, arun)


class Handler:
    """The handler that `wrap_model_call` or `awrap_model_call` was given."""

    def __init__(self, function: Callable[..., Any], *, is_async: bool) -> None:
        self._function, self._is_async = function, is_async

    def send(
        self, request: ModelRequest[Any], config: RunnableConfig, *, traced: bool = True
    ) -> Io:
        """Pass a request on. A background job may do so in sync code, though the agent is async."""

        def run() -> Any:
            if self._is_async:
                return in_thread(lambda: asyncio.run(arun())).result()
            with _under(config, traced):
                return self._function(request)

        async def arun() -> Any:
            with _under(config, traced):
                return await self._function(request)

        return Io(run, arun)

    def as_given(
        self, request: ModelRequest[Any], config: RunnableConfig, messages: list[BaseMessage]
    ) -> Flow[list[BaseMessage]]:
        """What the model would be given for these messages, once inner middleware has seen them.

        The call is stopped as the model starts, and none of the run's callbacks hear of it. If it
        never gets that far, as when a guardrail answers instead, the model would be given nothing.
        """
        inner = unwrap(request.model)
        system = request.system_message
        trial = request.override(
            model=inner.llm.model_copy(update={"callbacks": None}) if inner else request.model,
            messages=[cast(Any, message.model_copy()) for message in messages],
            system_message=system and system.model_copy(update={"id": _DRY_RUN}),
            tools=[],
            tool_choice=None,
            response_format=None,
            model_settings={**request.model_settings, _DRY_RUN: True},
        )
        stopper = _Stopper()
        yield intercepting(self.send(trial, {**config, "callbacks": [stopper]}, traced=False))
        given = stopper.messages
        own = messages and messages[0].type == "system" and not system
        return given[1:] if given and given[0].type == "system" and not own else given


class _Stopper(BaseCallbackHandler):
    """Stops the agent's own model call, and not one that inner middleware makes for its work."""

    run_inline = raise_error = True

    def __init__(self) -> None:
        self.messages: list[BaseMessage] = []

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **kwargs: Any
    ) -> None:
        ids = (message.id for message in messages[0][:1])
        if _DRY_RUN in (kwargs.get("invocation_params") or {}) or _DRY_RUN in ids:
            self.messages = messages[0]
            raise Intercepted


@contextmanager
def _under(config: RunnableConfig, traced: bool) -> Iterator[None]:
    """The agent calls its model with no config, so the config is passed in the context."""
    with (
        var_child_runnable_config.set(config),
        nullcontext() if traced else tracing_context(enabled=False),
    ):
        yield
