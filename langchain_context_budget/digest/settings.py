"""Suit the settings of a user's chat model to our own requests. The model itself is not changed."""

from collections.abc import Mapping
from typing import Any

from langchain_core.language_models import BaseChatModel

from langchain_context_budget.metering.limits import reserve_of

_SHAPING = (
    "stop",
    "stop_sequences",
    "response_format",
    "format",
    "response_mime_type",
    "response_schema",
    "output_format",
    "text",
    "tools",
    "tool_choice",
    "logit_bias",
    "structured_outputs",
    "guided_json",
    "guided_choice",
    "guided_regex",
    "guided_grammar",
)
"""Settings that shape the model's replies to the user, and would spoil notes."""

_THINKING = (
    "reasoning",
    "reasoning_effort",
    "effort",
    "thinking",
    "thinking_level",
    "thinking_budget",
)
_ABOVE_LOW = ("medium", "high", "xhigh", "max")
_THINKING_TOKENS = 16_000
_BRIEF_THINKING = 512


def plain(llm: BaseChatModel, cap: int) -> BaseChatModel:
    """The model with nothing that shapes its replies, and with this cap if it had one."""
    fields, own = vars(llm), reserve_of(llm, {})
    changes: dict[str, Any] = {name: None for name in _SHAPING if fields.get(name)}
    if "format" in (output := fields.get("output_config") or {}):
        changes["output_config"] = {k: v for k, v in output.items() if k != "format"} or None
    if (fields.get("n") or 1) > 1:
        changes["n"] = 1
    if own and own[1] in fields:
        changes[own[1]] = cap
    for nest in ("model_kwargs", "extra_body"):
        if isinstance(nested := fields.get(nest), Mapping):
            changes[nest] = {
                name: cap if own and name == own[1] else value
                for name, value in nested.items()
                if name not in _SHAPING
            }
    return llm.model_copy(update=changes) if changes else llm


def hurried(llm: BaseChatModel) -> BaseChatModel:
    """The model with any long thinking that it was set to do cut short, for a simple question."""
    fields, changes = vars(llm), dict[str, Any]()
    for name in ("reasoning", "reasoning_effort", "output_config"):
        match fields.get(name):
            case str(effort) if effort in _ABOVE_LOW:
                changes[name] = "low"
            case {"effort": effort} if effort in _ABOVE_LOW:
                changes[name] = {**fields[name], "effort": "low"}
            case True:
                changes[name] = False
    if isinstance(thinking := fields.get("thinking"), Mapping) and "budget_tokens" in thinking:
        changes["thinking"] = None
    if (fields.get("thinking_budget") or 0) > _BRIEF_THINKING:
        changes["thinking_budget"] = _BRIEF_THINKING
    return llm.model_copy(update=changes) if changes else llm


def thinking_budget(llm: BaseChatModel) -> int | None:
    """The tokens that the model was set to think for, which the cap on a reply must exceed."""
    match _settings(llm):
        case (
            {"thinking": {"budget_tokens": int(tokens)}}
            | {"reasoning": {"max_tokens": int(tokens)}}
            | {"thinking_budget": int(tokens)}
            | {"thinking_config": {"thinking_budget": int(tokens)}}
        ) if tokens > 0:
            return tokens
    return None


def room_to_think(llm: BaseChatModel, window: int, spare: int) -> int:
    """What to add to the cap on a reply, for a model that thinks with no budget.

    One with no profile may think, so it keeps the `spare` tokens that its own cap gives it.
    """
    settings, profile = _settings(llm), dict(llm.profile or {})
    thinks = any(map(settings.get, _THINKING)) or profile.get("reasoning_output")
    room = min(_THINKING_TOKENS, window // 8)
    if thinks:
        return room
    return 0 if profile else min(room, max(spare, 0))


def _settings(llm: BaseChatModel) -> dict[str, Any]:
    settings = vars(llm).copy()
    for nest in ("model_kwargs", "extra_body", "additional_model_request_fields"):
        settings |= settings.get(nest) or {}
    return settings
