"""The middleware for `create_agent`. This module needs the `langchain` extra."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NotRequired, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.pregel import Pregel
from langgraph.types import Command

from langchain_context_budget.adapters.budgeter import Budgeter
from langchain_context_budget.adapters.call import Call
from langchain_context_budget.adapters.handlers import Handler, Intercepted, intercepting
from langchain_context_budget.adapters.listeners import Listener
from langchain_context_budget.adapters.tools import recall_tool
from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.records import Compaction, merge_records
from langchain_context_budget.digest.summarizer import SummarizerLike
from langchain_context_budget.flow import Flow, Io, adrive, drive, io
from langchain_context_budget.internals import as_inside, model_node
from langchain_context_budget.messages.marks import annotated
from langchain_context_budget.messages.splices import holds_marker

try:
    from langchain.agents.middleware import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        ToolCallRequest,
    )
    from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
except ModuleNotFoundError as error:
    raise ImportError(
        "ContextBudgetMiddleware needs the `langchain` extra: pip install langchain"
    ) from error

Response = ModelResponse[Any] | ExtendedModelResponse[Any]
type ToolResult = ToolMessage | Command[Any]

_CLIPPED_CALL = (
    "Error: this call was not run. Its arguments hold a clipping marker, so they were copied from "
    "an earlier call that has been shortened to save room, and part of the text is missing. Write "
    "the arguments out in full."
)

_compacting = ContextVar("compacting", default=False)
"""`compact` is running the agent's model node, only to be handed its request."""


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
        return drive(self._call(request, Handler(handler, is_async=False)))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> Response:
        """The async form of `wrap_model_call`."""
        light = self._budgeter.policy(request.model, request.model_settings).is_light(
            _messages(request)
        )
        return await adrive(self._call(request, Handler(handler, is_async=True)), light=light)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        """Run a tool, unless the model copied its arguments from a call that was clipped."""
        return _refusal(request) or handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        """The async form of `wrap_tool_call`."""
        return _refusal(request) or await handler(request)

    def compact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        *,
        focus: str | None = None,
        model: BaseChatModel | None = None,
        context: Any = None,
    ) -> Compaction | None:
        """Fold a checkpointed thread's old turns now.

        Args:
            agent: The agent that this middleware is in.
            config: Names the thread.
            focus: What the summary should keep above all.
            model: The model to compact for. By default the one that would answer next.
            context: The run's context, if other middleware reads one.

        Returns:
            The record, or `None` if there was nothing to fold.
        """
        return drive(self._compact(agent, config, focus, model, context))

    async def acompact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        *,
        focus: str | None = None,
        model: BaseChatModel | None = None,
        context: Any = None,
    ) -> Compaction | None:
        """The async form of `compact`."""
        return await adrive(self._compact(agent, config, focus, model, context))

    def _open(self, given: ModelRequest[Any], handler: Handler, config: RunnableConfig) -> Call:
        store = getattr(given.runtime, "store", None)
        records: Any = given.state.get("compactions") or ()
        return self._budgeter.open(
            given.model, _messages(given), _keywords(given), config, store, records,
            as_given=partial(handler.as_given, given, config),
        )  # fmt: skip

    def _call(self, given: ModelRequest[Any], handler: Handler) -> Flow[Response]:
        config = var_child_runnable_config.get() or RunnableConfig()
        if _compacting.get():
            raise Intercepted(given, handler)
        call = self._open(given, handler, config)

        def send(messages: list[BaseMessage], config: RunnableConfig) -> Io:
            changes: dict[str, Any] = {"messages": messages}
            if given.system_message:
                changes["system_message"] = messages.pop(0)
            return handler.send(given.override(**changes), config)

        response = yield from call.send(send)
        if call.metadata:
            notes = call.metadata
            result = [
                annotated(m, notes) if isinstance(m, AIMessage) else m for m in response.result
            ]
            response = replace(response, result=result)
        if records := call.for_state:
            return ExtendedModelResponse(response, Command(update={"compactions": records}))
        return cast(Response, response)

    def _compact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        focus: str | None,
        model: BaseChatModel | None,
        context: Any,
    ) -> Flow[Compaction | None]:
        """The agent's next request is built by running its model node as far as this middleware.

        Only so is the summarizer kept from what other middleware hides or redacts.
        """
        state = (yield io(agent.get_state, agent.aget_state, config)).values
        if "compactions" not in agent.channels:
            raise ValueError("This agent was not built with ContextBudgetMiddleware.")
        if not state.get("messages"):
            return None
        node, inside = model_node(agent), as_inside(agent, config, context)
        quiet = {"configurable": inside["configurable"], "callbacks": []}
        stopped = yield intercepting(_handing_over(io(node.invoke, node.ainvoke, state, quiet)))
        if not stopped:
            raise ValueError("The agent's next request does not reach this middleware.")
        given, handler = stopped
        call = self._open(given.override(model=model or given.model), handler, inside)

        def write(records: list[Compaction]) -> Io:
            return io(agent.update_state, agent.aupdate_state, config, {"compactions": records})

        return (yield from call.compact(focus, write))


def _handing_over(wait: Io) -> Io:
    def run() -> Any:
        with _compacting.set(True):
            return wait.run()

    async def arun() -> Any:
        with _compacting.set(True):
            return await wait.arun()

    return Io(run, arun)


def _refusal(request: ToolCallRequest) -> ToolMessage | None:
    """`recall` is exempt: it changes nothing, and a marker is a fair thing to search for."""
    call = request.tool_call
    if call["name"] == "recall" or not holds_marker(call["args"]):
        return None
    return ToolMessage(_CLIPPED_CALL, name=call["name"], tool_call_id=call["id"], status="error")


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
