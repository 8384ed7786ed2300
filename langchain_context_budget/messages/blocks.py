"""What each provider's content blocks mean. A new block type is a new name in one of these sets."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage

type MediaKind = Literal["image", "audio", "video", "pdf", "text"]
type Path = list[str | int]
"""The keys and indexes that lead from a message's fields to a value in it."""

TEXTS = ("text", "input_text", "output_text")
DOCUMENTS = ("document", "search_result", "text-plain")
CALLS = (
    "tool_use",
    "tool_call",
    "tool_call_chunk",
    "invalid_tool_call",
    "function_call",
    "custom_tool_call",
)
"""Calls of the client's own tools, which the message's `tool_calls` repeats."""

RESULTS = frozendict(tool_result="content", custom_tool_call_output="output")
"""Blocks that wrap a tool's result, and the field that holds it."""

NOT_TEXT = ("tool_reference", "computer_call_output")
"""Blocks of a result that the provider acts on, and that no text can stand for."""

REASONING = (
    "thinking",
    "redacted_thinking",
    "reasoning",
    "reasoning_content",
    "function_call_signature",
)
REPLAYED = ("reasoning_details", "thinking_blocks")
"""The `additional_kwargs` in which OpenRouter's and LiteLLM's clients keep signed reasoning."""

MEDIA: frozendict[str, MediaKind] = frozendict(
    {
        **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
        **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
        **dict.fromkeys(("video", "video_url"), "video"),
        **dict.fromkeys(("file", "input_file", "document", "document_url", "media"), "pdf"),
        **dict.fromkeys(("inline_data", "inlineData", "file_data", "fileData"), "pdf"),
        "image_generation_call": "image",
        "text-plain": "text",
    }
)
"""The kind of file that a block holds, unless its MIME type says otherwise."""

_CLIENT = (*CALLS, "computer_call")
_SERVER_CALLS = (
    "server_tool_use",
    "mcp_tool_use",
    "mcp_approval_request",
    "server_tool_call",
    "server_tool_call_chunk",
)
_SERVER_WORK = (
    "server_tool",
    "mcp_",
    "_tool_result",
    "executable_code",
    "code_execution",
    "compaction",
)


def blocks_of(message: BaseMessage) -> Iterator[dict[str, Any]]:
    """A message's content blocks, with LangChain's `non_standard` wrapper taken off."""
    return map(unwrapped, () if isinstance(message.content, str) else message.content)


def placed_blocks(content: Any, path: Path) -> Iterator[tuple[Path, int, dict[str, Any]]]:
    """Each block, those within a tool's result too, after the path to its list and its index."""
    for at, block in enumerate(content if isinstance(content, list) else ()):
        if not isinstance(block, dict):
            continue
        yield path, at, block
        for inside, result in wrapped_results([block], []):
            yield from placed_blocks(result, [*path, at, *inside[1:]])


def wrapped_results(content: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The tool results that blocks of this content wrap, each after the path to it."""
    for at, block in enumerate(content if isinstance(content, list) else ()):
        inner = unwrapped(block)
        if (field := RESULTS.get(str(inner.get("type")))) and inner.get(field):
            yield [*path, at, *([] if inner is block else ["value"]), field], inner[field]


def unwrapped(block: object) -> dict[str, Any]:
    """A block's fields, without LangChain's `non_standard` wrapper. A bare string has none."""
    fields = block if isinstance(block, dict) else {}
    inner = fields.get("value") if fields.get("type") == "non_standard" else fields
    return inner if isinstance(inner, dict) else {}


def compaction_blocks(message: BaseMessage) -> list[dict[str, Any]]:
    """The blocks in which a provider has summarized the conversation for itself."""
    blocks = blocks_of(message) if isinstance(message, AIMessage) else ()
    return [block for block in blocks if block.get("type") == "compaction"]


def is_server_work(kind: str) -> bool:
    """Whether a block of this type shows that the provider ran a tool, or compacted, by itself."""
    if kind.endswith("_call") and kind not in _CLIENT:
        return True
    return any(mark in kind for mark in _SERVER_WORK)


def open_server_calls(message: BaseMessage) -> set[str]:
    """The ids of the server tool calls in a message that have no result in it.

    The result may come in a later message, or never.
    """
    blocks = [*blocks_of(message)]
    return _ids(map(_server_call_id, blocks)) - _ids(map(_answered_id, blocks))


def server_results(message: BaseMessage) -> set[str]:
    """The ids of the server tool calls that a message continues, but does not itself hold.

    It continues one by holding its result, or a call that the server tool's code made.
    """
    blocks = [*blocks_of(message)]
    continued = _ids(map(_answered_id, blocks)) | _ids(map(_caller_id, blocks))
    return continued - _ids(map(_server_call_id, blocks))


def can_lead(message: BaseMessage) -> bool:
    """Whether a system message may be moved to the front, where providers take only text."""
    return all(block.get("type", "text") in TEXTS for block in blocks_of(message))


def _ids(found: Iterable[object]) -> set[str]:
    return {id for id in found if id and isinstance(id, str)}


def _field(block: Mapping[str, Any], name: str) -> Any:
    """A field of a provider's block, which LangChain's standard form may keep under `extras`."""
    extras = block.get("extras")
    return block.get(name) or (extras.get(name) if isinstance(extras, Mapping) else None)


def _server_call_id(block: Mapping[str, Any]) -> object:
    kind = str(block.get("type"))
    # OpenAI pairs by `call_id`. In its tool search, `id` names the item and pairs with nothing.
    if kind in _SERVER_CALLS and not _field(block, "execution"):
        return block.get("id")
    if kind == "program" or (kind.endswith("_call") and is_server_work(kind)):
        return _field(block, "call_id")
    return None


def _answered_id(block: Mapping[str, Any]) -> object:
    kind = str(block.get("type"))
    if kind.endswith("_tool_result") and not _field(block, "execution"):
        return block.get("tool_use_id") or block.get("tool_call_id")
    if kind.endswith(("_output", "_tool_result")) and kind.removesuffix("_output") not in _CLIENT:
        return _field(block, "call_id")
    return _field(block, "approval_request_id")


def _caller_id(block: Mapping[str, Any]) -> object:
    caller = _field(block, "caller")
    return caller.get("tool_id") or caller.get("caller_id") if isinstance(caller, Mapping) else None


def is_signed_thinking(block: Mapping[str, Any]) -> bool:
    """Whether a block is Claude's thinking, in Anthropic's, Bedrock's or LangChain's form."""
    kind = block.get("type")
    if kind == "reasoning":
        return not {"signature", "redacted_content"}.isdisjoint(block.get("extras") or ())
    return kind in ("redacted_thinking", "reasoning_content") or (
        kind == "thinking" and "signature" in block
    )
