"""Play one recorded conversation through the real `CompactionNode`.

The model is never called: its replies are the recorded ones. Time grows in step with the
conversation, for two reasons. The node rewrites the transcript as it goes. And under the
trigger all that it does is recall, so a long view is shown to it only on getting halfway there, or
when the user speaks after something has been shed.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, takewhile
from typing import cast
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import add_messages

from langchain_context_budget.adapters.node import CompactionNode
from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.digest.summarizer import SummarizerLike
from langchain_context_budget.messages.text import to_json
from langchain_context_budget.messages.turns import role_of, split_system
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.meter import Estimate
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.metering.reading import BudgetExceededError
from langchain_context_budget.metering.spending import total
from langchain_context_budget.reporting.costs import Bill, SummarizerBills, cost
from langchain_context_budget.reporting.events import turns_of
from langchain_context_budget.reporting.log import CompactionLog
from langchain_context_budget.reporting.losses import Losses
from langchain_context_budget.reporting.recorded_calls import call_points, with_usage
from langchain_context_budget.reporting.results import PlayedCall, Run
from langchain_context_budget.reporting.threads import Snapshot
from langchain_context_budget.reporting.transcripts import Transcript
from langchain_context_budget.storage.entries import forget

_LONG = 200
"""Messages in view, up to which the node sees every call."""


class Playback:
    """One conversation, whose messages have ids of their own, under one budget."""

    def __init__(
        self, transcript: Transcript, llm: BaseChatModel, budget: Budget, summarizer: SummarizerLike
    ) -> None:
        self._name, self._messages = transcript.name, transcript.messages
        self._kwargs = {"tools": transcript.tools} if transcript.tools else {}
        self._metered = MeteredModel(llm, budget)
        self._node = CompactionNode(
            llm, budget=budget, summarizer=summarizer, tools=transcript.tools
        )
        self._id = f"replay-{uuid4()}"
        self._summaries = SummarizerBills(self._metered.meter.count)
        self._losses = Losses(to_json(transcript.tools))
        self._shown: list[BaseMessage] = []
        self._records: list[Compaction] = []
        self._snapshots: dict[str, Snapshot] = {}
        self._calls: list[PlayedCall] = []
        self._refusal: str | None = None
        self._whole = self._estimate(self._messages)
        self._saved = self._quiet_below = 0
        self._user_spoke = False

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
                self._user_spoke |= role_of(message) == "user"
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
        self._calls.append(PlayedCall(turn, bare, sent, min(cached, sent or 0), reply))

    def _admit(self, at: int, size: int) -> int:
        """Run the node, and give the tokens at the start of the request that it left alone."""
        before = self._shown
        may_recall, self._user_spoke = self._user_spoke and self._records, False
        if len(before) > _LONG and size - self._saved < self._quiet_below and not may_recall:
            return size
        config = RunnableConfig(configurable={"thread_id": self._id}, callbacks=[self._summaries])
        update = self._node.invoke({"messages": before}, config)
        for record in update.get("compactions", ()):
            self._shown = cast(list[BaseMessage], add_messages([], update["messages"]))
            self._records.append(record)
            self._snapshots[record["id"]] = Snapshot(at, self._shown.copy())
            self._losses.shed(self._shown)
        sent, room = self._estimate(self._shown).tokens, self._metered.room(self._kwargs)
        self._saved = size - sent
        self._quiet_below = (sent + room.trigger) // 2 if room.bulk(self._whole) <= 1 else 0
        if self._shown is before:
            return sent
        same = takewhile(lambda pair: pair[0] is pair[1], zip(before, self._shown, strict=False))
        return self._estimate([message for message, _ in same]).tokens

    def _answering(self, reply: BaseMessage, call: PlayedCall) -> BaseMessage:
        """The reply, as it would have come back for this call."""
        if call.sent is None:
            return reply
        self._losses.check(reply, call.turn)
        return with_usage(reply, call.sent, call.reply)

    def _estimate(self, messages: Sequence[BaseMessage]) -> Estimate:
        return self._metered.meter.estimate(*split_system(messages), self._kwargs)

    def _result(self, turns: int) -> Run:
        metered, calls = self._metered, self._calls
        room, model = metered.room(self._kwargs), model_name(metered.llm)
        most = min(room.limits.window - room.reserved, room.limits.input_cap or room.limits.window)
        earlier = [0, *(call.bare for call in calls)]
        bare = [Bill(c.bare, min(n, c.bare), c.reply) for n, c in zip(earlier, calls, strict=False)]
        sent = [Bill(call.sent, call.cached, call.reply) for call in calls if call.sent is not None]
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
            cost=None if self._refusal else total([cost(model, sent), self._summaries.cost]),
            bare_cost=cost(model, bare),
            log=CompactionLog(self._records, self._messages, snapshots=self._snapshots),
        )
