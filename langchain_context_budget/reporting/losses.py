"""Which exact values did the model need, and no longer see?

A recorded reply shows what the model went on to use. The pattern here is not the digest's own,
so that the digest does not mark its own work.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.text import text_of

_WORD = re.compile(r"\w[\w./@-]{2,200}\w", re.ASCII)
_EXACT = re.compile(r"[\d_/@]|[a-z][A-Z]")


@dataclass(frozen=True)
class Loss:
    """A value from earlier on, which the reply at `turn` used and its request did not hold."""

    turn: int
    value: str


class Losses:
    """Follows a conversation, message by message.

    Args:
        fixed: Text that every request holds, such as the tools' schemas.

    Attributes:
        needed: How many times a reply has used a value from earlier on.
        lost: Those times that its request did not hold it.
    """

    def __init__(self, fixed: str) -> None:
        self.needed = 0
        self.lost: list[Loss] = []
        self._fixed = fixed
        self._said: set[str] = set()
        self._in_view: set[str] = set()
        self._left = ""

    def see(self, message: BaseMessage) -> None:
        """Note a message that has joined the conversation."""
        values = _values(text_of(message))
        self._said.update(values)
        self._in_view.update(values)

    def shed(self, shown: Sequence[BaseMessage]) -> None:
        """Note that a compaction has left only these messages."""
        self._in_view.clear()
        self._left = "\n".join([self._fixed, *map(text_of, shown)])

    def check(self, reply: BaseMessage, turn: int) -> None:
        """Hold a reply against what is in view."""
        used = [value for value in _values(text_of(reply)) if value in self._said]
        self.needed += len(used)
        self.lost += [Loss(turn, v) for v in used if v not in self._in_view and v not in self._left]


def _values(text: str) -> Iterable[str]:
    return [*filter(_EXACT.search, dict.fromkeys(_WORD.findall(text)))]
