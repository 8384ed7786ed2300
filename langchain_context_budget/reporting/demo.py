"""Run one long conversation through a real graph: bare, then budgeted."""

from collections.abc import Iterator
from textwrap import fill
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.pregel import Pregel

from langchain_context_budget.adapters.chat_model import BudgetedChatModel
from langchain_context_budget.adapters.node import CompactionNode
from langchain_context_budget.adapters.state import BudgetState
from langchain_context_budget.budget import Budget
from langchain_context_budget.digest.summarizer import EXTRACTIVE
from langchain_context_budget.messages.text import one_line
from langchain_context_budget.metering.limits import limits_of, model_name
from langchain_context_budget.metering.overflow import overflow_in
from langchain_context_budget.metering.reading import BudgetExceededError
from langchain_context_budget.reporting import audit
from langchain_context_budget.reporting.log import CompactionLog, headline
from langchain_context_budget.reporting.plain import counted
from langchain_context_budget.testing import ScriptedChatModel

WINDOW = 3_000
INVOICES = 30
REPLY_TOKENS = 256

_WIDTH = 96
_THREAD = RunnableConfig(configurable={"thread_id": "demo"}, recursion_limit=30)

Graph = Pregel[Any, Any, Any, Any]


def demo(llm: BaseChatModel | None, window: int | None, invoices: int) -> Iterator[str]:
    """The lines to print, as they become known.

    Args:
        llm: A real model, or `None` for the scripted one.
        window: By default the model's own, up to `WINDOW`.
        invoices: How long the conversation is.
    """
    summarizer = llm or EXTRACTIVE
    llm = llm or ScriptedChatModel(replies=audit.auditor, window=window or WINDOW)
    own = _own_window(llm, window)
    budget = Budget(window=window or min(own, WINDOW), refetchable=[audit.ledger.name])
    bare, held = llm, ""
    if own != budget.window:
        bare = BudgetedChatModel(llm, budget=Budget(window=budget.window, steps=()))
        held = ", held to that window by refusing"
    said = audit.requests(invoices)
    yield f"An agent audits {counted(invoices, 'invoice')} in a {budget.window:,}-token window."
    yield f"The model is {model_name(llm)}. The user's first message, and a later one:"
    yield from (_indented(audit.TASK), _indented(audit.RULE))

    yield f"\n1. Bare{held}"
    yield from _converse(_graph(bare, None), said)

    yield "\n2. With a CompactionNode ahead of the same model node"
    node = CompactionNode(llm, budget=budget, summarizer=summarizer, tools=[audit.ledger])
    graph = _graph(llm, node)
    yield from _converse(graph, said)
    yield from _account(CompactionLog.from_thread(graph, _THREAD))


def _own_window(llm: BaseChatModel, given: int | None) -> int:
    try:
        return limits_of(llm, None).window
    except ValueError:
        if given is None:
            raise ValueError(
                f"The window of {model_name(llm)} is not known. Give --window."
            ) from None
        return 0


def _graph(llm: BaseChatModel, compact: CompactionNode | None) -> Graph:
    model = llm.bind_tools([audit.ledger])

    def call_model(state: BudgetState) -> dict[str, Any]:
        return {"messages": [model.invoke(state["messages"])]}

    graph = StateGraph(BudgetState)
    graph.add_node("model", call_model).add_node("tools", ToolNode([audit.ledger]))
    graph.add_conditional_edges("model", tools_condition)
    first = "compact" if compact else "model"
    if compact:
        graph.add_node("compact", compact).add_edge("compact", "model")
    graph.add_edge(START, first).add_edge("tools", first)
    return graph.compile(checkpointer=InMemorySaver())


def _converse(graph: Graph, said: list[str]) -> Iterator[str]:
    largest = 0
    for number, text in enumerate(said, 1):
        new = [("system", audit.SYSTEM), ("user", text)] if number == 1 else [("user", text)]
        try:
            reply: AIMessage = graph.invoke({"messages": new}, _THREAD)["messages"][-1]
        except Exception as error:
            if not (isinstance(error, BudgetExceededError) or overflow_in(error)):
                raise
            yield f"  It dies at user message {number} of {len(said)}."
            yield _indented(f"{type(error).__name__}: {one_line(str(error), 280)}")
            return
        largest = max(largest, reply.usage_metadata["input_tokens"] if reply.usage_metadata else 0)
    yield f"  It finishes all {len(said)} user messages. Largest prompt: {largest:,} tokens."
    yield from (_indented(f"User: {said[-1]}"), _indented(f"Agent: {one_line(reply.text, 400)}"))


def _account(log: CompactionLog) -> Iterator[str]:
    if not log.records:
        return
    yield "\nWhat was shed"
    for event in log.events:
        yield f"  {headline(event)}; {', '.join(map(str, event.went))}"
    if digest := log.records[-1]["digest"]:
        yield "\nThe digest that stands for it"
        yield from map(_indented, digest.split("\n"))


def _indented(text: str) -> str:
    return fill(text, _WIDTH, initial_indent="  ", subsequent_indent="    ")
