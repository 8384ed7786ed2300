"""One conversation, played under one budget so that it can be quizzed at its end."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from uuid import uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_context_budget.adapters.node import CompactionNode
from langchain_context_budget.budget import Budget
from langchain_context_budget.digest.summarizer import SummarizerLike
from langchain_context_budget.messages.text import text_of
from langchain_context_budget.messages.turns import split_system
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.meter import Meter
from langchain_context_budget.metering.reading import BudgetExceededError
from langchain_context_budget.metering.spending import total
from langchain_context_budget.reporting.costs import Bill, SummarizerBills, cost
from langchain_context_budget.reporting.events import sheds
from langchain_context_budget.reporting.quizzing.asking import (
    ThreadState,
    play,
    request_for,
    through,
)
from langchain_context_budget.reporting.quizzing.portable import portable
from langchain_context_budget.reporting.recorded_calls import with_usage
from langchain_context_budget.reporting.transcripts import Transcript


class Attempt:
    """Plays a conversation through the real node, with its recorded replies.

    Attributes:
        refusal: Why it could not be played to its end, if it could not.
        tokens: All that the model and the summarizer read and wrote on the way.
        cost: The same in US dollars, where prices are known.
    """

    def __init__(
        self,
        transcript: Transcript,
        llm: BaseChatModel,
        budget: Budget,
        summarizer: SummarizerLike,
        callbacks: Sequence[BaseCallbackHandler] = (),
    ) -> None:
        self.refusal: BudgetExceededError | None = None
        self.tokens = 0
        self.cost: float | None = None
        self._transcript, self._model = transcript, model_name(llm)
        self._meter = Meter(llm, budget.tokenizer)
        self._summaries = SummarizerBills(self._meter.count)
        self._state = ThreadState()
        node = CompactionNode(
            llm,
            # A recording has no pauses to summarize in, and a race would not repeat on resuming.
            budget=replace(budget, background=False),
            summarizer=summarizer,
            tools=transcript.tools,
            keep_transcript=True,
        )
        config = RunnableConfig(
            configurable={"thread_id": f"quiz-{uuid4()}"}, callbacks=[self._summaries, *callbacks]
        )
        self._prepare = through(node, config)

    @property
    def compactions(self) -> int:
        """How many times something was shed."""
        return sum(map(sheds, self._state.compactions))

    @property
    def failures(self) -> list[str]:
        """Why the summarizer failed, each time that it did."""
        runs = (record["summarizer"] for record in self._state.compactions)
        return [run["failure"] for run in runs if run and run["failure"]]

    def run(self, after_call: Callable[[], object] = lambda: None) -> None:
        """Play it to the end."""
        messages = self._transcript.messages
        bills: list[Bill] = []
        previous: list[BaseMessage] = []

        def respond(at: int, request: list[BaseMessage]) -> BaseMessage:
            pairs = zip(previous, request, strict=False)
            same = [old for old, _ in takewhile(lambda p: p[0] is p[1] or p[0] == p[1], pairs)]
            reply = self._meter.count(text_of(messages[at]))
            bills.append(Bill(self._size(request), self._size(same) if same else 0, reply))
            previous[:] = request
            after_call()
            return with_usage(messages[at], bills[-1].prompt, reply)

        try:
            [(_, self._state)] = play(messages, self._prepare, respond, [len(messages)])
        except BudgetExceededError as error:
            self.refusal = error
        every = [*bills, *(bill for _, bill in self._summaries.bills)]
        self.tokens = sum(bill.prompt + bill.reply for bill in every)
        self.cost = total([cost(self._model, bills), self._summaries.cost])

    def request_for(self, question: str) -> list[BaseMessage]:
        """What the model would be sent if the user asked this next.

        Raises:
            BudgetExceededError: If this request, or one on the way here, could not be made to fit.
        """
        if self.refusal:
            raise self.refusal
        return portable(request_for(question, self._state, self._prepare))

    def _size(self, messages: Sequence[BaseMessage]) -> int:
        kwargs = {"tools": self._transcript.tools} if self._transcript.tools else {}
        return self._meter.estimate(*split_system(messages), kwargs).tokens


def summarizer_calls(
    transcript: Transcript, llm: BaseChatModel, budget: Budget, questions: int
) -> int:
    """About how many calls a summarizer would get, found by playing with a stand-in for it."""
    prompts: set[str] = set()

    def stand_in(prompt: object) -> str:
        prompts.add(text := str(prompt))
        notes = range(len(text) // 500 + 1)
        return "\n".join(f"- Note {len(text)}.{n} on these turns." for n in notes)

    attempt = Attempt(transcript, llm, budget, stand_in)
    attempt.run()
    with suppress(BudgetExceededError):
        attempt.request_for("What did we settle on, early in this conversation, and why?")
    with_one = len(prompts)
    with suppress(BudgetExceededError):
        attempt.request_for("What did I tell you at the start of all this, and what came of it?")
    return with_one + (questions - 1) * (len(prompts) - with_one)
