"""The key in which a graph's state keeps its records."""

from typing import Annotated

from langgraph.graph import MessagesState
from pydantic.json_schema import SkipJsonSchema

from langchain_context_budget.compaction.records import Compaction, merge_records

Records = Annotated[list[Compaction], SkipJsonSchema(), merge_records]
"""Left out of the JSON schema, from which Studio builds its form. A caller may still pass it."""


class BudgetState(MessagesState):
    """`MessagesState`, and the log of its compactions."""

    compactions: Records
