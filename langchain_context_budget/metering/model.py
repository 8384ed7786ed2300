"""One model's meter and limits, and what its provider's refusals have taught us of them."""

import copy
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from langchain_context_budget import internals
from langchain_context_budget.budget import Budget
from langchain_context_budget.messages.history import History
from langchain_context_budget.metering.limits import Limits, limits_of, reserve_of
from langchain_context_budget.metering.meter import Estimate, Meter
from langchain_context_budget.metering.overflow import Overflow

_DEFAULT_RESERVE = 4_096
_LEAST_BELIEVABLE_LIMIT = 256
_LEAST_BYTE_LIMIT = 2**20
_STATED_LIMIT_SECONDS = 3_600
"""How long a limit from a provider's error is kept. Servers are restarted with other windows."""


@dataclass(frozen=True)
class Room:
    """What one request may take.

    Attributes:
        reserved_by: The setting that decided the reserve.
        limit: The tokens that are left for the prompt and its margin.
    """

    limits: Limits
    reserved: int
    reserved_by: str
    limit: int
    trigger: int

    def holds(self, estimate: Estimate) -> bool:
        """Whether the request may leave."""
        return estimate.tokens + estimate.margin <= self.limit and self.bulk(estimate) <= 1

    def bulk(self, estimate: Estimate) -> float:
        """The share that it takes of the limit on bytes or on images, whichever is nearer."""
        size, images = self.limits.max_bytes, self.limits.max_images
        return max(estimate.size / size if size else 0, estimate.images / images if images else 0)


class MeteredModel:
    """Holds requests against one model's limits. Safe to share between threads."""

    def __init__(self, llm: BaseChatModel, budget: Budget) -> None:
        self.llm = llm
        self.budget = budget
        self.meter = Meter(llm, budget.tokenizer)
        self._found: Limits | None = None
        self._stated: tuple[Limits, float] | None = None
        self._largest_accepted = 0
        self._size = 0
        self._lock = threading.Lock()

    @property
    def limits(self) -> Limits:
        """Found on first use, which may ask the model's server, and lowered by `learn`."""
        with self._lock:
            if self._found is None:
                self._found = limits_of(self.llm, self.budget.window)
                self._size = min(self._found.window, self.budget.max_prompt or self._found.window)
            if self._stated and time.monotonic() < self._stated[1]:
                return self._stated[0]
            return self._found

    @property
    def size(self) -> int:
        """The size that this metered cuts for. Learning leaves it, so that workers agree on it."""
        return self._size if self.limits else 0

    @cached_property
    def traced_name(self) -> str | None:
        """The model's name as callbacks are told it."""
        return internals.traced_as(self.llm).get("ls_model_name")

    def for_conversation(self, transcript: History, thread: str = "") -> MeteredModel:
        """This model as one conversation has found it. `thread` is its name, if it has one."""
        self.limits  # noqa: B018
        other = copy.copy(self)
        other.meter = self.meter.for_conversation(transcript, thread)
        return other

    def room(self, kwargs: Mapping[str, Any]) -> Room:
        """The room for a call with these keywords."""
        limits, budget = self.limits, self.budget
        cap = reserve_of(self.llm, kwargs)
        # `ChatAnthropic` asks for the model's longest reply unless it is told otherwise.
        binding = cap and cap[0] != limits.max_output and cap[0] > (budget.reserve or 0)
        if budget.reserve is not None and not binding:
            cap = budget.reserve, "Budget(reserve=...)"
        usual = min(_DEFAULT_RESERVE, limits.window // 8, limits.max_output or _DEFAULT_RESERVE)
        reserved, reserved_by = cap or (usual, "Budget(reserve=...)")
        left = max(limits.window - reserved, 0)
        limit = min(left, limits.input_cap or left, budget.max_prompt or left)
        return Room(limits, reserved, reserved_by, limit, int(limit * budget.trigger))

    def commit(self, sent: Estimate, reply: AIMessage) -> bool:
        """Learn from a request that succeeded. True if its usage shows silent truncation."""
        truncated = self.meter.commit(sent, reply, self.limits.window)
        if not truncated:
            self._largest_accepted = max(self._largest_accepted, sent.tokens - sent.margin)
        return truncated

    def learn(self, overflow: Overflow, sent: Estimate, room: Room, *, again: bool) -> MeteredModel:
        """Give the metered to try again with, under which `sent` would no longer be admitted.

        Other calls learn only a limit that the provider states, that the refused request could
        have passed, and that no accepted request has passed. Anything else holds for this call.

        Args:
            overflow: What the provider said.
            sent: The estimate of the request that it refused.
            room: The room that the request was admitted to.
            again: The same call has been refused before, so small steps will not do.
        """
        limits, tokens, meter = self.limits, sent.tokens, self.meter
        if overflow.too_many_bytes and sent.all_media and sent.size > _LEAST_BYTE_LIMIT:
            return self._for_this_call(max_bytes=sent.size * 9 // 10)
        if overflow.too_many_bytes and sent.images > 1:
            return self._for_this_call(max_images=sent.images - 1)
        stated = 0 if overflow.too_many_bytes else overflow.limit or 0
        known = (overflow.input_only and limits.input_cap) or limits.window
        asked = 2 * tokens + (0 if overflow.input_only else room.reserved)
        if max(_LEAST_BELIEVABLE_LIMIT, self._largest_accepted) <= stated < min(known, asked):
            if overflow.input_only:
                limits = replace(limits, input_cap=stated)
            else:
                limits = replace(limits, window=stated, source="provider error")
            if tokens > stated / 4:  # A short request says nothing of the window.
                self._stated = limits, time.monotonic() + _STATED_LIMIT_SECONDS
        most = min(limits.window - room.reserved, limits.input_cap or limits.window)
        # If the limit is the one that we knew, it is the count that was wrong.
        prompt = overflow.prompt or (most + 1 if stated == known else 0)
        if not overflow.too_many_bytes and tokens / 2 <= prompt <= tokens * 8:
            meter = meter.corrected(sent, tokens := prompt)
        if tokens <= most or again:
            cap = max(tokens // 2 if again else tokens * 9 // 10, _LEAST_BELIEVABLE_LIMIT)
            limits = replace(limits, input_cap=min(cap, limits.input_cap or cap))
        other = self._for_this_call(**vars(limits))
        other.meter = meter
        return other

    def _for_this_call(self, **changes: Any) -> MeteredModel:
        other = copy.copy(self)
        other._found, other._stated = replace(self.limits, **changes), None
        return other

    def detached(self) -> MeteredModel:
        """A copy whose lessons and cuts are not kept, for a model that stood in for this one."""
        other = copy.copy(self)
        other.meter, other._size = Meter(self.llm, self.budget.tokenizer), 0
        return other
