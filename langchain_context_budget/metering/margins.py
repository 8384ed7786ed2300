"""How far a provider's count may lie above an estimate."""

from dataclasses import dataclass
from math import hypot
from operator import mul

from langchain_context_budget.metering.counters import Counter
from langchain_context_budget.metering.families import Family
from langchain_context_budget.metering.kinds import FACE_VALUE, NOTHING, Kinds

# The standard deviation of each weight, by how well we know the model's tokenizer.
_ANY = Kinds(framing=0.05, requests=4, images=0.03, media=0.3, reasoning=0.3)
_OWN = _ANY._replace(tokens=0.004, schema=0.03, messages=0.2, calls=2)
_OWN_BUT_TEMPLATE = _OWN._replace(schema=0.12, requests=12, messages=1, calls=6, images=0.3)
_MEASURED = _ANY._replace(
    tokens=0.033, rare=0.2, digits=0.1, symbols=0.04, cjk=0.06, foreign=0.05,
    schema=0.08, messages=1, calls=5,
)  # fmt: skip
_UNKNOWN = Kinds(
    tokens=0.05, rare=0.4, digits=0.26, symbols=0.08, cjk=0.22, foreign=0.17, schema=0.12,
    framing=0.3, requests=25, messages=2, calls=10, images=0.3, media=0.3, reasoning=0.4,
)  # fmt: skip

# How much two texts of the same make-up differ in cost, even when the weights are right.
_NOISE = Kinds(tokens=0.002, schema=0.02, calls=1, images=0.02, media=0.1, reasoning=0.15)
_NO_VOCABULARY_NOISE = Kinds(tokens=0.042, digits=0.03, symbols=0.04, cjk=0.05, foreign=0.02)
_OTHER_VOCABULARY_NOISE = 0.015
_LEAST_NOISE = 2.0

# What a small local model may add to a count that was made for the famous name it answers to.
_SMALL_MODEL = Kinds(digits=0.6, cjk=0.6, foreign=0.5, schema=0.6)
_SMALL_MODEL_PROSE = Kinds(tokens=0.08, rare=1.2, symbols=0.1, messages=1, requests=20)
_MOST_FOR_PROSE = 200

_WEIGHT_SIGMAS, _NOISE_SIGMAS = 2.5, 3.0
_MOST, _MOST_SHARE = 1_500, 0.1
_SLACK, _SLACK_SHARE = 24, 0.01


@dataclass(frozen=True)
class Uncertainty:
    """What may be wrong with our way of counting for one model.

    Attributes:
        weights: The standard deviation of each weight.
        noise: That of the cost of each unit of content, given the right weights.
        small_model: What each kind may cost besides, if a small model answers under this name.
        exact: Whether we count with the model's own tokenizer.
    """

    weights: Kinds
    noise: Kinds
    small_model: Kinds | None
    exact: bool

    def margin(self, new: Kinds, unlike: Kinds, new_tokens: float, tokens: float) -> float:
        """The margin of a prompt.

        Args:
            new: The part of it that the provider has not measured.
            unlike: How that part differs from the kind of text that the provider has measured.
            new_tokens: The estimate of that part.
            tokens: The estimate of the whole.
        """
        # A request that is refused for its margin alone is never sent, and so never measured.
        most = max(_MOST, _MOST_SHARE * new_tokens)
        error = min(_WEIGHT_SIGMAS * hypot(*map(mul, unlike, self.weights)), most)
        margin = hypot(error, _NOISE_SIGMAS * hypot(_LEAST_NOISE, *map(mul, new, self.noise)))
        if self.small_model:
            more = [max(amount, 0) for amount in unlike]
            prose = min(_SMALL_MODEL_PROSE.dot(more), _MOST_FOR_PROSE)
            allowance = min(prose + self.small_model.dot(more), _MOST)
            # The widest errors in the weights already allow for a small model.
            margin = max(margin, allowance) if self.weights is _UNKNOWN else margin + allowance
        return margin if self.exact else margin + _SLACK + _SLACK_SHARE * tokens

    def explains(self, kinds: Kinds, error: float) -> bool:
        """Whether an estimate of `kinds` could well be off by `error` tokens."""
        parts = (*map(mul, kinds, self.weights), *map(mul, kinds, self.noise), _LEAST_NOISE)
        return abs(error) <= _NOISE_SIGMAS * hypot(*parts)

    def disproved(self) -> Uncertainty:
        """The uncertainty once the provider has been seen to count in some other way."""
        noise = self.noise._replace(tokens=max(self.noise.tokens, _OTHER_VOCABULARY_NOISE))
        return Uncertainty(_UNKNOWN, noise, self.small_model, exact=False)


def uncertainty_of(family: Family, counter: Counter, *, at_vendor: bool) -> Uncertainty:
    """The uncertainty before any call. Only `at_vendor` is a model sure to be what it is called."""
    own = family.tokenizer == "own"
    if counter.source:
        return Uncertainty(_OWN if own else _OWN_BUT_TEMPLATE, _NOISE, None, exact=True)
    noise = _NOISE.plus(NOTHING if counter.encode else _NO_VOCABULARY_NOISE)
    if not own:
        noise = noise._replace(tokens=hypot(noise.tokens, _OTHER_VOCABULARY_NOISE))
    # The further a tokenizer is from ours, the less a text's make-up says of its cost.
    distance = family.weights.minus(FACE_VALUE).times(0.25)
    noise = Kinds._make(map(hypot, noise, distance._replace(tokens=distance.tokens / 3)))
    if family.tokenizer == "unknown":
        return Uncertainty(_UNKNOWN, noise, None, exact=False)
    # Only OpenAI's schemas are much shorter than the JSON that a small model would be shown.
    small_model = None if at_vendor else _SMALL_MODEL._replace(schema=_SMALL_MODEL.schema * own)
    exact = own and counter.encode is not None
    return Uncertainty(_OWN if own else _MEASURED, noise, small_model, exact)
