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
_TAGGED_CALL = re.compile(r"<tool_call>((?:(?!</?tool_call>).)*+)</tool_call>", re.DOTALL)


def is_speaker(name: str) -> bool:
    """Whether a role is one of those that only ShareGPT has."""
    return name in _SPEAKERS or name in _CALLERS


def turn_fields(speaker: str, value: Any) -> dict[str, Any]:
    """A turn as the fields of a chat message."""
    speaker = speaker.strip().lower()
    role = "assistant" if speaker in _CALLERS else _SPEAKERS.get(speaker, speaker)
    if speaker in _CALLERS and (calls := _calls(value)):
        return {"role": role, "content": "", "tool_calls": calls}
    if role == "assistant" and isinstance(value, str):
        tagged = [*map(_calls, _TAGGED_CALL.findall(value))]
        if tagged and all(tagged):
            calls = [call for several in tagged for call in several]
            return {"role": role, "content": _TAGGED_CALL.sub("", value), "tool_calls": calls}
    return {"role": role, "content": value}


def _calls(value: Any) -> list[dict[str, Any]]:
    """The calls in some JSON, or none if it is anything else: it then stays the reply's text."""
    value = parsed(value)
    calls = value if isinstance(value, list) else [value]
    return calls if all(isinstance(call, dict) and "name" in call for call in calls) else []
