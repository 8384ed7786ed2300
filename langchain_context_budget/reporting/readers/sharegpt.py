"""Read a turn of ShareGPT, with the tool calls that LLaMA-Factory and Hermes add to it."""

import re
from typing import Any

from langchain_context_budget.reporting.readers.saved import parsed

_SPEAKERS = frozendict(
    {
        **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant"),
        **dict.fromkeys(("observation", "function_response", "function-response"), "tool"),
        "tool_response": "tool",
    }
)
_CALLERS = ("function_call", "function-call", "tool_call")
_TEXT_KEYS = ("value", "content", "text")
_TAGGED_CALL = re.compile(r"<tool_call>((?:(?!</?tool_call>).)*+)</tool_call>", re.DOTALL)


def is_turn(saved: dict[str, Any]) -> bool:
    """Whether an object has ShareGPT's names for its speaker or its text."""
    speaker = saved.get("role", saved.get("from"))
    if not isinstance(speaker, str) or saved.keys().isdisjoint(_TEXT_KEYS):
        return False
    if "role" in saved and not saved.keys().isdisjoint(("content", "parts")):
        return speaker in _SPEAKERS or speaker in _CALLERS
    return True


def turn_fields(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn as the fields of a chat message."""
    speaker = (turn.get("role") or turn["from"]).strip().lower()
    role = "assistant" if speaker in _CALLERS else _SPEAKERS.get(speaker, speaker)
    value = next(turn[key] for key in _TEXT_KEYS if key in turn)
    fields = {**turn, "role": role, "content": value}
    if speaker in _CALLERS and (calls := _calls(value)):
        return {**fields, "content": "", "tool_calls": calls}
    if role == "assistant" and isinstance(value, str):
        tagged = [*map(_calls, _TAGGED_CALL.findall(value))]
        if tagged and all(tagged):
            calls = [call for several in tagged for call in several]
            return {**fields, "content": _TAGGED_CALL.sub("", value), "tool_calls": calls}
    return fields


def _calls(value: Any) -> list[dict[str, Any]]:
    """The calls in some JSON, or none if it is anything else: it then stays the reply's text."""
    value = parsed(value)
    calls = value if isinstance(value, list) else [value]
    return calls if all(isinstance(call, dict) and "name" in call for call in calls) else []
