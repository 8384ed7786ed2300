"""Read the tool results in a message, whether it is a tool's own or in Anthropic's format."""

from langchain_core.messages import BaseMessage, ToolMessage

from langchain_context_budget.messages.blocks import Path, blocks_of, wrapped_results


def results_in(message: BaseMessage) -> list[ToolMessage]:
    """A tool's message, or one for each result that Anthropic's format puts in a user's."""
    if isinstance(message, ToolMessage):
        return [message]
    return [
        ToolMessage(
            block.get("content") or "",
            tool_call_id=str(block.get("tool_use_id")),
            status="error" if block.get("is_error") else "success",
        )
        for block in blocks_of(message)
        if block.get("type") == "tool_result"
    ]


def place_of(result: ToolMessage, message: BaseMessage) -> tuple[Path, int]:
    """The path to one of a message's results, and the length of the text or list that is there.

    It leads inside a block that wraps the result, since that block decides what item is sent.
    """
    blocks = [*blocks_of(message)]
    for path, content in wrapped_results(message.content, ["content"]):
        if result is message or blocks[int(path[1])].get("tool_use_id") == result.tool_call_id:
            return path, len(content)
    return ["content"], len(result.content)
