"""The middleware for `create_agent`. This module needs the `langchain` extra."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, NotRequired, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.pregel import Pregel
from langgraph.types import Command

from langchain_context_budget.adapters.budgeter import Budgeter
from langchain_context_budget.adapters.listeners import Listener
from langchain_context_budget.adapters.tools import recall_tool
from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.records import Compaction, merge_records
from langchain_context_budget.digest.summarizer import SummarizerLike
from langchain_context_budget.flow import Flow, Io, adrive, drive, io
from langchain_context_budget.messages.marks import annotated

try:
    from langchain.agents.middleware import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
    )
    from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
except ModuleNotFoundError as error:
    raise ImportError(
        "ContextBudgetMiddleware needs the `langchain` extra: pip install langchain"
    ) from error

Response = ModelResponse[Any] | ExtendedModelResponse[Any]


class BudgetAgentState(AgentState[Any]):
    """An agent's state, and the log of its compactions."""

    compactions: NotRequired[Annotated[list[Compaction], merge_records]]


class ContextBudgetMiddleware(AgentMiddleware[BudgetAgentState, Any, Any]):
    """Holds each of an agent's requests to the window, and gives the agent a `recall` tool.

    The transcript stays whole, and records go to the state's `compactions`. List it after any
    middleware that changes the model or enlarges the request, so that it sees their work.

    Args:
        budget: The settings.
        summarizer: As for `BudgetedChatModel`.
        on_compaction: Called with each `Compaction`.
    """

    state_schema = BudgetAgentState

    def __init__(
        self,
        *,
        budget: Budget | None = None,
        summarizer: SummarizerLike | None = None,
        on_compaction: Listener | None = None,
    ) -> None:
        self.tools = [recall_tool()]
        self._budgeter = Budgeter(budget, summarizer, on_compaction)
        self._latest: BaseChatModel | None = None

    @property
    def name(self) -> str:
        """`create_deep_agent` replaces its own middleware of this name, in subagents too.

        Left in place, that one would summarize the whole transcript before this one saw it.
        """
        return "SummarizationMiddleware"

    def wrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], ModelResponse[Any]],
    ) -> Response:
        """Admit the request, then pass it on."""
        return drive(self._call(request, handler))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> Response:
        """The async form of `wrap_model_call`."""
        light = self._budgeter.policy(request.model, request.model_settings).is_light(
            _messages(request)
        )
        return await adrive(self._call(request, handler), light=light)

    def compact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        *,
        focus: str | None = None,
        model: BaseChatModel | None = None,
    ) -> Compaction | None:
        """Fold a checkpointed thread's old turns now.

        Args:
            agent: The agent that this middleware is in.
            config: Names the thread.
            focus: What the summary should keep above all.
            model: The agent's model. By default the last that this middleware has seen.

        Returns:
            The record, or `None` if there was nothing to fold.
        """
        return drive(self._compact(agent, config, focus, model))

    async def acompact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        *,
        focus: str | None = None,
        model: BaseChatModel | None = None,
    ) -> Compaction | None:
        """The async form of `compact`."""
        return await adrive(self._compact(agent, config, focus, model))

    def _call(self, given: ModelRequest[Any], handler: Callable[..., Any]) -> Flow[Response]:
        self._latest = given.model
        config = var_child_runnable_config.get() or RunnableConfig()
        store = getattr(given.runtime, "store", None)
        records: Any = given.state.get("compactions") or ()
        call = self._budgeter.open(
            given.model, _messages(given), _keywords(given), config, store, records
        )

        def send(messages: list[BaseMessage], config: RunnableConfig) -> Io:
            changes: dict[str, Any] = {"messages": messages}
            if given.system_message:
                changes["system_message"] = messages.pop(0)
            return _within(config, handler, given.override(**changes))

        response = yield from call.send(send)
        if call.metadata:
            notes = call.metadata
            result = [
                annotated(m, notes) if isinstance(m, AIMessage) else m for m in response.result
            ]
            response = replace(response, result=result)
        if call.records:
            return ExtendedModelResponse(response, Command(update={"compactions": call.records}))
        return cast(Response, response)

    def _compact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        focus: str | None,
        model: BaseChatModel | None,
    ) -> Flow[Compaction | None]:
        if not (model := model or self._latest):
            raise ValueError("This middleware has not seen the agent's model yet. Pass model=...")
        state = (yield io(agent.get_state, agent.aget_state, config)).values
        messages, records = state.get("messages", []), state.get("compactions", ())
        call = self._budgeter.open(
            model, messages, {"tools": self.tools}, config, agent.store, records
        )

        def write(record: Compaction) -> Io:
            return io(agent.update_state, agent.aupdate_state, config, {"compactions": [record]})

        return (yield from call.compact(focus, write))


def _messages(request: ModelRequest[Any]) -> list[BaseMessage]:
    return [*filter(None, [request.system_message]), *request.messages]


def _keywords(request: ModelRequest[Any]) -> dict[str, Any]:
    """The keywords that the agent will bind, as far as they cost tokens."""
    keywords: dict[str, Any] = {"tools": request.tools, "tool_choice": request.tool_choice}
    strategy = request.response_format
    if isinstance(strategy, ProviderStrategy):
        keywords |= strategy.to_model_kwargs()
    elif strategy is not None:
        # An automatic strategy is counted as tools, the dearer of its two forms.
        if not isinstance(strategy, ToolStrategy):
            strategy = ToolStrategy(cast(Any, getattr(strategy, "schema", strategy)))
        tools = [
            {"name": spec.name, "description": spec.description, "parameters": spec.json_schema}
            for spec in strategy.schema_specs
        ]
        keywords |= {"tools": [*request.tools, *tools], "tool_choice": "any"}
    return keywords | request.model_settings


def _within(config: RunnableConfig, handler: Callable[..., Any], request: ModelRequest[Any]) -> Io:
    """The agent calls its model with no config, so the config is passed in the context."""

    @contextmanager
    def context() -> Iterator[None]:
        token = var_child_runnable_config.set(config)
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)

    def run() -> Any:
        with context():
            return handler(request)

    async def arun() -> Any:
        with context():
            return await handler(request)

    return Io(run, arun)
