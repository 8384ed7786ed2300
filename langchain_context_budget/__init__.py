"""Keep long LangChain and LangGraph conversations inside the context window."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from langchain_context_budget import testing
from langchain_context_budget.budget import Budget
from langchain_context_budget.chat_model import BudgetedChatModel
from langchain_context_budget.compaction.documents import documents
from langchain_context_budget.compaction.marks import pin
from langchain_context_budget.compaction.records import BudgetState, Compaction
from langchain_context_budget.compaction.storage import aforget, forget
from langchain_context_budget.compaction.view import view
from langchain_context_budget.metering.reading import BudgetExceededError, Reading
from langchain_context_budget.node import CompactionNode
from langchain_context_budget.recall import recall_tool

if TYPE_CHECKING:
    from langchain_context_budget.middleware import (
        ContextBudgetMiddleware as ContextBudgetMiddleware,
    )
    from langchain_context_budget.reporting.log import CompactionLog
    from langchain_context_budget.reporting.replay import replay

# The middleware is left out, so that `import *` works without the `langchain` extra.
__all__ = [
    "Budget",
    "BudgetExceededError",
    "BudgetState",
    "BudgetedChatModel",
    "Compaction",
    "CompactionLog",
    "CompactionNode",
    "Reading",
    "aforget",
    "documents",
    "forget",
    "pin",
    "recall_tool",
    "replay",
    "testing",
    "view",
]

_REPORTING = {"CompactionLog": "log", "replay": "replay"}


def __getattr__(name: str) -> Any:
    if name in _REPORTING:
        return getattr(import_module(f"{__name__}.reporting.{_REPORTING[name]}"), name)
    if name != "ContextBudgetMiddleware":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from langchain_context_budget.middleware import ContextBudgetMiddleware
    except ModuleNotFoundError as error:
        raise ImportError(
            "ContextBudgetMiddleware needs the `langchain` extra: pip install langchain"
        ) from error
    return ContextBudgetMiddleware
