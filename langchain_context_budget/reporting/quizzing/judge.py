"""The model that writes a quiz's questions and grades its answers, in requests that fit it."""

from collections.abc import Callable, Iterable, Sequence

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.text import one_line
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.metering.overflow import overflow_in
from langchain_context_budget.reporting.quizzing.grading import (
    Grade,
    Submission,
    batches,
    grades_in,
    grading_prompt,
)
from langchain_context_budget.reporting.quizzing.questions import Excerpt, Question, excerpts

BATCH = 20
"""The most answers that are graded in one request."""

_TOO_LONG = "(nothing, as the request was too long for it)"


class NoQuestionsError(ValueError):
    """There is nothing to ask."""


class Judge:
    """Writes questions, and grades answers.

    Args:
        metered: The model, for its window and its way of counting.
        ask: Sends it a prompt, and returns the reply's text.
    """

    def __init__(self, metered: MeteredModel, ask: Callable[[str], str]) -> None:
        self.name = model_name(metered.llm)
        self._ask, self._count = ask, metered.meter.count
        # The rest is for a long reply, and for counts that are estimates.
        self._room = metered.room({}).limit * 2 // 3
        self._unusable: dict[int, str] = {}

    def excerpts(self, messages: Sequence[BaseMessage], wanted: int) -> list[Excerpt]:
        """What to show it, a request at a time, to get this many questions."""
        return excerpts(messages, wanted, self._room, self._count)

    def write(self, excerpt: Excerpt) -> list[Question]:
        """Its questions about an excerpt, which may be fewer than were wanted."""
        reply = self._reply(excerpt.prompt)
        if reply is _TOO_LONG and len(excerpt.pieces) > 1:
            return [question for half in excerpt.halves() for question in self.write(half)]
        if not (questions := excerpt.questions_in(reply)):
            self._unusable[excerpt.pieces[0][0]] = reply
        return questions

    def no_questions(self) -> NoQuestionsError:
        """The error for when it has written nothing that can be asked."""
        if not self._unusable:
            return NoQuestionsError("The conversation has no text to write questions about.")
        reply = one_line(min(self._unusable.items())[1], 120)
        return NoQuestionsError(
            f"{self.name} wrote no questions in the form that it was asked for. Give your own "
            f"questions, or a more capable model as the judge. It replied: {reply!r}"
        )

    def batches(self, submissions: Iterable[Submission]) -> list[list[Submission]]:
        """What to show it, a request at a time, to get these graded."""
        return batches(submissions, BATCH, self._room, self._count)

    def grade(self, batch: Sequence[Submission]) -> dict[Submission, Grade]:
        """Its grades. An answer that it passes over in a batch is shown to it again alone."""
        grades = grades_in(self._reply(grading_prompt(batch, self._room, self._count)), batch)
        for one in batch:
            if grades[one] == "ungraded" and len(batch) > 1:
                grades |= self.grade([one])
        return grades

    def _reply(self, prompt: str) -> str:
        try:
            return self._ask(prompt)
        except Exception as error:
            if not overflow_in(error):
                raise
            return _TOO_LONG
