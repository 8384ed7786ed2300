"""What a request costs in one model's tokens, corrected by what the provider reports.

A reported figure anchors the exact prefix that it measured, and only what follows is estimated.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage

from langchain_context_budget import internals
from langchain_context_budget.budget import Tokenizer
from langchain_context_budget.messages.history import History, hash_of, key_of
from langchain_context_budget.metering import usage
from langchain_context_budget.metering.anchors import Anchors, Prompt
from langchain_context_budget.metering.calibration import Calibration
from langchain_context_budget.metering.counters import Counter, counter_from, counter_named
from langchain_context_budget.metering.families import PLAIN, UNKNOWN, Api, Family, family_of
from langchain_context_budget.metering.kinds import Kinds
from langchain_context_budget.metering.ledger import EMPTY, Row, ledger_for
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.servers import endpoint_of, is_ollama

_VENDORS = re.compile(r"https://[^/]+\.(?:openai|anthropic|azure|amazonaws|googleapis)\.com(?:/|$)")
_SETTINGS = (
    "thinking",
    "reasoning",
    "output_config",
    "response_schema",
    "format",
    "system",
    "extra_body",
)


@dataclass(frozen=True)
class Estimate:
    """The size of one request's prompt.

    Attributes:
        tokens: The best estimate of the whole prompt, without the margin.
        margin: How far the provider's count may exceed `tokens`.
        tools: Tool schemas, the hidden tool prompt, the response schema and prompt keywords.
        system: The cost of each leading system message.
        size: Approximate bytes on the wire.
        images: The number of images.
        counted_with: The vocabulary or tokenizer, or that there was none.
        exact: Whether that is the model's own tokenizer.
        request: What `Meter.commit` needs to know. It holds no text.
        rows: The ledger of the other messages.
        weights: What the provider was believed to charge for each kind of content.
    """

    tokens: int
    margin: int
    tools: int
    system: list[int]
    size: int
    images: int
    counted_with: str
    exact: bool
    request: Prompt = field(repr=False, compare=False)
    rows: list[Row] = field(repr=False, compare=False)
    weights: Kinds = field(repr=False, compare=False)

    def cost(self, at: int) -> int:
        """The cost of one of those messages. The parts need not add up to `tokens` exactly."""
        last, kinds = self.rows[-1], self.rows[at].price.kinds
        if at < last.start:
            return 0
        return _cost(kinds._replace(reasoning=0) if at < last.turn else kinds, self.weights)

    def media(self, at: int) -> int:
        """The share of one message's cost that is media."""
        return 0 if at < self.rows[-1].start else _media(self.rows[at].price.kinds, self.weights)

    @property
    def all_media(self) -> int:
        """That share of them all."""
        total = (self.rows[-1] if self.rows else EMPTY).total
        return sum(map(self.media, range(len(self.rows)))) if total.images or total.media else 0


