"""What each provider's content blocks mean. A new block type is a new name in one of these sets."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage

type MediaKind = Literal["image", "audio", "video", "pdf", "text"]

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

REASONING = (
    "thinking",
    "redacted_thinking",
    "reasoning",
    "reasoning_content",
    "function_call_signature",
)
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
    for block in () if isinstance(message.content, str) else message.content:
        fields = block if isinstance(block, dict) else {}
        yield fields.get("value", {}) if fields.get("type") == "non_standard" else fields


def compaction_blocks(message: BaseMessage) -> list[dict[str, Any]]:
    """The blocks in which a provider has summarized the conversation for itself."""
    blocks = blocks_of(message) if isinstance(message, AIMessage) else ()
    return [block for block in blocks if block.get("type") == "compaction"]


def is_server_work(kind: str) -> bool:
    """Whether a block of this type shows that the provider ran a tool, or compacted, by itself."""
    if kind.endswith("_call") and kind not in (*CALLS, "computer_call"):
        return True
    return any(mark in kind for mark in _SERVER_WORK)


def is_signed_thinking(block: Mapping[str, Any]) -> bool:
    """Whether a block is Claude's thinking, in Anthropic's, Bedrock's or LangChain's form."""
    kind = block.get("type")
    if kind == "reasoning":
        return "signature" in (block.get("extras") or {})
    return kind in ("redacted_thinking", "reasoning_content") or (
        kind == "thinking" and "signature" in block
    )
