"""A compaction's record, joined to the messages that it names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.records import Compaction, Step
from langchain_context_budget.compaction.view import View
from langchain_context_budget.messages.marks import marks_of, ref_of
from langchain_context_budget.messages.text import text_of
from langchain_context_budget.messages.turns import role_of, split_system
from langchain_context_budget.reporting.plain import counted, excerpt
from langchain_context_budget.reporting.threads import Snapshot
from langchain_context_budget.storage.formats import check_format

_WORDING = {
    "media": "shed media from {}",
    "tool_results": "stubbed {}",
    "turns": "folded {}",
    "documents": "shed documents from {}",
    "clip": "clipped {}",
    "excerpt": "cut {} down to excerpts",
    "reasoning": "dropped stale reasoning from {}",
    "digest": "shrank the digest",
    "recall": "recalled earlier text",
    "restore": "restored what was shed",
}
_TITLES = {"recall": "Recall", "restored": "Restore"}
"""The reasons for records that give text back."""


@dataclass(frozen=True)
class Entry:
    """A message that a record names. Only `id` is known if the message was not given."""

    id: str
    turn: int | None = None
    message: BaseMessage | None = None

    @property
    def role(self) -> str:
        """Who spoke; or for a message of ours, `digest`, `bridge` or `recall`."""
        if self.message is None:
            return ""
        return marks_of(self.message).get("role") or role_of(self.message)

    @property
    def text(self) -> str:
        """All that it says."""
        return "" if self.message is None else text_of(self.message)

    def excerpt(self, length: int) -> str:
        """Its start on one line, or failing that its id."""
        return excerpt(self.text.strip() or self.id, 0, length)


@dataclass(frozen=True)
class LoggedStep:
    """One step, with the messages that it touched as they were before."""

    step: Step
    entries: list[Entry]

    def __str__(self) -> str:
        name, documents = self.step["step"], self.step.get("documents")
        if documents:
            return f"shed {counted(len(documents), 'document')}"
        touched = counted(len(self.entries), "tool result" if name == "tool_results" else "message")
        return _WORDING[name].format(touched) if name in _WORDING else f"ran {name} on {touched}"

    @property
    def effect(self) -> str:
        """What it did to the size of the prompt."""
        freed = self.step["freed"]
        return f"{'adding' if freed < 0 else 'freeing'} {counted(abs(freed), 'token')}"


@dataclass(frozen=True)
class Event:
    """One record: a compaction, or a time that shed text came back.

    Attributes:
        number: Its place in the log, from 1.
        turn: The turn that the model was about to write, if that is known.
        went: What each step took.
        stayed: What the model was then sent, less the bridges, if that is known.
    """

    number: int
    record: Compaction
    turn: int | None
    went: list[LoggedStep]
    stayed: list[Entry] | None

    @property
    def title(self) -> str:
        """What it is, and when it came."""
        kind = _TITLES.get(self.record["reason"], "Compaction")
        return f"{kind} {self.number}" + (f", turn {self.turn:,}" if self.turn else "")

    @property
    def sheds(self) -> bool:
        """Whether it is a compaction."""
        return sheds(self.record)

    @property
    def recalled(self) -> str:
        """The text that it added to the turn, if it did and that is known."""
        added = any(taken.step["step"] == "recall" for taken in self.went)
        texts = (entry.text for entry in reversed(self.stayed or ()) if entry.role == "recall")
        return next(texts, "") if added else ""


def sheds(record: Compaction) -> bool:
    """Whether a record is of a compaction, and not only of text that came back."""
    return record["reason"] not in _TITLES


def turns_of(messages: Sequence[BaseMessage]) -> list[int]:
    """The turn that each message belongs to, from 1. Leading system messages have 0."""
    starts = (role_of(m) in ("user", "assistant") and "role" not in marks_of(m) for m in messages)
    return [*accumulate(map(int, starts))]


def entries_of(messages: Sequence[BaseMessage]) -> list[Entry]:
    """An entry for each message."""
    pairs = zip(turns_of(messages), messages, strict=True)
    return [Entry(message.id or ref_of(message), turn, message) for turn, message in pairs]


def events_of(
    records: Sequence[Compaction], entries: Sequence[Entry], snapshots: Mapping[str, Snapshot]
) -> list[Event]:
    """Join each record to the conversation.

    Args:
        records: The compactions, oldest first.
        entries: As much of the conversation as there is.
        snapshots: What the records of rewrites do not say themselves, by their ids.
    """
    messages = [entry.message for entry in entries if entry.message]
    snapshots = {**_snapshots_in_views(records, messages), **snapshots}
    # Messages without ids that say the same share a ref, and go oldest first.
    waiting: dict[str, list[Entry]] = {}
    for entry in reversed(entries):
        waiting.setdefault(entry.id, []).append(entry)

    def touched(step: Step) -> Iterator[Entry]:
        turn = 0
        for name in step["ids"]:
            same = waiting.get(name) or [Entry(name)]
            # A step lists them in order, so an equal message further back is one that stayed.
            at = next((n for n in reversed(range(len(same))) if (same[n].turn or 0) >= turn), -1)
            entry = same.pop(at) if step["step"] == "turns" and len(same) > 1 else same[at]
            turn = entry.turn or turn
            yield entry

    given = {id(entry.message): entry for entry in entries}

    def kept(message: BaseMessage) -> Entry:
        if id(message) in given:
            return given[id(message)]
        name = message.id or ref_of(message)
        same = waiting.get(name, ())
        return Entry(name, same[0].turn if len(same) == 1 else None, message)

    events = []
    for number, record in enumerate(records, 1):
        check_format(record)
        went = [LoggedStep(step, [*touched(step)]) for step in record["steps"]]
        turn = stayed = None
        if snapshot := snapshots.get(record["id"]):
            turn = (entries[snapshot.length - 1].turn or 0) + 1
            stayed = [entry for entry in map(kept, snapshot.shown) if entry.role != "bridge"]
        events.append(Event(number, record, turn, went, stayed))
    return events


def _snapshots_in_views(
    records: Sequence[Compaction], messages: Sequence[BaseMessage]
) -> dict[str, Snapshot]:
    snapshots: dict[str, Snapshot] = {}
    if not any(record["view"] for record in records):
        return snapshots
    system, history = split_system(messages)
    for record in records:
        stored, view = record["view"] or {}, View.of(record)
        end = history.position(stored["tip"]) if stored.get("tip") in history else None
        # A template may have written the closing messages for that one call.
        if end is None and stored.get("basis") in history:
            end = min(stored["length"], len(history)) - 1
        if end is not None and (not view.cut or view.cut in history):
            pairs = zip(*view.arrange(history), strict=True)
            shown = [message for message, origin in pairs if (origin or 0) <= end]
            snapshots[record["id"]] = Snapshot(
                len(system) + end + 1, [*view.system(system), *shown]
            )
    return snapshots
