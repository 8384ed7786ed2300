"""The structure of a conversation: who speaks, where turns start, and what is protected.

A turn is a user message, or an assistant message with all its tool results. Protected are system
messages, the task, the latest user message, pins, and a provider's own compaction block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, pairwise, takewhile
from typing import Any, Literal, NamedTuple

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    FunctionMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)

from langchain_context_budget.messages.blocks import blocks_of, compaction_blocks
from langchain_context_budget.messages.documents import (
    documents_in,
    may_hold_documents,
    words_around,
)
from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.text import content_text

Role = Literal["system", "user", "assistant", "tool"]

_SPEAKERS: dict[str, Role] = {"ai": "assistant", "tool": "tool", "human": "user"}
_ROLES: dict[str | None, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "tool": "tool",
}


def role_of(message: BaseMessage) -> Role:
    """Who speaks. Anthropic's tool results, which come in a user message, count as a tool's."""
    if isinstance(message.content, str) and message.type in _SPEAKERS:
        return _SPEAKERS[message.type]
    if isinstance(message, AIMessage):
        return "assistant"
    if isinstance(message, ToolMessage | FunctionMessage):
        return "tool"
    if isinstance(message, SystemMessage):
        return "system"
    if any(block.get("type") == "tool_result" for block in blocks_of(message)):
        return "tool"
    return _ROLES.get(vars(message).get("role"), "user")


def user_words(message: BaseMessage) -> str:
    """What the user wrote in a message: nothing of a tool's, a document's or ours."""
    if marks_of(message).get("role"):
        return ""
    if role_of(message) == "user":
        return words_around(message)
    if message.type == "human":
        return content_text([b for b in blocks_of(message) if b.get("type") == "text"])
    return ""


def as_messages(items: Sequence[Any]) -> list[BaseMessage]:
    """`convert_to_messages`, which costs more than all of metering, only where it is needed."""
    plain = all(issubclass(kind, BaseMessage) for kind in set(map(type, items)))
    return list(items) if plain else convert_to_messages(items)


def leading_system(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The system messages at the front. They may change on every call, so they are not history."""
    return [*takewhile(lambda message: role_of(message) == "system", messages)]


def split_system(messages: Sequence[BaseMessage]) -> tuple[list[BaseMessage], History]:
    """The leading system messages, and the history after them."""
    system = leading_system(messages)
    return system, History.of(messages[len(system) :])


class Traits(NamedTuple):
    """The rare things about a message that the policy must know.

    Attributes:
        ours: It is the digest or a bridge.
        kept: It is protected wherever it stands.
        seals: It holds Anthropic's compaction block, which makes all before it free and final.
        documents: The share of its text that is retrieved documents.
    """

    ours: bool
    kept: bool
    seals: bool
    documents: float


@dataclass(frozen=True)
class Outline:
    """The structure of one history, by position.

    Attributes:
        traits: Those of the few messages that have any.
        task: The first message in which the user speaks.
        latest: The last one.
    """

    roles: list[Role]
    traits: dict[int, Traits]
    task: int | None
    latest: int | None

    @classmethod
    def of(cls, history: History) -> Outline:
        """Outline a history, looking only at the messages that are new in it."""
        roles, traits = history.column(role_of), history.column(traits_of)
        speaks = history.column(_speaks)
        task = latest = None
        if True in speaks:
            task, latest = speaks.index(True), len(speaks) - 1 - speaks[::-1].index(True)
        notable = dict(zip(compress(count(), traits), filter(None, traits), strict=True))
        return cls(roles, notable, task, latest)

    @cached_property
    def turns(self) -> list[range]:
        """The positions of each turn."""
        starts = [at for at, role in enumerate(self.roles) if role != "tool" or not at]
        return [range(start, end) for start, end in pairwise([*starts, len(self.roles)])]

    @cached_property
    def ours(self) -> set[int]:
        """The digest and its bridges."""
        return {at for at, traits in self.traits.items() if traits.ours}

    @cached_property
    def fixed(self) -> set[int]:
        """The messages that are protected for good, whatever is said later."""
        kept = {at for at, traits in self.traits.items() if traits.kept}
        sealed = max((at for at, traits in self.traits.items() if traits.seals), default=0)
        return kept | {*range(sealed)} | ({self.task} if self.task is not None else set())

    @cached_property
    def protected(self) -> set[int]:
        """The messages that are never edited or dropped."""
        return self.fixed | ({self.latest} if self.latest is not None else set())

    @cached_property
    def staying(self) -> set[int]:
        """What is never dropped: those, the rest of their turns, and all of `asking`."""
        whole = (turn for turn in self.turns if not self.protected.isdisjoint(turn))
        return {*chain(*whole), *self.asking}

    @cached_property
    def asking(self) -> range:
        """The turn of the latest user message, and messages of documents on either side of it."""
        if self.latest is None:
            return range(0)
        turn = next(turn for turn in reversed(self.turns) if self.latest in turn)
        holders = {at for at, t in self.traits.items() if t.documents and self.roles[at] == "user"}
        start = next(at for at in range(turn.start, -1, -1) if at - 1 not in holders)
        return range(start, next(at for at in count(turn.stop) if at not in holders))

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
    plain = isinstance(message.content, str) and not marks and message.type in _SPEAKERS
    if plain and not may_hold_documents(message):
        return None
    compactions = compaction_blocks(message)
    size = sum(len(found.text) for found in documents_in(message))
    traits = Traits(
        ours=bool(marks.get("role")),
        kept=bool(marks.get("pinned") or compactions) or role_of(message) == "system",
        seals=any(block.get("content") for block in compactions),
        documents=size and min(size / len(content_text(message.content)), 1),
    )
    return traits if any(traits) else None


def _speaks(message: BaseMessage) -> bool:
    """A user's message counts even if it is empty, but not if it is only documents."""
    if message.type in ("ai", "tool"):
        return False
    return bool(user_words(message)) or (role_of(message) == "user" and not traits_of(message))
