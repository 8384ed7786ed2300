"""Remove the provider state that an edit has made stale.

Claude signs each thinking block over all that precedes it, so every block from before an edit must
go; blocks written afterwards stay. With `use_previous_response_id`, or Gemini's
`use_previous_interaction_id`, the client sends only what follows the last reply that has an id, so
those ids must go for the edit to arrive at all. OpenAI's reasoning items and Gemini's signatures
hold for their own turn, and are left alone.
"""

from collections.abc import Iterator

from langchain_core.messages import AIMessage

from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.messages.blocks import blocks_of, is_signed_thinking
from langchain_context_budget.messages.splices import Splice


def drop_stale_reasoning(draft: Draft) -> Shed | None:
    """Make an edited draft one that its provider accepts."""
    fields = vars(draft.metered.llm)
    settings = {**fields, **(fields.get("model_kwargs") or {}), **draft.request.kwargs}
    chained = any(map(settings.get, ("use_previous_response_id", "use_previous_interaction_id")))
    splices = {
        at: stale
        for at, message in enumerate(draft.messages)
        if isinstance(message, AIMessage) and (stale := [*_stale(message, chained)])
    }
    return Shed.by(draft, splices) if splices else None


def _stale(message: AIMessage, chained: bool) -> Iterator[Splice]:
    for name in ("id", "interaction_id") if chained else ():
        if link := message.response_metadata.get(name):
            yield Splice(["response_metadata", name], 0, len(link), "")
    provider = str(message.response_metadata.get("model_provider"))
    if provider.startswith(("google", "openai")):
        return
    signed = [at for at, block in enumerate(blocks_of(message)) if is_signed_thinking(block)]
    emptied = len(signed) == len(message.content) and not message.tool_calls
    for at in reversed(signed):
        yield Splice(["content"], at, at + 1, "(Thinking omitted.)" if emptied and not at else "")
