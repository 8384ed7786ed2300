"""The structure of a conversation: where its turns start, and what is protected.

A turn is a user message, or an assistant message with all its tool results. Protected are system
messages, the task, the request in hand, the latest user message, pins, kept results, and a
provider's own compaction block.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, pairwise
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.blocks import (
    blocks_of,
    can_lead,
    compaction_blocks,
    is_signed_thinking,
    open_server_calls,
    server_results,
)
from langchain_context_budget.messages.documents import documents_in, may_hold_documents
from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.opening import LONGEST_GUESS, may_be_example
from langchain_context_budget.messages.text import content_text
from langchain_context_budget.messages.turns import Role, is_nudge, role_of, voice_of


class Traits(NamedTuple):
    """The rare things about a message that the policy must know.

    Attributes:
        ours: `digest`, `recall` or `bridge`, if this package wrote it.
        pinned: It is protected wherever it stands.
        compacts: It holds a provider's compaction block, which makes all before it free and final.
        documents: The share of its text that is retrieved documents.
        opens: The server tool calls that it leaves to a later message.
        continues: The server tool calls of earlier messages that it goes on with.
    """

    ours: str
    pinned: bool
    compacts: bool
    documents: float
    opens: Collection[str]
    continues: Collection[str]


@dataclass(frozen=True)
class Outline:
    """The structure of one history, by position.

    Attributes:
        task: The standing task, if there is one.
        kept: Other messages to protect: few-shot examples, and the results of `Budget.keep`.
        released: Messages that have lost their protection, because they cannot fit.
    """

    history: History
    task: int | None = None
    kept: Collection[int] = ()
    released: Collection[int] = ()

    @cached_property
    def roles(self) -> list[Role]:
        """Who speaks in each message."""
        return self.history.column(role_of)

    @cached_property
    def traits(self) -> dict[int, Traits]:
        """The traits of the few messages that have any."""
        traits = self.history.column(traits_of)
        return dict(zip(compress(count(), traits), filter(None, traits), strict=True))

    @cached_property
    def ours(self) -> set[int]:
        """The digest, recalled passages and bridges."""
        return {at for at, traits in self.traits.items() if traits.ours}

    @cached_property
    def digest(self) -> int | None:
        """Where the digest stands."""
        return max((at for at in self.ours if self.traits[at].ours == "digest"), default=None)

    @cached_property
    def turns(self) -> list[range]:
        """The positions of each turn.

        Recalled passages belong to the turn that they were added to. A server tool's result may
        come in a later message than its call, and then all between them is one turn.
        """
        joined: set[int] = set()
        calls: dict[str, int] = {}
        for at, traits in self.traits.items():
            if traits.ours == "recall":
                joined |= {at + 1, at + 2}
            opened = [calls[call] for call in traits.continues if call in calls]
            joined.update(range(min(opened, default=at) + 1, at + 1))
            calls |= dict.fromkeys(traits.opens, at)
        starts = [
            at
            for at, role in enumerate(self.roles)
            if not at or (role != "tool" and at not in joined)
        ]
        return [range(start, end) for start, end in pairwise([*starts, len(self.roles)])]

    @cached_property
    def latest(self) -> int | None:
        """The last message in the user's role that is more than documents."""
        return next(iter(self._voiced), None)

    @cached_property
    def newest(self) -> int | None:
        """The last message in which the user speaks, and not a harness or another agent."""
        return next(filter(self.is_users, self._voiced), None)

    @cached_property
    def _voiced(self) -> list[int]:
        """The messages in the user's role that are more than documents, newest first."""
        return [*compress(count(), self.history.column(voice_of))][::-1]

    @cached_property
    def request(self) -> int | None:
        """The request in hand: the user's first since the assistant finished, else their last.

        A bare "continue" begins no new work, so the request ahead of it is still in hand, unless
        that is long enough to be a pasted document.
        """
        messages = self.history.messages
        if self.newest is None or not is_nudge(messages[self.newest]):
            return self._first_of_round(self.newest)
        nudges = self.history.column(is_nudge)
        asked = (at for at in self._voiced if not nudges[at] and self.is_users(at))
        first = self._first_of_round(next(asked, self.newest))
        if first is not None and len(str(messages[first].content)) <= LONGEST_GUESS:
            return first
        return self._first_of_round(self.newest)

    def _first_of_round(self, last: int | None) -> int | None:
        """The user's first message in the round of work in which they sent this one."""
        roles, voices, since = self.roles, self.history.column(voice_of), 0
        end, digest = last or 0, self.digest
        for at in reversed(range(min(max(end, (digest or 0) + 1), len(roles) - 1))):
            finished = roles[at] == "assistant" and roles[at + 1] != "tool" and at not in self.ours
            if at == digest or (finished and at < end):
                since = at + 1
                break
        asked = (at for at in range(since, end) if voices[at] == "user" and self.is_users(at))
        return next(asked, last)

    def is_users(self, at: int) -> bool:
        """Whether a message is the user's own. One under another name than the task's is not."""
        if self.history.column(voice_of)[at] not in ("user", "greeting"):
            return False
        messages = self.history.messages
        return messages[at].name in (None, self._users_name)

    @cached_property
    def _users_name(self) -> str | None:
        voices = self.history.column(voice_of)
        return self.history.messages[voices.index("user")].name if "user" in voices else None

    @cached_property
    def reminders(self) -> list[int]:
        """The system messages in mid-conversation, each only where it last stands."""
        keys = self.history.keys
        return sorted({keys[at]: at for at in self.traits if self.roles[at] == "system"}.values())

    @cached_property
    def fixed(self) -> set[int]:
        """The messages that stay protected whatever is said later."""
        pins = {
            at for at, traits in self.traits.items() if traits.pinned and self.roles[at] != "system"
        }
        free = max((at + 1 for at, traits in self.traits.items() if traits.compacts), default=0)
        task = () if self.task is None else [self.task]
        return {*pins, *self.reminders, *range(free), *task, *self.kept} - {*self.released}

    @cached_property
    def protected(self) -> set[int]:
        """The messages that are never edited or dropped."""
        asked = {at for at in (self.request, self.newest, self.latest) if at is not None}
        return self.fixed | (asked - {*self.released})

    @cached_property
    def staying(self) -> set[int]:
        """What is never dropped: those, the rest of their turns, and what they need beside them.

        If the task may be a few-shot example, its answer stays, to keep the pair whole. So does the
        message ahead of a system message that cannot be moved to the front.
        """
        messages, task = self.history.messages, self.task
        anchors = self._in_hand.copy()
        if task is not None and task in self.fixed and may_be_example(messages, task):
            anchors.add(task + 1)
        anchors |= {
            at - 1 for at in self.reminders if at in self.fixed and not can_lead(messages[at])
        }
        return {*chain(*(turn for turn in self.turns if not anchors.isdisjoint(turn)))} - self.ours

    @cached_property
    def held(self) -> set[int]:
        """What stays only while it is the work in hand, and so stands after the digest."""
        passing = self._in_hand - self.fixed
        turns = [turn for turn in self.turns if not passing.isdisjoint(turn)]
        return {*chain(*filter(self.fixed.isdisjoint, turns))} - self.ours

    @cached_property
    def _in_hand(self) -> set[int]:
        """The protected messages, and those that the work in hand needs beside them."""
        return self.protected | self._around_latest | self._round_opener

    @cached_property
    def _around_latest(self) -> set[int]:
        """The messages of documents on either side of the latest user message."""
        if self.latest is None or self.latest in self.released:
            return set()
        holders = {at for at, t in self.traits.items() if t.documents and self.roles[at] == "user"}
        start = next(at for at in range(self.latest, -1, -1) if at - 1 not in holders)
        end = next(at for at in count(self.latest + 1) if at not in holders)
        return {*range(start, end)} - {*self.released}

    @cached_property
    def _round_opener(self) -> set[int]:
        """The first reply of the tool round in progress, if it has thinking that later ones lack.

        With manual thinking, Claude requires a round to begin with its thinking.
        """
        after = range(max(self.latest or 0, self.digest or 0), len(self.roles))
        replies = [at for at in after if self.roles[at] == "assistant" and at not in self.ours]
        thinks = (
            any(map(is_signed_thinking, blocks_of(self.history.messages[at]))) for at in replies
        )
        in_progress = self.roles[-1:] == ["tool"]
        return {replies[0]} if in_progress and next(thinks, False) and not all(thinks) else set()

    @cached_property
    def unseen(self) -> int:
        """The first message that the model has not yet answered."""
        back = reversed(range(len(self.roles)))
        return next((at + 1 for at in back if self.roles[at] == "assistant"), 0)

    @cached_property
    def unseen_results(self) -> set[int]:
        """The tool results among those. A short message may follow them, such as a reminder."""
        return {at for at in range(self.unseen, len(self.roles)) if self.roles[at] == "tool"}

    @cached_property
    def clippable(self) -> set[int]:
        """The newest turn, unseen results, and the rest of any turn that a pin keeps whole."""
        return {*self.turns[-1], *self.unseen_results, *self.staying} - self.protected - self.ours


def traits_of(message: BaseMessage) -> Traits | None:
    """A message's traits, or `None` if it is an ordinary one."""
    marks = marks_of(message)
    plain = (
        isinstance(message.content, str) and not marks and message.type in ("ai", "tool", "human")
    )
    if plain and not may_hold_documents(message):
        return None
    size = sum(len(found.text) for found in documents_in(message))
    traits = Traits(
        ours=str(marks.get("role") or ""),
        pinned=bool(marks.get("pinned")) or role_of(message) == "system",
        compacts=any(
            block.get("content") or block.get("encrypted_content")
            for block in compaction_blocks(message)
        ),
        documents=size and min(size / len(content_text(message.content)), 1),
        opens=open_server_calls(message),
        continues=server_results(message),
    )
    return traits if any(traits) else None
