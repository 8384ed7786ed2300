"""Turn messages, as each provider and library saves them, into LangChain's own."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages

from langchain_context_budget.messages.history import MARKS
from langchain_context_budget.messages.text import as_text, to_json
from langchain_context_budget.reporting.readers import sharegpt
from langchain_context_budget.reporting.readers.content_parts import (
    blocks_in_content,
    blocks_in_parts,
    is_block,
    text_block,
)
from langchain_context_budget.reporting.readers.saved import (
    Saved,
    described,
    first_of,
    parsed,
    reading,
)

_ROLES = frozendict(
    {
        **dict.fromkeys(("user", "human"), "user"),
        **dict.fromkeys(("assistant", "ai", "model"), "assistant"),
        **dict.fromkeys(("tool", "function"), "tool"),
        **{role: role for role in ("system", "developer")},
    }
)
_MESSAGE_KEYS = ("role", "type", "content", "message", "choices", "candidates", "parts", "from")
_CONTENT_KEYS = ("content", "parts", "tool_calls", "function_call")
_FIELDS = ("name", "artifact", "additional_kwargs")

# The Responses API keeps these beside its messages, where LangChain keeps them inside.
_CLIENT_CALLS = (
    *("function_call", "custom_tool_call", "computer_call", "tool_search_call"),
    *("local_shell_call", "shell_call", "apply_patch_call"),
)
_OUTPUT_ITEMS = (
    *("function_call", "reasoning", "web_search_call", "file_search_call", "image_generation_call"),
    *("code_interpreter_call", "mcp_call", "mcp_list_tools", "mcp_approval_request", "compaction"),
    *("tool_search_call", "tool_search_output"),
)


def looks_like_message(value: Any) -> bool:
    """Whether a JSON value is meant as one message, be it a sound one or not."""
    if isinstance(value, list | tuple):
        return len(value) == 2 and isinstance(value[0], str)
    return isinstance(value, dict) and not value.keys().isdisjoint(_MESSAGE_KEYS)


def has_role(value: Any) -> bool:
    """Whether a value is a message with a known speaker."""
    try:
        return isinstance(value, BaseMessage) or any(map(_role, _unwrapped(value)))
    except ValueError, TypeError:
        return False


def messages_of(saved: Iterable[Saved]) -> list[BaseMessage]:
    """Saved messages as LangChain's, with the Responses items of each reply gathered into one."""
    messages: list[BaseMessage] = []
    for place, value in saved:
        with reading(place):
            messages += messages_in(value)
    return [*joined(messages)]


def messages_in(saved: Any) -> list[BaseMessage]:
    """What one saved message holds. A user's may hold several tool results."""
    if isinstance(saved, BaseMessage):
        return [saved]
    return [message for fields in _unwrapped(saved) for message in _messages(fields)]


def joined(messages: Iterable[BaseMessage]) -> Iterator[BaseMessage]:
    """The messages, with the Responses items of each reply gathered into one."""
    for _, group in groupby(messages, attrgetter("type")):
        run = [*group]
        replies = [message for message in run if isinstance(message, AIMessage)]
        if len(replies) > 1 and any(_blocks(m.content, *_OUTPUT_ITEMS) for m in replies):
            yield merged(replies)
        else:
            yield from run


def merged(replies: Sequence[AIMessage]) -> AIMessage:
    """One reply, from its pieces."""
    return AIMessage(
        [block for reply in replies for block in as_blocks(reply.content)],
        tool_calls=[call for reply in replies for call in reply.tool_calls],
        invalid_tool_calls=[call for reply in replies for call in reply.invalid_tool_calls],
    )


def as_blocks(content: str | list[Any]) -> list[Any]:
    """A message's content as a list of blocks."""
    return content if isinstance(content, list) else [text_block(content)] if content else []


def _unwrapped(saved: Any) -> list[dict[str, Any]]:
    """The fields of the message in a value. A whole response of OpenAI's holds several."""
    match saved:
        case [str(role), content]:
            return [{"role": role, "content": content}]
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(fields)}:
            return [{**fields, "type": name}]
        case {"type": kind, "data": dict(fields)}:
            return [{**fields, "type": kind}]
        case (
            {"choices": [{"message": dict(fields)}, *_]}
            | {"message": dict(fields)}
            | {"output": {"message": dict(fields)}}
        ):
            return _unwrapped(fields)
        case {"candidates": [{"content": dict(fields)}, *_]}:
            return [{"role": "model", "parts": [], **fields}]
        case {"content": {"parts": _, "role": _} as fields} if "role" not in saved:
            return [fields]
        case {"object": "response", "output": list(items)}:
            return [fields for item in items for fields in _unwrapped(item)]
        case dict() if sharegpt.is_turn(saved):
            return [sharegpt.turn_fields(saved)]
        case {"type": str(kind)} if item := _response_item(kind, saved):
            return [item]
        case {"parts": _} if not saved.get("role"):
            return [{**saved, "role": "user"}]  # Gemini's default.
        case dict():
            return [saved]
    raise ValueError(f"it is {described(saved)}, not an object with a role")


