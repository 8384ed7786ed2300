"""Remove the provider state that an edit has made stale.

Claude signs each thinking block over all that precedes it, so every block from before an edit must
go; blocks written afterwards stay. With `use_previous_response_id`, the client sends only what
follows the last reply that has an id, so those ids must go for the edit to arrive at all. OpenAI's
reasoning items and Gemini's signatures hold for their own turn, and are left alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage

from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.compaction.splices import Splice
from langchain_context_budget.compaction.turns import blocks_of


def drop_stale_reasoning(draft: Draft) -> Shed | None:
    """Make an edited draft one that its provider accepts."""
    chained = getattr(draft.gauge.llm, "use_previous_response_id", False)
    splices = {
        at: stale
        for at, message in enumerate(draft.messages)
        if isinstance(message, AIMessage) and (stale := [*_stale(message, chained)])
    }
    return Shed.by(draft, splices) if splices else None


def _stale(message: AIMessage, chained: bool) -> Iterator[Splice]:
    response = message.response_metadata.get("id")
    if chained and response:
        yield Splice(["response_metadata", "id"], 0, len(response), "")
    provider = str(message.response_metadata.get("model_provider"))
    if provider.startswith(("google", "openai")):
        return
    signed = [at for at, block in enumerate(blocks_of(message)) if _signed(block)]
    emptied = len(signed) == len(message.content) and not message.tool_calls
    for at in reversed(signed):
        yield Splice(["content"], at, at + 1, "(Thinking omitted.)" if emptied and not at else "")


def _signed(block: Mapping[str, Any]) -> bool:
    """Anthropic's own blocks, Bedrock's, or LangChain's standard one."""
    kind = block.get("type")
    if kind == "reasoning":
        return "signature" in (block.get("extras") or {})
    return kind in ("redacted_thinking", "reasoning_content") or (
        kind == "thinking" and "signature" in block
    )
