"""Read a conversation of ChatGPT's data export, which is a tree of every edit and retry."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage

from langchain_context_budget.messages.text import content_text, one_line
from langchain_context_budget.reporting.readers.content_parts import Block, text_block
from langchain_context_budget.reporting.readers.dialects import messages_in
from langchain_context_budget.reporting.readers.saved import Saved, Transcript, parsed, reading

_CONTEXT = ("user_editable_context", "model_editable_context")
_THINKER = "a8km123"
"""The tool under whose name the first reasoning models' thoughts were saved."""

_TEXT_FIELDS = (
    *("user_profile", "user_instructions", "model_set_context"),
    *("title", "url", "text", "result", "content"),
)


def is_conversation(value: dict[str, Any]) -> bool:
    """Whether an object is a conversation of the export."""
    return isinstance(value.get("mapping"), dict) and "messages" not in value


def read(saved: Saved) -> Iterator[Transcript]:
    """The branch that was on screen, with the custom instructions as system messages."""
    place, conversation = saved
    messages: list[BaseMessage] = []
    thoughts: list[Block] = []
    for name, node in _branch(conversation):
        with reading(f"{place}, node {one_line(name, 40)!r}"):
            if not (message := node.get("message")):
                continue
            content = message["content"]
            if content.get("content_type") == "thoughts":
                thoughts += (
                    {"type": "reasoning", "reasoning": content_text(thought)}
                    for thought in content["thoughts"]
                )
            elif message["author"].get("name") == _THINKER:
                thoughts.append({"type": "reasoning", "reasoning": content_text(_blocks(content))})
            elif content.get("content_type") != "reasoning_recap":
                _add(messages, name, message, thoughts)
    # Memory and custom instructions are saved again on later turns.
    first = {m.text: m for m in reversed(messages) if m.type == "system"}
    once = [m for m in messages if m.type != "system" or m is first[m.text]]
    yield Transcript(str(conversation.get("title") or ""), once)


def _branch(conversation: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The nodes from the root to `current_node`, or if that is not given to the newest leaf."""
    nodes = conversation["mapping"]
    name = conversation.get("current_node")
    if not name:
        parents = {node.get("parent") for node in nodes.values()}
        leaves = [key for key in reversed(nodes) if key not in parents]
        name = max(leaves, key=lambda key: _time(nodes[key]), default=next(iter(nodes), None))
    path: dict[str, dict[str, Any]] = {}
    while name:
        if name not in nodes:
            raise ValueError(f'its "mapping" lacks the node {one_line(str(name), 40)!r}')
        if name in path:
            raise ValueError(f"its node {one_line(name, 40)!r} is its own ancestor")
        path[name] = nodes[name]
        name = nodes[name].get("parent")
    return [*reversed(path.items())]


def _time(node: dict[str, Any]) -> float:
    return float((node.get("message") or {}).get("create_time") or 0)


def _add(
    messages: list[BaseMessage], name: str, message: dict[str, Any], thoughts: list[Block]
) -> None:
    """Add what a node says. A reply takes the `thoughts` that came before it."""
    author, blocks = message["author"], _blocks(message["content"])
    [said] = messages_in({"role": author["role"], "content": blocks, "id": name})
    hidden = (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
    recipient = message.get("recipient") or "all"
    if said.type == "tool":
        _add_result(messages, name, author.get("name") or "tool", blocks)
    elif message["content"].get("content_type") in _CONTEXT or (hidden and said.type == "human"):
        messages += [SystemMessage(blocks, id=name)] if blocks else []
    elif said.type == "ai" and recipient != "all":
        args = parsed(said.text)
        args = args if isinstance(args, dict) else {"input": said.text}
        call = {"name": recipient, "args": args, "id": name}
        messages.append(AIMessage([*thoughts] or "", tool_calls=[call], id=name))
        thoughts.clear()
    elif blocks:
        messages.append(AIMessage([*thoughts, *blocks], id=name) if said.type == "ai" else said)
        thoughts.clear()


def _add_result(messages: list[BaseMessage], name: str, tool: str, blocks: list[Any]) -> None:
    """Add what a tool said. It may answer in several nodes, or speak with no call recorded."""
    match messages[-1:]:
        case [AIMessage(tool_calls=[call])]:
            messages.append(
                ToolMessage(blocks or "", tool_call_id=call["id"], name=call["name"], id=name)
            )
        case [ToolMessage(content=list(earlier))]:
            earlier += blocks
        case [ToolMessage() as empty]:
            empty.content = blocks or ""
        case _ if blocks:
            messages.append(AIMessage("", tool_calls=[{"name": tool, "args": {}, "id": name}]))
            _add_result(messages, name, tool, blocks)


def _blocks(content: dict[str, Any]) -> list[Any]:
    """The blocks of a node's content, or of one of its parts."""
    kind = str(content.get("content_type"))
    if kind == "image_asset_pointer":
        return [{"type": "image", "file_id": content.get("asset_pointer")}]
    if kind.endswith("asset_pointer"):
        return []  # Speech, which the part beside it transcribes.
    if "parts" in content:
        parts = ({"text": p} if isinstance(p, str) else p for p in content["parts"] or () if p)
        return [block for part in parts for block in _blocks(part)]
    if content.keys().isdisjoint(_TEXT_FIELDS):
        return [text_block(content)]
    text = "\n".join(content_text(content[key]) for key in _TEXT_FIELDS if content.get(key))
    return [text_block(text)] if text else []
