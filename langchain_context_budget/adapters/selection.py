"""Keep `recall` among an agent's tools while stubs or the digest tell the model to use it.

Middleware that selects tools knows nothing of that. This module needs the `langchain` extra.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from langchain.agents.middleware import ModelRequest

from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.toolset import Toolset


def named_recall(tools: Sequence[Any], records: Sequence[Compaction]) -> Any:
    """The recall tool among these, if the newest record's stubs or digest name it."""
    if not records or not (view := records[-1]["view"]):
        return None
    name = Toolset.of(tools).recall
    if not name or name not in f"{records[-1]['digest']}{view['edits']}":
        return None
    return next(tool for tool in tools if Toolset.of([tool]).recall)


def with_tool(tools: list[Any], tool: Any) -> list[Any]:
    """The tools and this one. A request that was left with none is meant to get an answer."""
    name = Toolset.of([tool]).recall
    taken = any(getattr(other, "name", None) == name for other in tools)
    return tools if not tools or taken or Toolset.of(tools).recall else [*tools, tool]


def keeping(request: ModelRequest[Any], tool: Any) -> ModelRequest[Any]:
    """The same request, from which later middleware cannot drop this tool."""
    kept = _Keeping(**{field.name: getattr(request, field.name) for field in fields(request)})
    vars(kept)["tool"] = tool  # `ModelRequest` warns of any assignment.
    return kept


class _Keeping(ModelRequest[Any]):
    tool: Any = None

    def override(self, **overrides: Any) -> ModelRequest[Any]:
        if self.tool and "tools" in overrides:
            overrides["tools"] = with_tool(overrides["tools"], self.tool)
        return keeping(super().override(**overrides), self.tool)
