"""Hold requests against one model's limits, and learn from its provider's overflow errors."""

import math
import threading
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from langchain_context_budget import internals
from langchain_context_budget.budget import Budget
from langchain_context_budget.messages.history import History
from langchain_context_budget.metering.limits import (
    Limits,
    limits_of,
    reserve_of,
    unasked_reply_room,
    with_call_options,
)
from langchain_context_budget.metering.meter import Estimate, Meter, shallow_copy
from langchain_context_budget.metering.overflow import Overflow

_DEFAULT_RESERVE = 4_096
_LEAST_LIMIT = 256
_LEAST_SHARED_LIMIT = 1_024
_LEAST_BYTE_LIMIT = 2**20
_SECONDS = 3_600
"""How long what an error has taught is kept. Servers are restarted with other windows."""


class Room(NamedTuple):
    """What one request may take.

    Attributes:
        limits: The model's limits, as they hold for this call.
        reserved: The tokens that are kept for the reply.
        reserved_by: The setting that decided them.
        limit: The tokens that are left for the prompt and its margin.
        trigger: The prompt size above which shedding starts.
        known: What `limit` would be without guesses, made after overflows that gave no figure.
    """

    limits: Limits
    reserved: int
    reserved_by: str
    limit: int
    trigger: int
    known: int

    def holds(self, estimate: Estimate) -> bool:
        """Whether the request may leave."""
        return estimate.tokens + estimate.margin <= self.limit and self.bulk(estimate) <= 1

    def bulk(self, estimate: Estimate) -> float:
        """The largest share that it takes of a limit on bytes, or on files or their pages."""
        limits = self.limits
        pairs = (
            (estimate.size, limits.max_bytes),
            (estimate.images, limits.max_images),
            (estimate.pages, limits.max_pages),
            (estimate.documents, limits.max_documents),
            (estimate.recordings, limits.max_recordings),
        )
        largest = 0.0
        for held, most in pairs:
            if most is not None:
                largest = max(largest, held / max(most, 0.5))
        return largest


