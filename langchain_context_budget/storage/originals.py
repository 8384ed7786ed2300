"""Save the messages that a rewrite takes out of the transcript, and get them back.

One entry holds all that one compaction took, under the record's id. So a thread can reach only
what its own records name, even if two graphs that share a store use the same thread id.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, messages_from_dict
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.history import MAX_DEPTH
from langchain_context_budget.messages.marks import marks_of, ref_of
from langchain_context_budget.storage.entries import ThreadStorage
from langchain_context_budget.storage.formats import check_format

type Original = tuple[str, BaseMessage]
"""A message and its ref."""

_PACKED = "__packed__"
# Strict, so that reading an entry imports and calls nothing but LangGraph's list of safe types.
_serializer = JsonPlusSerializer(allowed_msgpack_modules=None)


def save(storage: ThreadStorage, record: Any, messages: Iterable[BaseMessage]) -> Flow[None]:
    """Save them in storage, or in the compaction's record if storage cannot take them."""
    dumped = [[ref_of(m), {"type": m.type, "data": _dumped(vars(m))}] for m in messages]
    if not (yield from storage.put("originals", record["id"], dumped)):
        record["originals"] = json.dumps(dumped)


def load(
    storage: ThreadStorage, ids: Sequence[str], records: Iterable[Mapping[str, Any]]
) -> Flow[dict[str, list[Original]]]:
    """What each of these compactions took, as far as it can still be had."""
    inline = {}
    for record in records:
        check_format(record)
        if "originals" in record and record["id"] in ids:
            inline[record["id"]] = json.loads(record["originals"])
    found = inline | (yield from storage.get("originals", [i for i in ids if i not in inline]))
    return {
        name: [(ref, messages_from_dict([_loaded(dumped)])[0]) for ref, dumped in found[name]]
        for name in ids
        if name in found
    }


def saved_in(messages: Iterable[BaseMessage]) -> list[str]:
    """The compactions that these messages name as holding originals: their own, or folded ones."""
    names: list[str] = []
    for marks in filter(None, map(marks_of, messages)):
        names += marks.get("rewrite", marks).get("saves", ())
        names += [marks["saved_in"]] if "saved_in" in marks else []
    return [*dict.fromkeys(names)]


def restore(
    storage: ThreadStorage, records: Iterable[Mapping[str, Any]], messages: Sequence[BaseMessage]
) -> Flow[list[BaseMessage]]:
    """These messages, with the original in the place of each that an earlier rewrite edited."""
    names = saved_in(message for message in messages if "ref" in marks_of(message))
    found = yield from load(storage, names, records)
    saved = dict(entry for entries in found.values() for entry in entries)
    return [saved.get(marks_of(message).get("ref", ""), message) for message in messages]


def _dumped(value: Any, depth: int = MAX_DEPTH) -> Any:
    """JSON types as they are; bytes, documents and other objects as a checkpoint holds them."""
    if value is None or isinstance(value, str | int | float):
        return value
    if depth and isinstance(value, list):
        return [_dumped(item, depth - 1) for item in value]
    if depth and isinstance(value, dict) and all(type(k) is str and k != _PACKED for k in value):
        return {name: _dumped(item, depth - 1) for name, item in value.items()}
    try:
        kind, data = _serializer.dumps_typed(value)
    except TypeError, ValueError:  # No checkpointer could have kept it either.
        return repr(value)
    return {_PACKED: [kind, b64encode(data).decode()]}


def _loaded(value: Any) -> Any:
    if isinstance(value, list):
        return [_loaded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _PACKED in value:
        kind, data = value[_PACKED]
        return _serializer.loads_typed((kind, b64decode(data)))
    return {name: _loaded(item) for name, item in value.items()}
