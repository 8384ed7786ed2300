"""Turn messages as OpenAI, Anthropic and LangChain save them into LangChain's own."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from pydantic import ValidationError

from langchain_context_budget.messages.history import MARKS
from langchain_context_budget.messages.text import as_text, one_line

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model"), "assistant"),
    **{role: role for role in ("system", "developer", "tool", "function")},
}
# The Responses API keeps these beside its messages, where LangChain keeps them inside.
_OUTPUT_ITEMS = ("function_call", "reasoning", "web_search_call", "file_search_call", "mcp_call")
_FIELDS = ("name", "tool_call_id", "artifact", "additional_kwargs", "response_metadata")


def looks_like_message(value: Any) -> bool:
    """Whether a JSON value is meant as one message, be it a sound one or not."""
    if isinstance(value, list | tuple):
        return len(value) == 2 and isinstance(value[0], str)
    return isinstance(value, dict) and not value.keys().isdisjoint(
        ("role", "type", "content", "message", "choices")
    )


def messages_in(saved: Any) -> list[BaseMessage]:
    """What one saved message holds. Anthropic's may hold several tool results.

    Raises:
        ValueError: With the cause, in a line that quotes next to nothing of the message.
    """
    if isinstance(saved, BaseMessage):
        return [saved]
    fields = _unwrapped(saved)
    try:
        return [*_messages(fields)]
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0] if first['loc'] else 'it'}: {first['msg']}") from None
    except KeyError as error:
        raise ValueError(f"a part of it has no {error}") from None
    except (AttributeError, TypeError) as error:
        raise ValueError(f"a part of it has the wrong type: {error}") from None


def joined(messages: Iterable[BaseMessage]) -> Iterator[BaseMessage]:
    """The messages, with the Responses items of each reply gathered into one."""
    for _, group in groupby(messages, attrgetter("type")):
        run = [*group]
        replies = [message for message in run if isinstance(message, AIMessage)]
        if len(replies) < 2 or not any(_blocks(m.content, *_OUTPUT_ITEMS) for m in replies):
            yield from run
            continue
        parts = ([m.content] if isinstance(m.content, str) else m.content for m in replies)
        yield AIMessage(
            [block for part in parts for block in part if block],
            tool_calls=[call for m in replies for call in m.tool_calls],
            invalid_tool_calls=[call for m in replies for call in m.invalid_tool_calls],
        )


def _unwrapped(saved: Any) -> dict[str, Any]:
    match saved:
        case [str(role), content]:
            return {"role": role, "content": content}
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(fields)}:
            return {**fields, "type": name}
        case {"type": kind, "data": dict(fields)}:
            return {**fields, "type": kind}
        case {"choices": [{"message": dict(fields)}, *_]} | {"message": dict(fields)}:
            return fields
        case {"type": "function_call_output"}:
            result = {"tool_call_id": saved.get("call_id"), "content": saved.get("output")}
            return {"role": "tool", **result}
        case {"type": kind} if kind in _OUTPUT_ITEMS:
            calls = [saved] if kind == "function_call" else []
            return {"role": "assistant", "content": [saved], "tool_calls": calls}
        case dict():
            return saved
    raise ValueError(f"it is {one_line(as_text(saved), 20)!r}, not an object with a role")


def _messages(fields: dict[str, Any]) -> Iterator[BaseMessage]:
    role, content = _role(fields), fields.get("content")
    if "content" not in fields and not fields.keys() & {"tool_calls", "function_call"}:
        raise ValueError('it has no "content"')
    if not isinstance(content, str | list):
        content = "" if content is None else as_text(content)
    kept = {name: fields[name] for name in _FIELDS if fields.get(name) is not None}
    kept["id"] = None if fields.get("id") is None else str(fields["id"])
    marks = kept.get("response_metadata", {}).get(MARKS, {})
    if not all(isinstance(mark, str | bool) for mark in marks.values()):
        raise ValueError(f"its response_metadata.{MARKS} is not as this package wrote it")
    blocks = content if isinstance(content, list) else ()
    if any(isinstance(b, dict) and not isinstance(b.get("type", ""), str) for b in blocks):
        raise ValueError('the "type" of a content block is not a string')
    if role == "assistant":
        yield AIMessage(content, **kept, **_calls(fields, content))
        return
    if role == "tool":
        kept.setdefault("tool_call_id", "")
    elif results := _blocks(content, "tool_result"):
        for block in results:
            yield ToolMessage(block.get("content") or "", tool_call_id=block["tool_use_id"])
        content = [block for block in content if not _blocks([block], "tool_result")]
        if not content:
            return
    yield from convert_to_messages([{"role": role, "content": content, **kept}])


def _role(fields: dict[str, Any]) -> str:
    name = fields.get("role") or fields.get("type")
    if not isinstance(name, str):
        raise ValueError('it has no "role"')
    role = _ROLES.get(name.strip().lower().removesuffix("chunk").removesuffix("message"))
    if role is None:
        raise ValueError(f"its role is {name[:30]!r}, not system, user, assistant or tool")
    return role


def _blocks(content: Any, *kinds: str) -> list[dict[str, Any]]:
    blocks = content if isinstance(content, list) else ()
    return [block for block in blocks if isinstance(block, dict) and block.get("type") in kinds]


def _calls(fields: dict[str, Any], content: Any) -> dict[str, Any]:
    """The `tool_calls` and `invalid_tool_calls` of a message. Models do write broken JSON."""
    saved = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    saved = saved or _blocks(content, "tool_use") or [*filter(None, [fields.get("function_call")])]
    calls: dict[str, Any] = {"tool_calls": [], "invalid_tool_calls": []}
    for call in saved:
        if not isinstance(call, dict):
            raise ValueError("a tool call is not an object")
        function = call.get("function") or call.get("custom") or call
        args = _parsed(function.get("args") or function.get("arguments") or function.get("input"))
        named = {"name": function.get("name"), "id": call.get("call_id") or call.get("id")}
        if isinstance(args, dict) and not isinstance(named["name"], str):
            raise ValueError('a tool call has no "name"')
        if isinstance(args, dict):
            calls["tool_calls"].append({**named, "args": args})
        else:
            calls["invalid_tool_calls"].append({**named, "args": as_text(args)})
    return calls


def _parsed(args: Any) -> Any:
    try:
        return json.loads(args, strict=False) if args and isinstance(args, str) else args or {}
    except ValueError, RecursionError:
        return args
