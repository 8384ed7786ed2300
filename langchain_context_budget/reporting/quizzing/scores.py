"""The outcome of a quiz: right answers against cost, for each budget."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

from langchain_context_budget.messages.text import one_line
from langchain_context_budget.reporting.charts import Scatter
from langchain_context_budget.reporting.display import Report, frame
from langchain_context_budget.reporting.plain import counted, inline, table
from langchain_context_budget.reporting.quizzing.grading import Grade
from langchain_context_budget.reporting.tables import Table, dollars

_LINE = 200


@dataclass(frozen=True)
class PlannedCalls:
    """The model calls that a quiz expects to make. Those for summaries are an estimate."""

    write: int
    summarize: int
    answer: int
    grade: int

    @property
    def total(self) -> int:
        """All of them."""
        return self.write + self.summarize + self.answer + self.grade

    def __str__(self) -> str:
        return (
            f"This quiz takes about {counted(self.total, 'model call')}: {self.write:,} to write "
            f"questions, {self.summarize:,} to summarize and recall, {self.answer:,} to answer "
            f"and {self.grade:,} to grade."
        )


@dataclass(frozen=True, kw_only=True)
class GradedAnswer:
    """One question, as it was answered under one budget.

    Attributes:
        expected: The right answer.
        reply: What the model said; or if the grade is `refused`, why it could not be asked.
        turn: The turn that held the fact, if that is known.
        evidence: Some of that turn's text.
    """

    conversation: str
    question: str
    expected: str
    reply: str
    grade: Grade
    turn: int | None
    evidence: str


@dataclass(frozen=True, kw_only=True)
class Score:
    """All the answers under one budget, and what the conversations cost under it.

    Attributes:
        tokens: All that the model and the summarizer read and wrote. `None` after a refusal.
        cost: The same in US dollars, with prompt caching. `None` too if prices are not known.
        failures: Why the summarizer failed, each time that it did.
    """

    label: str
    answers: list[GradedAnswer]
    compactions: int
    tokens: int | None
    cost: float | None
    failures: list[str]

    @property
    def grades(self) -> Counter[Grade]:
        """How many answers have each grade."""
        return Counter(answer.grade for answer in self.answers)

    @property
    def right(self) -> int:
        """How many are right."""
        return self.grades["right"]

    @property
    def graded(self) -> int:
        """How many have a grade."""
        return len(self.answers) - self.grades["ungraded"]

    @property
    def share(self) -> float | None:
        """The share of those that are right."""
        return self.right / self.graded if self.graded else None

    @property
    def misses(self) -> list[GradedAnswer]:
        """The answers that were not graded right."""
        return [answer for answer in self.answers if answer.grade != "right"]

    @property
    def heading(self) -> str:
        """What stands over the list of those."""
        missed = "Missed or ungraded" if self.grades["ungraded"] else "Missed"
        return f"{missed} with {self.label}"

    def figures(self) -> dict[str, Any]:
        """Its figures, with nothing nested."""
        return {
            "budget": self.label,
            "questions": len(self.answers),
            **{grade: self.grades[grade] for grade in get_args(Grade.__value__)},
            **{name: getattr(self, name) for name in ("share", "compactions", "tokens", "cost")},
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class Quiz(Report):
    """The outcome of `quiz`.

    Attributes:
        scores: One for each budget. There are none after a dry run.
        calls: The model calls that were expected.
        model: The model that answered.
        judge: The model that graded.
        own_questions: The questions were given, and not written by the judge.
        skipped: The conversations that had no questions.
    """

    template = "quiz"

    scores: list[Score]
    calls: PlannedCalls
    model: str
    judge: str
    own_questions: bool
    skipped: Sequence[str] = ()

    @property
    def verdict(self) -> str:
        """The result, in a line."""
        if not (graded := [score for score in self.scores if score.share is not None]):
            return "No answer could be graded." if self.scores else str(self.calls)
        best = max(graded, key=lambda s: (s.share, -(s.cost or s.tokens or 0)))
        lead = "At best, " if len(self.scores) > 1 else ""
        return f"{lead}{best.right:,} of {counted(best.graded, 'answer')} right, with {best.label}."

    @property
    def rows(self) -> Table:
        """A row for each budget, under a row of headings."""
        others: list[Grade] = ["wrong", "evasive"]
        rare: list[Grade] = ["refused", "ungraded"]
        others += [grade for grade in rare if any(score.grades[grade] for score in self.scores)]
        rows = [
            [
                s.label,
                "-" if s.share is None else f"{s.right:,} of {s.graded:,} ({s.share:.0%})",
                dollars(s.cost),
                "-" if s.tokens is None else f"{s.tokens:,}",
                *(f"{s.grades[grade]:,}" for grade in others),
                f"{s.compactions:,}",
            ]
            for s in self.scores
        ]
        return [
            ["Budget", "Right", "Cost", "Tokens", *map(str.title, others), "Compactions"],
            *rows,
        ]

    @property
    def chart(self) -> Scatter:
        """Right answers against cost; or where a price is not known, against tokens."""
        finished = [(n, s) for n, s in enumerate(self.scores, 1) if s.tokens]
        priced = all(score.cost for _, score in finished)
        points = [
            (number, (score.cost if priced else score.tokens) or 0, score.share)
            for number, score in finished
            if score.share is not None
        ]
        return Scatter(points, priced)

    @property
    def warnings(self) -> Iterator[str]:
        """Whatever makes the figures say less than they seem to."""
        if self.skipped:
            yield f"There were no questions about: {', '.join(self.skipped)}."
        if ungraded := sum(score.grades["ungraded"] for score in self.scores):
            yield (
                f"{self.judge} gave no readable grade for {counted(ungraded, 'answer')}, which the "
                "shares leave out. Use a more capable model as the judge."
            )
        for score in self.scores:
            if failures := score.failures:
                yield (
                    f"With {score.label}, the summarizer failed {counted(len(failures), 'time')} "
                    f"({failures[0]}), and the extractive summary stood in."
                )

    @property
    def method(self) -> str:
        """How the figures were come by."""
        labelled = "Grades" if self.own_questions else "Questions and grades"
        return (
            f"Answered by {self.model}. {labelled} are model-labelled, by {self.judge}. Cost and "
            "tokens are those of the recorded conversation under each budget, with its summaries "
            "and recall. Cost is at list prices with prompt caching, where they are known."
        )

    def to_frame(self) -> Any:
        """A pandas frame with a row for each budget and question."""
        return frame([{"budget": s.label, **asdict(a)} for s in self.scores for a in s.answers])

    def to_dict(self) -> dict[str, Any]:
        """All of it, as JSON types."""
        return {
            "calls": asdict(self.calls),
            "method": self.method,
            "warnings": [*self.warnings],
            "budgets": [s.figures() | {"answers": [*map(asdict, s.answers)]} for s in self.scores],
        }

    def __str__(self) -> str:
        if not self.scores:
            return self.verdict
        misses = ["\n".join(map(inline, self._misses(s))) for s in self.scores if s.misses]
        notes = map(inline, [*self.warnings, self.method])
        return "\n\n".join([inline(self.verdict), table(self.rows), *misses, *notes])

    def _misses(self, score: Score) -> Iterator[str]:
        several = len({answer.conversation for answer in score.answers}) > 1
        yield score.heading
        for miss in score.misses:
            yield f"  {one_line(miss.question, _LINE)}"
            yield f"    expected: {one_line(miss.expected, _LINE)}"
            yield f"    {miss.grade}: {one_line(miss.reply, _LINE) or '(no text)'}"
            place = [miss.conversation] if several else []
            if miss.turn:
                place.append(f"turn {miss.turn}")
            if place:
                yield f"    {', '.join(place)}: {one_line(miss.evidence, _LINE)}".rstrip(": ")
