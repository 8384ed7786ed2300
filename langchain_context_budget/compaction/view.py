"""The view: what the model sees, as a pure function of the transcript and a record.

A view names a message by its chain hash, so it cannot be applied to a history that has been
edited under it. Its shape is

    system, task, [pins], bridge, digest, [bridge, latest user message], kept turns...

with a bridge wherever the cut would make two messages touch that a provider wants apart.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.messages.history import MARKS, History, hash_of, key_of
from langchain_context_budget.messages.marks import marked, ref_of
from langchain_context_budget.messages.splices import Splice, spliced
from langchain_context_budget.messages.turns import Outline, as_messages, role_of, split_system
from langchain_context_budget.storage.formats import check_format

_PASSING = 8


@dataclass(frozen=True)
class View:
    """How the model's input differs from the transcript. The default is not at all.

    Attributes:
        cut: The last message that the digest stands for.
        head: Messages up to the cut that stay, ahead of the digest.
        held: Those that stay after it: the turn of what was then the latest user message.
        digest: Its text.
        weights: How much each value in its index has mattered so far.
        edits: The splices of each edited message. A leading system message goes by its key.
        prefix: The message that a history must hold for this view to apply.
        last: The last message of the history that it was made for.
        length: The length of that history.
        size: The size of the model that it was made for.
    """

    cut: str | None = None
    head: Sequence[str] = ()
    held: Sequence[str] = ()
    digest: str | None = None
    weights: str = ""
    edits: Mapping[str, Sequence[Splice]] = field(default_factory=dict)
    prefix: str | None = None
    last: str = ""
    length: int = 0
    size: int = 0

    @classmethod
    def of(cls, record: Compaction | None) -> View:
        """The view that a record describes."""
        if not record or not (stored := record["view"]):
            return cls()
        edits = {name: [Splice(*s) for s in splices] for name, splices in stored["edits"].items()}
        cut, head, held = stored["cut"], stored["head"], stored["held"]
        return cls(
            cut,
            head,
            held,
            record["digest"],
            stored["weights"],
            edits,
            stored["basis"],
            stored["tip"],
            stored["length"],
            stored["scope"],
        )

    def to_json(self) -> dict[str, Any]:
        """The inverse of `of`, but for the digest, which the record holds itself."""
        return {
            "basis": self.prefix,
            "tip": self.last,
            "length": self.length,
            "scope": self.size,
            "cut": self.cut,
            "head": [*self.head],
            "held": [*self.held],
            "weights": self.weights,
            "edits": {name: [[*s] for s in splices] for name, splices in self.edits.items()},
        }

    def within(self, system: Sequence[BaseMessage], history: History) -> View:
        """This view without its edits of other messages, which may be another conversation's."""
        keys = {*map(key_of, system)}
        edits = {name: s for name, s in self.edits.items() if name in history or name in keys}
        return replace(self, edits=edits)

    def system(self, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        """The leading system messages, less any documents that were shed from them."""
        if not self.edits:
            return list(messages)
        return [self._edited(message, key := key_of(message), key) for message in messages]

    def arrange(self, history: History) -> tuple[list[BaseMessage], list[int | None]]:
        """The messages to send, and where each stands in `history`, if it does."""
        messages: list[BaseMessage] = []
        origins: list[int | None] = []
        start = history.position(self.cut) + 1 if self.cut else 0
        if self.cut:
            head = [*map(history.position, self.head)]
            held = [*map(history.position, self.held)]
            front = [*head, None, *held, *range(start, len(history))[:1]]
            messages, origins = self._bridged(history, front)
            start += 1
        messages += history.messages[start:]
        origins += range(start, len(history))
        if self.edits:
            shown = dict(zip(origins, range(len(origins)), strict=True))
            for name in self.edits:
                if name in history and (origin := history.position(name)) in shown:
                    at = shown[origin]
                    messages[at] = self._edited(messages[at], name, history.keys[origin])
        return messages, origins

    def _edited(self, message: BaseMessage, name: str, key: str) -> BaseMessage:
        if name not in self.edits:
            return message
        return marked(spliced(message, self.edits[name]), ref=ref_of(message, key))

    def _bridged(
        self, history: History, front: Iterable[int | None]
    ) -> tuple[list[BaseMessage], list[int | None]]:
        stamp = hash_of(f"{self.cut}{self.digest}")[:12]
        marks = {MARKS: {"role": "digest", "weights": self.weights}}
        digest = HumanMessage(self.digest or "", id=f"digest-{stamp}", response_metadata=marks)
        messages: list[BaseMessage] = []
        origins: list[int | None] = []
        before, follows = "system", 0
        for origin in front:
            message = digest if origin is None else history.messages[origin]
            role = role_of(message)
            if origin != follows and (bridge := _BRIDGES.get((before, role))):
                kind, text = bridge
                name = f"bridge-{stamp}-{len(messages)}"
                messages.append(kind(text, id=name, response_metadata={MARKS: {"role": "bridge"}}))
                origins.append(None)
            messages.append(message)
            origins.append(origin)
            before, follows = role, -1 if origin is None else origin + 1
        return messages, origins


_BRIDGES: dict[tuple[str, str], tuple[type[AIMessage | HumanMessage], str]] = {
    ("user", "user"): (AIMessage, "Understood."),
    ("tool", "user"): (AIMessage, "Understood."),
    ("system", "assistant"): (HumanMessage, "(Earlier turns omitted.)"),
    ("assistant", "assistant"): (HumanMessage, "(Earlier turns omitted.)"),
}


def stable_prefix(history: History, *earliest: str | None) -> str:
    """The last message that later calls can be expected to resend, and none before `earliest`.

    The closing few are left out. Callers put retrieved text, reminders, prefills and cache markers
    there for one call only, context editing clears the results of a few turns ago, and people
    edit their question and send it again.
    """
    last = len(history) - 1
    first_reply = min(last, 1)  # It tells apart the runs of one task.
    bounds = map(history.position, filter(None, earliest))
    return history.chains[max(last - _PASSING, first_reply, *bounds)]


def in_force(records: Sequence[Compaction], history: History, size: int = 0) -> Compaction | None:
    """The newest record that was made for this history, and for a model no smaller than `size`."""
    for record in records[::-1]:
        check_format(record)
        stored = record["view"]
        if (
            stored
            and stored["basis"] in history
            and (stored["scope"] >= size or record["reason"] == "requested")
            and (stored["tip"] in history or _carries_on(stored, history))
        ):
            return record
    return None


def _carries_on(stored: Mapping[str, Any], history: History) -> bool:
    """Whether a history that ends otherwise was not rewound, and would show its latest message."""
    if len(history) < stored["length"]:
        return False
    cut = history.position(stored["cut"]) if stored["cut"] else -1
    latest = Outline.of(history).latest
    kept = latest is None or history.chains[latest] in (*stored["head"], *stored["held"])
    return cut < len(history) - 1 and (kept or (latest or 0) > cut)


def view(state: Any) -> list[BaseMessage]:
    """The messages that the model should see, given a state that keeps the whole transcript."""
    system, history = split_system(as_messages(read(state, "messages") or []))
    current = View.of(in_force(read(state, "compactions") or [], history))
    return [*current.system(system), *current.arrange(history)[0]]


def read(state: Any, key: str) -> Any:
    """One key of a graph state, be it a dict, a dataclass or a Pydantic model."""
    return state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