class MeteredModel:
    """One model's meter and limits. Safe to share between threads.

    Attributes:
        llm: The model.
        budget: The settings.
        meter: What counts its requests.
        lowered: The fields of `Limits` that an overflow has lowered for one call.
        guess: A limit on the prompt for that call, if the overflow gave no figure.
        stands_in: Whether it stands for some other model, which answered in this one's place.
    """

    def __init__(self, llm: BaseChatModel, budget: Budget) -> None:
        self.llm = llm
        self.budget = budget
        self.meter = Meter(llm, budget.tokenizer)
        self.lowered: Mapping[str, int] = {}
        self.guess: int | None = None
        self.stands_in = False
        self._shared = _Shared(llm, budget.window)

    @property
    def limits(self) -> Limits:
        """Found on first use, which may ask the model's server, and lowered by `learn`."""
        return self._limits({})

    @property
    def size(self) -> int:
        """The size that records are made for. Learning leaves it, so that workers agree on it."""
        window = 0 if self.stands_in else self._shared.found({}).window
        return min(window, self.budget.max_prompt or window)

    @property
    def traced_name(self) -> str | None:
        """The model's name as callbacks are told it."""
        return self._shared.traced_name

    def for_conversation(self, transcript: History, thread: str = "") -> MeteredModel:
        """This model as one conversation has found it. `thread` is its name, if it has one."""
        other = shallow_copy(self)
        other.meter = self.meter.for_conversation(transcript, thread)
        return other

    def detached(self) -> MeteredModel:
        """A copy that shares nothing that it learns, for a model that stood in for this one."""
        other = shallow_copy(self)
        other.meter, other.stands_in = Meter(self.llm, self.budget.tokenizer), True
        return other

    def room(self, kwargs: Mapping[str, Any], *, least: int = 0) -> Room:
        """The room for a call with these keywords. No guess takes it below `least`."""
        limits, budget = self._limits(kwargs), self.budget
        reserved, reserved_by = self._reserve(kwargs, limits)
        left = limits.for_prompt(reserved)
        known = min(left, budget.max_prompt or left)
        guess = min(self.guess or known, self._guessed_limit() or known)
        limit = min(max(guess, least), known)
        return Room(limits, reserved, reserved_by, limit, int(limit * budget.trigger), known)

    def commit(self, sent: Estimate, reply: AIMessage) -> bool:
        """Learn from a request that succeeded. True if its usage shows silent truncation."""
        truncated = self.meter.commit(sent, reply, self.limits.window)
        if not truncated and not self.stands_in:
            self._shared.accept(
                tokens=sent.tokens - sent.margin,
                max_images=sent.images,
                max_pages=sent.pages,
                max_documents=sent.documents,
                max_recordings=sent.recordings,
            )
        return truncated

    def learn(self, overflow: Overflow, sent: Estimate, room: Room, *, again: bool) -> MeteredModel:
        """A copy to try again with, under which `sent` would no longer be admitted.

        Other conversations learn only a limit that the provider states, that the refused request
        could have passed, and that no recently accepted request has passed.

        Args:
            overflow: What the provider said.
            sent: The estimate of the request that it refused.
            room: The room that the request was admitted to.
            again: The same call has been refused before, so small steps will not do.
        """
        other = shallow_copy(self)
        lowered = self._media_limits(overflow, sent, again=again)
        if not lowered:
            lowered = self._stated_limits(overflow, sent, room)
            most = room.limits.lowered(lowered).for_prompt(room.reserved)
            other.meter, tokens = self._recounted(overflow, sent, room, most)
            if tokens <= most or again:
                fixed = min(sent.least, tokens)
                guess = fixed + int((tokens - fixed) * (0.5 if again else 0.9))
                other.guess = max(guess, _LEAST_LIMIT)
        other.lowered = {**self.lowered, **lowered}
        return other

    def _limits(self, kwargs: Mapping[str, Any]) -> Limits:
        limits, stated = self._shared.found(kwargs), self._shared.stated()
        return limits.lowered(stated).lowered(self.lowered) if stated or self.lowered else limits

    def _reserve(self, kwargs: Mapping[str, Any], limits: Limits) -> tuple[int, str]:
        cap, setting = reserve_of(self.llm, kwargs), self.budget.reserve
        if setting is None:
            usual = min(_DEFAULT_RESERVE, limits.window // 8, limits.max_output or _DEFAULT_RESERVE)
            return cap or (usual, "Budget(reserve=...)")
        if cap and (needed := cap[0] - unasked_reply_room(self.llm, cap[0], limits)) > setting:
            return needed, cap[1]
        return setting, "Budget(reserve=...)"

    def _guessed_limit(self) -> int | None:
        """The limit of a conversation that has twice been refused with no figure.

        It only saves a refusal by the provider, so it gives way to a long new message.
        """
        if (now := time.monotonic()) >= self._shared.guesses_until:
            return None
        sizes = [size for size, until in self.meter.refusals if now < until]
        if len(sizes) < 2 or not (transcript := self.meter.transcript):
            return None
        newest, limit = transcript.messages[-1], min(sizes) * 9 // 10
        long = newest.type == "human" and self.meter.count(newest.text) > limit // 4
        return None if long or limit < _LEAST_SHARED_LIMIT else limit

    def _media_limits(self, overflow: Overflow, sent: Estimate, *, again: bool) -> dict[str, int]:
        """Lower limits on media or bytes, if those may be what the provider has refused."""
        if not overflow.too_many_bytes:
            return {}
        if not overflow.media and sent.all_media and sent.size > _LEAST_BYTE_LIMIT:
            return {"max_bytes": sent.size * 9 // 10}
        kinds = overflow.media or (("images",) if sent.images > 1 else ())
        held = {f"max_{kind}": count for kind in kinds if (count := getattr(sent, kind))}
        total = sum(held.values())
        most = total // 2 if again else total - 1
        if overflow.most is not None and overflow.most < total:
            most = overflow.most
            if len(held) == 1 and most and not overflow.large_only and not self.stands_in:
                self._shared.state(next(iter(held)), most)
        return {name: count * most // total for name, count in held.items()}

    def _stated_limits(self, overflow: Overflow, sent: Estimate, room: Room) -> dict[str, int]:
        """The lower limit on tokens that the error states, if it is believable."""
        name, known = _refused_by(overflow, room.limits)
        stated = overflow.limit or 0
        asked = max(2 * sent.tokens, overflow.prompt or 0)
        if name == "window":
            asked += room.reserved
        if not _LEAST_LIMIT <= stated < min(known, asked):
            return {}
        # A short request says nothing of the window, whatever its error says.
        if _LEAST_SHARED_LIMIT <= stated < 4 * sent.tokens and not self.stands_in:
            self._shared.state(name, stated)
        return {name: stated}

    def _recounted(
        self, overflow: Overflow, sent: Estimate, room: Room, most: int
    ) -> tuple[Meter, int]:
        """A meter that knows what the error showed of the count, and the size of the prompt."""
        # If the limit is the one that we knew, it is the count that was wrong.
        _, known = _refused_by(overflow, room.limits)
        prompt = overflow.prompt or (most + 1 if overflow.limit == known else 0)
        if sent.tokens / 2 <= prompt <= sent.tokens * 8:
            return self.meter.corrected(sent, prompt), prompt
        if sent.tokens <= most:
            self._shared.guesses_until = until = time.monotonic() + _SECONDS
            return self.meter.refused(sent, until), sent.tokens
        return self.meter, sent.tokens


def _refused_by(overflow: Overflow, limits: Limits) -> tuple[str, int]:
    """The name of the limit that an error is about, and what we took it to be."""
    name = "input_cap" if overflow.input_only else "window"
    return name, getattr(limits, name) or limits.window


class _Shared:
    """What is known of one model's limits for all conversations alike.

    Attributes:
        guesses_until: When the last overflow that gave no figure, in any of them, is forgotten.
    """

    def __init__(self, llm: BaseChatModel, window: int | None) -> None:
        self._llm, self._window = llm, window
        self.guesses_until = -math.inf
        self._found: dict[int | None, Limits] = {}
        self._stated: dict[str, tuple[int, float]] = {}
        self._accepted: dict[str, tuple[int, float]] = {}
        self._lock = threading.Lock()

    @cached_property
    def traced_name(self) -> str | None:
        return internals.traced_as(self._llm).get("ls_model_name")

    def found(self, kwargs: Mapping[str, Any]) -> Limits:
        """The limits as the settings, the server or the catalogue give them, looked up once."""
        llm = with_call_options(self._llm, kwargs)
        key = vars(llm).get("num_ctx")
        with self._lock:
            if key not in self._found:
                self._found[key] = limits_of(llm, self._window)
            return self._found[key]

    def stated(self) -> dict[str, int]:
        """The limits that errors have stated lately."""
        return _unexpired(self._stated) if self._stated else {}

    def state(self, name: str, limit: int) -> None:
        """Believe a limit for a while, unless a request that passed it has lately succeeded."""
        measure = "tokens" if name in ("window", "input_cap") else name
        with self._lock:
            if limit >= _unexpired(self._accepted).get(measure, 0):
                self._stated = self._stated | {name: (limit, time.monotonic() + _SECONDS)}

    def accept(self, **sizes: int) -> None:
        """Note the sizes of a request that succeeded."""
        with self._lock:
            largest, until = _unexpired(self._accepted), time.monotonic() + _SECONDS
            self._accepted |= {k: (v, until) for k, v in sizes.items() if v > largest.get(k, 0)}


def _unexpired(values: Mapping[str, tuple[int, float]]) -> dict[str, int]:
    now = time.monotonic()
    return {name: value for name, (value, until) in values.items() if now < until}
