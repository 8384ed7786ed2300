"""Send one request to the summarizer: plain, within its own limits, and with a deadline."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from cachetools import TTLCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
lazy from langchain.chat_models import init_chat_model

from langchain_context_budget.budget import Budget
from langchain_context_budget.digest import settings
from langchain_context_budget.digest.answers import LATE, Answer, answer_in
from langchain_context_budget.flow import Flow, blocking, io, threaded, within
from langchain_context_budget.internals import hidden
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.bindings import unwrap
from langchain_context_budget.metering.limits import limits_of, model_name, reserve_of
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.metering.overflow import overflow_in
from langchain_context_budget.metering.reading import BudgetExceededError
from langchain_context_budget.metering.spending import Quote, Spend, Tariff, prompt_bound
from langchain_context_budget.storage.allowance import Allowance, Charge, with_handlers

type SummarizerLike = BaseChatModel | Runnable[Any, Any] | Callable[[str], Any] | str

EXTRACTIVE = "extractive"

_ANSWER_SECONDS = 180.0
_QUICK_SECONDS = 5.0
_RETRY_SECONDS = 0.5
_REST_SECONDS = 600
"""How long a conversation goes without recall's question, once that was not answered in time."""

_resting: TTLCache[Hashable, bool] = TTLCache(10_000, _REST_SECONDS)
_lock = threading.Lock()


def resolve(summarizer: SummarizerLike | None) -> Runnable[Any, Any] | str | None:
    """Turn the `summarizer=` argument into a runnable, leaving `None` and `"extractive"`."""
    if summarizer is None or isinstance(summarizer, Runnable) or summarizer == EXTRACTIVE:
        return summarizer
    if isinstance(summarizer, str):
        try:
            return init_chat_model(summarizer)
        except ImportError as error:
            raise ImportError(
                f"summarizer={summarizer!r} is not 'extractive', so it names a model, which needs "
                "the `langchain` package: pip install langchain"
            ) from error
    if not callable(summarizer):
        raise TypeError(
            "summarizer must be a chat model, a model's name, a runnable, a function or "
            f"'extractive', not {type(summarizer).__name__}."
        )
    if not inspect.iscoroutinefunction(summarizer):
        return RunnableLambda(summarizer)
    return RunnableLambda(blocking(summarizer), summarizer, name=summarizer.__name__)


