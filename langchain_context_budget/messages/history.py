"""Recognize a conversation that has been seen before, and hash only what is new in it.

Callers resend their whole history on every call, as the same objects or as fresh copies from a
checkpoint, and may have edited any of it in place. So each message is compared with a snapshot
of its fields. That runs in C, and is many times cheaper than hashing or counting it again.
"""

import json
import operator
import threading
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import compress, count
from typing import Any, NamedTuple

from cachetools import RRCache
from langchain_core.messages import BaseMessage
from xxhash import xxh3_128_hexdigest

MARKS = "context_budget"
"""Our key in a message's `response_metadata`, the one field that no client sends."""

MAX_DEPTH = 100
"""How deep a message is walked. What lies deeper is taken as JSON text."""

_CACHE_BYTES = 192 * 2**20
_BYTES_PER_MESSAGE = 2_000
_SENT = ("content", "tool_calls", "invalid_tool_calls", "additional_kwargs")
_EMPTY: tuple[Any, Any] = ({}, [])
_INCOMPARABLE = (ValueError, TypeError, RuntimeError)
"""Raised by a value, such as an array, that will not say whether it equals another."""

_MOST_NEW_MESSAGES = 12
_MOST_NEW_CHARACTERS = 30_000

_fields_of = operator.attrgetter("__dict__")  # Twice as quick as `vars`.
_to_json = json.JSONEncoder(default=repr, skipkeys=True).encode


class History:
    """Messages, with a name for each that depends on what it says and on whether it is pinned.

    Attributes:
        keys: Each message's content hash. Equal messages have equal keys, whatever their ids.
        chains: For each message, the hash of it and of all that precede it.
    """

    def __init__(self, messages: Sequence[BaseMessage], known: _Seen) -> None:
        self.messages, self._places = messages, known.places
        self.keys, self.chains, self._derived = known.keys, known.chains, known.derived

    @classmethod
    def of(cls, messages: Sequence[BaseMessage]) -> History:
        """Name `messages`, reusing the work done for the longest known prefix."""
        old, shared = _recognize(messages)
        if shared == len(messages) == len(old.keys):
            return cls(messages, old)
        continues = shared >= len(old.keys) - 1
        new = old.start(shared, _cache_key(messages), continues=continues)
        for message in messages[shared:]:
            new.add(message)
        with _lock:
            _cache.pop(old.key if continues else None, None)
            with suppress(ValueError):  # Larger than the whole cache.
                _cache[new.key] = new
        return cls(messages, new)

    def __len__(self) -> int:
        return len(self.keys)

    def __contains__(self, chain: str | None) -> bool:
        # Branches of one conversation share the index, so an entry may be another branch's.
        at = self._places.get(chain or "", len(self))
        return at < len(self) and self.chains[at] == chain

    def position(self, chain: str) -> int:
        """Where a chain hash that is in this history stands."""
        return self._places[chain]

    def turn_start(self, at: int) -> int:
        """This position or, for a tool's result, that of the message which made the call."""
        return next((n for n in range(at, 0, -1) if self.messages[n].type != "tool"), 0)

    def derive[T](self, owner: Hashable, rest: Callable[[list[T], int], Iterable[T]]) -> list[T]:
        """A list with an item for each message, which may depend on it and on earlier ones.

        The items of an unchanged prefix are handed on to the next `History` of the conversation.

        Args:
            owner: Names the list.
            rest: Given the items so far and their number, gives the others.
        """
        known = self._derived.setdefault(owner, [])
        if (first := len(known)) < len(self.keys):
            known[first:] = [*rest(known, first)]  # Threads that race here write the same.
        return known

    def column[T](self, of: Callable[[BaseMessage], T]) -> list[T]:
        """A function of each message, worked out only for those that are new."""
        return self.derive(of, lambda _, first: map(of, self.messages[first:]))


def hash_of(text: str) -> str:
    """A 96-bit hash of any string, lone surrogates included."""
    return xxh3_128_hexdigest(text.encode("utf-8", "surrogatepass"))[:24]


def key_of(message: BaseMessage) -> str:
    """The content hash of one message."""
    return _hash(message)[0]


def is_familiar(system: Sequence[BaseMessage], messages: Sequence[BaseMessage]) -> bool:
    """Guess quickly whether all but a little plain text of this request has been read before."""
    new = [*system]
    for at in range(len(messages))[: -_MOST_NEW_MESSAGES - 1 : -1]:
        if (at, _hint(messages[0]), _hint(messages[at])) in _cache:
            break
        new.append(messages[at])
    return (
        len(new) < _MOST_NEW_MESSAGES
        and sum(len(str(m.content)) for m in new) < _MOST_NEW_CHARACTERS
    )


def forget_histories() -> None:
    """Drop every snapshot, and with it all conversation text that this module holds."""
    with _lock:
        _cache.clear()


