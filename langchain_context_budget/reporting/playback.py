"""Play one recorded conversation through the real `CompactionNode`.

The node rewrites the transcript as it goes, so a call costs time by the window and not by all
that came before it. The model is never called: its replies are the recorded ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any, cast
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import add_messages

from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.storage import forget
from langchain_context_budget.compaction.summarizer import SummarizerLike
from langchain_context_budget.compaction.text import to_json
from langchain_context_budget.compaction.turns import role_of, split_system
from langchain_context_budget.metering.gauge import Gauge
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.meter import Estimate
from langchain_context_budget.metering.reading import BudgetExceededError
from langchain_context_budget.node import CompactionNode
from langchain_context_budget.reporting.costs import Bill, cost
from langchain_context_budget.reporting.events import turns_of
from langchain_context_budget.reporting.log import CompactionLog
from langchain_context_budget.reporting.losses import Losses
from langchain_context_budget.reporting.results import Call, Run
from langchain_context_budget.reporting.threads import Moment
from langchain_context_budget.reporting.transcripts import Transcript


class Playback:
    """One conversation under one budget."""

    def __init__(
        self, transcript: Transcript, llm: BaseChatModel, budget: Budget, summarizer: SummarizerLike
    ) -> None:
        self._name, self._messages = transcript.name, _with_ids(transcript.messages)
        self._kwargs = {"tools": transcript.tools} if transcript.tools else {}
        self._gauge = Gauge(llm, budget)
        self._node = CompactionNode(
            llm, budget=budget, summarizer=summarizer, tools=transcript.tools
        )
        self._thread = f"replay-{uuid4()}"
        self._losses = Losses(to_json(transcript.tools))
        self._shown: list[BaseMessage] = []
        self._records: list[Compaction] = []
        self._moments: dict[str, Moment] = {}
        self._calls: list[Call] = []
        self._refusal: str | None = None

    def run(self, advance: Callable[[], object]) -> Run:
        """Play it to the end, calling `advance` after each message."""
        messages, turns = self._messages, turns_of(self._messages)
        whole = self._estimate(messages)
        costs = [*whole.system, *whole.costs]
        sizes = [*accumulate(costs, initial=whole.tokens - sum(costs))]
        asked = _call_points(messages)
        try:
            for at, message in enumerate(messages):
                if at in asked:
                    self._call(at, Call(turns[at], sizes[at], None, 0, costs[at]))
                    message = self._answering(message, self._calls[-1])
                self._shown.append(message)
                self._losses.see(message)
                advance()
            if len(messages) in asked:
                self._call(len(messages), Call(turns[-1] + 1, sizes[-1], None, 0, 0))
        finally:
            forget(self._thread)
        return self._result(turns[-1], whole.counted_with)

    def _call(self, at: int, bare: Call) -> None:
        self._calls.append(bare if self._refusal else self._admitted(at, bare))

    def _admitted(self, at: int, call: Call) -> Call:
        before, config = self._shown, RunnableConfig(configurable={"thread_id": self._thread})
        try:
            update = self._node.invoke({"messages": before}, config)
        except BudgetExceededError as error:
            self._refusal = str(error)
            return call
        repeated = self._calls[-1].sent or 0 if self._calls else 0
        for record in update.get("compactions", ()):
            self._shown = cast(list[BaseMessage], add_messages([], update["messages"]))
            self._records.append(record)
            self._moments[record["id"]] = Moment(at, self._shown.copy())
            self._losses.shed(self._shown)
            same = takewhile(
                lambda pair: pair[0] is pair[1], zip(before, self._shown, strict=False)
            )
            repeated = min(repeated, self._estimate([pair[0] for pair in same]).tokens)
        sent = self._estimate(self._shown).tokens
        bare = call.bare if self._records else sent
        return replace(call, bare=bare, sent=sent, cached=min(repeated, sent))

    def _answering(self, reply: BaseMessage, call: Call) -> BaseMessage:
        """The reply, with the usage that a provider which counts as we do would report.

        Without it every call would carry the wide margin of a first one.
        """
        if call.sent is None:
            return reply
        self._losses.check(reply, call.turn)
        tokens = {"input_tokens": call.sent, "output_tokens": call.reply}
        usage = {**tokens, "total_tokens": call.sent + call.reply}
        return reply.model_copy(update={"usage_metadata": usage})

    def _estimate(self, messages: Sequence[BaseMessage]) -> Estimate:
        return self._gauge.meter.estimate(*split_system(messages), self._kwargs)

    def _result(self, turns: int, counted_with: str) -> Run:
        gauge, calls = self._gauge, self._calls
        room, model = gauge.room(self._kwargs), model_name(gauge.llm)
        most = min(room.limits.window - room.reserved, room.limits.input_cap or room.limits.window)
        earlier = [0, *(call.bare for call in calls)]
        bare = [Bill(c.bare, min(n, c.bare), c.reply) for n, c in zip(earlier, calls, strict=False)]
        sent = [Bill(call.sent, call.cached, call.reply) for call in calls if call.sent is not None]
        costs = [cost(model, sent), *map(_summary_cost, self._records)]
        return Run(
            name=self._name,
            budget=gauge.budget,
            model=model,
            counted_with=counted_with,
            window=room.limits.window,
            limit=room.limit,
            trigger=room.trigger,
            turns=turns,
            calls=calls,
            dies_at=next((call.turn for call in calls if call.bare > most), None),
            refused_at=next((call.turn for call in calls if call.sent is None), None),
            refusal=self._refusal,
            needed=self._losses.needed,
            lost=self._losses.lost,
            cost=None if self._refusal or None in costs else sum(filter(None, costs), 0.0),
            bare_cost=cost(model, bare),
            log=CompactionLog(self._records, self._messages, moments=self._moments),
        )


def _call_points(messages: Sequence[BaseMessage]) -> set[int]:
    """Where the model was called: before each reply but a greeting, and at an unanswered end."""
    roles = [*map(role_of, messages), "assistant"]
    first = next((at for at, role in enumerate(roles) if role in ("user", "tool")), len(roles))
    return {at for at in range(first + 1, len(roles)) if roles[at] == "assistant" != roles[at - 1]}


def _summary_cost(record: Compaction) -> float | None:
    run = record["summarizer"]
    if not run or not run["input_tokens"]:
        return 0
    return cost(run["name"], [Bill(run["input_tokens"], 0, run["output_tokens"])], caching=False)


def _with_ids(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Records name messages by id, so each needs one of its own."""
    taken: set[Any] = {None, ""}
    named = []
    for number, message in enumerate(messages, 1):
        name = message.id
        while name in taken:
            name = f"{name or 'message'}-{number}"
        taken.add(name)
        named.append(message if name == message.id else message.model_copy(update={"id": name}))
    return named
