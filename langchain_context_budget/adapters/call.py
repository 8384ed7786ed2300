"""One call from end to end: find the record in force, admit, send, and recover from an overflow.

The wrapper and the middleware take all of this path. The node stops after `admit`, and
`hand_on` then does for another node's call what can be done before it.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import GraphBubbleUp

from langchain_context_budget.adapters.callbacks import Watcher
from langchain_context_budget.adapters.charging import (
    allowance_for,
    committing_at_end,
    quote_for,
    taking_over,
)
from langchain_context_budget.adapters.commands import agents_order
from langchain_context_budget.adapters.listeners import (
    Listener,
    ReadingListener,
    announce,
    origin_of,
    tell,
)
from langchain_context_budget.adapters.lookup import look_up, remember
from langchain_context_budget.adapters.saving import save_for_recall
from langchain_context_budget.compaction.draft import Draft, Request
from langchain_context_budget.compaction.plan import Plan
from langchain_context_budget.compaction.policy import Policy
from langchain_context_budget.compaction.records import Compaction, Reason, describe
from langchain_context_budget.compaction.view import View, in_force
from langchain_context_budget.digest.summarizer import tariffs_of
from langchain_context_budget.flow import HEAVY, Flow, Io
from langchain_context_budget.internals import in_graph
from langchain_context_budget.messages.blocks import compaction_blocks
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.overflow import Overflow, overflow_in, overflowed
from langchain_context_budget.metering.reading import BudgetExceededError, Reading
from langchain_context_budget.metering.spending import Tariff
from langchain_context_budget.storage.allowance import Allowance, Charge, is_capped, with_handlers
from langchain_context_budget.storage.entries import logger

_MOST_RETRIES = 3
_MOSTLY = 0.95

type Send = Callable[[list[BaseMessage], RunnableConfig], Io]
"""Sends messages to the model, under a config."""


@dataclass
class Call:
    """One call.

    Attributes:
        has_state: The caller keeps records in a graph's state, and has given them in the request.
        on_reading: Given the reading of each request as it is sent.
        summarizer: The summarizer, if it is not the model itself. A cap needs its price.
        records: The compactions that this call made.
        found: One that an earlier call made, and that the state has lost.
        truncated: The provider's usage shows that it dropped part of the prompt without a word.
        on_end: Given a streamed reply once it is whole.
    """

    policy: Policy
    request: Request
    on_compaction: Listener | None
    has_state: bool
    on_reading: ReadingListener | None = None
    summarizer: Runnable[Any, Any] | str | None = None
    records: list[Compaction] = field(default_factory=list)
    found: Compaction | None = None
    truncated: bool = False
    on_end: Callable[[AIMessage], None] | None = None
    _allowance: Allowance | None = field(default=None, init=False)
    _latest: Draft = field(init=False, repr=False)

    @property
    def metadata(self) -> dict[str, Any]:
        """What to add to the reply's `response_metadata`: nothing, for an uneventful call."""
        records = self.records if self.has_state else self.for_state
        notes = {"compactions": records, "input_truncated": self.truncated}
        return {name: note for name, note in notes.items() if note}

    @property
    def for_state(self) -> list[Compaction]:
        """The records to add to the state."""
        return [*filter(None, [self.found]), *self.records]

    def measure(self) -> Reading:
        """Read the request as it is given."""
        return self.policy.draft(self.request).reading()

    def draft(self, *, any_size: bool = False, rewrites: bool = False) -> Flow[Draft]:
        """The request under the record in force.

        A state loses its records to a parent graph with no `compactions` key, or to a caller that
        hands back only the messages. So storage is asked too, before anything is shed again.

        Args:
            any_size: Take a record that was made for a smaller model too, as `view(state)` does.
            rewrites: Compactions are written into the transcript, so storage has none to find.
        """
        if self.on_reading or is_capped(self.policy.metered.budget):
            yield HEAVY
            yield from self._open_allowance()
        request, size = self.request, self.policy.metered.size
        if not self.has_state:
            return self.policy.draft(request, (yield from look_up(request, size)))
        record = in_force(request.records, request.history, 0 if any_size else size)
        draft = self.policy.draft(request, record)
        if rewrites or draft.easy or not (found := (yield from look_up(request, size))):
            return draft
        view = View.of(found)
        if view.length < draft.view.length or any(r["id"] == found["id"] for r in request.records):
            return draft
        if view.last == request.history.chains[-1]:  # A retry of the call that made it.
            yield from self.publish(found)
        else:
            self.found = found
        return self.policy.draft(request, found)

    def admit(
        self, draft: Draft, reason: Reason | None = None, focus: str | None = None
    ) -> Flow[Plan]:
        """Make a draft fit, or raise `BudgetExceededError`. The caller publishes any record."""
        started, self._latest, request = time.monotonic(), draft, self.request
        if not reason:
            if not self.has_state and _is_missing(draft.view, request):
                self.found = yield from look_up(request, self.policy.metered.size)
            if order := agents_order(request.history.messages):
                reason, focus = "requested", order.focus
        plan = yield from self.policy.admit(draft, reason, focus)
        self._latest = plan.draft
        if record := plan.record:
            record["thread_id"], record["agent"] = origin_of(request)
            record["waited"] = round(time.monotonic() - started, 3)
        return plan

    def hand_on(self, draft: Draft) -> Flow[None]:
        """Reserve for a request that another node will send, and give its reading."""
        self._latest, reading = draft, None
        if self._allowance:
            prompts = [*self.request.history.chains[-1:], *draft.shown.chains[-1:]]
            reading = yield from self._allowance.expect(quote_for(draft), prompts)
        if self.on_reading:
            yield from tell("on_reading", self.on_reading, reading or draft.reading())

    def publish(self, record: Compaction) -> Flow[None]:
        """Keep a record and announce it."""
        self.records.append(record)
        if record["view"]:
            yield from remember(self.request, record)
        yield from announce(record, self.request.config, self.on_compaction)

    def compact(
        self, focus: str | None, write: Callable[[list[Compaction]], Io] | None = None
    ) -> Flow[Compaction | None]:
        """Fold the old turns now. `write` puts records in the state, before any is announced."""
        plan = yield from self.admit((yield from self.draft()), "requested", focus)
        if record := plan.record:
            yield from save_for_recall(self.request, record, plan.touched)
            if write:
                yield write([*self.for_state, record])
            yield from self.publish(record)
        return record

    def send(self, send: Send, *, streams: bool = False) -> Flow[Any]:
        """Admit and send the request. Gives the result of the first attempt that is accepted.

        Args:
            send: Makes one attempt.
            streams: `send` returns once output starts, and the reply ends later.
        """
        plan = yield from self.admit((yield from self.draft()))
        for retries in range(_MOST_RETRIES + 1):
            draft = plan.draft
            watcher = Watcher(partial(self._finish_stream, draft) if streams else None)
            result, failure = yield from self._attempt(plan, send, watcher, streams=streams)
            if isinstance(failure, BudgetExceededError | GraphBubbleUp):  # An interrupt or handoff.
                break
            if failure:
                overflow = overflow_in(failure, draft.messages)
            else:
                overflow = None if streams else self._settle(draft, watcher)
            if not overflow:
                break
            draft = self._learn(draft, watcher, overflow, again=retries > 0)
            if watcher.streamed or retries == _MOST_RETRIES:
                break
            try:
                plan = yield from self.admit(draft, "overflow")
            except BudgetExceededError as refusal:
                if failure:
                    raise refusal from failure
                break
            if not _smaller(plan, draft):
                break
        if failure:
            raise failure
        return result

    def _open_allowance(self) -> Flow[None]:
        """Check that the thread can be charged, and commit the replies that a node has awaited."""
        request, metered = self.request, self.policy.metered
        allowance = allowance_for(metered.budget, request.storage, lambda: self._latest.reading())
        if not allowance or self._allowance:
            return
        summarizers = tariffs_of(self.summarizer) if "turns" in metered.budget.steps else ()
        for tariff in (Tariff.of(metered.llm, request.kwargs), *summarizers):
            allowance.require_price(tariff)
        config = allowance.attached(taking_over(allowance, request.config))
        self.request, self._allowance = replace(request, config=config), allowance
        yield from allowance.load()
        yield from allowance.settle(request.history, lambda: quote_for(self.policy.draft(request)))

    def _attempt(
        self, plan: Plan, send: Send, watcher: Watcher, *, streams: bool
    ) -> Flow[tuple[Any, Exception | None]]:
        """Send a plan once, within the thread's cap. Gives the result, or what sending raised."""
        if not (allowance := self._allowance):
            return (yield from self._leave(plan, send, watcher))
        yield from allowance.take_over(self.request.history)
        charge = Charge(allowance, quote_for(plan.draft))
        yield from charge.reserve()
        try:
            at_end = [(yield committing_at_end(charge))] if streams else []
            result, failure = yield from self._leave(plan, send, watcher, charge, *at_end)
            charge.is_streaming = streams and not failure
            if not (charge.is_streaming and charge.is_running):
                yield from charge.commit()
        except Exception:
            yield from charge.commit()
            raise
        except BaseException:
            charge.abandon()
            raise
        return result, failure

    def _leave(
        self, plan: Plan, send: Send, *handlers: BaseCallbackHandler
    ) -> Flow[tuple[Any, Exception | None]]:
        draft = plan.draft
        if plan.record:
            yield from save_for_recall(self.request, plan.record, plan.touched)
            yield from self.publish(plan.record)
        if self.on_reading:
            reading = draft.reading()
            reading = self._allowance.with_spending(reading) if self._allowance else reading
            yield from tell("on_reading", self.on_reading, reading)
        try:
            return (yield send([*draft.system, *draft.messages], self._config(handlers))), None
        except Exception as error:
            return None, error

    def _config(self, handlers: Sequence[BaseCallbackHandler]) -> RunnableConfig:
        """The config for one attempt, whose trace tells of this call's compactions."""
        config = Allowance.detached(self.request.config)
        config["callbacks"] = with_handlers(config.get("callbacks"), *handlers)
        if self.records:
            notes = [describe(record) for record in self.records]
            config["metadata"] = {**config.get("metadata", {}), "compactions": notes}
            if self.records[-1]["reason"] == "overflow":
                config.pop("run_id", None)  # The refused attempt has used it.
        return config

    def _settle(self, draft: Draft, watcher: Watcher) -> Overflow | None:
        reply = watcher.reply
        if reply and not _stood_in(draft, watcher):
            self._commit(draft, reply, watcher)
        return _overflow_of(reply) if reply else None

    def _finish_stream(self, draft: Draft, reply: AIMessage) -> None:
        self._commit(draft, reply)
        if overflow := _overflow_of(reply):
            draft.metered.learn(overflow, draft.estimate, draft.room, again=False)
        if self.on_end:
            self.on_end(reply)

    def _commit(self, draft: Draft, reply: AIMessage, watcher: Watcher | None = None) -> None:
        short = draft.metered.commit(draft.estimate, reply)
        short = short and not (watcher and _shortened(draft, watcher))
        # A provider that has compacted the conversation itself has said so, in a block.
        self.truncated = short and not any(map(compaction_blocks, draft.messages))
        if self.truncated and reply.usage_metadata:
            message = (
                f"The provider reports {reply.usage_metadata['input_tokens']:,} input tokens of "
                f"about {draft.tokens:,} sent, so it has silently truncated the prompt. Set "
                "Budget(window=...) to its real window, or raise that window (num_ctx in Ollama)."
            )
            logger.warning(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _learn(self, draft: Draft, watcher: Watcher, overflow: Overflow, *, again: bool) -> Draft:
        """The same draft, metered with what the overflow has taught."""
        metered = draft.metered.detached() if _stood_in(draft, watcher) else draft.metered
        metered = metered.learn(overflow, draft.estimate, draft.room, again=again)
        return Draft(self.request, draft.view, metered, metered.room(self.request.kwargs))


def _stood_in(draft: Draft, watcher: Watcher) -> bool:
    """Whether inner middleware sent the request to another model."""
    return watcher.model not in (None, draft.metered.traced_name)


def _shortened(draft: Draft, watcher: Watcher) -> bool:
    """Whether inner middleware took text or tools out of the request."""
    arrived = draft.metered.meter.estimate(*split_system(watcher.messages), watcher.keywords)
    return arrived.request.kinds.tokens < _MOSTLY * draft.estimate.request.kinds.tokens


def _overflow_of(reply: AIMessage) -> Overflow | None:
    """A reply that stopped at the window has measured it."""
    usage = reply.usage_metadata
    return Overflow(limit=usage["total_tokens"] if usage else None) if overflowed(reply) else None


def _smaller(plan: Plan, refused: Draft) -> bool:
    new, old = plan.draft.estimate, refused.estimate
    # A file that is given by its URL or id may take fewer bytes than the marker in its place.
    measures = ("size", "images", "documents", "recordings")
    return plan.record is not None and any(getattr(new, m) < getattr(old, m) for m in measures)


def _is_missing(view: View, request: Request) -> bool:
    """Whether a graph's state or `recall` needs the record of this view, and no reply has it.

    That is so if `compact` made it, or a call that then failed.
    """
    if not view.prefix or not (in_graph(request.config) or request.toolset.recall):
        return False
    return not any(
        View.of(record) == view
        for message in reversed(request.history.messages)
        for record in reversed(message.response_metadata.get("compactions", ()))
    )
