"""When did it forget this, and where did it go?"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from langchain_context_budget.digest.sections import Digest
from langchain_context_budget.messages.marks import marks_of, ref_of
from langchain_context_budget.reporting.events import Entry, Event
from langchain_context_budget.reporting.plain import excerpt, inline

VERBATIM = "verbatim"
NOWHERE = "nowhere"

_CONTEXT = 45
_PLACES = {
    VERBATIM: "a later message has it verbatim",
    "edited": "it is still in what is left of a stubbed or clipped message",
    "user_said": "the digest keeps it, in the user's own words",
    "summary": "the digest keeps it, in its notes",
    NOWHERE: "the model no longer sees it",
}

Holds = Callable[[str], object]


@dataclass(frozen=True)
class Move:
    """A compaction that changed where the model sees a text.

    Attributes:
        step: The step that took a message which held it, if one did.
        place: `verbatim`, `edited`, `user_said`, `summary` or `nowhere`.
    """

    compaction: int
    turn: int | None
    step: str | None
    place: str


@dataclass(frozen=True, repr=False)
class Trail:
    """The history of one piece of text in a conversation.

    Attributes:
        text: What was looked for.
        turns: Where it appears, in the messages that were given.
        role: Who said it first.
        excerpt: The words around it there.
        ref: What `recall` knows that message by.
        moves: Each change of place, in order.
        place: Where the model sees it now, as for a `Move`.
    """

    text: str
    turns: list[int]
    role: str | None
    excerpt: str | None
    ref: str | None
    moves: list[Move]
    place: str

    @property
    def forgotten(self) -> Move | None:
        """The first compaction after which the model saw it nowhere, if there was one."""
        return next((move for move in self.moves if move.place == NOWHERE), None)

    def __repr__(self) -> str:
        if self.ref is None and not self.moves:
            return inline(f"{self.text!r} is in no message and no digest of this log.")
        lines = [f"Turn {self.turns[0]}, {self.role}: {self.excerpt}"] if self.ref else []
        for move in self.moves:
            when = f"Turn {move.turn}, compaction" if move.turn else "Compaction"
            step = f" ({move.step})" if move.step else ""
            lines.append(f"{when} {move.compaction}{step}: {_PLACES[move.place]}.")
            later = (turn for turn in self.turns if move.turn and turn >= move.turn)
            if move.place == NOWHERE and (turn := next(later, None)):
                lines.append(f"Turn {turn} brings it up again.")
        if self.place == VERBATIM:
            lines.append("The model sees it verbatim now.")
        elif self.ref:
            lines.append(f"The whole message is recall(ref={self.ref!r}).")
        return "\n".join(map(inline, lines))


def trail(text: str, entries: Sequence[Entry], events: Sequence[Event]) -> Trail:
    """Follow a text through the compactions. Case and spacing do not matter."""
    if not text.split():
        raise ValueError("Give the text to look for.")
    holds = re.compile(r"\s+".join(map(re.escape, text.split())), re.IGNORECASE).search
    holders = [e for e in entries if e.role not in ("digest", "bridge", "recall") and holds(e.text)]
    whole, place = set(map(id, holders)), VERBATIM
    moves: list[Move] = []
    for event in events:
        steps = {id(entry): taken.step["step"] for taken in event.went for entry in taken.entries}
        step = next((steps[id(entry)] for entry in holders if id(entry) in steps), None)
        again = not whole.isdisjoint(steps)
        whole -= steps.keys()
        now = _place(event, holds, bool(whole))
        # Until a message that holds it goes, it has either not moved or not been said yet.
        started = step or moves or (not holders and now != NOWHERE)
        if started and (now != place or (again and now == NOWHERE)):
            moves.append(Move(event.number, event.turn, step, now))
            place = now
    if not holders:
        return Trail(text, [], None, None, None, moves, place if moves else NOWHERE)
    first = holders[0]
    found = holds(first.text)
    assert found and first.message
    around = excerpt(first.text, max(found.start() - _CONTEXT, 0), found.end() + _CONTEXT)
    ref, turns = ref_of(first.message), [*dict.fromkeys(entry.turn or 0 for entry in holders)]
    return Trail(text, turns, first.role, around, ref, moves, VERBATIM if whole else place)


def _place(event: Event, holds: Holds, untouched: bool) -> str:
    """The best place in which the model saw it just after a compaction."""
    holders = [e.message for e in event.stayed or () if e.role != "digest" and holds(e.text)]
    edited = ["ref" in marks_of(message) for message in holders if message]
    if not all(edited) or (event.stayed is None and untouched):
        return VERBATIM
    digest = Digest.parse(event.record["digest"] or "")
    places = {
        "edited": bool(edited),
        "user_said": any(holds(quote.text) for quote in digest.said),
        "summary": holds(" ".join([digest.text, digest.now, *digest.names])),
    }
    return next((place for place, there in places.items() if there), NOWHERE)