class _Seen(NamedTuple):
    """A conversation as it was last seen, and all that was worked out from it."""

    key: Hashable
    fields: list[dict[str, Any]]
    sizes: array[int]  # The characters up to and including each message.
    keys: list[str]
    chains: list[str]
    places: dict[str, int]
    derived: dict[Hashable, list[Any]]

    def start(self, length: int, key: Hashable, *, continues: bool) -> _Seen:
        """A copy of what is known of the first messages. One that continues shares the index."""
        chains = self.chains[:length]
        shares_index = continues and len(self.places) < 2 * length
        return _Seen(
            key,
            self.fields[:length],
            self.sizes[:length],
            self.keys[:length],
            chains,
            self.places if shares_index else dict(zip(chains, count())),
            {owner: items[:length] for owner, items in self.derived.copy().items()},
        )

    def add(self, message: BaseMessage) -> None:
        self.fields.append(_snapshot(message))
        key, size = _hash(message)
        chain, total = (self.chains[-1], self.sizes[-1]) if self.keys else ("", 0)
        self.sizes.append(total + size)
        self.chains.append(chain := hash_of(chain + key))
        self.places[chain] = len(self.keys)
        self.keys.append(key)

    def weight(self) -> int:
        return sum(self.sizes[-1:]) + _BYTES_PER_MESSAGE * len(self.sizes)


# Evicting the least recent, conversations that take turns would each push out the next one.
_cache: RRCache[Hashable, _Seen] = RRCache(_CACHE_BYTES, getsizeof=_Seen.weight)
_lock = threading.Lock()


def _cache_key(messages: Sequence[BaseMessage]) -> Hashable:
    """A cheap guess at which conversation this is. A wrong guess only costs time."""
    at = max(len(messages) - 2, 0)  # The last message is the likeliest to be replaced.
    return (at, _hint(messages[0]), _hint(messages[at])) if messages else None


def _hint(message: BaseMessage) -> int:
    """A quick, partial hash of a message."""
    fields = vars(message)
    content, calls = message.content, fields.get("tool_calls")
    call = calls[0].get("id") if calls else fields.get("tool_call_id")
    return hash((call, content[:400] if isinstance(content, str) else len(content)))


def _recognize(messages: Sequence[BaseMessage]) -> tuple[_Seen, int]:
    """This conversation as it was last seen, and how many of its messages are unchanged."""
    first = _hint(messages[0]) if messages else 0
    for at in reversed(range(len(messages))):
        if (key := (at, first, _hint(messages[at]))) in _cache:
            with _lock:
                known = _cache.get(key)
            if known:
                return known, _shared(known.fields, messages)
    return _Seen(None, [], array("q"), [], [], {}, {}), 0


def _shared(snapshots: list[dict[str, Any]], messages: Sequence[BaseMessage]) -> int:
    """How many messages are as they were, but for their ids, which templates make anew."""
    fields = [*map(_fields_of, messages)]
    suspects: Iterable[int] = range(length := min(len(snapshots), len(fields)))
    with suppress(*_INCOMPARABLE):
        suspects = [*compress(count(), map(operator.ne, snapshots, fields))]
    return next((at for at in suspects if not _same(snapshots[at], fields[at])), length)


def _same(snapshot: dict[str, Any], fields: dict[str, Any]) -> bool:
    """Whether a message is as it was, but for its id and for metadata other than our marks."""
    unsent = {name: fields[name] for name in ("id", "response_metadata")}
    marks = snapshot["response_metadata"].get(MARKS), fields["response_metadata"].get(MARKS)
    with suppress(*_INCOMPARABLE):
        return bool(marks[0] == marks[1] and snapshot | unsent == fields)
    return False


class _Unsent:
    """Stands for a value that no provider is sent, which may be huge or refuse comparison."""

    def __eq__(self, other: object) -> bool:
        return other is not None


def _snapshot(message: BaseMessage) -> dict[str, Any]:
    """A message's fields, with those that are sent copied, so that a later edit shows."""
    fields = vars(message).copy()
    for name in _SENT:
        if isinstance(value := fields.get(name), (dict, list)):
            fields[name] = _copy(value) if value else _EMPTY[isinstance(value, list)]
    if fields.get("artifact") is not None:
        fields["artifact"] = _Unsent()
    return fields


def _copy(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Copy the containers and share the strings, which then compare by identity."""
    if not depth:
        try:
            return json.loads(_to_json(value))
        except ValueError, RecursionError:
            raise ValueError("A message holds itself, or is nested too deep for JSON.") from None
    copy = value.copy()
    for place, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (dict, list)):
            copy[place] = _copy(item, depth - 1) if item else item.copy()
    return copy


def _hash(message: BaseMessage) -> tuple[str, int]:
    """The key of a message, and its length in characters."""
    fields = vars(message)
    kind, content, marks = message.type, message.content, message.response_metadata.get(MARKS)
    parts = [fields.get("role"), message.name, fields.get("tool_call_id")]
    if "tool_calls" in fields:
        kind = "ai"  # A streamed reply comes back from a checkpoint as a plain message.
        for call in fields["tool_calls"] + fields["invalid_tool_calls"]:
            parts += call.get("id"), call.get("name"), _to_json(call.get("args"))
    if not isinstance(content, str):
        kind, content = f"{kind} blocks", _to_json([*map(_without_cache_marker, content)])
    pin = "pinned" if isinstance(marks, dict) and marks.get("pinned") else ""
    text = "\0".join([kind, pin, *filter(None, parts), content])
    return hash_of(text), len(text)


def _without_cache_marker(block: Any) -> Any:
    """Prompt-caching helpers move their marker on every call; the message is still the same."""
    if isinstance(block, dict) and "cache_control" in block:
        return {name: value for name, value in block.items() if name != "cache_control"}
    return block
