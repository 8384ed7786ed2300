"""Gather a thread's earlier conversation for recall, from its transcript and from storage."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, islice
from operator import attrgetter
from typing import Any, NamedTuple, cast

from cachetools import LRUCache
from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.history import History, hash_of
from langchain_context_budget.messages.marks import marks_of, ref_of
from langchain_context_budget.messages.text import calls_of
from langchain_context_budget.recall.sources import Source, notes_in, sources_of
from langchain_context_budget.storage import originals
from langchain_context_budget.storage.entries import ThreadStorage, on_forget

_CACHED_CHARACTERS = 128 * 2**20
_STUBS = ("media", "tool_results", "clip", "excerpt")
_EDITS = (*_STUBS, "documents", "reasoning")


class Said(NamedTuple):
    """A message as it first stood, and the sources in it."""

    ref: str
    message: BaseMessage
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class _Folded:
    """The messages that were saved in storage.

    Attributes:
        turns: Those that rewrites took out of the transcript, in order.
        others: Those that were only edited, or that no transcript ever held.
    """

    turns: list[Said]
    others: list[Said]
    by_ref: dict[str, Said]

    @classmethod
    def of(cls, rewrites: Sequence[Compaction], saved: Sequence[Said]) -> _Folded:
        """Put them in the order in which they folded. A stubbed result was saved before that."""
        by_ref = {one.ref: one for one in saved}
        by_id = by_ref | {one.message.id: one for one in saved if one.message.id}
        turns = [by_id[id] for record in rewrites for id in folded_by(record) if id in by_id]
        placed = {one.ref for one in turns}
        return cls(turns, [one for one in saved if one.ref not in placed], by_ref)

    @cached_property
    def sources(self) -> list[Source]:
        return [*_sources(self.turns)]


@dataclass(frozen=True)
class Earlier:
    """A whole conversation, in order, with stubs whole and the digest its turns again.

    Attributes:
        before: What stands ahead of the digest, or all of a transcript that is kept.
        complete: Whether storage had all that a rewrite took out of the transcript.
    """

    before: list[Said]
    folded: _Folded
    after: list[Said]
    complete: bool

    @classmethod
    def of(
        cls, storage: ThreadStorage, records: Sequence[Compaction], history: History
    ) -> Flow[Earlier]:
        """Put it together. What has been read from storage once is kept, within bounds."""
        present = _present(history)
        rewrites = [
            record
            for record in since_cleared(records, history.messages)
            if record["view"] is None and any(step["ids"] for step in record["steps"])
        ]
        marked = compress(history.messages, history.column(marks_of))
        needed = [*(record["id"] for record in rewrites), *originals.saved_in(marked)]
        others = [id for record in records for id in saved_beside(record)]
        found = yield from _saved(storage, [*dict.fromkeys([*needed, *others])], records, history)
        if not found:
            return cls(present, _Folded([], [], {}), [], not needed)

        folded = _folded(storage, rewrites, found)
        whole = [
            folded.by_ref.get(one.ref, one) if "ref" in marks_of(one.message) else one
            for one in present
        ]
        roles = (marks_of(one.message).get("role") for one in present)
        digest = next((at for at, role in enumerate(roles) if role == "digest"), 0)
        before = [*whole[:digest], *_elsewhere(folded.others, present)]
        return cls(before, folded, whole[digest:], {*needed} <= found.keys())

    @property
    def said(self) -> list[Said]:
        """All its messages."""
        return [*self.before, *self.folded.turns, *self.after]

    @property
    def saved(self) -> Set[str]:
        """The refs of the messages that came from storage."""
        return self.folded.by_ref.keys()

    @cached_property
    def sources(self) -> list[Source]:
        """All that can be recalled of it."""
        return [*_sources(self.before), *self.folded.sources, *_sources(self.after)]


def folded_by(record: Compaction) -> dict[str, str]:
    """The ref of each message that a rewrite took out of the transcript, by its id."""
    steps = [s for s in record["steps"] if s["step"] not in _EDITS and record["view"] is None]
    return {
        id: ref
        for step in steps
        for id, ref in zip(step["ids"], step.get("refs", step["ids"]), strict=True)
        if id not in step.get("edited", ())
    }


def since_cleared(
    records: Sequence[Compaction], messages: Sequence[BaseMessage]
) -> Sequence[Compaction]:
    """The records of the present conversation, in a thread whose messages may have been cleared.

    It has been cleared if nothing is left of the digest or the stubs that rewrites put in it. The
    first record after that is marked `first`.
    """
    start = max((at for at, record in enumerate(records) if record.get("first")), default=0)
    records = records[start:]
    rewrites = [record for record in records if record["view"] is None]
    digests = {record["digest"] for record in rewrites if record["digest"]}
    steps = {step["step"] for record in rewrites[-1:] for step in record["steps"]}
    if not digests and steps.isdisjoint(_STUBS):
        return records
    is_left = any(
        marks_of(message).keys() - {"pinned"} or message.text in digests for message in messages
    )
    return records if is_left else []


def saved_beside(record: Mapping[str, Any]) -> list[str]:
    """The compactions, up to this one, that saved messages which a kept transcript may lack."""
    saves = record.get("saved") or any("documents" in step for step in record["steps"])
    own = [record["id"]] if saves and record["view"] else []
    return [*record.get("earlier", {}).get("saved", ()), *own]


def hidden_notes(
    storage: ThreadStorage, records: Iterable[Compaction], keys: Sequence[str]
) -> Flow[list[Source]]:
    """The notes that a digest no longer shows, as they were first written."""
    found = _cached(storage, keys)
    if missing := [key for key in keys if key not in found]:
        inline = {key: text for record in records for key, text in record.get("notes", {}).items()}
        texts = inline | (
            yield from storage.get("notes", [key for key in missing if key not in inline])
        )
        for key in filter(texts.__contains__, missing):
            found[key] = _keep(storage, key, notes_in(texts[key]), len(texts[key]))
    return [*chain.from_iterable(found.get(key, ()) for key in keys)]


def _sources(said: Iterable[Said]) -> Iterator[Source]:
    return chain.from_iterable(map(attrgetter("sources"), said))


def _present(history: History) -> list[Said]:
    """The transcript's messages. What is derived is shared by equal histories with other ids."""
    derived = history.derive(Said, lambda _, first: _said(history, first))
    return [
        one if one.message is message else one._replace(message=message)
        for one, message in zip(derived, history.messages, strict=True)
    ]


