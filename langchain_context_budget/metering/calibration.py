"""Learn a provider's tokenizer from the usage that it reports.

A prompt costs the dot product of its make-up and the provider's weights, and each reported figure
is a noisy measurement of that. A Kalman filter keeps the weights and their covariance, so the
margin is wide for the kinds of content that the provider has not yet been seen to count, and one
kind teaches nothing about another.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import hypot, sqrt
from operator import mul

from langchain_context_budget.metering.families import Family
from langchain_context_budget.metering.kinds import FACE_VALUE, NOTHING, Kinds
from langchain_context_budget.metering.text import Counter

_SIGMAS = 2.5
_SURPRISE = 3.0

# Standard deviations of the weights before any usage is seen.
_OPAQUE = Kinds(framing=0.05, requests=4, media=0.2, reasoning=0.3)
_DOUBTS = {
    "own": _OPAQUE._replace(tokens=0.002, schema=0.03, messages=0.2, calls=2),
    "measured": _OPAQUE._replace(
        tokens=0.025, rare=0.1, digits=0.1, symbols=0.04, cjk=0.06, foreign=0.05, schema=0.08, messages=1, calls=5
    ),
    "unknown": Kinds(0.03, 0.005, 0.4, 0.2, 0.08, 0.16, 0.14, 0.12, 0.3, 25, 2, 10, 0.3, 0.4),
}
_TEMPLATE_DOUBT = _DOUBTS["own"]._replace(schema=0.12, requests=12, messages=1, calls=6)

# How much one message differs from another of the same make-up, even when the weights are known.
_SCATTER = Kinds(tokens=0.002, schema=0.02, calls=1, media=0.1, reasoning=0.2)
_ESTIMATE_SCATTER = Kinds(tokens=0.045, digits=0.03, symbols=0.04, cjk=0.05, foreign=0.02)
_DIFFERENCE_SCATTER = 0.2
_LEAST_SCATTER = 2.0

# What a small local model may add to a count made for the famous name that it answers to.
_IMPOSTOR = Kinds(rare=1.5, digits=0.6, symbols=0.2, cjk=0.6, foreign=0.5)
_IMPOSTOR_PROSE = 200
_CONVINCING = 300

_AFFORDABLE, _AFFORDABLE_SHARE = 1_500, 0.1
_AGREEMENT = 0.03

Matrix = tuple[Kinds, ...]


@dataclass(frozen=True)
class Calibration:
    """What is believed about one provider's count. Learning gives a new one.

    Attributes:
        weights: The best estimate of each weight.
        covariance: The uncertainty in them.
        scatter: The error that remains for each unit of content.
        unproven: The amount of each kind still to be seen before the model's name is believed.
        contradicted: Whether the provider has been seen to count otherwise than expected.
    """

    weights: Kinds
    covariance: Matrix
    scatter: Kinds
    unproven: Kinds | None
    contradicted: bool = False

    @classmethod
    def initial(cls, family: Family, counter: Counter, *, vouched: bool) -> Calibration:
        """The belief before any call. `vouched` says that the endpoint is what its name says."""
        if counter.source:
            doubt = _TEMPLATE_DOUBT if family.tokenizer == "unknown" else _DOUBTS["own"]
            return cls(FACE_VALUE, _widened(_CERTAIN, doubt), _SCATTER, None)
        scatter = _SCATTER if counter.encode else _SCATTER.plus(_ESTIMATE_SCATTER)
        trusted = vouched or family.tokenizer == "unknown"
        unproven = None if trusted else Kinds._make([_CONVINCING] * len(NOTHING))
        return cls(family.weights, _widened(_CERTAIN, _DOUBTS[family.tokenizer]), scatter, unproven)

    def margin(self, kinds: Kinds) -> float:
        """How far the true cost of `kinds` may exceed the estimate."""
        # A request refused for doubt alone is never sent, and so never removes the doubt.
        affordable = max(_AFFORDABLE, _AFFORDABLE_SHARE * kinds.dot(self.weights))
        doubt = min(_SIGMAS * sqrt(self._variance(kinds)), affordable)
        return hypot(doubt, _SIGMAS * self._noise(kinds)) + self._allowance(kinds)

    def explains(self, kinds: Kinds, tokens: float) -> bool:
        """Whether `kinds` could well cost this much."""
        spread = sqrt(self._variance(kinds) + self._noise(kinds) ** 2)
        return abs(tokens - kinds.dot(self.weights)) <= _SURPRISE * spread

    def counts_as_we_do(self, kinds: Kinds) -> bool:
        """Whether the provider's count of this text is our own, whatever framing it adds."""
        text = kinds._replace(schema=0, framing=0, requests=0, messages=0, calls=0, media=0, reasoning=0)
        return abs(text.dot(self.weights) - text.tokens) <= _AGREEMENT * text.tokens

    def taught(self, kinds: Kinds, tokens: float) -> Calibration:
        """The belief after learning that `kinds` cost `tokens`."""
        belief, noise = self, self._noise(kinds)
        error = tokens - kinds.dot(self.weights)
        if not self.explains(kinds, tokens):
            # What was learned, or the model's name, has misled us: be as open as to a stranger.
            covariance = _widened(self.covariance, _DOUBTS["unknown"])
            belief = replace(self, covariance=covariance, unproven=None, contradicted=True)
            if not belief.explains(kinds, tokens):
                belief = replace(belief, covariance=_widened(covariance, _FAR_OFF))
        if not belief.explains(kinds, tokens):
            # No tokenizer accounts for the rest, so the request held something that we did not see.
            noise = abs(error) / (1 if kinds.requests else _SURPRISE)
        gains = [kinds.dot(row) for row in belief.covariance]
        total = kinds.dot(gains) + noise**2
        weights = belief.weights.plus(gain * error / total for gain in gains)
        covariance = tuple(
            row.minus(gain * other / total for other in gains)
            for row, gain in zip(belief.covariance, gains, strict=True)
        )
        unproven = belief.unproven and belief.unproven.minus(kinds)
        return replace(belief, weights=weights, covariance=covariance, unproven=unproven)

    def _variance(self, kinds: Kinds) -> float:
        rows = zip(kinds, self.covariance, strict=True)
        return max(sum(amount * kinds.dot(row) for amount, row in rows if amount), 0)

    def _noise(self, kinds: Kinds) -> float:
        """The further a tokenizer is from ours, the less the make-up of a text says of its cost."""
        differences = map(mul, kinds, self.weights.minus(FACE_VALUE))
        return hypot(_LEAST_SCATTER, *map(mul, kinds, self.scatter), _DIFFERENCE_SCATTER * hypot(*differences))

    def _allowance(self, kinds: Kinds) -> float:
        if self.unproven is None:
            return 0
        unseen = Kinds._make(max(a, 0) * (left > 0) for a, left in zip(kinds, self.unproven, strict=True))
        plain = unseen._replace(digits=0, cjk=0, foreign=0)
        prose = min(plain.dot(_IMPOSTOR) + 5 * unseen.requests, _IMPOSTOR_PROSE)
        return min(prose + unseen.minus(plain).dot(_IMPOSTOR), _AFFORDABLE)


_CERTAIN: Matrix = (NOTHING,) * len(NOTHING)
_FAR_OFF = Kinds(tokens=0.3, characters=0.03, digits=0.2, cjk=0.2, foreign=0.2, schema=0.3, requests=50, messages=5, calls=15)


def _widened(covariance: Matrix, doubt: Kinds) -> Matrix:
    """Raise each weight's variance to at least what `doubt` says."""
    return tuple(
        Kinds._make(max(value, doubt[i] ** 2) if i == j else value for j, value in enumerate(row))
        for i, row in enumerate(covariance)
    )
