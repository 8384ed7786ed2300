"""Correct one conversation's counts by the input tokens that its provider reports.

A reported figure is the anchor for the exact prompt that it measured, so a request that extends
that prompt has only its new messages estimated. Estimates are scaled by the ratio of that
figure to our own count.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from langchain_context_budget.metering import usage
from langchain_context_budget.metering.kinds import NOTHING, Kinds
from langchain_context_budget.metering.margins import Uncertainty

_LEAST_RATIO, _MOST_RATIO = 0.6, 4.5
_ENOUGH = 300
"""Tokens of text that say something of a tokenizer. Less is mostly the chat template."""

_INFLATED = 1.3
_AGREEMENT = 0.03
# Truncation needs a window to truncate to. Figures this small come from test doubles.
_SMALLEST_WINDOW = 128
_SMALLEST_LOSS = 150


class Prompt(NamedTuple):
    """One request, as we count it.

    Attributes:
        head: The hash of its system messages and keywords.
        chain: The hash of its other messages.
        kinds: Its make-up.
        newest: That of the latest reply and what follows it, which the last request did not hold.
        hosted: Whether it offers tools that the provider runs itself.
        added: What it adds to the prompt that was measured last. `None` if it does not extend that.
    """

    head: str
    chain: str
    kinds: Kinds
    newest: Kinds
    hosted: bool
    added: Kinds | None


class Measured(NamedTuple):
    """A prompt, the provider's count of it, and how far that is above our own."""

    prompt: Prompt
    tokens: int
    excess: float


