"""Read a list of messages, with the system prompt and the tools that stand beside it.

This covers the requests of OpenAI, Anthropic, Gemini and Bedrock, graph states, and ShareGPT.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.reporting.readers.dialects import looks_like_message, messages_of
from langchain_context_budget.reporting.readers.saved import (
    Saved,
    Transcript,
    first_of,
    parsed,
    reading,
)

_LISTS = ("messages", "input", "conversation", "conversations", "history", "chat_history")
_OTHER_LISTS = (
    *("contents", "items", "traj", "attempts", "trajectory"),
    *("data", "runs", "spans", "traces"),
)
"""Keys that may mean something else, so they are tried last."""

_AS_TEXT = ("messages", "conversations")
_ENVELOPES = ("values", "channel_values", "request", "body")
_NAMES = ("id", "name", "title", "thread_id", "instance_id")
_SYSTEM = ("system", "instructions", "systemInstruction", "system_instruction")
_SETTINGS = ("config", "toolConfig")
"""Gemini's client keeps the system prompt and the tools in the first; Bedrock the tools."""


def opened(value: Any) -> tuple[Mapping[str, Any], Sequence[Any] | None]:
    """A value's own fields and the list that it holds, which is `None` if it holds none."""
    if isinstance(value, list | tuple):
        return {}, value
    if not isinstance(value, Mapping):
        return {}, None
    if (own := _list_in(value, _LISTS)) is not None:
        return value, own
    inner = next((value[key] for key in _ENVELOPES if isinstance(value.get(key), Mapping)), None)
    fields, items = opened(inner)
    return {**value, **fields}, _list_in(value, _OTHER_LISTS) if items is None else items


def is_message(value: Any) -> bool:
    """Whether a value is meant as one message, and not as a holder of several."""
    if isinstance(value, Mapping) and "role" not in value and opened(value)[1] is not None:
        return False
    return isinstance(value, BaseMessage) or looks_like_message(value)


def transcript_of(holder: Saved, messages: Sequence[Saved]) -> Transcript:
    """The conversation of these messages, with the name, prompt and tools in `holder`'s fields."""
    place, fields = holder
    for key in _SETTINGS:
        if isinstance(fields.get(key), Mapping):
            fields = {**{k: v for k, v in fields[key].items() if k not in _NAMES}, **fields}
    with reading(place):
        tools = tools_in(first_of(fields, "tools", "functions"))
    if system := first_of(fields, *_SYSTEM):
        is_content = isinstance(system, dict) and "parts" in system
        prompt = {"parts": system["parts"]} if is_content else {"content": system}
        messages = [Saved(f"{place}, system", {"role": "system", **prompt}), *messages]
    names = (str(fields[key]) for key in _NAMES if isinstance(fields.get(key), str | int))
    return Transcript(next(names, ""), messages_of(messages), tools)


def tools_in(value: Any) -> list[dict[str, Any]]:
    """A list of tool definitions, which may be saved as JSON text."""
    tools = parsed(value) or []
    tools = [tools] if isinstance(tools, dict) else tools
    if isinstance(tools, list):
        tools = [*map(parsed, tools)]
        if all(isinstance(tool, dict) for tool in tools):
            return tools
    raise ValueError('"tools" is not a list of objects')


def _list_in(fields: Mapping[str, Any], keys: Sequence[str]) -> list[Any] | None:
    """The first of these fields that is a list. Data sets save theirs as JSON text."""
    values = (parsed(fields.get(key)) if key in _AS_TEXT else fields.get(key) for key in keys)
    return next((value for value in values if isinstance(value, list)), None)
