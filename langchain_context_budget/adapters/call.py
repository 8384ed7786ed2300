"""One model call from end to end: admit, send, commit the usage, and recover from an overflow."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from langchain_context_budget.adapters.callbacks import Watcher
from langchain_context_budget.compaction.draft import Draft, Request
from langchain_context_budget.compaction.policy import Plan, Policy
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.flow import Flow, Io
from langchain_context_budget.messages.blocks import compaction_blocks
from langchain_context_budget.messages.documents import documents_in
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.overflow import Overflow, overflow_in, overflowed
from langchain_context_budget.metering.reading import BudgetExceededError
from langchain_context_budget.storage import originals
from langchain_context_budget.storage.entries import logger

_MOST_RETRIES = 3
_MOSTLY = 0.95


@dataclass
class ModelCall:
    """One call.

    Attributes:
        publish: Stores and announces a record, before the request that it shaped is sent.
        records: The compactions that this call made.
        truncated: The provider's usage shows that it dropped part of the prompt without a word.
        on_end: Given a streamed reply once it is whole.
    """

    policy: Policy
    request: Request
    publish: Callable[[Compaction], Flow[None]]
    records: list[Compaction] = field(default_factory=list)
    truncated: bool = False
    on_end: Callable[[AIMessage], None] | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        """What to add to the reply's `response_metadata`: nothing, for an uneventful call."""
        notes = {"compactions": self.records, "input_truncated": self.truncated}
        return {name: note for name, note in notes.items() if note}

    def run(
        self,
        record: Compaction | None,
        send: Callable[[Draft, Watcher], Io],
        *,
        streams: bool = False,
    ) -> Flow[Any]:
        """Return what `send` gave for the first draft that the provider took.

        Args:
            record: The record in force.
            send: Sends a draft, with the watcher among its callbacks.
            streams: `send` returns once output starts, and the reply ends later.
        """
        plan = yield from self.policy.admit(self.policy.draft(self.request, record))
        for retries in range(_MOST_RETRIES + 1):
            draft = plan.draft
            if plan.record:
                yield from self._record(plan.record, plan.touched)
            watcher = Watcher(partial(self._finish_stream, draft) if streams else None)
            result, failure = None, None
            try:
                result = yield send(draft, watcher)
                overflow = None if streams else self._settle(draft, watcher)
            except BudgetExceededError:
                raise
            except Exception as error:
                failure, overflow = error, overflow_in(error)
            if not overflow:
                break
            draft = self._learn(draft, watcher, overflow, again=retries > 0)
            if watcher.streamed or retries == _MOST_RETRIES:
                break
            try:
                plan = yield from self.policy.admit(draft, "overflow")
            except BudgetExceededError as refusal:
                if failure:
                    raise refusal from failure
                break
            if not _smaller(plan, draft):
                break
        if failure:
            raise failure
        return result

    def _record(self, record: Compaction, touched: Sequence[BaseMessage]) -> Flow[None]:
        # A prompt template or a dynamic prompt adds documents that no transcript holds.
        holders = [message for message in touched if documents_in(message)]
        if holders and self.request.toolset.recall:
            yield from originals.save(self.request.storage, record, holders)
        self.records.append(record)
        yield from self.publish(record)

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
    return plan.record is not None and (new.size < old.size or new.images < old.images)