@dataclass(frozen=True)
class Calibration:
    """What the reported figures of one conversation have shown. Each figure gives a new one.

    Attributes:
        usual: The weights of the model's family.
        uncertainty: What may be wrong with those.
        latest: The last figure that was believed.
        smallest: The one for the smallest prompt, which best reveals a hidden system prompt.
        overstated: The last figure that was far higher than expected, believed or not.
        refusals: The size of each recent request that overflowed with no figure, and its expiry.
        shortfall: How far `latest` was under what we expected, as a share of it.
        doubted: The last figure, if it was too high to be believed by itself.
    """

    usual: Kinds
    uncertainty: Uncertainty
    latest: Measured | None = None
    smallest: Measured | None = None
    overstated: int = 0
    refusals: tuple[tuple[int, float], ...] = ()
    shortfall: float = 0
    doubted: Measured | None = None

    @cached_property
    def weights(self) -> Kinds:
        """What each kind of content costs in this conversation."""
        if not self.latest or not self.smallest or self.latest.excess == self.smallest.excess == 0:
            return self.usual
        first, last, per_message = self.smallest, self.latest, 0.0
        growth = last.prompt.kinds.minus(first.prompt.kinds)
        extra = last.excess - first.excess
        # No tokenizer adds this much. Reasoning that we cannot see does, with every reply.
        if growth.messages > 0 and extra > _MOST_RATIO * max(growth.dot(self.usual), _ENOUGH / 2):
            last, per_message = first, extra / growth.messages
        # Nor this much to the smallest prompt: that is a part which we are not shown.
        hidden = first.tokens > _MOST_RATIO * first.prompt.kinds.dot(self.usual)
        excess = last.excess - first.excess if hidden else last.excess + self._absent(first)
        # A short prompt says little of its text, and so does one that is mostly media.
        text, other = self._split(last.prompt.kinds)
        ratio = 1 + excess * text / (text**2 + (2 * other) ** 2 + (_ENOUGH / 2) ** 2)
        usual, ratio = self.usual, min(max(ratio, _LEAST_RATIO), _MOST_RATIO)
        return usual.times(ratio)._replace(
            messages=per_message, images=usual.images, media=usual.media, reasoning=usual.reasoning
        )

    @cached_property
    def agrees(self) -> bool:
        """Whether the provider seems to count text as we do, whatever framing it adds."""
        return abs(self.weights.tokens / self.usual.tokens - 1) <= _AGREEMENT

    def predict(self, prompt: Prompt) -> tuple[float, float]:
        """The best estimate of a prompt, and its margin."""
        known, new = self._known_part(prompt)
        new_tokens = new.dot(self.weights)
        tokens = max(known + new_tokens, usage.least(prompt.kinds))
        uncertainty = self.uncertainty if self._as_expected else self.uncertainty.disproved()
        margin = uncertainty.margin(new, self._unlike(new), new_tokens, tokens)
        # One low figure frees no room until the next one bears it out.
        return tokens, margin + self.shortfall * tokens

    def after(self, prompt: Prompt, reported: int, window: float) -> tuple[Calibration, bool]:
        """Take in a reply that reported this many input tokens.

        Returns:
            The new calibration, and whether the provider must have dropped part of the prompt.
        """
        if reported == self.overstated:  # A test double reports one figure for every prompt.
            same = self.latest and self.latest.prompt.kinds == prompt.kinds
            return self if same else self._afresh(), False
        if self._was_too_high(prompt, reported):
            return self._afresh().measured(prompt, reported), False
        if reported < (least := self._least(prompt)):
            return self, self._is_truncated(prompt, reported, least)
        return self._weighing(prompt, reported, window), False

    def _absent(self, figure: Measured) -> float:
        """The framing that we count and the provider seems not to add, such as a tool prompt.

        Taken for cheaper text, it would make every longer prompt seem smaller than it is.
        """
        kinds = figure.prompt.kinds
        if figure.excess >= 0 or self.uncertainty.explains(kinds, figure.excess):
            return 0
        return min(-figure.excess, kinds.framing * self.usual.framing)

    def _is_truncated(self, prompt: Prompt, reported: int, least: float) -> bool:
        # Some servers report only what their cache did not hold.
        newest = prompt.newest.dot(self.weights)
        uncached = usage.least(prompt.newest) <= reported <= _INFLATED * newest + 50
        return _SMALLEST_WINDOW <= reported <= least - _SMALLEST_LOSS and not uncached

    def _weighing(self, prompt: Prompt, reported: int, window: float) -> Calibration:
        """The calibration after a figure that could be the prompt's, unless it is too high."""
        known, new = self._known_part(prompt)
        expected = known + new.dot(self.weights)
        if expected <= reported <= _INFLATED * expected:
            return self.measured(prompt, reported)
        if reported < expected:
            tokens, margin = self.predict(prompt)
            shortfall = max((tokens - margin) / reported - 1, 0)
            return replace(self.measured(prompt, reported), shortfall=shortfall)
        noted = replace(self, overstated=reported)
        if prompt.hosted:
            return noted
        if reported <= max(known + usage.most(new), expected + usage.most(NOTHING)):
            return noted.measured(prompt, reported)
        # An excess that stays is something that we are not shown. One that goes was other work.
        figure = self._figure(prompt, reported)
        first = self.doubted
        if first and 0.9 * first.excess <= min(figure.excess, window / 2):
            return noted.measured(first.prompt, first.tokens).measured(prompt, reported)
        return replace(noted, doubted=figure)

    def measured(self, prompt: Prompt, tokens: int) -> Calibration:
        """The calibration that takes `tokens` as the size of a prompt."""
        latest, smallest = self._figure(prompt, tokens), self.smallest
        if not smallest or prompt.kinds.tokens <= smallest.prompt.kinds.tokens:
            smallest = latest
        return self._resting_on(latest, smallest)

    def _afresh(self) -> Calibration:
        return self._resting_on(None, None)

    def _resting_on(self, latest: Measured | None, smallest: Measured | None) -> Calibration:
        """This calibration with other figures, and no doubt about them."""
        return Calibration(
            self.usual, self.uncertainty, latest, smallest, self.overstated, self.refusals
        )

    def _known_part(self, prompt: Prompt) -> tuple[float, Kinds]:
        """The tokens of a prompt that need no estimate, and the make-up of the rest."""
        if self.latest and prompt.added:
            return self.latest.tokens, prompt.added
        if not self.smallest:
            return 0, prompt.kinds
        # What we are not shown is in every request, unless it was in media that have since gone.
        kinds = self.smallest.prompt.kinds
        if self._split(prompt.kinds)[1] < self._split(kinds)[1]:
            return 0, prompt.kinds
        return max(self.smallest.tokens - kinds.dot(self.weights), 0), prompt.kinds

    def _unlike(self, new: Kinds) -> Kinds:
        """How new content differs from the mix of text that the ratio was measured on."""
        if not self.latest:
            return new
        seen = self.latest.prompt.kinds
        share = min(new.tokens / max(seen.tokens, 1), seen.tokens / _ENOUGH)
        if self.uncertainty.exact and self._as_expected:  # Each kind seen is as we count it.
            return Kinds._make(a if b < _ENOUGH else 0 for a, b in zip(new, seen, strict=True))
        return new.minus(seen._replace(images=0, media=0, reasoning=0).times(share))

    @cached_property
    def _as_expected(self) -> bool:
        latest = self.latest
        if not latest or not latest.excess:
            return True
        return self.uncertainty.explains(latest.prompt.kinds, latest.excess)

    def _least(self, prompt: Prompt) -> float:
        """The fewest tokens that a provider which read the whole prompt could report."""
        least = usage.least(prompt.kinds)
        if not self.latest or not prompt.added:
            return least
        # It may have stopped reading earlier reasoning, of which we have only a rough measure.
        kinds = self.latest.prompt.kinds
        unread = 2 * kinds.reasoning + self.weights.messages * kinds.messages
        return max(least, self.latest.tokens - unread + usage.least(prompt.added))

    def _was_too_high(self, prompt: Prompt, reported: int) -> bool:
        """Whether a figure near our own count shows that it was the last one that was wrong."""
        if not self.latest or not prompt.added:
            return False
        return 0.8 * self.latest.tokens > reported >= 0.9 * prompt.kinds.dot(self.usual)

    def _figure(self, prompt: Prompt, tokens: int) -> Measured:
        return Measured(prompt, tokens, tokens - prompt.kinds.dot(self.usual))

    def _split(self, kinds: Kinds) -> tuple[float, float]:
        """Our own count of the text, and that of media and reasoning."""
        other = kinds.images + kinds.media + kinds.reasoning
        return kinds.dot(self.usual) - other, other
