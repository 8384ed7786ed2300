"""Learn a provider's tokenizer from the usage that it reports.

A prompt costs the dot product of its make-up and the provider's weights, and each reported figure
is a noisy measurement of that. A Kalman filter keeps the weights and their covariance, so the
margin stays wide for each kind of content until the provider has been seen to count it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import hypot, sqrt
from operator import mul

from langchain_context_budget.metering.counters import Counter
from langchain_context_budget.metering.families import Family
from langchain_context_budget.metering.kinds import FACE_VALUE, NOTHING, Kinds

Matrix = tuple[Kinds, ...]

# Standard deviations of the weights before any usage is seen, by how well we know the tokenizer.
_OPAQUE = Kinds(framing=0.05, requests=4, images=0.03, media=0.3, reasoning=0.3)
_OWN = _OPAQUE._replace(tokens=0.004, schema=0.03, messages=0.2, calls=2)
_OWN_BUT_TEMPLATE = _OWN._replace(schema=0.12, requests=12, messages=1, calls=6, images=0.3)
_MEASURED = _OPAQUE._replace(
    tokens=0.033, rare=0.2, digits=0.1, symbols=0.04, cjk=0.06, foreign=0.05,
    schema=0.08, messages=1, calls=5,
)  # fmt: skip
_UNKNOWN = Kinds(
    tokens=0.035, rare=0.4, digits=0.26, symbols=0.08, cjk=0.2, foreign=0.17, schema=0.12,
    framing=0.3, requests=25, messages=2, calls=10, images=0.3, media=0.3, reasoning=0.4,
)  # fmt: skip
_FAR_OFF = Kinds(
    tokens=0.3, digits=0.2, cjk=0.2, foreign=0.2, schema=0.3, requests=50, messages=5, calls=15
)
# One deviation towards a gateway that has no tokenizer, and divides the length by four.
_BY_LENGTH = Kinds(tokens=-1, characters=0.25).times(0.2)

# How much two texts of the same make-up differ in cost, even when the weights are known.
_SCATTER = Kinds(tokens=0.002, schema=0.02, calls=1, images=0.02, media=0.1, reasoning=0.15)
_ESTIMATE_SCATTER = Kinds(tokens=0.042, digits=0.03, symbols=0.04, cjk=0.05, foreign=0.02)
_BORROWED_SCATTER = 0.015
_DIFFERENCE_SCATTER = 0.25
_LEAST_SCATTER = 2.0

# What a small local model may add to a count made for the famous name that it answers to.
_IMPOSTOR = Kinds(digits=0.6, cjk=0.6, foreign=0.5, schema=0.6)
_IMPOSTOR_PROSE = Kinds(tokens=0.08, rare=1.2, symbols=0.1, messages=1, requests=20)
_MOST_FOR_PROSE = 200
_CONVINCING = 300

_DOUBT_SIGMAS, _NOISE_SIGMAS, _SURPRISE = 2.5, 3.0, 3.0
_AFFORDABLE, _AFFORDABLE_SHARE = 1_500, 0.1
_SLACK, _SLACK_SHARE = 24, 0.01
_AGREEMENT = 0.03


@dataclass(frozen=True)
class Calibration:
    """What is believed about one provider's count. Learning gives a new one.

    Attributes:
        weights: The best estimate of each weight.
        covariance: The uncertainty in them.
        scatter: The error that remains in each unit of content.
        predictable: Whether we have the model's tokenizer, and no figure has surprised us.
        unproven: How much of each kind is still to be seen before the model's name is believed.
    """

    weights: Kinds
    covariance: Matrix
    scatter: Kinds
    predictable: bool
    unproven: Kinds | None = None

    @classmethod
    def initial(cls, family: Family, counter: Counter, *, vouched: bool) -> Calibration:
        """The belief before any call. `vouched` says that the model is what its name says."""
        certain = (NOTHING,) * len(NOTHING)
        if counter.source:
            doubt = _OWN if family.tokenizer == "own" else _OWN_BUT_TEMPLATE
            return cls(FACE_VALUE, _widened(certain, doubt), _SCATTER, predictable=True)
        own = family.tokenizer == "own"
        scatter = _SCATTER if counter.encode else _SCATTER.plus(_ESTIMATE_SCATTER)
        if not own:
            scatter = scatter._replace(tokens=hypot(scatter.tokens, _BORROWED_SCATTER))
        if family.tokenizer == "unknown":
            return cls(family.weights, _opened(certain), scatter, predictable=False)
        covariance = _widened(certain, _OWN if own else _MEASURED)
        # Only OpenAI's schemas are much shorter than the JSON that an impostor would count.
        unproven = Kinds._make([_CONVINCING] * len(NOTHING))._replace(schema=_CONVINCING * own)
        predictable = own and counter.encode is not None
        return cls(family.weights, covariance, scatter, predictable, None if vouched else unproven)

    def margin(self, new: Kinds, tokens: float) -> float:
        """How far a prompt may exceed its estimate of `tokens`, when `new` was not measured."""
        # A request refused for doubt alone is never sent, and so never removes the doubt.
        affordable = max(_AFFORDABLE, _AFFORDABLE_SHARE * new.dot(self.weights))
        doubt = min(_DOUBT_SIGMAS * sqrt(self._variance(new)), affordable)
        # Errors have longer tails than the filter assumes, and a little room for them is cheap.
        slack = 0 if self.predictable else _SLACK + _SLACK_SHARE * tokens
        return hypot(doubt, _NOISE_SIGMAS * self._noise(new)) + self._allowance(new) + slack

    def explains(self, kinds: Kinds, tokens: float) -> bool:
        """Whether `kinds` could well cost this much."""
        spread = sqrt(self._variance(kinds) + self._noise(kinds) ** 2)
        return abs(tokens - kinds.dot(self.weights)) <= _SURPRISE * spread

    def counts_as_we_do(self, kinds: Kinds) -> bool:
        """Whether the provider's count of this text is our own, whatever framing it adds."""
        text = Kinds(*kinds[: Kinds._fields.index("schema")])
        return abs(text.dot(self.weights) - text.tokens) <= _AGREEMENT * text.tokens

    def taught(self, kinds: Kinds, tokens: float, *, certain: bool = False) -> Calibration:
        """The belief after learning that `kinds` cost `tokens`.

        Args:
            kinds: A whole prompt, or what was added to one.
            tokens: What the provider counted for it.
            certain: Whether the figure is known to hold nothing but `kinds`.
        """
        belief, noise = self, self._noise(kinds)
        cost = kinds.dot(self.weights)
        error = tokens - cost
        if not belief.explains(kinds, tokens):
            # What was learned, or the model's name, has misled us: be as open as to a stranger.
            belief = Calibration(self.weights, _opened(self.covariance), self.scatter, False)
            if not belief.explains(kinds, tokens):
                belief = replace(belief, covariance=_widened(belief.covariance, _FAR_OFF))
            if not belief.explains(kinds, tokens):
                # A whole prompt may hold a part that we were not shown; its growth does not.
                telling = not kinds.requests and cost > max(_CONVINCING, abs(error) / 2)
                if cost > 0 and (certain or telling):
                    belief = belief._stretched(kinds, error)
                else:
                    noise = abs(error)
        gains = [kinds.dot(row) for row in belief.covariance]
        total = kinds.dot(gains) + noise**2
        return replace(
            belief,
            weights=belief.weights.plus([gain * error / total for gain in gains]),
            covariance=_plus_outer(belief.covariance, gains, -1 / total),
            unproven=belief.unproven and belief.unproven.minus(kinds),
        )

    def _stretched(self, kinds: Kinds, error: float) -> Calibration:
        """Allow for this error in the weights of the kinds that make up most of the cost."""
        costs = list(map(mul, kinds, self.weights))
        scale = (error / hypot(*costs) ** 2) ** 2
        direction = list(map(mul, costs, self.weights))
        return replace(self, covariance=_plus_outer(self.covariance, direction, scale))

    def _variance(self, kinds: Kinds) -> float:
        rows = zip(kinds, self.covariance, strict=True)
        return max(
            sum([amount * sum(map(mul, kinds, row)) for amount, row in rows if amount]),
            0,
        )

    def _noise(self, kinds: Kinds) -> float:
        return hypot(_LEAST_SCATTER, *map(mul, kinds, self._unit_noise))

    @cached_property
    def _unit_noise(self) -> list[float]:
        """The further a tokenizer is from ours, the less a text's make-up says of its cost."""
        differences = self.weights.minus(FACE_VALUE).times(_DIFFERENCE_SCATTER)
        # The weights of tokens and of characters trade off, so only their net effect counts.
        # It applies to all text alike, and so varies much less than the others.
        net = (differences.tokens + 4 * differences.characters) / 3
        return list(map(hypot, self.scatter, differences._replace(tokens=net, characters=0)))

    def _allowance(self, kinds: Kinds) -> float:
        if self.unproven is None:
            return 0
        pairs = zip(kinds, self.unproven, strict=True)
        unseen = [amount if amount > 0 and left > 0 else 0 for amount, left in pairs]
        prose = min(_IMPOSTOR_PROSE.dot(unseen), _MOST_FOR_PROSE)
        return min(prose + _IMPOSTOR.dot(unseen), _AFFORDABLE)


def _opened(covariance: Matrix) -> Matrix:
    """Make room for any tokenizer."""
    return _plus_outer(_widened(covariance, _UNKNOWN), list(_BY_LENGTH), 1)


def _widened(covariance: Matrix, doubt: Kinds) -> Matrix:
    """Raise each weight's variance to at least what `doubt` says."""
    return tuple(
        row._replace(**{name: max(row[at], doubt[at] ** 2)})
        for at, (name, row) in enumerate(zip(Kinds._fields, covariance, strict=True))
    )


def _plus_outer(matrix: Matrix, vector: list[float], scale: float) -> Matrix:
    return tuple(
        row.plus([scale * own * other for other in vector]) if own else row
        for row, own in zip(matrix, vector, strict=True)
    )
