"""Rewrite a subgraph's transcript without leaving a digest in its parent's.

A subgraph returns its messages, and the parent merges them into its own by id: it drops none, and
of two with one id it keeps the later. So our own messages take the id of the next real one, and
vanish in the merge. The newest message carries a mark from which the next run of the subgraph,
handed the parent's whole transcript again, rebuilds the rewritten one:

    shown    the rewritten transcript up to that message: ids, and our own messages whole
    hidden   a hash of the parent's messages that the digest stood for, when they were last seen
    folded   those folded since, some of which the parent never had
    saves    the compactions that hold all their originals
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import BaseMessage, message_to_dict, messages_from_dict

from langchain_context_budget.messages.history import MARKS, hash_of
from langchain_context_budget.messages.marks import marked, marks_of, ref_of


def for_parent(
    old: Sequence[BaseMessage], new: Sequence[BaseMessage], record_id: str
) -> list[BaseMessage]:
    """The rewritten transcript `new`, in the form that a parent can merge."""
    messages = [m if m.id else m.model_copy(update={"id": str(uuid4())}) for m in new]
    for at in reversed(range(len(messages) - 1)):
        if _is_ours(messages[at]):
            messages[at] = messages[at].model_copy(update={"id": messages[at + 1].id})
    at, earlier = _newest_mark(old)
    if not earlier or not _applied(old, at, earlier):
        earlier = {"hidden": _hash([]), "folded": [], "saves": []}
    kept = {message.id for message in messages if not _is_ours(message)}
    folded = [_tag(m) for m in old if m.id not in kept and not _is_ours(m)]
    mark = {
        "shown": [message_to_dict(m) if _is_ours(m) else m.id for m in messages],
        "hidden": earlier["hidden"],
        "folded": [*earlier["folded"], *folded],
        "saves": [*earlier["saves"], record_id],
    }
    return [*messages[:-1], marked(messages[-1], rewrite=mark)]


def from_parent(messages: list[BaseMessage]) -> list[BaseMessage]:
    """The transcript as the last run left it, and what the parent has added since.

    It is `messages` itself if there is nothing to rebuild, or if the parent has edited or deleted
    anything that the digest stands for.
    """
    at, mark = _newest_mark(messages)
    if not mark or _applied(messages, at, mark):
        return messages
    before = {message.id: message for message in messages[: at + 1]}
    if not all(entry in before for entry in mark["shown"] if isinstance(entry, str)):
        return messages
    shown = [
        before.pop(entry) if isinstance(entry, str) else marked(messages_from_dict([entry])[0])
        for entry in mark["shown"]
    ]
    hidden = {*map(_tag, before.values())}
    if _hash(hidden.difference(mark["folded"])) != mark["hidden"]:
        return messages
    shown[-1] = marked(shown[-1], rewrite={**mark, "hidden": _hash(hidden), "folded": []})
    return [*shown, *messages[at + 1 :]]


def _newest_mark(messages: Sequence[BaseMessage]) -> tuple[int, Mapping[str, Any] | None]:
    for at in reversed(range(len(messages))):
        if MARKS in messages[at].response_metadata and "rewrite" in marks_of(messages[at]):
            return at, marks_of(messages[at])["rewrite"]
    return 0, None


def _applied(messages: Sequence[BaseMessage], at: int, mark: Mapping[str, Any]) -> bool:
    """Whether the transcript is the rewritten one already."""
    ids = [entry if isinstance(entry, str) else entry["data"]["id"] for entry in mark["shown"]]
    return ids == [message.id for message in messages[: at + 1]]


def _is_ours(message: BaseMessage) -> bool:
    return bool(marks_of(message).get("role"))


def _tag(message: BaseMessage) -> str:
    return hash_of(f"{message.id} {ref_of(message)}")[:12]


def _hash(tags: Iterable[str]) -> str:
    return hash_of("".join(sorted(tags)))