class Meter:
    """Counts requests for one model, and learns from the usage that it reports.

    It is safe to share between threads, its memory is bounded, and it keeps no text.

    Args:
        llm: The model, or `None` for one of which nothing is known.
        tokenizer: The model's own tokenizer. Default: its `custom_get_token_ids`, else tiktoken.
    """

    def __init__(self, llm: BaseChatModel | None, tokenizer: Tokenizer | None = None) -> None:
        self._llm = llm
        self._name = "" if llm is None else model_name(llm)
        if tokenizer is None:
            tokenizer = getattr(llm, "custom_get_token_ids", None)
        self._counter = None if tokenizer is None else counter_from(tokenizer)
        self._learned: dict[Counter, Anchors] = {}
        self._settled: tuple[Counter, Anchors] | None = None

    def count(self, text: str) -> int:
        """The best estimate of plain text."""
        counter, anchors = self._instruments()
        return max(round(counter.measure(text).dot(anchors.weights)), bool(text))

    def estimate(
        self, system: Sequence[BaseMessage], history: History, kwargs: Mapping[str, Any]
    ) -> Estimate:
        """Meter a whole request.

        Args:
            system: The leading system messages.
            history: The other messages.
            kwargs: The call's keywords, as the model will get them.

        Raises:
            ValueError: If a schema is too deep or too large to be sent.
        """
        counter, anchors = self._instruments()
        kwargs = {**_settings(self._llm), **kwargs}
        family, weights = self._family(_api_of(self._llm, kwargs)), anchors.weights
        ledger = ledger_for(family, counter)
        keywords = ledger.keywords.price(kwargs)
        keys = [key_of(message) for message in system]
        leading = [ledger.messages.price(*pair) for pair in zip(system, keys, strict=True)]
        framing = family.request + family.shared_system * bool(system and keywords.kinds.schema)
        head = keywords.kinds.plus(Kinds(framing=framing, requests=1))
        for price in leading:
            head = head.plus(price.kinds)
        rows = ledger.rows(history)
        last = rows[-1] if rows else EMPTY
        request = anchors.locate(
            hash_of(keywords.key + "".join(keys)), head, history, rows, keywords.hosted
        )
        tokens, margin = anchors.predict(request)
        own = family.tokenizer == "own" and counter.encode is not None
        return Estimate(
            tokens=round(tokens),
            margin=math.ceil(margin),
            tools=max(round(keywords.kinds.dot(weights)), 0),
            system=[_cost(price.kinds, weights) for price in leading],
            size=keywords.size + last.size + sum(price.size for price in leading),
            images=last.images + sum(price.images for price in leading),
            counted_with=counter.name,
            exact=bool(counter.source) or (own and anchors.agrees),
            request=request,
            rows=rows,
            weights=weights,
        )

    def commit(self, estimate: Estimate, reply: AIMessage) -> bool:
        """Learn from the usage on the reply to a request.

        Returns:
            Whether it is so far below what was sent that the provider must have dropped part of
            the prompt. Nothing is learned then.
        """
        reported = usage.reported_input(reply, estimate.tokens)
        if reported is None:
            return False
        return estimate.request.owner.observe(estimate.request, reported)

    def correct(self, estimate: Estimate, actual: int) -> None:
        """Learn the real size of a prompt from the error that refused it."""
        if actual >= usage.least(estimate.request.kinds):
            estimate.request.owner.learn(estimate.request, actual, certain=True)

    def _family(self, api: Api) -> Family:
        family = family_of(self._name, api)
        return PLAIN if self._counter and family is UNKNOWN else family

    @cached_property
    def _usual_family(self) -> Family:
        return self._family(_api_of(self._llm, {}))

    @cached_property
    def _vouched(self) -> bool:
        """Whether the model is what its name says. A self-hosted server answers to any name."""
        if self._llm is None or is_ollama(self._llm):
            return False
        url = endpoint_of(self._llm)
        return url is None or _VENDORS.match(url) is not None

    def _instruments(self) -> tuple[Counter, Anchors]:
        """The counter, and what was learned with it: a vocabulary that arrives late starts anew."""
        if self._settled:
            return self._settled
        family = self._usual_family
        known = self._vouched and family.tokenizer == "own"
        counter = self._counter or counter_named(family.vocabulary, detailed=not known)
        if counter not in self._learned:
            belief = Calibration.initial(family, counter, vouched=self._vouched)
            self._learned.setdefault(counter, Anchors(belief))
        if counter.encode:
            self._settled = counter, self._learned[counter]
        return counter, self._learned[counter]


def _cost(kinds: Kinds, weights: Kinds) -> int:
    return max(round(kinds.dot(weights)), _media(kinds, weights), 1)


def _media(kinds: Kinds, weights: Kinds) -> int:
    return round(kinds.images * weights.images + kinds.media * weights.media)


def _settings(llm: BaseChatModel | None) -> dict[str, Any]:
    """What the model adds to the keywords of every call."""
    fields = vars(llm) if llm is not None else {}
    own = {name: fields[name] for name in _SETTINGS if fields.get(name)}
    return {**own, **(fields.get("model_kwargs") or {})}


def _api_of(llm: BaseChatModel | None, kwargs: dict[str, Any]) -> Api:
    if llm is None:
        return None
    if vars(llm).get("vertexai") or internals.llm_type(llm) == "vertexai":
        return "vertex"
    return "responses" if internals.uses_responses_api(llm, kwargs) else None
