"""What a request costs in one model's tokens, corrected by what the provider reports."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage

from langchain_context_budget import internals
from langchain_context_budget.budget import Tokenizer
from langchain_context_budget.messages.history import History
from langchain_context_budget.metering import usage
from langchain_context_budget.metering.calibration import Calibration, Prompt
from langchain_context_budget.metering.conversations import Conversations, Place
from langchain_context_budget.metering.counters import Counter, counter_from, counter_named
from langchain_context_budget.metering.families import PLAIN, UNKNOWN, Family, compacting, family_of
from langchain_context_budget.metering.keywords import entry
from langchain_context_budget.metering.kinds import NOTHING, Kinds
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.margins import uncertainty_of
from langchain_context_budget.metering.servers import endpoint_of, is_ollama
from langchain_context_budget.metering.totals import EMPTY, Row, prices_for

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


class Estimate(NamedTuple):
    """The size of one request's prompt.

    Attributes:
        tokens: The best estimate of the whole prompt, without the margin.
        margin: How far the provider's count may exceed `tokens`.
        tools: Tool schemas, the hidden tool prompt, the response schema and prompt keywords.
        system: The cost of each leading system message.
        size: Approximate bytes on the wire.
        images: The number of images.
        pages: The number of pages in its PDFs.
        documents: The number of PDFs and other document files.
        recordings: The number of sounds and videos in its history.
        counted_with: The vocabulary or tokenizer, or that there was none.
        exact: Whether that is the model's own tokenizer.
        request: Its make-up. Like the rest of an estimate, it holds no text.
        rows: The price of each of the other messages, with running totals.
        calibration: What the conversation's earlier replies had shown.
        place: Where the conversation stands, so that its next request can be recognized.
    """

    tokens: int
    margin: int
    tools: int
    system: list[int]
    size: int
    images: int
    pages: int
    documents: int
    recordings: int
    counted_with: str
    exact: bool
    request: Prompt
    rows: list[Row]
    calibration: Calibration
    place: Place

    def cost(self, at: int) -> int:
        """The cost of one of those messages. The parts need not add up to `tokens` exactly."""
        last, kinds = self.rows[-1], self.rows[at].price.kinds
        if at < last.start:
            return 0
        kinds = kinds._replace(reasoning=0) if at < last.turn else kinds
        return _cost(kinds, self.calibration.weights)

    def media(self, at: int) -> int:
        """The share of one message's cost that is media."""
        if at < self.rows[-1].start:
            return 0
        return _media(self.rows[at].price.kinds, self.calibration.weights)

    @property
    def least(self) -> int:
        """Roughly what cannot be shed: tools, system messages, the first and the newest message."""
        ends = {0} if self.rows and self.rows[-1].calls else {0, len(self.rows) - 1}
        return self.tools + sum(self.system) + sum(map(self.cost, ends if self.rows else ()))

    @property
    def all_media(self) -> int:
        """That share of them all."""
        total = (self.rows[-1] if self.rows else EMPTY).total
        return sum(map(self.media, range(len(self.rows)))) if total.images or total.media else 0


