"""The make-up of a prompt, in the terms in which tokenizers differ from one another."""

from collections.abc import Iterable
from operator import add, mul, sub
from typing import NamedTuple


class Kinds(NamedTuple):
    """How much of each kind of content there is, or, as weights, what one unit of each costs.

    A prompt's cost is the dot product of the two. The kinds overlap: a digit also counts towards
    `tokens` and `characters`, so its weight is only what it costs beyond those.

    Attributes:
        tokens: Tokens of text, by the local counter.
        characters: Characters of text.
        rare: Tokens too uncommon for a small vocabulary to hold whole.
        digits: Digits, which many tokenizers take one at a time.
        symbols: Punctuation and line breaks.
        cjk: UTF-8 bytes of Chinese, Japanese and Korean.
        foreign: UTF-8 bytes of all else outside ASCII.
        schema: The share of `tokens` that is tool and response schemas.
        framing: Tokens that the provider is known to add around the text.
        requests: One for a whole prompt.
        messages: Messages.
        calls: Tool calls and tool results.
        images: Tokens of images, whose rules are well known.
        media: Tokens of audio, video and PDFs, whose rules are not.
        reasoning: Tokens of replayed reasoning.
    """

    tokens: float = 0
    characters: float = 0
    rare: float = 0
    digits: float = 0
    symbols: float = 0
    cjk: float = 0
    foreign: float = 0
    schema: float = 0
    framing: float = 0
    requests: float = 0
    messages: float = 0
    calls: float = 0
    images: float = 0
    media: float = 0
    reasoning: float = 0

    def plus(self, other: Iterable[float]) -> Kinds:
        """Add kind by kind."""
        return tuple.__new__(Kinds, map(add, self, other))

    def minus(self, other: Iterable[float]) -> Kinds:
        """Subtract kind by kind."""
        return tuple.__new__(Kinds, map(sub, self, other))

    def times(self, factor: float) -> Kinds:
        """Scale every kind."""
        return Kinds._make(amount * factor for amount in self)

    def dot(self, weights: Iterable[float]) -> float:
        """The cost of this much at these weights."""
        return float(sum(map(mul, self, weights)))


NOTHING = Kinds()
FACE_VALUE = Kinds(tokens=1, framing=1, images=1, media=1, reasoning=1)
"""The weights of a provider that counts exactly as we do."""
