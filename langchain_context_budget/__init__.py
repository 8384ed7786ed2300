"""Keep long LangChain and LangGraph conversations inside the context window.

Each name is imported on first use, so a chain does not load LangGraph's graphs.
"""

lazy from langchain_context_budget import testing
lazy from langchain_context_budget.adapters.chat_model import BudgetedChatModel
lazy from langchain_context_budget.adapters.commands import compact_tool
lazy from langchain_context_budget.adapters.middleware import (
    ContextBudgetMiddleware as ContextBudgetMiddleware,
)
lazy from langchain_context_budget.adapters.node import CompactionNode
lazy from langchain_context_budget.adapters.state import BudgetState
lazy from langchain_context_budget.adapters.tools import recall_tool
lazy from langchain_context_budget.budget import Budget, SheddingStep
lazy from langchain_context_budget.compaction.records import Compaction
lazy from langchain_context_budget.compaction.view import view
lazy from langchain_context_budget.messages.documents import documents
lazy from langchain_context_budget.messages.marks import pin
lazy from langchain_context_budget.metering.reading import BudgetExceededError, Reading
lazy from langchain_context_budget.reporting.log import CompactionLog
lazy from langchain_context_budget.reporting.quizzing.quiz import quiz
lazy from langchain_context_budget.reporting.replay import replay
lazy from langchain_context_budget.reporting.transcripts import read_transcripts
lazy from langchain_context_budget.storage.entries import aforget, forget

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
    "SheddingStep",
    "aforget",
    "compact_tool",
    "documents",
    "forget",
    "pin",
    "quiz",
    "read_transcripts",
    "recall_tool",
    "replay",
    "testing",
    "view",
]
