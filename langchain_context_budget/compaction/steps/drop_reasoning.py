"""Remove the provider state that an edit has made stale.

- From version 5.1, Claude signs each thinking block over all that precedes it, so the blocks that
  follow an edit must go. Earlier versions, and other models behind Anthropic's API, make no such
  check, and need their thinking back during a tool round.
- Claude's citations number the documents of the whole request, so they go if one of those has.
- With `use_previous_response_id`, or Gemini's `use_previous_interaction_id`, the client sends only
  what follows the last reply that has an id, so those ids must go for the edit to arrive at all.

OpenAI's reasoning items and Gemini's signatures hold for their own turn, and are left alone.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.messages.attachments import attachment_in
from langchain_context_budget.messages.blocks import (
    DOCUMENTS,
    REPLAYED,
    blocks_of,
    is_signed_thinking,
    placed_blocks,
)
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import to_json
from langchain_context_budget.metering.limits import model_name

_FIRST_TO_BIND = (5, 1)
_CLAUDE = re.compile(
    r"(?:claude|opus|sonnet|haiku|fable|mythos)[-_ ]?(\d\d?)(?:[-_.](\d\d?))?(?!\d)"
)
_OTHER_MAKERS = re.compile(
    r"deepseek|kimi|moonshot|minimax|glm|qwen|mimo|gemini|gemma|grok|llama|mistral"
    r"|\b(?:gpt-(?:\d|oss)|nova\b)"
)
_CITES_BY_INDEX = re.compile(r'"(?:document|search_?result)_?index":', re.IGNORECASE)


def drop_stale_reasoning(draft: Draft, first_edit: int | None = None) -> Shed | None:
    """Make an edited draft one that its provider accepts.

    `first_edit` is by default the first position at which it differs from what its caller gave.
    """
    fields = vars(draft.metered.llm)
    settings = {**fields, **(fields.get("model_kwargs") or {}), **draft.request.kwargs}
    chained = any(map(settings.get, ("use_previous_response_id", "use_previous_interaction_id")))
    renumbered = _citable(draft.messages) != _citable(draft.request.history.messages)
    model = str(draft.request.kwargs.get("model") or model_name(draft.metered.llm))
    first_edit = _first_edit(draft) if first_edit is None else first_edit
    splices = {}
    for at, message in enumerate(draft.messages):
        if not isinstance(message, AIMessage) or at in draft.outline.ours:
            continue
        stale = [*_links(message)] if chained else []
        if at >= first_edit and renumbered:
            stale += _citations(message)
        if at >= first_edit and _binds_thinking(model, message, settings):
            stale += _thinking(message)
        if stale:
            splices[at] = stale
    return Shed.by(draft, splices) if splices else None


def _first_edit(draft: Draft) -> int:
    if draft.system != [*draft.request.system]:
        return 0
    pairs = enumerate(zip(draft.messages, draft.request.history.messages, strict=False))
    return next((at for at, (sent, given) in pairs if sent is not given), len(draft.messages))


def _binds_thinking(model: str, reply: AIMessage, settings: Mapping[str, Any]) -> bool:
    """Whether a model checks thinking against its prefix. A reply may say what an alias hides."""
    for name in (model.lower(), str(reply.response_metadata.get("model_name")).lower()):
        if version := _CLAUDE.search(name):
            return (int(version[1]), int(version[2] or 0)) >= _FIRST_TO_BIND
        if _OTHER_MAKERS.search(name):
            return False
    # The models that check take no thinking budget.
    bedrock = settings.get("additional_model_request_fields") or {}
    thinking = settings.get("thinking") or bedrock.get("thinking")
    return not (isinstance(thinking, Mapping) and thinking.get("type") == "enabled")


def _thinking(message: AIMessage) -> Iterator[Splice]:
    for name in REPLAYED:
        if (replayed := message.additional_kwargs.get(name)) and isinstance(replayed, list):
            yield Splice(["additional_kwargs", name], 0, len(replayed), "")
    if str(message.response_metadata.get("model_provider")).startswith(("google", "openai")):
        return
    signed = [at for at, block in enumerate(blocks_of(message)) if is_signed_thinking(block)]
    emptied = len(signed) == len(message.content) and not message.tool_calls
    for at in reversed(signed):
        yield Splice(["content"], at, at + 1, "(Thinking omitted.)" if emptied and not at else "")


def _links(message: AIMessage) -> Iterator[Splice]:
    for name in ("id", "interaction_id"):
        if link := message.response_metadata.get(name):
            yield Splice(["response_metadata", name], 0, len(link), "")


def _citable(messages: Iterable[BaseMessage]) -> list[dict[str, Any]]:
    """The blocks that citations count: documents, search results, and pages that Claude fetched."""
    return [
        block
        for message in messages
        for _, _, block in placed_blocks(message.content, [])
        if block.get("type") in (*DOCUMENTS, "web_fetch_tool_result", "server_tool_result")
        or ((attachment := attachment_in(block)) and attachment.kind in ("pdf", "text"))
    ]


def _citations(message: AIMessage) -> Iterator[Splice]:
    for path, at, block in placed_blocks(message.content, ["content"]):
        for name in ("citations", "annotations"):
            citations = block[name] if isinstance(block.get(name), list) else []
            for place in reversed(range(len(citations))):
                if _CITES_BY_INDEX.search(to_json(citations[place])):
                    yield Splice([*path, at, name], place, place + 1, "")
