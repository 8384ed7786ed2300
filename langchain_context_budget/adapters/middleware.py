"""The middleware for `create_agent`. This module needs the `langchain` extra."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NotRequired, cast

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.pregel import Pregel
from langgraph.types import Command

from langchain_context_budget.adapters.between_runs import require_whole_step, write_state
from langchain_context_budget.adapters.budgeter import Budgeter, next_reading
from langchain_context_budget.adapters.call import Call
from langchain_context_budget.adapters.commands import clients_order, forget_and_stop
from langchain_context_budget.adapters.forgeries import sparing
from langchain_context_budget.adapters.handlers import Handler, Intercepted, intercepting
from langchain_context_budget.adapters.listeners import Listener, ReadingListener
from langchain_context_budget.adapters.state import Records
from langchain_context_budget.adapters.tools import recall_tool
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.toolset import Toolset
from langchain_context_budget.digest.summarizer import SummarizerLike
from langchain_context_budget.flow import Flow, Io, adrive, drive, io
from langchain_context_budget.internals import as_inside, model_node
from langchain_context_budget.messages.marks import annotated
from langchain_context_budget.messages.splices import holds_marker
from langchain_context_budget.messages.turns import as_messages
from langchain_context_budget.metering.bindings import BudgetLike, ModelLike, as_model
from langchain_context_budget.metering.reading import Reading

try:
    from langchain.agents.middleware import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        ToolCallRequest,
        TracePolicy,
        omit_payload,
    )
    from langchain.agents.structured_output import ProviderStrategy, ToolStrategy

    from langchain_context_budget.adapters.selection import keeping, named_recall, with_tool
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

    compactions: NotRequired[Records]


class ContextBudgetMiddleware(AgentMiddleware[BudgetAgentState, Any, Any]):
    """Holds each of an agent's requests to the window, and gives the agent a `recall` tool.

    The transcript stays whole, and records go to the state's `compactions`. List it after any
    middleware that changes the model or enlarges the request, so that it sees their work.

    Args:
        budget: The settings, a window alone, or a function from the run's config to either.
        summarizer: As for `BudgetedChatModel`.
        recall: Give the agent the `recall` tool.
        on_compaction: Called with each `Compaction`.
        on_reading: Called with the `Reading` of each request as it is sent.
    """

    state_schema = BudgetAgentState
    # Otherwise each of its hooks would put the whole transcript in the trace, at every step.
    trace_policy = TracePolicy(process_inputs=omit_payload, process_outputs=omit_payload)

    def __init__(
        self,
        *,
        budget: BudgetLike | None = None,
        summarizer: SummarizerLike | None = None,
        recall: bool = True,
        on_compaction: Listener | None = None,
        on_reading: ReadingListener | None = None,
    ) -> None:
        if not isinstance(recall, bool):
            raise TypeError(f"recall must be True or False, not {recall!r}.")
        self.tools = [recall_tool()] if recall else []
        self._budgeter = Budgeter(budget, summarizer, on_compaction, on_reading)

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
        light = self._budgeter.is_light(request.model, request.model_settings, _messages(request))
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

    def measure(
        self,
        source: Pregel[Any, Any, Any, Any] | Mapping[str, Any],
        config: RunnableConfig | None = None,
        *,
        model: ModelLike | None = None,
        context: Any = None,
    ) -> Reading:
        """The reading of what the model would be sent now. Sheds, sends and changes nothing.

        Args:
            source: The agent that this middleware is in, or a state. A state does not hold the
                agent's system prompt or tools: only those bound to `model`, and `recall`, count.
            config: Names the agent's thread, and may pick the model and the budget.
            model: The model to measure for. An agent's default is the one that would answer next.
            context: The run's context, if other middleware reads one.
        """
        return drive(self._measure(source, config or {}, model, context))

    async def ameasure(
        self,
        source: Pregel[Any, Any, Any, Any] | Mapping[str, Any],
        config: RunnableConfig | None = None,
        *,
        model: ModelLike | None = None,
        context: Any = None,
    ) -> Reading:
        """The async form of `measure`."""
        return await adrive(self._measure(source, config or {}, model, context))

    def compact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        *,
        focus: str | None = None,
        model: ModelLike | None = None,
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

        Raises:
            ValueError: The thread is waiting at an interrupt, or has a step half done.
        """
        return drive(self._compact(agent, config, focus, model, context))

    async def acompact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        *,
        focus: str | None = None,
        model: ModelLike | None = None,
        context: Any = None,
    ) -> Compaction | None:
        """The async form of `compact`."""
        return await adrive(self._compact(agent, config, focus, model, context))

    def _open(self, given: ModelRequest[Any], handler: Handler, config: RunnableConfig) -> Call:
        store = getattr(given.runtime, "store", None)
        records = sparing(given.system_message, _records(given))
        return self._budgeter.open(
            given.model, _messages(given), _keywords(given), config, store, records,
            as_given=partial(handler.as_given, given, config),
        )  # fmt: skip

    def _with_recall(
        self, request: ModelRequest[Any], records: Sequence[Compaction]
    ) -> ModelRequest[Any]:
        """Put `recall` back if a selector has dropped it, and stubs or the digest name it."""
        tool = named_recall([*request.tools, *self.tools], records)
        return request.override(tools=with_tool(request.tools, tool)) if tool else request

    def _call(self, given: ModelRequest[Any], handler: Handler) -> Flow[Response]:
        config = var_child_runnable_config.get() or RunnableConfig()
        if _compacting.get():
            raise Intercepted(given, handler)
        given = self._with_recall(given, _records(given))
        call = self._open(given, handler, config)
        if order := clients_order(config):
            if order.action == "forget":
                yield from forget_and_stop(config)
            yield from call.compact(order.focus)
            update = {"compactions": call.for_state, "jump_to": "end"}
            return ExtendedModelResponse(ModelResponse([]), Command(update=update))

        def send(messages: list[BaseMessage], config: RunnableConfig) -> Io:
            changes: dict[str, Any] = {"messages": messages}
            if given.system_message:
                changes["system_message"] = messages.pop(0)
            request = given.override(**changes)
            if tool := named_recall(given.tools, call.for_state or call.request.records):
                request = keeping(request, tool)
            return handler.send(request, config)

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

    def _measure(
        self, source: Any, config: RunnableConfig, model: ModelLike | None, context: Any
    ) -> Flow[Reading]:
        if isinstance(source, Pregel):
            state = (yield io(source.get_state, source.aget_state, config)).values
            return next_reading((yield from self._next_call(source, state, config, model, context)))
        if not isinstance(source, Mapping) or "messages" not in source or model is None:
            raise TypeError(
                "Call measure(agent, config) for a thread, or measure(state, model=...) for a "
                "state that has `messages`."
            )
        call = self._budgeter.open(
            as_model(model), as_messages(source["messages"]), {}, ensure_config(config), None,
            source.get("compactions") or (), tools=self.tools,
        )  # fmt: skip
        return next_reading(call)

    def _compact(
        self,
        agent: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        focus: str | None,
        model: ModelLike | None,
        context: Any,
    ) -> Flow[Compaction | None]:
        def write(records: list[Compaction]) -> Io:
            return io(drive, adrive, write_state(agent, config, {"compactions": records}))

        snapshot = yield io(agent.get_state, agent.aget_state, config)
        require_whole_step(snapshot)
        call = yield from self._next_call(agent, snapshot.values, config, model, context)
        return (yield from call.compact(focus, write)) if call.request.history else None

    def _next_call(
        self,
        agent: Pregel[Any, Any, Any, Any],
        values: dict[str, Any],
        config: RunnableConfig,
        model: ModelLike | None,
        context: Any,
    ) -> Flow[Call]:
        """The agent's next request is built by running its model node as far as this middleware.

        Only so is the summarizer kept from what other middleware hides or redacts.
        """
        state = {"messages": [], **values}
        if "compactions" not in agent.channels:
            raise ValueError("This agent was not built with ContextBudgetMiddleware.")
        node, inside = model_node(agent), as_inside(agent, config, context)
        quiet = {"configurable": inside["configurable"], "callbacks": []}
        stopped = yield intercepting(_handing_over(io(node.invoke, node.ainvoke, state, quiet)))
        if not stopped:
            raise ValueError("The agent's next request does not reach this middleware.")
        given, handler = stopped
        chosen = given.model if model is None else as_model(model)
        return self._open(given.override(model=chosen), handler, inside)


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
    if not holds_marker(call["args"]) or Toolset.of([request.tool]).recall:
        return None
    return ToolMessage(_CLIPPED_CALL, name=call["name"], tool_call_id=call["id"], status="error")


def _records(request: ModelRequest[Any]) -> Sequence[Compaction]:
    return cast(Sequence[Compaction], request.state.get("compactions") or ())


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