class Meter:
    """Counts requests for one model, and learns from the usage that it reports.

    What a reply teaches is kept for its own conversation alone. The meter is safe to share between
    threads, and its memory is bounded.

    Args:
        llm: The model, or `None` for one of which nothing is known.
        tokenizer: The model's own tokenizer. Default: its `custom_get_token_ids`, else tiktoken.

    Attributes:
        transcript: The conversation that it counts for. By default, each request's own messages.
        thread: That conversation's name, if it has one.
        correction: What an overflow has shown of that conversation, for the rest of one call.
    """

    def __init__(self, llm: BaseChatModel | None, tokenizer: Tokenizer | None = None) -> None:
        self.transcript: History | None = None
        self.thread = ""
        self.correction: Calibration | None = None
        self._rules = _Rules(llm, tokenizer)
        self._calibrations: Conversations[Calibration] = Conversations()

    def for_conversation(self, transcript: History, thread: str = "") -> Meter:
        """A meter for any text of one conversation, such as a draft with most of it shed."""
        other = shallow_copy(self)
        other.transcript, other.thread, other.correction = transcript, thread, None
        return other

    def count(self, text: str) -> int:
        """The best estimate of plain text."""
        counter = self._rules.counter()
        weights = self._calibration(self.transcript, counter).weights
        return max(round(counter.measure(text).dot(weights)), bool(text))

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
        kwargs = {**_settings(self._rules.llm), **kwargs}
        family, counter = self._rules.family(kwargs), self._rules.counter()
        prices = prices_for(family, counter)
        head, rows = prices.head(system, kwargs, self._rules.defers), prices.rows(history)
        last = rows[-1] if rows else EMPTY

        transcript = self.transcript or history
        calibration = self._calibration(transcript, counter)
        kinds, tools = head.kinds.plus(last.total), head.keywords.kinds
        if last.loaded and self._rules.defers:
            loaded = prices.keywords.loaded(kwargs, last.loaded)
            kinds, tools = kinds.plus(loaded), tools.plus(loaded)
        anchor = calibration.latest.prompt if calibration.latest else None
        extends = anchor and anchor.head == head.key and _is_read(anchor.chain, history, last)
        request = Prompt(
            head=head.key,
            chain=history.chains[-1] if rows else "",
            kinds=kinds,
            newest=last.total.minus(rows[last.reply - 1].total) if last.reply else NOTHING,
            hosted=head.keywords.hosted,
            added=kinds.minus(anchor.kinds) if anchor and extends else None,
        )
        tokens, margin = calibration.predict(request)
        chains = {*transcript.chains[-1:], *history.chains[-1:]}
        weights, own = calibration.weights, calibration.uncertainty.exact
        return Estimate(
            tokens=round(tokens),
            margin=math.ceil(margin),
            tools=max(round(tools.dot(weights)), 0),
            system=[_cost(price.kinds, weights) for price in head.system],
            size=head.size + last.size,
            images=head.images + last.images,
            pages=head.pages + last.pages,
            documents=head.documents + last.documents,
            recordings=last.recordings,
            counted_with=counter.name,
            exact=bool(counter.source) or (own and calibration.agrees),
            request=request,
            rows=rows,
            calibration=calibration,
            place=Place(self.thread, chains, last.total.tokens),
        )

    def commit(self, estimate: Estimate, reply: AIMessage, window: float = math.inf) -> bool:
        """Learn from the usage on the reply to a request, which a model of this window took.

        Returns:
            Whether it is so far below what was sent that the provider must have dropped part of
            the prompt. Nothing is learned then.
        """
        calibration, truncated = estimate.calibration, False
        if reported := usage.reported_input(reply, estimate.tokens):
            calibration, truncated = calibration.after(estimate.request, reported, window)
        self._calibrations.put(estimate.place, reply, calibration)
        return truncated

    def corrected(self, estimate: Estimate, actual: int) -> Meter:
        """A meter that knows the real size of a prompt, from the error that refused it."""
        if actual < usage.least(estimate.request.kinds):
            return self
        return self._with(estimate, estimate.calibration.measured(estimate.request, actual))

    def refused(self, estimate: Estimate, until: float) -> Meter:
        """A meter that remembers, until a monotonic time, an overflow that gave no figure."""
        refusals = (*estimate.calibration.refusals[-2:], (estimate.tokens, until))
        return self._with(estimate, replace(estimate.calibration, refusals=refusals))

    @property
    def refusals(self) -> tuple[tuple[int, float], ...]:
        """The size and the expiry of each such overflow in this meter's conversation."""
        return self._calibration(self.transcript, self._rules.counter()).refusals

    def _with(self, estimate: Estimate, calibration: Calibration) -> Meter:
        self._calibrations.put(estimate.place, None, calibration)
        other = shallow_copy(self)
        other.correction = calibration
        return other

    def _calibration(self, transcript: History | None, counter: Counter) -> Calibration:
        initial = self._rules.initial(counter)
        found = self.correction or (transcript and self._calibrations.get(transcript, self.thread))
        # What was learned before the vocabulary arrived corrects another count than today's.
        return found if found and found.uncertainty == initial.uncertainty else initial


