"""Hold a thread to its cap: reserve before each model call, and commit after it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, Callbacks
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig

from langchain_context_budget.budget import Budget
from langchain_context_budget.flow import Flow, until
from langchain_context_budget.internals import checkpointer_of, in_subgraph, run_of
from langchain_context_budget.messages.history import History
from langchain_context_budget.metering.reading import BudgetExceededError, Reading
from langchain_context_budget.metering.spending import Quote, Spend, Tariff, may_be_billed
from langchain_context_budget.storage.entries import ThreadStorage, logger
from langchain_context_budget.storage.ledger import NOTHING, Ledger, Row

_KEY = "__context_budget_allowance"
_PATIENCE = 30.0
"""Seconds that a call waits for others to end, when only their reservations are in its way."""


class Allowance:
    """What one call, and the summaries that it starts, may spend of a thread's cap.

    With no cap it only keeps the total, and a failure of storage stops nothing.

    Args:
        budget: The caps.
        storage: The thread's storage.
        reading: Gives the request as it stands, for a refusal to carry.
    """

    def __init__(
        self, budget: Budget, storage: ThreadStorage, reading: Callable[[], Reading]
    ) -> None:
        self.ledger, self.is_capped = Ledger.of(storage), is_capped(budget)
        self._budgets, self._storage, self._reading = [budget], storage, reading

    @staticmethod
    def of(config: RunnableConfig) -> Allowance | None:
        """The one that `attached` put in this config."""
        allowance: Allowance | None = config.get("configurable", {}).get(_KEY)
        return allowance

    def attached(self, config: RunnableConfig) -> RunnableConfig:
        """A copy of the config that carries this allowance to the summarizer."""
        return {**config, "configurable": {**config.get("configurable", {}), _KEY: self}}

    @staticmethod
    def detached(config: RunnableConfig) -> RunnableConfig:
        """A copy of the config that carries none."""
        if _KEY not in (settings := config.get("configurable", {})):
            return config.copy()
        return {**config, "configurable": {k: v for k, v in settings.items() if k != _KEY}}

    def keep_within(self, outer: Allowance) -> None:
        """Keep to the caps of an entry point further out as well."""
        self._budgets += outer._budgets
        self.is_capped |= outer.is_capped

    def with_spending(self, reading: Reading) -> Reading:
        """The reading, with what the thread has spent so far."""
        spent = self.ledger.total(running=False)
        return replace(reading, spent_tokens=spent.tokens, spent_cost=spent.cost)

    def require_price(self, tariff: Tariff) -> None:
        """Raise `ValueError` if there is a cap in dollars that this model would escape."""
        if (cap := self._cap("max_cost")) and tariff.spend(1, 1).unpriced:
            raise ValueError(
                f"Budget(max_cost={cap}) needs the price of {tariff.model!r}, "
                "and genai-prices lists none. Use a model and a summarizer that it lists (or "
                "summarizer='extractive'), upgrade it, or cap the thread with max_total_tokens."
            )

    def check(self, quote: Quote, used: Spend) -> None:
        """Raise `BudgetExceededError` if this request, on top of `used`, could pass a cap."""
        self.require_price(quote.tariff)
        most = quote.most()
        for name, so_far, more, show in (
            ("max_total_tokens", used.tokens, most.tokens, "{:,} tokens"),
            ("max_cost", used.dollars, most.dollars, "${:,.6f}"),
        ):
            if (cap := self._cap(name)) and so_far + more > cap:
                advice = "" if quote.is_bounded else " To reserve less, set the model's max_tokens."
                raise BudgetExceededError(
                    f"This call could pass the thread's cap, Budget({name}={cap}), so it was not "
                    f"sent. The thread has spent or reserved {show.format(so_far)}, and the call "
                    f"could take {show.format(more)}: a prompt of up to {quote.prompt:,} tokens "
                    f"and a reply of up to {quote.reply:,}.{advice}",
                    self.with_spending(self._reading()),
                )

    def reserve(
        self, quote: Quote, awaits: dict[str, Any] | None = None, patience: float = _PATIENCE
    ) -> Flow[str]:
        """Take a row and hold the most that a request can spend in it, or refuse the request.

        The reservation is written and then the total is read again, so that of two workers that
        race for the last of a cap, at least one sees the other.
        """
        ledger, deadline = self.ledger, time.monotonic() + patience
        while True:
            with ledger.lock:
                self.check(quote, ledger.total(running=False))
                try:
                    self.check(quote, ledger.total(running=True))
                except BudgetExceededError:
                    if time.monotonic() >= deadline:
                        raise
                    other = ledger.running()[0]
                else:
                    ledger.change(row := ledger.take(), held=quote.most(), awaits=awaits)
                    break
            yield until(other, deadline - time.monotonic())
        try:
            if self.is_capped or awaits:
                yield from self._tolerantly(ledger.save(self._storage, [row]), not self.is_capped)
            if self.is_capped:
                yield from self.load()
                self.check(quote, ledger.total(running=True, without=row))
        except BaseException as error:
            ledger.change(row)
            if isinstance(error, Exception):
                yield from self.commit([row])
            else:  # Cancelled, so nothing can be waited for. The next call writes the row.
                ledger.release(row)
            raise
        return row

    def load(self) -> Flow[None]:
        """Read the total. Under a cap a failure is raised, as the call cannot be known to fit."""
        return self._tolerantly(self.ledger.load(self._storage), not self.is_capped)

    def commit(self, rows: Sequence[str]) -> Flow[None]:
        """Write rows and give them back. If that fails, storage still has their reservations."""
        try:
            yield from self._tolerantly(self.ledger.save(self._storage, rows), True)
        finally:
            for row in rows:
                self.ledger.release(row)

    def expect(self, quote: Quote, prompts: Sequence[str]) -> Flow[Reading]:
        """Reserve for a call that another node will make, until `settle` finds its reply.

        Args:
            quote: The request.
            prompts: The chain hashes by which the next state may know the history that was sent.

        Returns:
            The request's reading, with what was spent before it.
        """
        task = self._storage.config.get("configurable", {}).get("checkpoint_ns") or repr(prompts)
        yield from self._cancel(lambda awaits: awaits["task"] == task)  # The node is run again.
        awaits = {"prompts": [*prompts], "task": task, "step": self._step, "tokens": quote.prompt}
        awaits["run"] = run_of(self._storage.config)
        row = yield from self.reserve(quote, awaits)
        try:
            return self.with_spending(self._reading())
        finally:
            self.ledger.release(row)

    def take_over(self, history: History) -> Flow[None]:
        """Drop what a node has reserved for this very call, which will reserve for itself."""
        prompt = history.chains[-1] if history else None
        return self._cancel(lambda a: prompt in a["prompts"] and a["step"] != self._step)

    @property
    def _step(self) -> int | None:
        return self._storage.config.get("metadata", {}).get("langgraph_step")

    def _cancel(self, wanted: Callable[[dict[str, Any]], bool]) -> Flow[None]:
        rows = [*self.ledger.take_awaiting(wanted)]
        for row in rows:
            self.ledger.change(row)
        yield from self.commit(rows)

    def settle(self, history: History, quote: Callable[[], Quote]) -> Flow[None]:
        """Commit the expected calls that this history has gone past, by the replies in it.

        One that has no reply there may have been cut short, and is charged in full.
        """

        def sent(awaits: Mapping[str, Any]) -> int:
            ends = (history.position(chain) + 1 for chain in awaits["prompts"] if chain in history)
            return max(ends, default=len(history))

        rows = self.ledger.take_awaiting(lambda awaits: sent(awaits) < len(history))
        starts = {name: sent(row.awaits or {}) for name, row in rows.items()}
        for start, end in pairwise([*sorted({*starts.values()}), len(history)]):
            replies = [m for m in history.messages[start:end] if isinstance(m, AIMessage)]
            names = [name for name in rows if starts[name] == start]
            for at, name in enumerate(names):  # A reply each, and the last takes any left over.
                own = replies[at:] if name == names[-1] else replies[at : at + 1]
                self.ledger.change(name, add=self._spent_on(own, rows[name], quote()))
        yield from self.commit([*rows])

    def _spent_on(self, replies: Sequence[AIMessage], row: Row, quote: Quote) -> Spend:
        """What the call that a row awaited has spent."""
        if not replies or not row.awaits:
            return row.held
        asked = replace(quote, prompt=row.awaits["tokens"])
        believed = [self._as_believed(reply, row.awaits) for reply in replies]
        return NOTHING.plus(*(_as_answered(asked, reply).spent_on(reply) for reply in believed))

    def _as_believed(self, reply: AIMessage, awaits: Mapping[str, Any]) -> AIMessage:
        """The reply, without its usage if a client has put it in the place of the model's.

        The reply of an earlier run comes out of a checkpoint, which sets a message's `type`.
        """
        config = self._storage.config
        if "type" in reply.model_fields_set or not checkpointer_of(config) or in_subgraph(config):
            return reply
        if awaits.get("run") == run_of(config):
            return reply
        return reply.model_copy(update={"usage_metadata": None, "response_metadata": {}})

    def _cap(self, name: str) -> float | None:
        return min(filter(None, (getattr(budget, name) for budget in self._budgets)), default=None)

    def _tolerantly(self, flow: Flow[None], tolerant: bool) -> Flow[None]:
        try:
            yield from flow
        except Exception as error:
            if not tolerant:
                error.add_note("The thread's spending is kept there, so the call was not sent.")
                raise
            logger.warning("Storage failed with %s on a thread's spending.", type(error).__name__)


class Charge(BaseCallbackHandler):
    """Charges a thread for the model runs of one attempt, however the model is reached.

    Usually there is one, which was reserved for. Retries and fallbacks further in start more, and
    each of those is held to the cap as it starts.

    Attributes:
        spent: What the runs that have ended spent.
        runs: How many have started.
        is_streaming: The attempt has returned a stream, whose end is to commit it.
    """

    run_inline = raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def __init__(self, allowance: Allowance | None, quote: Quote) -> None:
        self.allowance, self.spent, self.runs = allowance, NOTHING, 0
        self.is_streaming = False
        self._quote = quote
        self._running: dict[UUID, Quote] = {}
        self._streamed: set[UUID] = set()
        self._row: str | None = None

    def reserve(self, patience: float = _PATIENCE) -> Flow[None]:
        """Reserve for the first run, or raise `BudgetExceededError`."""
        if self.allowance:
            self._row = yield from self.allowance.reserve(
                self._quote, None, min(patience, _PATIENCE)
            )
        else:
            self._quote.most()  # Loads the prices here, and not in a callback on the event loop.

    def commit(self, unseen: Spend = NOTHING) -> Flow[None]:
        """End the attempt, and write what it spent. `unseen` is what no callback told of."""
        self._add(unseen)
        if self.allowance and (row := self._close()):
            yield from self.allowance.commit([row])

    def stand_aside(self) -> None:
        """Give up the reservation to an entry point further in, which makes its own."""
        self._add(NOTHING)

    @property
    def is_running(self) -> bool:
        """Whether a model run has started and not ended."""
        return bool(self._running)

    def abandon(self) -> None:
        """End an attempt that was cancelled. Storage keeps its reservation until the next call."""
        if self.allowance and (row := self._close()):
            self.allowance.ledger.release(row)

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **kwargs: Any
    ) -> None:
        quote = self._quote.as_started(
            messages[0], kwargs.get("invocation_params") or {}, kwargs.get("metadata") or {}
        )
        if not (allowance := self.allowance):
            self._start(kwargs["run_id"], quote)
            return
        with allowance.ledger.lock:
            if self._row is None and allowance.is_capped:
                raise TimeoutError("The call that this model run belongs to has been given up.")
            others = allowance.ledger.total(running=True, without=self._row)
            allowance.check(quote, others.plus(self._held()))
            self._start(kwargs["run_id"], quote)

    def on_llm_new_token(self, token: Any, **kwargs: Any) -> None:
        if token:
            self._streamed.add(kwargs["run_id"])

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        self.on_llm_new_token(event["event"].startswith("content-block"), **kwargs)

    def on_llm_error(self, error: BaseException, **kwargs: Any) -> None:
        if quote := self._running.pop(kwargs["run_id"], None):
            billed = kwargs["run_id"] in self._streamed or may_be_billed(error)
            self._add(quote.most() if billed else NOTHING)

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        if quote := self._running.pop(kwargs["run_id"], None):
            replies = (getattr(g, "message", None) for some in response.generations for g in some)
            reply = next(replies, None)
            self._add(quote.spent_on(reply) if isinstance(reply, AIMessage) else quote.most())

    def _start(self, run: UUID, quote: Quote) -> None:
        self._running[run] = quote
        self.runs += 1
        self._add(NOTHING)

    def _held(self) -> Spend:
        return NOTHING.plus(*(quote.most() for quote in [*self._running.values()]))

    def _add(self, spend: Spend) -> None:
        self.spent = self.spent.plus(spend)
        if self.allowance:
            with self.allowance.ledger.lock:
                if self._row:
                    self.allowance.ledger.change(self._row, add=spend, held=self._held())

    def _close(self) -> str | None:
        """Charge in full for runs that have not ended, and give up the row."""
        assert self.allowance
        with self.allowance.ledger.lock:
            held, self._running = self._held(), {}
            self._add(held)
            row, self._row = self._row, None
            return row


def with_handlers(callbacks: Callbacks, *handlers: BaseCallbackHandler) -> Callbacks:
    """A copy of `callbacks` with these handlers added."""
    if not isinstance(callbacks, BaseCallbackManager):
        return [*(callbacks or ()), *handlers]
    callbacks = callbacks.copy()
    for handler in handlers:
        callbacks.add_handler(handler)
    return callbacks


def is_capped(budget: Budget) -> bool:
    """Whether a budget caps the whole thread."""
    return budget.max_total_tokens is not None or budget.max_cost is not None


def _as_answered(quote: Quote, reply: AIMessage) -> Quote:
    """The quote at the prices of the model that a reply names, such as a fallback."""
    name = str(reply.response_metadata.get("model_name") or quote.tariff.model)
    other = Tariff(name, reply.response_metadata.get("model_provider"))
    same = name == quote.tariff.model or other.spend(1, 1).unpriced
    return quote if same else replace(quote, tariff=other)
