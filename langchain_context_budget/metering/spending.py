"""What a model call spends, in tokens and in US dollars: at most, and in fact."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
lazy from genai_prices import Usage, calc_price

from langchain_context_budget import internals
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.limits import Limits, model_name, reserve_of
from langchain_context_budget.metering.meter import Meter
from langchain_context_budget.metering.servers import endpoint_of
from langchain_context_budget.metering.usage import reported_input

_CUT_SHORT = re.compile(r"Timeout|ReadError|RemoteProtocol|ConnectionReset|Incomplete|FinishReason")
"""The SDKs share no class for these errors, which come when a provider may have done the work."""


class Spend(NamedTuple):
    """Tokens, and their price. `unpriced` counts those of them whose price is not known."""

    tokens: int = 0
    dollars: float = 0.0
    unpriced: int = 0

    @property
    def cost(self) -> float | None:
        """US dollars, or `None` if any part is not known."""
        return None if self.unpriced else self.dollars

    def plus(self, *others: Spend) -> Spend:
        """The sum."""
        return Spend(*map(sum, zip(self, *others, strict=True)))


@dataclass(frozen=True)
class Tariff:
    """A model's list prices, from genai-prices.

    Attributes:
        model: Its name.
        provider: LangChain's name for who serves it.
        url: Where it is served.
        tier: The service tier, such as `priority`.
        known: It is a model, and not a function whose name may resemble one's.
    """

    model: str
    provider: str | None = None
    url: str | None = None
    tier: str | None = None
    known: bool = True

    @classmethod
    def of(cls, llm: BaseChatModel, kwargs: Mapping[str, Any] = frozendict()) -> Tariff:
        """The prices of a call with these keywords."""
        tier = kwargs.get("service_tier") or vars(llm).get("service_tier")
        provider = internals.traced_as(llm).get("ls_provider")
        return cls(model_name(llm), provider, endpoint_of(llm), tier and str(tier))

    def spend(
        self, prompt: int, reply: int, *, read: int = 0, written: int = 0, for_an_hour: int = 0
    ) -> Spend:
        """What a call spends.

        Args:
            prompt: The input tokens, cached ones included.
            reply: The output tokens, reasoning included.
            read: Those of the prompt that were read from the cache.
            written: Those that were written to it.
            for_an_hour: Those of `written` that are kept for an hour, which costs more.
        """
        usage = Usage(
            input_tokens=prompt,
            output_tokens=reply,
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=for_an_hour,
        )
        name = self.model.removeprefix("models/")
        context = {"service_tier": self.tier} if self.tier else None
        for host in self._hosts():
            with suppress(LookupError):
                price = calc_price(usage, name, price_context=context, **host)
                return Spend(prompt + reply, float(price.total_price))
        return Spend(prompt + reply, unpriced=prompt + reply)

    def _hosts(self) -> Iterator[dict[str, Any]]:
        """Whose prices to try. A gateway is taken to charge what the model's maker does."""
        if self.known and self.provider != "ollama":  # There the owner chose the name.
            yield from [{"provider_api_url": self.url}] if self.url else ()
            yield from [{"provider_id": self.provider}] if self.provider else ()
            yield {}


@dataclass(frozen=True)
class Quote:
    """The bounds on one request, before it is sent.

    Attributes:
        tariff: The prices of the model that it goes to.
        meter: What counts for that model.
        prompt: The prompt's tokens, with the margin on their count.
        reply: The most output tokens.
        is_bounded: `reply` is a cap that the request carries, and not the model's longest reply.
        traced_name: The model's name as callbacks are told it.
        reasons: The model may be billed for reasoning that its reply does not show.
    """

    tariff: Tariff
    meter: Meter
    prompt: int
    reply: int
    is_bounded: bool = True
    traced_name: str | None = None
    reasons: bool = False

    @classmethod
    def of(
        cls,
        llm: BaseChatModel,
        kwargs: Mapping[str, Any],
        meter: Meter,
        limits: Limits,
        prompt: int,
    ) -> Quote:
        """The bounds on a call with these keywords, and a prompt of this size."""
        cap = reserve_of(llm, kwargs)
        longest = cap[0] if cap else limits.max_output or max(limits.window - prompt, 0)
        return cls(
            Tariff.of(llm, kwargs),
            meter,
            prompt,
            longest * (kwargs.get("n") or vars(llm).get("n") or 1),
            is_bounded=bool(cap) and longest != limits.max_output,
            traced_name=internals.traced_as(llm).get("ls_model_name"),
            reasons=bool(dict(llm.profile or {}).get("reasoning_output")),
        )

    def most(self) -> Spend:
        """The most that it can spend: on the longest reply, and on a prompt that is not cached."""
        prompt, spend = self.prompt, self.tariff.spend
        return max(
            spend(prompt, self.reply), spend(prompt, self.reply, written=prompt, for_an_hour=prompt)
        )

    def as_started(
        self,
        messages: Sequence[BaseMessage],
        keywords: Mapping[str, Any],
        metadata: Mapping[str, Any],
    ) -> Quote:
        """The bounds on the run that callbacks hear of, which middleware may have changed."""
        name, cap = metadata.get("ls_model_name"), max(metadata.get("ls_max_tokens") or 0, 0)
        prompt = prompt_bound(self.meter, messages, keywords)
        if name == self.traced_name:
            return replace(self, prompt=prompt, reply=max(cap, self.reply))
        tariff = Tariff(name or "", metadata.get("ls_provider"))
        return replace(self, tariff=tariff, prompt=prompt, reply=cap or self.reply)

    def spent_on(self, reply: AIMessage) -> Spend:
        """What it did spend: by the reply's usage, and by our own count where that is missing."""
        usage: Mapping[str, Any] = reply.usage_metadata or {}
        if usage.get("total_cost") == 0:  # LangChain's mark on a reply from its own cache.
            return Spend()
        reported = max(usage.get("input_tokens") or 0, reported_input(reply, self.prompt) or 0)
        prompt = reported or self.prompt
        # Some providers count reasoning in the total alone.
        output = max(usage.get("output_tokens") or 0, (usage.get("total_tokens") or 0) - prompt, 0)
        if not output and not reported:
            shown = self.meter.estimate(*split_system([reply]), {}).tokens
            output = self.reply if self.reasons else shown
        details = usage.get("input_token_details") or {}

        def cached(ending: str) -> int:
            return sum(max(n or 0, 0) for name, n in details.items() if name.endswith(ending))

        read = min(cached("cache_read"), prompt)
        written = min(max(cached("cache_creation"), cached("_input_tokens")), prompt - read)
        hour = min(cached("1h_input_tokens"), written)
        return self.tariff.spend(prompt, output, read=read, written=written, for_an_hour=hour)


def prompt_bound(meter: Meter, messages: Sequence[BaseMessage], keywords: Mapping[str, Any]) -> int:
    """The tokens of a prompt, with the margin on their count."""
    estimate = meter.estimate(*split_system(messages), keywords)
    return estimate.tokens + estimate.margin


def total(costs: Iterable[float | None]) -> float | None:
    """The sum, or `None` if any part is not known."""
    parts = [*costs]
    return None if None in parts else sum(filter(None, parts), 0.0)


def may_be_billed(error: BaseException) -> bool:
    """Whether a call that ended so was cut short, and not turned away by its provider."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__
    names = " ".join(type(cause).__name__ for cause in causes)
    cut_short = bool(_CUT_SHORT.search(names)) and "ConnectTimeout" not in names
    return cut_short or not isinstance(error, Exception)
