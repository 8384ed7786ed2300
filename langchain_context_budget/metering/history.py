"""Recognize a conversation that has been seen before, and hash only what is new in it.

Callers resend their whole history on every call, as the same objects or as fresh copies from a
checkpoint, and may have edited any of it in place. So each message is compared with a snapshot
of its fields. That runs in C, and is many times cheaper than hashing or counting it again.
"""

from __future__ import annotations

import json
import operator
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, count
from typing import Any

from cachetools import LRUCache
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from xxhash import xxh3_128_hexdigest

MARKS = "context_budget"
"""Our key in a message's `response_metadata`, the one field that no client sends."""

MAX_DEPTH = 100
_CACHE_BYTES = 64 * 2**20
_BYTES_PER_MESSAGE = 1_500


@dataclass(frozen=True, eq=False)
class History:
    """Messages, with a name for each that depends on what it says and on whether it is pinned.

    Attributes:
        keys: Each message's content hash. Equal messages have equal keys, whatever their ids.
        chains: For each message, the hash of it and of all that precede it.
        derived: Lists with one item a message, filled from the front by whoever owns the key.
            An item may depend on its message and on earlier ones. The items of an unchanged
            prefix are handed on to the next `History` of the same conversation.
    """

    messages: Sequence[BaseMessage]
    keys: list[str]
    chains: list[str]
    derived: dict[Hashable, list[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, messages: Sequence[BaseMessage]) -> History:
        """Name `messages`, reusing the work done for the longest known prefix."""
        known, shared = _recognize(messages)
        if shared == len(messages) == len(known.keys):
            return cls(messages, known.keys, known.chains, known.derived)
        keys, chains = known.keys[:shared], known.chains[:shared]
        fields, sizes = known.fields[:shared], known.sizes[:shared]
        for message in messages[shared:]:
            snapshot = _snapshot(message)
            key, size = _hash(message)
            keys.append(key)
            chains.append(hash_of(chains[-1] + key if chains else key))
            fields.append(snapshot)
            sizes.append(size + _BYTES_PER_MESSAGE)
        derived = {owner: items[:shared] for owner, items in known.derived.copy().items()}
        if messages:
            mark = _mark(messages, max(len(messages) - 2, 0))
            outgrown = known.mark if shared >= len(known.keys) - 1 else None
            _remember(_Known(mark, fields, sizes, keys, chains, derived), outgrown)
        return cls(messages, keys, chains, derived)

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def positions(self) -> dict[str, int]:
        """Where each chain hash stands."""
        return dict(zip(self.chains, range(len(self)), strict=True))


def hash_of(text: str) -> str:
    """A 96-bit hash of any string, lone surrogates included."""
    return xxh3_128_hexdigest(text.encode("utf-8", "surrogatepass"))[:24]


def key_of(message: BaseMessage) -> str:
    """The content hash of one message."""
    return _hash(message)[0]


def forget_histories() -> None:
    """Drop every snapshot, and with it all conversation text that this module holds."""
    with _lock:
        _cache.clear()


@dataclass(frozen=True, slots=True)
class _Known:
    mark: Hashable
    fields: list[dict[str, Any]]
    sizes: list[int]
    keys: list[str]
    chains: list[str]
    derived: dict[Hashable, list[Any]]


_cache: LRUCache[Hashable, _Known] = LRUCache(_CACHE_BYTES, lambda known: sum(known.sizes))
_lock = threading.Lock()


def _mark(messages: Sequence[BaseMessage], at: int) -> Hashable:
    """A cheap guess at which conversation this is. A wrong guess only costs time."""
    return at, _hint(messages[0]), _hint(messages[at])


def _hint(message: BaseMessage) -> int:
    fields = vars(message)
    content, calls = message.content, fields.get("tool_calls")
    call = calls[0].get("id") if calls else fields.get("tool_call_id")
    return hash((call, content[:400] if isinstance(content, str) else len(content)))


def _recognize(messages: Sequence[BaseMessage]) -> tuple[_Known, int]:
    """The last reading of this conversation, and how many of its messages still stand."""
    for at in reversed(range(len(messages))):
        mark = _mark(messages, at)
        with _lock:
            known = _cache.get(mark)
        if known:
            return known, _shared(known.fields, messages)
    return _Known(None, [], [], [], [], {}), 0


def _shared(snapshots: list[dict[str, Any]], messages: Sequence[BaseMessage]) -> int:
    """How many messages are as they were, but for their ids, which templates make anew."""
    for at in compress(count(), map(operator.ne, snapshots, map(vars, messages))):
        if snapshots[at] | {"id": messages[at].id} != vars(messages[at]):
            return at
    return min(len(snapshots), len(messages))


def _remember(known: _Known, outgrown: Hashable) -> None:
    with _lock:
        _cache.pop(outgrown, None)
        if sum(known.sizes) <= _CACHE_BYTES:
            _cache[known.mark] = known


class _Unread:
    """Stands for a value that no provider is sent, which may be huge or refuse comparison."""

    def __eq__(self, other: object) -> bool:
        return other is not None


def _snapshot(message: BaseMessage) -> dict[str, Any]:
    return {
        name: _Unread() if name == "artifact" and value is not None else _copy(value, MAX_DEPTH)
        for name, value in vars(message).items()
    }


def _copy(value: Any, depth: int) -> Any:
    """Copy the containers and share the strings, which then compare by identity."""
    if not isinstance(value, dict | list):
        return value
    if not depth:
        raise ValueError(f"A message is nested more than {MAX_DEPTH} levels deep, or holds itself.")
    if isinstance(value, list):
        return [_copy(item, depth - 1) for item in value]
    return {name: _copy(item, depth - 1) for name, item in value.items()}


def _hash(message: BaseMessage) -> tuple[str, int]:
    """The key of a message, and its length in characters."""
    kind, content = message.type, message.content
    pinned = message.response_metadata.get(MARKS, {}).get("pinned")
    rest: list[Any] = [message.name, vars(message).get("role"), pinned]
    if isinstance(message, AIMessage):
        kind = "ai"  # A streamed reply comes back from a checkpoint as a plain message.
        calls = chain(message.tool_calls, message.invalid_tool_calls)
        rest += [(call.get("id"), call.get("name"), call.get("args")) for call in calls]
    elif isinstance(message, ToolMessage):
        rest.append(message.tool_call_id)
    if not isinstance(content, str):
        rest.append([_without_cache_marker(block) for block in content])
        content = ""
    tail = json.dumps(rest, default=repr, skipkeys=True) if any(rest) else ""
    text = f"{kind}\0{tail}\0{content}"
    return hash_of(text), len(text)


def _without_cache_marker(block: Any) -> Any:
    """Prompt-caching helpers move their marker on every call; the message is still the same."""
    if isinstance(block, dict) and "cache_control" in block:
        return {name: value for name, value in block.items() if name != "cache_control"}
    return block