class Summarizer:
    """The model or function that writes notes for a budgeted model, by default that same model.

    Attributes:
        free: It is `"extractive"`, and is never called.
        is_owner: It is the budgeted model itself.
        name: What records call it.
    """

    def __init__(self, source: Runnable[Any, Any] | str | None, owner: MeteredModel) -> None:
        self.free, self.is_owner = isinstance(source, str), source is None
        self._source = source if isinstance(source, Runnable) else owner.llm
        self._owner, self._model = owner, unwrap(self._source)
        self.name = model_name(self._model.llm) if self._model else self._source.get_name()
        if self.free:
            self.name = EXTRACTIVE

    def count(self, text: str) -> int:
        """The tokens of a text, as the summarizer counts them."""
        return self._metered.meter.count(text)

    def room(self, tokens: int, owner: MeteredModel) -> int:
        """The most that a prompt may take, for a reply of `tokens`.

        Args:
            tokens: The length of the reply.
            owner: The budgeted model as this call knows it, which may be smaller than published.
        """
        known = owner if self.is_owner or not self._windows else self._metered
        limits = known.limits
        left = limits.window - self._cap(tokens, limits.window)
        return min(left, limits.input_cap or left, owner.budget.max_prompt or left)

    def fits(self, prompt: str, room: int) -> bool:
        """Whether a prompt, with the margin on its count, is within `room`."""
        estimate = self._metered.meter.estimate(*split_system([HumanMessage(prompt)]), {})
        return estimate.tokens + estimate.margin <= room

    def patience(self, usual: float) -> float:
        """How many seconds to wait for it: its client's `timeout` if it was given one."""
        fields = vars(self._model.llm) if self._model else {}
        for name in ("request_timeout", "default_request_timeout", "timeout"):
            if isinstance(seconds := fields.get(name), int | float) and seconds > 0:
                return seconds
        return usual

    def ask(self, prompt: str, tokens: int, config: RunnableConfig) -> Flow[Answer]:
        """Send a prompt for a reply of about `tokens`. An error is retried once."""
        runnable = self._runnable(tokens)
        answer = yield from self._send(runnable, prompt, tokens, config)
        if answer.is_down and answer.failure != LATE:
            yield io(time.sleep, asyncio.sleep, _RETRY_SECONDS)
            return (yield from self._send(runnable, prompt, tokens, config)).after(answer)
        return answer

    def ask_quickly(
        self, prompt: str, tokens: int, config: RunnableConfig, conversation: Hashable
    ) -> Flow[Answer]:
        """Send recall's question, once, and wait only a moment.

        A model that is too slow for this would hold up every turn in vain. So after a late answer,
        that conversation does not ask for a while.
        """
        with _lock:
            if (self.name, conversation) in _resting:
                return Answer()
        runnable = self._runnable(tokens, quick=True)
        answer = yield from self._send(runnable, prompt, tokens, config, "recall", _QUICK_SECONDS)
        if answer.failure == LATE:
            with _lock:
                _resting[self.name, conversation] = True
        return answer

    def continuing(
        self,
        messages: Sequence[BaseMessage],
        tools: Sequence[Any],
        kwargs: Mapping[str, Any],
        tokens: int,
        config: RunnableConfig,
    ) -> Flow[Answer]:
        """Send the conversation itself with a request at its end, to be read from the cache."""
        runnable: Any = self._runnable(tokens)
        caching = {name: value for name, value in kwargs.items() if "cache" in name}
        runnable = runnable.bind_tools(tools) if tools else runnable
        return (yield from self._send(runnable.bind(**caching), messages, tokens, config))

    def _send(
        self,
        runnable: Runnable[Any, Any],
        prompt: Any,
        tokens: int,
        config: RunnableConfig,
        name: str = "summarize",
        seconds: float | None = None,
    ) -> Flow[Answer]:
        """Make one request, and charge the thread for it whatever comes of it."""
        quote, seconds = self._quote(runnable, prompt, tokens), seconds or _ANSWER_SECONDS
        charge, quiet = Charge(Allowance.of(config), quote), hidden(config)
        quiet |= {"run_name": name, "callbacks": with_handlers(quiet["callbacks"], charge)}
        try:
            yield from charge.reserve(seconds)
        except BudgetExceededError:
            return Answer(failure="the thread's cap left no room for it")
        try:
            answer = yield from self._answer(runnable, prompt, quiet, seconds)
            # A function may have called a model in a way that no callback sees.
            unseen = Spend() if charge.runs else quote.spent_on(AIMessage(answer.text))
            yield from charge.commit(unseen)
        finally:
            charge.abandon()
        return replace(answer, cost=charge.spent.cost)

    def _quote(self, runnable: Runnable[Any, Any], prompt: Any, tokens: int) -> Quote:
        metered, model = self._metered, unwrap(runnable)
        kwargs = model.kwargs if model else {}
        messages = [HumanMessage(prompt)] if isinstance(prompt, str) else prompt
        size = prompt_bound(metered.meter, messages, kwargs)
        for llm, _ in _models_in(runnable):
            return Quote.of(llm, kwargs, metered.meter, metered.limits, size)
        return Quote(Tariff(self.name, known=False), metered.meter, size, 2 * tokens)

    def _answer(
        self, runnable: Runnable[Any, Any], prompt: Any, config: RunnableConfig, seconds: float
    ) -> Flow[Answer]:
        started, seconds = time.monotonic(), self.patience(seconds)
        wait = io(runnable.invoke, runnable.ainvoke, prompt, config)
        if isinstance(runnable, RunnableLambda) and not hasattr(runnable, "afunc"):
            wait = threaded(wait.run)  # If it hung in the loop's own threads, it would use them up.
        try:
            reply = yield within(seconds, wait)
        except Exception as error:
            late = time.monotonic() - started >= seconds
            failure = LATE if late else f"it raised {type(error).__name__}"
            return Answer(failure=failure, calls=1, too_long=overflow_in(error) is not None)
        answer = answer_in(reply)
        if isinstance(reply, AIMessage) and (usage := reply.usage_metadata):
            answer = replace(
                answer,
                input_tokens=usage.get("input_tokens", 0),
                output_tokens=usage.get("output_tokens", 0),
            )
            if self._model and isinstance(prompt, str) and self._was_truncated(prompt, reply):
                failure = "its provider truncated the request"
                return replace(answer, text="", failure=failure, too_long=True)
        return answer

    def _was_truncated(self, prompt: str, reply: AIMessage) -> bool:
        meter = self._metered.meter
        return meter.commit(meter.estimate(*split_system([HumanMessage(prompt)]), {}), reply)

    @cached_property
    def _windows(self) -> list[int]:
        """The known windows of the models in it: one model, a chain or a list of fallbacks."""
        windows = []
        for llm, budget in _models_in(self._source):
            with suppress(ValueError):
                own = self._owner.budget if llm is self._owner.llm else budget
                limits = limits_of(llm, own.window)
                windows.append(min(limits.window, limits.input_cap or limits.window))
        return windows

    @cached_property
    def _metered(self) -> MeteredModel:
        owner = self._owner
        llm, budget = next(_models_in(self._source), (owner.llm, owner.budget))
        if self.is_owner or not self._windows:
            tokenizer = (owner.budget if llm is owner.llm else budget).tokenizer
            return MeteredModel(llm, Budget(window=owner.limits.window, tokenizer=tokenizer))
        return MeteredModel(llm, Budget(window=min(self._windows), tokenizer=budget.tokenizer))

    def _cap(self, tokens: int, window: int) -> int:
        """The cap on a reply of `tokens`: room to run over, and to think if the model does."""
        llm = self._metered.llm
        needed = min(2 * tokens + 100, max(window // 3, tokens))
        if (budget := settings.thinking_budget(llm)) is not None:
            return budget + needed
        own = reserve_of(llm, self._model.kwargs if self._model else {})
        if own and not self._bare:
            return own[0] if self._model or llm is not self._owner.llm else needed
        return needed + settings.room_to_think(llm, window, own[0] - needed if own else 0)

    @property
    def _bare(self) -> BaseChatModel | None:
        """The model, if it was given by itself. Only then can its settings be changed."""
        return self._model.llm if self._model and isinstance(self._source, BaseChatModel) else None

    def _runnable(self, tokens: int, *, quick: bool = False) -> Runnable[Any, Any]:
        """What to call for a reply of `tokens`."""
        if (llm := self._bare) is None:
            return self._source
        llm = settings.plain(llm, self._cap(tokens, self._metered.limits.window))
        return settings.hurried(llm) if quick else llm


def tariffs_of(source: Runnable[Any, Any] | str | None) -> list[Tariff]:
    """The prices of the models in a summarizer of its own. A function's are not known."""
    if not isinstance(source, Runnable):
        return []
    found = [Tariff.of(llm) for llm, _ in _models_in(source)]
    return found or [Tariff(source.get_name(), known=False)]


def _models_in(runnable: Any) -> Iterator[tuple[BaseChatModel, Budget]]:
    """The chat models in a runnable, each with its own budget if it was in our wrapper."""
    if model := unwrap(runnable):
        yield model.llm, model.budget or Budget()
        return
    fields = getattr(runnable, "__dict__", {})
    for name in ("bound", "first", "middle", "last", "runnable", "fallbacks"):
        for inner in part if isinstance(part := fields.get(name), list | tuple) else [part]:
            yield from _models_in(inner) if isinstance(inner, Runnable) else ()