def _response_item(kind: str, item: dict[str, Any]) -> dict[str, Any] | None:
    """An item of the Responses API that is no message, as the fields of one."""
    ours = item.get("execution") != "server"
    if ours and kind in _CLIENT_CALLS:
        args = item.get("arguments")
        if kind == "custom_tool_call":
            args = {"__arg1": item.get("input")}  # As LangChain names it.
        elif args is None:
            args = {key: item[key] for key in ("action", "actions", "operation") if key in item}
        name = item.get("name") if kind == "function_call" else item.get("name") or kind[:-5]
        call = {
            "call_id": first_of(item, "call_id", "id"),
            "name": name,
            "arguments": as_text(args),
        }
        return {"role": "assistant", "content": [{"type": "function_call", **call}]}
    if ours and kind.endswith(("_call_output", "tool_search_output")):
        output = item.get("output", item.get("tools"))
        if kind == "computer_call_output":
            output = [output]
        elif kind in ("shell_call_output", "tool_search_output"):
            output = to_json(output)
        return {"role": "tool", "tool_call_id": first_of(item, "call_id", "id"), "content": output}
    return {"role": "assistant", "content": [item]} if kind in _OUTPUT_ITEMS else None


def _messages(fields: dict[str, Any]) -> Iterator[BaseMessage]:
    role = _role(fields)
    content = _content(fields, role)
    kept = {name: fields[name] for name in _FIELDS if fields.get(name) is not None}
    kept["id"] = None if fields.get("id") is None else str(fields["id"])
    kept["response_metadata"] = _metadata(fields.get("response_metadata") or {}, kept["id"])
    if role == "assistant":
        calls = _calls(fields, content)
        if not fields.get("tool_calls"):
            content = _without(content, "tool_call")
        yield AIMessage(content, **kept, **calls)
        return
    if results := _blocks(content, "tool_result"):
        for block in results:
            answer = {"role": "tool", "name": block.get("name"), "content": block.get("content")}
            answer["tool_call_id"] = block["tool_use_id"]
            yield from _messages({**answer, "status": "error" if block.get("is_error") else None})
        if not (content := _without(content, "tool_result")):
            return
    if role == "tool":
        kept["tool_call_id"] = _answered_id(fields)
        kept["status"] = "error" if fields.get("status") == "error" else "success"
    yield from convert_to_messages([{"role": role, "content": content, **kept}])


def _role(fields: dict[str, Any]) -> str:
    name = fields.get("role") or fields.get("type")
    if not isinstance(name, str):
        raise ValueError(f'it has no "role": it is {described(fields)}')
    role = _ROLES.get(name.strip().lower().removesuffix("chunk").removesuffix("message"))
    if role is None:
        raise ValueError(f"its role is {name[:30]!r}, not system, user, assistant or tool")
    return role


def _content(fields: dict[str, Any], role: str) -> str | list[Any]:
    content = fields.get("content")
    if content is None and fields.get("parts") is not None:
        return blocks_in_parts(fields["parts"])
    is_empty_reply = fields == {"role": "model"}  # Gemini leaves out an empty list.
    if fields.keys().isdisjoint(_CONTENT_KEYS) and not is_empty_reply:
        raise ValueError(f'it has no "content": it is {described(fields)}')
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    if role == "tool" and not all(map(is_block, content)):
        return to_json(content)
    return blocks_in_content(content)


def _metadata(saved: dict[str, Any], message_id: str | None) -> dict[str, Any]:
    """A message's `response_metadata`, with only those marks of ours that can hold in a file.

    They are a pin, and the role of one of our own messages, which its id bears out. The others
    point into the storage of the program that wrote them.
    """
    if MARKS not in saved:
        return saved
    if not isinstance(marks := saved[MARKS], dict):
        raise ValueError(f"its response_metadata.{MARKS} is not as this package wrote it")
    trusted: dict[str, Any] = {"pinned": True} if marks.get("pinned") is True else {}
    role = marks.get("role")
    if role in ("digest", "recall", "bridge") and (message_id or "").startswith(f"{role}-"):
        trusted["role"] = role
    return {**saved, MARKS: trusted}


def _answered_id(fields: dict[str, Any]) -> Any:
    """The id of the call that a result answers. SWE-agent has a list, and Langfuse nests it."""
    listed = fields.get("tool_call_ids") or [None]
    nested = fields.get("additional_kwargs") or {}
    return fields.get("tool_call_id") or listed[0] or nested.get("tool_call_id") or ""


def _blocks(content: Any, *kinds: str) -> list[dict[str, Any]]:
    blocks = content if isinstance(content, list) else ()
    return [block for block in blocks if isinstance(block, dict) and block.get("type") in kinds]


def _without(content: str | list[Any], kind: str) -> str | list[Any]:
    if not _blocks(content, kind):
        return content
    return [block for block in content if not _blocks([block], kind)] or ""


def _calls(fields: dict[str, Any], content: Any) -> dict[str, Any]:
    """The `tool_calls` and `invalid_tool_calls` of a message. Models do write broken JSON."""
    raw = fields.get("additional_kwargs") or {}
    saved = (
        [*(parsed(fields.get("tool_calls")) or ()), *(fields.get("invalid_tool_calls") or ())]
        or _blocks(content, "tool_use", "tool_call", "function_call")
        or raw.get("tool_calls")
        or [*filter(None, [fields.get("function_call") or raw.get("function_call")])]
    )
    calls: dict[str, Any] = {"tool_calls": [], "invalid_tool_calls": []}
    for call in saved:
        if not isinstance(call, dict):
            raise ValueError("a tool call is not an object")
        function = call.get("function") or call.get("custom") or call
        args = parsed(first_of(function, "args", "arguments", "input")) or {}
        if call.get("custom"):
            args = {"__arg1": function.get("input")}
        name = first_of(function, "name", "toolName")
        named = {"name": name, "id": first_of(call, "call_id", "id", "toolCallId")}
        if isinstance(args, dict) and not isinstance(name, str):
            raise ValueError('a tool call has no "name"')
        if isinstance(args, dict):
            calls["tool_calls"].append({**named, "args": args})
        else:
            calls["invalid_tool_calls"].append({**named, "args": as_text(args)})
    return calls