def _folded(
    storage: ThreadStorage, rewrites: Sequence[Compaction], found: dict[str, list[Said]]
) -> _Folded:
    """What was saved, put in order once for each compaction."""
    key = hash_of(repr((len(rewrites), *found)))
    if not (kept := _cached(storage, [key]).get(key)):
        folded = _Folded.of(rewrites, [*chain.from_iterable(found.values())])
        kept = _keep(storage, key, [folded], 200 * len(folded.by_ref))
    return cast(_Folded, kept[0])


def _elsewhere(saved: Sequence[Said], present: Sequence[Said]) -> Iterator[Said]:
    """The saved messages that the transcript lacks, but for copies of any that it has deleted."""
    refs, ids = {one.ref for one in present}, {one.message.id for one in present}
    for one in saved:
        is_deleted = marks_of(one.message).get("is_copy") and one.message.id not in ids
        if one.ref not in refs and not is_deleted:
            yield one


def _said(history: History, first: int) -> Iterator[Said]:
    start = history.turn_start(first)
    messages = history.messages[start:]
    pairs = [*zip(map(ref_of, messages, history.keys[start:]), messages, strict=True)]
    said = (Said(*pair, sources) for pair, sources in zip(pairs, sources_of(pairs), strict=True))
    return islice(said, first - start, None)


def _saved(
    storage: ThreadStorage, ids: Sequence[str], records: Sequence[Compaction], history: History
) -> Flow[dict[str, list[Said]]]:
    found = _cached(storage, ids)
    missing = [id for id in ids if id not in found]
    if missing and (loaded := (yield from originals.load(storage, missing, records))):
        messages = chain(history.messages, (m for entries in loaded.values() for _, m in entries))
        calls = {call.get("id"): call for message in messages for call in calls_of(message)}
        for id, entries in loaded.items():
            sources = sources_of(entries, calls)
            said = [Said(*pair, own) for pair, own in zip(entries, sources, strict=True)]
            size = sum(len(str(message.content)) + 2_000 for _, message in entries)
            found[id] = _keep(storage, id, said, size)
    return {id: found[id] for id in ids if id in found}


_cache: LRUCache[tuple[str, str], tuple[list[Any], int]] = LRUCache(
    _CACHED_CHARACTERS, lambda entry: entry[1] + 200
)
_lock = threading.Lock()


def _cached(storage: ThreadStorage, keys: Iterable[str]) -> dict[str, list[Any]]:
    with _lock:
        return {key: entry[0] for key in keys if (entry := _cache.get((storage.thread, key)))}


def _keep[T](storage: ThreadStorage, key: str, items: list[T], size: int) -> list[T]:
    with _lock, suppress(ValueError):  # Larger than the whole cache.
        _cache[storage.thread, key] = items, size
    return items


@on_forget
def _forget(thread: str) -> None:
    with _lock:
        for key in [key for key in _cache if key[0] == thread]:
            del _cache[key]
