"""Charge a call to its thread: find the allowance, reserve for an attempt, and commit after it."""

from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.runnables import RunnableConfig

from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.draft import Draft
from langchain_context_budget.flow import Io, adrive, drive
from langchain_context_budget.metering.reading import Reading
from langchain_context_budget.metering.spending import Quote
from langchain_context_budget.storage.allowance import Allowance, Charge, is_capped
from langchain_context_budget.storage.entries import ThreadStorage


def allowance_for(
    budget: Budget, storage: ThreadStorage, reading: Callable[[], Reading]
) -> Allowance | None:
    """A call's allowance. Calls with no thread have none, as they may be anyone's."""
    if storage.thread_id is not None:
        return Allowance(budget, storage, reading)
    if is_capped(budget):
        name = "max_total_tokens" if budget.max_cost is None else "max_cost"
        raise ValueError(
            f"Budget({name}={getattr(budget, name)}) caps a thread, and this call names none. "
            "Pass config={'configurable': {'thread_id': ...}}, with one id for each conversation."
        )
    return None


def quote_for(draft: Draft) -> Quote:
    """The bounds on sending a draft."""
    metered, prompt = draft.metered, draft.tokens + draft.estimate.margin
    return Quote.of(metered.llm, draft.request.kwargs, metered.meter, draft.room.limits, prompt)


def taking_over(allowance: Allowance, config: RunnableConfig) -> RunnableConfig:
    """The config without the charges of an entry point further out, which would count twice."""
    callbacks: Any = config.get("callbacks")
    for handler in [*(getattr(callbacks, "handlers", callbacks) or ())]:
        outer = handler.allowance if isinstance(handler, Charge) else None
        if outer and outer.ledger is allowance.ledger:
            allowance.keep_within(outer)
            handler.stand_aside()
            callbacks = _without(callbacks, handler)
    return {**config, "callbacks": callbacks}


def _without(callbacks: Any, handler: BaseCallbackHandler) -> Any:
    if isinstance(callbacks, list):
        return [other for other in callbacks if other is not handler]
    manager = callbacks.copy()
    manager.remove_handler(handler)
    return manager


def committing_at_end(charge: Charge) -> Io:
    """Gives a handler that commits when a stream ends, which is after its flow has returned."""

    async def arun() -> BaseCallbackHandler:
        return _AsyncCommit(charge)

    return Io(lambda: _Commit(charge), arun)


class _Commit(BaseCallbackHandler):
    def __init__(self, charge: Charge) -> None:
        self._charge = charge

    def on_llm_end(self, *args: Any, **kwargs: Any) -> None:
        if self._charge.is_streaming:
            drive(self._charge.commit())

    on_llm_error = on_llm_end


class _AsyncCommit(AsyncCallbackHandler):
    def __init__(self, charge: Charge) -> None:
        self._charge = charge

    async def on_llm_end(self, *args: Any, **kwargs: Any) -> None:
        if self._charge.is_streaming:
            await adrive(self._charge.commit(), light=True)

    on_llm_error = on_llm_end
