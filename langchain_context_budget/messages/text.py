"""Messages as plain text, and text cut to a size."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.attachments import attachment_in, content_of, is_media
from langchain_context_budget.messages.blocks import CALLS, REASONING, RESULTS, TEXTS, blocks_of
from langchain_context_budget.messages.blocks import Path as Path
from langchain_context_budget.messages.cuts import cut_after, last_cut, sentence_ends

type Count = Callable[[str], int]

_MOST_MISSES = 40
_READABLE = frozendict(
    text=("text", "data", "content"),
    non_standard=("value",),
    custom_tool_call_output=("output",),
    **dict.fromkeys(REASONING, ()),
)
"""The fields that hold a block's text, where they are not `text` and `content`."""

_JSON = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True)
_WORD = re.compile(r"\S{1,2000}")


def text_of(message: BaseMessage) -> str:
    """All that a message says, its tool calls included and its private reasoning left out."""
    calls = [call_text(call) for call in calls_of(message)]
    if not calls and isinstance(legacy := message.additional_kwargs.get("function_call"), dict):
        calls = [call_text({"name": legacy.get("name"), "args": legacy.get("arguments")})]
    return "\n".join(filter(None, [content_text(content_of(message)), *calls]))


def calls_of(message: BaseMessage) -> list[Mapping[str, Any]]:
    """A message's tool calls, the malformed ones too."""
    fields = vars(message)
    calls = [*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())]
    if calls or isinstance(message.content, str):
        return calls
    # A history in Anthropic's own format has its calls only as blocks.
    uses = (block for block in blocks_of(message) if block.get("type") == "tool_use")
    return [
        {"id": use.get("id"), "name": use.get("name"), "args": use.get("input")} for use in uses
    ]


def content_text(content: Any) -> str:
    """The text of a message's content, or of one block of it. Media give their names."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(filter(None, map(content_text, content)))
    kind = str(content.get("type") or "") if isinstance(content, dict) else ""
    if kind in CALLS or kind in REASONING:
        return ""
    if kind == "text-plain" and isinstance(text := content.get("text"), str):
        return text
    if (attachment := attachment_in(content)) and attachment.kind != "text":
        return f"[{attachment.label}]"
    if kind == "non_standard" and "value" in content:
        return content_text(content["value"])
    if kind == "computer_call_output":
        return "[image]"
    if kind in RESULTS and (result := content.get(RESULTS[kind])):
        return content_text(result)
    text = "\n".join(text for _, text in strings_in(content, []))
    return text if text or kind in TEXTS else to_json(content)


def call_text(call: Mapping[str, Any]) -> str:
    """A tool call, with its strings as they are and not JSON-escaped."""
    args = call.get("args")
    if isinstance(args, dict):
        args = ", ".join(f"{name}={as_text(value)}" for name, value in args.items())
    return f"{call.get('name')}({args or ''})"


def short_call_text(call: Mapping[str, Any], length: int) -> str:
    """A tool call on one line of about `length` characters.

    An argument is whole, or is `…`. Only the first may be cut, to its first line: in a command,
    that line says what is done with the rest.
    """
    args, shown = call.get("args"), list[str]()
    if not isinstance(args, dict):
        return f"{call.get('name')}({'…' if args else ''})"
    for name, value in args.items():
        if len(name) >= length:
            shown.append("…")
            break
        text = as_text(value)
        if not shown and 0 < (end := text.find("\n", 0, length)) < len(text) - 1:
            text = f"{text[:end]} …"
        fits = len(name) + len(text) < length and text.isprintable()
        shown.append(f"{name}={text if fits else '…'}")
        length -= len(shown[-1]) + 2
    return f"{call.get('name')}({', '.join(shown)})"


def strings_in(content: Any, path: Path) -> Iterator[tuple[Path, str]]:
    """The readable strings in content of any dialect, each with the path that leads to it."""
    if isinstance(content, str):
        yield path, content
    elif isinstance(content, list):
        for at, block in enumerate(content):
            yield from strings_in(block, [*path, at])
    elif isinstance(content, dict) and not is_media(content):
        for name in _READABLE.get(str(content.get("type")), ("text", "content")):
            yield from strings_in(content.get(name), [*path, name])
        if isinstance(content.get("source"), dict):
            yield from strings_in(content["source"], [*path, "source"])


def to_json(value: Any) -> str:
    """Any value as JSON."""
    return _JSON.encode(value)


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)


def one_line(text: str, length: int) -> str:
    """The start of a text on one line of at most `length` characters, with no value cut short."""
    line = " ".join(word[0] for word in islice(_WORD.finditer(text), length))
    if len(line) <= length:
        return line
    return line[: last_cut(line, length - 1)].rstrip() + "…"


def head(text: str, tokens: int, count: Count) -> str:
    """A prefix that costs at most `tokens`, and nearly that. The rest is never counted."""
    text = text[: max(tokens, 0) * 6]
    while text and (cost := count(text)) > tokens:
        text = text[: int(len(text) * tokens / cost * 0.98)]
    return text


def whole_sentences(text: str, tokens: int, count: Count) -> str:
    """The start of a text, within `tokens`, to the end of a sentence or failing that of a word."""
    if len(text) <= tokens * 12 and count(text) <= tokens:
        return text
    length = len(head(text, tokens - 1, count))
    if ends := [end for end in sentence_ends(text[: length + 2]) if end <= length]:
        return text[: ends[-1]].rstrip()
    return f"{start}…" if (start := text[: last_cut(text, length)].rstrip()) else ""


def both_ends(text: str, tokens: int, count: Count) -> str:
    """A text within about `tokens`, less its middle if need be. A request may be at either end."""
    if whole_sentences(text, tokens, count) == text:
        return text
    start = whole_sentences(text, tokens * 2 // 3, count)
    end = text[cut_after(text, len(text) - len(head(text, tokens // 3, count))) :]
    return f"{start} […] {end}".strip()


def quoter(*tags: str) -> Callable[[str], str]:
    """A function that makes text safe to put between these tags, whatever it imitates."""
    pattern = re.compile(rf"<(?=\s{{0,8}}/?\s{{0,8}}(?:{'|'.join(tags)})\b)", re.IGNORECASE)
    # Lone surrogates cannot be encoded, so they would fail in a client or a checkpoint.
    return lambda text: pattern.sub("&lt;", text).encode(errors="replace").decode()


def greedy[T](items: Iterable[T], cost: Callable[[T], int], tokens: int) -> Iterator[T]:
    """Each item that still fits `tokens`, in order. Counting stops once many have not."""
    misses = 0
    for item in items:
        if (size := cost(item)) <= tokens:
            tokens -= size
            yield item
        elif (misses := misses + 1) > _MOST_MISSES:
            return
