"""Play one recorded conversation through the real `CompactionNode`.

The model is never called: its replies are the recorded ones. Time grows in step with the
conversation, for two reasons. The node rewrites the transcript as it goes. And since it does
nothing under the trigger, a long view is shown to it only on getting halfway there.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, takewhile
from typing import Any, cast
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langgraph.graph import add_messages

from langchain_context_budget.adapters.node import CompactionNode
from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.digest.summarizer import SummarizerLike
from langchain_context_budget.messages.text import to_json
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.meter import Estimate
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.metering.reading import BudgetExceededError
from langchain_context_budget.reporting.asking import call_points
from langchain_context_budget.reporting.costs import Bill, cost
from langchain_context_budget.reporting.events import turns_of
from langchain_context_budget.reporting.log import CompactionLog
from langchain_context_budget.reporting.losses import Losses
from langchain_context_budget.reporting.results import Call, Run
from langchain_context_budget.reporting.threads import Moment
from langchain_context_budget.reporting.transcripts import Transcript
from langchain_context_budget.storage.entries import forget

_LONG = 200
"""Messages in view, up to which the node sees every call."""


class Playback:
    """One conversation under one budget."""

    def __init__(
        self, transcript: Transcript, llm: BaseChatModel, budget: Budget, summarizer: SummarizerLike
    ) -> None:
        self._name, self._messages = transcript.name, _with_ids(transcript.messages)
        self._kwargs = {"tools": transcript.tools} if transcript.tools else {}
        self._metered = MeteredModel(llm, budget)
        self._node = CompactionNode(
            llm, budget=budget, summarizer=summarizer, tools=transcript.tools
        )
        self._id = f"replay-{uuid4()}"
        self._losses = Losses(to_json(transcript.tools))
        self._shown: list[BaseMessage] = []
        self._records: list[Compaction] = []
        self._moments: dict[str, Moment] = {}
        self._calls: list[Call] = []
        self._refusal: str | None = None
        self._whole = self._estimate(self._messages)
        self._saved = self._quiet_below = 0

    def run(self, advance: Callable[[], object]) -> Run:
        """Play it to the end, calling `advance` after each message."""
        messages, turns, whole = self._messages, turns_of(self._messages), self._whole
        costs = [*whole.system, *map(whole.cost, range(len(whole.rows)))]
        sizes = [*accumulate(costs, initial=whole.tokens - sum(costs))]
        asked = call_points(messages)
        try:
            for at, message in enumerate(messages):
                if at in asked:
                    self._call(at, turns[at], sizes[at], costs[at])
                    message = self._answering(message, self._calls[-1])
                self._shown.append(message)
                self._losses.see(message)
                advance()
            if len(messages) in asked:
                self._call(len(messages), turns[-1] + 1, sizes[-1], 0)
        finally:
            forget(self._id)
        return self._result(turns[-1])

    def _call(self, at: int, turn: int, size: int, reply: int) -> None:
        """Make the call before message `at`, whose prompt would be `size` tokens with no budget."""
        sent, cached = None, self._calls[-1].sent or 0 if self._calls else 0
        if not self._refusal:
            try:
                cached = min(cached, self._admit(at, size))
                sent = size - self._saved
            except BudgetExceededError as error:
                self._refusal = str(error)
        bare = size if self._records or sent is None else sent
        self._calls.append(Call(turn, bare, sent, min(cached, sent or 0), reply))

    def _admit(self, at: int, size: int) -> int:
        """Run the node, and give the tokens at the start of the request that it left alone."""
        before = self._shown
        if len(before) > _LONG and size - self._saved < self._quiet_below:
            return size
        update = self._node.invoke({"messages": before}, {"configurable": {"thread_id": self._id}})
        for record in update.get("compactions", ()):
            self._shown = cast(list[BaseMessage], add_messages([], update["messages"]))
            self._records.append(record)
            self._moments[record["id"]] = Moment(at, self._shown.copy())
            self._losses.shed(self._shown)
        sent, room = self._estimate(self._shown).tokens, self._metered.room(self._kwargs)
        self._saved = size - sent
        self._quiet_below = (sent + room.trigger) // 2 if room.bulk(self._whole) <= 1 else 0
        if self._shown is before:
            return sent
        same = takewhile(lambda pair: pair[0] is pair[1], zip(before, self._shown, strict=False))
        return self._estimate([message for message, _ in same]).tokens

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
        return self._metered.meter.estimate(*split_system(messages), self._kwargs)

    def _result(self, turns: int) -> Run:
        metered, calls = self._metered, self._calls
        room, model = metered.room(self._kwargs), model_name(metered.llm)
        most = min(room.limits.window - room.reserved, room.limits.input_cap or room.limits.window)
        earlier = [0, *(call.bare for call in calls)]
        bare = [Bill(c.bare, min(n, c.bare), c.reply) for n, c in zip(earlier, calls, strict=False)]
        sent = [Bill(call.sent, call.cached, call.reply) for call in calls if call.sent is not None]
        costs = [cost(model, sent), *map(_summary_cost, self._records)]
        return Run(
            name=self._name,
            budget=metered.budget,
            model=model,
            counted_with=self._whole.counted_with,
            window=room.limits.window,
            reserved=room.reserved,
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