class _Rules:
    """How to count for one model, before any usage is reported."""

    def __init__(self, llm: BaseChatModel | None, tokenizer: Tokenizer | None) -> None:
        self.llm = llm
        self._name = "" if llm is None else model_name(llm)
        if tokenizer is None:
            tokenizer = getattr(llm, "custom_get_token_ids", None)
        self._counter = None if tokenizer is None else counter_from(tokenizer)
        self._initial: dict[Counter, Calibration] = {}

    def family(self, kwargs: dict[str, Any]) -> Family:
        """The rules for a call with these keywords."""
        llm, family = self.llm, self._named_family
        if family.tokenizer == "own" and llm and internals.uses_responses_api(llm, kwargs):
            return family_of(self._name, "responses", str(entry(kwargs, "reasoning", "context")))
        return family

    def counter(self) -> Counter:
        """The user's tokenizer, else tiktoken, else an estimate until its vocabulary arrives."""
        if self._counter:
            return self._counter
        family = self._usual_family
        known = self._at_vendor and family.tokenizer == "own"
        counter = counter_named(family.vocabulary, detailed=not known)
        if counter.encode:
            self._counter = counter
        return counter

    def initial(self, counter: Counter) -> Calibration:
        """The calibration of a new conversation."""
        if (initial := self._initial.get(counter)) is None:
            family = self._usual_family
            uncertainty = uncertainty_of(family, counter, at_vendor=self._at_vendor)
            initial = self._initial[counter] = Calibration(family.weights, uncertainty)
        return initial

    @cached_property
    def defers(self) -> bool:
        """Whether tools can be deferred. Only OpenAI's and Anthropic's clients pass that on."""
        return self.llm is None or internals.sdk_client(self.llm) is not None

    @cached_property
    def _named_family(self) -> Family:
        llm = self.llm
        family = family_of(self._name, "vertex" if llm and _is_on_vertex(llm) else None)
        if family is UNKNOWN and self._counter and self._counter.source:
            family = PLAIN
        # A deployment or an alias hides the model's name, but not the API.
        return compacting(family) if llm and _can_compact(llm) else family

    @cached_property
    def _usual_family(self) -> Family:
        return self.family({})

    @cached_property
    def _at_vendor(self) -> bool:
        """Whether the model is what its name says. A self-hosted server answers to any name."""
        if self.llm is None or is_ollama(self.llm):
            return False
        url = endpoint_of(self.llm)
        return url is None or _VENDORS.match(url) is not None


def shallow_copy[T](original: T) -> T:
    """`copy.copy` for a plain object, without its detour through the pickling protocol."""
    other = object.__new__(type(original))
    other.__dict__ = vars(original).copy()
    return other


def _is_read(chain: str, history: History, last: Row) -> bool:
    """Whether a message is in the history, and the provider has not compacted it away."""
    return chain in history and history.position(chain) >= last.start


def _cost(kinds: Kinds, weights: Kinds) -> int:
    return max(round(kinds.dot(weights)), _media(kinds, weights), 1)


def _media(kinds: Kinds, weights: Kinds) -> int:
    return round(kinds.images * weights.images + kinds.media * weights.media)


def _settings(llm: BaseChatModel | None) -> dict[str, Any]:
    """What the model adds to the keywords of every call."""
    fields = vars(llm) if llm is not None else {}
    own = {name: fields[name] for name in filter(fields.get, _SETTINGS)}
    return {**own, **(fields.get("model_kwargs") or {})}


def _can_compact(llm: BaseChatModel) -> bool:
    return internals.llm_type(llm) == "anthropic-chat" or internals.uses_responses_api(llm, {})


def _is_on_vertex(llm: BaseChatModel) -> bool:
    return bool(vars(llm).get("vertexai")) or internals.llm_type(llm) == "vertexai"
