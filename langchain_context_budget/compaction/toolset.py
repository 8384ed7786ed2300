"""What the policy needs to know of a request's tools."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_context_budget.messages.history import MARKS
from langchain_context_budget.recall.sources import RECALL

RECALL_DESCRIPTION = (
    "Get back text that was cut from this conversation: by `ref` (long text comes in pages), "
    "or by `query` (an id, a path or a question)."
)


@dataclass(frozen=True)
class Toolset:
    """The tools that declare themselves read-only, and the name of our recall tool, if any."""

    read_only: frozenset[str]
    recall: str

    @classmethod
    def of(cls, tools: Iterable[Any]) -> Toolset:
        """Read tools in any form: `BaseTool`s, or the schemas of any provider."""
        declared = [fields for tool in tools for fields in _declarations(tool)]
        recall = next((fields["name"] for fields in declared if _is_recall(fields)), "")
        return cls(frozenset(f["name"] for f in declared if _read_only(f)), recall)


def _declarations(tool: Any) -> Iterator[Mapping[str, Any]]:
    fields = tool if isinstance(tool, Mapping) else getattr(tool, "__dict__", {})
    if isinstance(fields.get("name"), str):
        yield fields
    nested = fields.get("function") or fields.get("toolSpec")
    for inner in [nested] if nested else fields.get("function_declarations") or ():
        yield from _declarations(inner)


def _read_only(fields: Mapping[str, Any]) -> bool:
    """MCP's `readOnlyHint`, which LangChain's adapters copy into a tool's metadata."""
    hints = fields.get("metadata") or fields.get("annotations") or {}
    return hints.get("readOnlyHint") is True or hints.get("read_only") is True


def _is_recall(fields: Mapping[str, Any]) -> bool:
    """Whether a tool is ours, though it may have been renamed or reworded, or be a bare schema."""
    if (fields.get("metadata") or {}).get(MARKS) == RECALL or fields.get(
        "description"
    ) == RECALL_DESCRIPTION:
        return True
    schema = fields.get("parameters") or fields.get("input_schema")
    return (
        fields["name"] == RECALL
        and isinstance(schema, Mapping)
        and {*schema.get("properties", ())} == {"query", "ref"}
    )
