"""A compaction's record, joined to the messages that it names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.records import Compaction, Step
from langchain_context_budget.compaction.view import View
from langchain_context_budget.messages.marks import marks_of, ref_of
from langchain_context_budget.messages.text import one_line, text_of
from langchain_context_budget.messages.turns import role_of, split_system
from langchain_context_budget.reporting.plain import counted
from langchain_context_budget.reporting.threads import Moment
from langchain_context_budget.storage.formats import check_format

_VERBS = {
    "media": "shed media from",
    "tool_results": "stubbed",
    "turns": "folded",
    "documents": "shed documents from",
    "clip": "clipped",
    "reasoning": "dropped stale reasoning from",
}


@dataclass(frozen=True)
class Entry:
    """A message that a record names. Only `id` is known if the message was not given."""

    id: str
    turn: int | None = None
    message: BaseMessage | None = None

    @property
    def role(self) -> str:
        """Who spoke, or `digest`."""
        if self.message is None:
            return ""
        return marks_of(self.message).get("role") or role_of(self.message)

    @property
    def text(self) -> str:
        """All that it says."""
        return "" if self.message is None else text_of(self.message)

    def excerpt(self, length: int) -> str:
        """Its start on one line, or failing that its id."""
        return one_line(self.text, length) or one_line(self.id, length)


@dataclass(frozen=True)
class StepTaken:
    """One shedding step, with the messages that it touched as they were before."""

    step: Step
    entries: list[Entry]

    def __str__(self) -> str:
        name, documents = self.step["step"], self.step.get("documents")
        if documents:
            return f"shed {counted(len(documents), 'document')}"
        if name == "digest":
            return "shrank the digest"
        noun = "tool result" if name == "tool_results" else "message"
        return f"{_VERBS.get(name, name)} {counted(len(self.entries), noun)}"


@dataclass(frozen=True)
class Event:
    """One compaction.

    Attributes:
        number: Its place in the log, from 1.
        turn: The turn that the model was about to write, if that is known.
        went: What each step took.
        stayed: What the model was then sent, less the bridges, if that is known.
    """

    number: int
    record: Compaction
    turn: int | None
    went: list[StepTaken]
    stayed: list[Entry] | None

    @property
    def title(self) -> str:
        """Which compaction it is, and when it came."""
        return f"Compaction {self.number}" + (f", turn {self.turn:,}" if self.turn else "")


def turns_of(messages: Sequence[BaseMessage]) -> list[int]:
    """The turn that each message belongs to, from 1. Leading system messages have 0."""
    return [*accumulate(int(role_of(message) in ("user", "assistant")) for message in messages)]


def entries_of(messages: Sequence[BaseMessage]) -> list[Entry]:
    """An entry for each message."""
    pairs = zip(turns_of(messages), messages, strict=True)
    return [Entry(message.id or ref_of(message), turn, message) for turn, message in pairs]


def events_of(
    records: Sequence[Compaction], entries: Sequence[Entry], moments: Mapping[str, Moment]
) -> list[Event]:
    """Join each record to the conversation.

    Args:
        records: The compactions, oldest first.
        entries: As much of the conversation as there is.
        moments: What the records of rewrites do not say themselves, by their ids.
    """
    messages = [entry.message for entry in entries if entry.message]
    moments = {**_moments_in_views(records, messages), **moments}
    # Messages without ids that say the same share a ref, and go oldest first.
    waiting: dict[str, list[Entry]] = {}
    for entry in reversed(entries):
        waiting.setdefault(entry.id, []).append(entry)

    def named(name: str, *, folded: bool) -> Entry:
        same = waiting.get(name) or [Entry(name)]
        return same.pop() if folded and len(same) > 1 else same[-1]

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
        went = [
            StepTaken(step, [named(name, folded=step["step"] == "turns") for name in step["ids"]])
            for step in record["steps"]
        ]
        turn = stayed = None
        if moment := moments.get(record["id"]):
            turn = (entries[moment.length - 1].turn or 0) + 1
            stayed = [entry for entry in map(kept, moment.shown) if entry.role != "bridge"]
        events.append(Event(number, record, turn, went, stayed))
    return events


def _moments_in_views(
    records: Sequence[Compaction], messages: Sequence[BaseMessage]
) -> dict[str, Moment]:
    moments: dict[str, Moment] = {}
    if not any(record["view"] for record in records):
        return moments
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
            moments[record["id"]] = Moment(len(system) + end + 1, [*view.system(system), *shown])
    return moments
