"""Turn the parts of a message, from Gemini, Bedrock, Vercel or OpenTelemetry, into blocks.

Calls become `tool_call` blocks and results `tool_result` blocks, which `dialects` takes out.
LangChain's own translators cannot do it: they read what its clients return, and leave a
request's calls and results as they are.
"""

from typing import Any

from pydantic.alias_generators import to_snake

from langchain_context_budget.messages.text import as_text
from langchain_context_budget.reporting.readers.saved import described, first_of

type Block = dict[str, Any]

_BEDROCK = frozenset(("text", "json", "image", "document", "video", "searchResult", "toolResult"))


def is_block(item: Any) -> bool:
    """Whether an item of a tool's result is a block of content, and not a row of data."""
    if not isinstance(item, dict):
        return isinstance(item, str)
    return isinstance(item.get("type"), str) or _given(item).keys() <= _BEDROCK


def blocks_in_content(content: list[Any]) -> list[Any]:
    """A `content` list with Bedrock's blocks, which have no `type`, given one."""
    return [block for item in content for block in _content_blocks(item)]


def blocks_in_parts(parts: Any) -> list[Block]:
    """A `parts` list as blocks. OpenTelemetry's parts have a `type`, and Gemini's have none."""
    listed = parts if isinstance(parts, list) else [parts]
    objects = ({"text": part} if isinstance(part, str) else part for part in listed)
    return [b for part in objects for b in (_otel(part) if "type" in part else _gemini(part))]


def text_block(text: Any) -> Block:
    """A text block. Anything but a string is written as JSON."""
    return {"type": "text", "text": "" if text is None else as_text(text)}


def _content_blocks(block: Any) -> list[Any]:
    if isinstance(block, dict) and "type" not in block:
        return _bedrock(_given(block))
    match block:
        case {"type": "input_text" | "output_text", "text": text}:
            return [text_block(text)]
        case {"type": kind} if not isinstance(kind, str):
            raise ValueError('the "type" of a content block is not a string')
        case {"type": "tool-call"}:
            return [_call(block["toolCallId"], block["toolName"], first_of(block, "input", "args"))]
        case {"type": "tool-result"}:
            return [_vercel_result(block)]
    return [block]


def _vercel_result(block: Block) -> Block:
    output, failed = block.get("output", block.get("result")), bool(block.get("isError"))
    match output:
        case {"type": str(kind), "value": value}:
            output, failed = value, kind.startswith("error")
    return _result(block["toolCallId"], block.get("toolName"), output, failed=failed)


def _bedrock(block: Block) -> list[Any]:
    match block:
        case {"toolUse": call}:
            return [_call(call.get("toolUseId"), call["name"], call.get("input"))]
        case {"toolResult": result}:
            failed = result.get("status") == "error"
            return [_result(result.get("toolUseId"), None, result.get("content"), failed=failed)]
        case {"reasoningContent": reasoning}:
            return [_reasoning(reasoning.get("reasoningText", {}).get("text", ""))]
        case {"citationsContent": {"content": list(cited)}}:
            return blocks_in_content(cited)
        case {"guardContent": {"text": {"text": text}}}:
            return [text_block(text)]
        case {"text": text} | {"json": text}:
            return [text_block(text)]
        case {"cachePoint": _}:
            return []
    return [block]


def _gemini(saved: dict[str, Any]) -> list[Block]:
    part = _fields(saved)
    match part:
        case {"function_call": call}:
            return [_call(call.get("id"), call["name"], call.get("args"))]
        case {"function_response": result}:
            response = result.get("response")
            if isinstance(response, dict) and response.keys() in ({"output"}, {"result"}):
                [response] = response.values()
            content = [text_block(response), *blocks_in_parts(result.get("parts") or [])]
            failed = isinstance(response, dict) and bool(response.get("error"))
            return [_result(result.get("id"), result.get("name"), content, failed=failed)]
        case {"text": text}:
            return [_reasoning(text) if part.get("thought") else text_block(text)]
        case {"inline_data": file} | {"file_data": file}:
            return [{"type": "media", **_fields(file)}]
        case {"executable_code": work} | {"code_execution_result": work}:
            return [text_block(first_of(work, "code", "output") or work)]
        case {"tool_call": work} | {"tool_response": work}:
            return [text_block(work)]
    if part.keys() <= {"thought", "thought_signature"}:
        return []
    raise ValueError(f"a part of it is {described(saved)}, which is no known kind of part")


def _otel(part: dict[str, Any]) -> list[Any]:
    match part:
        case {"type": "text"}:
            return [text_block(first_of(part, "content", "text") or "")]
        case {"type": "reasoning" | "thinking"}:
            return [_reasoning(first_of(part, "content", "text") or "")]
        case {"type": "tool_call"}:
            return [_call(part.get("id"), part["name"], part.get("arguments"))]
        case {"type": "tool_call_response"}:
            # Pydantic AI, and the convention's early examples, say "result".
            response = part["response"] if "response" in part else part.get("result", "")
            return [_result(part.get("id"), part.get("name"), as_text(response))]
        case {"type": "blob" | "uri" | "file"}:
            names = {"content": "base64", "uri": "url", "file_id": "file_id"}
            source = {name: part[key] for key, name in names.items() if key in part}
            kind = part.get("modality")
            kind = kind if kind in ("image", "audio", "video") else "file"
            return [{"type": kind, "mime_type": part.get("mime_type"), **source}]
    return _content_blocks(part)


def _fields(saved: dict[str, Any]) -> dict[str, Any]:
    """Gemini's REST API writes camel case, and its Python client snake case."""
    return {to_snake(key): value for key, value in _given(saved).items()}


def _given(saved: dict[str, Any]) -> dict[str, Any]:
    """Clients and data frames write a null for each kind that a part is not."""
    return {key: value for key, value in saved.items() if value is not None}


def _reasoning(text: Any) -> Block:
    return {"type": "reasoning", "reasoning": as_text(text)}


def _call(call_id: Any, name: Any, args: Any) -> Block:
    return {"type": "tool_call", "id": call_id, "name": name, "args": args}


def _result(call_id: Any, name: Any, content: Any, *, failed: bool = False) -> Block:
    return {
        "type": "tool_result",
        "tool_use_id": call_id,
        "name": name,
        "content": content,
        "is_error": failed,
    }
