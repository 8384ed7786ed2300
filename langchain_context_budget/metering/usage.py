"""Read a reply's usage, and tell a measurement of the prompt from a figure that is not one."""

from collections.abc import Mapping

from langchain_core.messages import AIMessage

from langchain_context_budget.messages.blocks import is_server_work
from langchain_context_budget.metering.keywords import entry
from langchain_context_budget.metering.kinds import Kinds

# No real tokenizer is beyond these, and neither is a provider that counts characters or words.
_LEAST_A_TOKEN, _LEAST_A_CHARACTER = 0.6, 0.15
_MOST_IN_A_TEMPLATE = 1_000
_MOST = Kinds(
    tokens=2.5,
    rare=1,
    digits=1,
    symbols=0.5,
    cjk=1,
    foreign=1,
    schema=1,
    framing=2,
    messages=20,
    calls=60,
    images=4,
    media=4,
    reasoning=3,
)
_CACHED = ("cache_read", "cache_creation", "_input_tokens")


def reported_input(reply: AIMessage, expected: int) -> int | None:
    """The tokens of the prompt, cached ones included; `None` if the reply does not measure it."""
    usage = reply.usage_metadata
    if not usage or _spans_other_prompts(reply):
        return None
    tokens = usage.get("input_tokens") or 0
    details: Mapping[str, object] = usage.get("input_token_details") or {}
    cached = 0
    for name, count in details.items():
        if isinstance(count, int) and name.endswith(_CACHED):
            cached += count
    # LangChain's total should hold the cached parts, but some integrations leave them out.
    if cached > tokens or abs(tokens + cached - expected) < abs(tokens - expected) / 2:
        tokens += cached
    return tokens if tokens > 0 else None


def least(kinds: Kinds) -> float:
    """The fewest tokens that any provider could count for this content."""
    return min(_LEAST_A_TOKEN * kinds.tokens, _LEAST_A_CHARACTER * kinds.characters)


def most(kinds: Kinds) -> float:
    """The most tokens that any provider could count for this content."""
    return _MOST_IN_A_TEMPLATE + _MOST.dot(map(abs, kinds))


def _spans_other_prompts(reply: AIMessage) -> bool:
    """Whether the provider ran tools or edited the context, and so counted other text than ours."""
    metadata = reply.response_metadata
    hosted = entry(metadata, "usage", "server_tool_use")
    if hosted and isinstance(hosted, Mapping) and any(hosted.values()):
        return True
    if entry(metadata, "context_management", "applied_edits"):
        return True
    if metadata.get("grounding_metadata") or reply.additional_kwargs.get("tool_outputs"):
        return True
    return isinstance(reply.content, list) and any(
        is_server_work(str(block.get("type"))) for block in reply.content if isinstance(block, dict)
    )
