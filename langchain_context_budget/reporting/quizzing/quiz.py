"""Ask a model about recorded conversations under each budget, and grade its answers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from math import ceil
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.runnables import Runnable, RunnableConfig

from langchain_context_budget.budget import Budget
from langchain_context_budget.digest.summarizer import EXTRACTIVE, SummarizerLike
from langchain_context_budget.metering.bindings import Unwrapped, unwrap
from langchain_context_budget.metering.limits import limits_of, model_name
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.metering.overflow import overflow_in
from langchain_context_budget.metering.reading import BudgetExceededError
from langchain_context_budget.metering.spending import total
from langchain_context_budget.reporting.arguments import (
    Budgets,
    budgets_in,
    conversations_in,
    label_of,
    model_named,
)
from langchain_context_budget.reporting.quizzing.asking import pause_before
from langchain_context_budget.reporting.quizzing.attempts import Attempt, summarizer_calls
from langchain_context_budget.reporting.quizzing.grading import Grade, Submission
from langchain_context_budget.reporting.quizzing.judge import BATCH, Judge, NoQuestionsError
from langchain_context_budget.reporting.quizzing.own_questions import (
    Evidence,
    questions_by_conversation,
)
from langchain_context_budget.reporting.quizzing.questions import Excerpt, Question
from langchain_context_budget.reporting.quizzing.replies import SavedReplies
from langchain_context_budget.reporting.quizzing.scores import (
    GradedAnswer,
    PlannedCalls,
    Quiz,
    Score,
)
from langchain_context_budget.reporting.quizzing.workers import Workers
from langchain_context_budget.reporting.transcripts import Transcript

QUESTIONS, CONCURRENCY = 10, 8

type Model = Runnable[LanguageModelInput, Any] | str
type _Answers = dict[Attempt, list[GradedAnswer]]


@dataclass
class _Subject:
    """A conversation, and its questions. The judge is still to write some about each excerpt."""

    transcript: Transcript
    questions: list[Question] = field(default_factory=list)
    excerpts: list[Excerpt] = field(default_factory=list)

    @property
    def wanted(self) -> int:
        return len(self.questions) + sum(excerpt.count for excerpt in self.excerpts)

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.transcript.messages)


def quiz(
    source: Any,
    budget: Budgets = None,
    *,
    model: Model,
    questions: int | str | os.PathLike[str] | Sequence[Any] = QUESTIONS,
    judge: Model | None = None,
    summarizer: SummarizerLike | None = None,
    tools: Sequence[Any] | None = None,
    config: RunnableConfig | None = None,
    resume: str | os.PathLike[str] | None = None,
    max_concurrency: int = CONCURRENCY,
    dry_run: bool = False,
    progress: bool = True,
) -> Quiz:
    """Find out what a model still knows at the end of a conversation, under each budget.

    Args:
        source: As for `replay`.
        budget: A window in tokens or a `Budget`, or several to compare.
        model: The chat model that answers, or its name.
        questions: How many to write about each conversation. Or your own: dicts with a `question`
            and an `answer`, or a JSON Lines file of them.
        judge: The chat model that writes the questions and grades the answers. By default `model`.
        summarizer: As for `BudgetedChatModel`. By default `model`.
        tools: The tools that were bound, in place of any that the transcript lists.
        config: Names the thread, if `source` is a graph.
        resume: A file that keeps the models' replies, so that another run goes on from them.
        max_concurrency: How many questions or conversations are worked on side by side.
        dry_run: Only work out how many calls it would take.
        progress: Say how many calls it will take, and show a bar, on standard error.

    Raises:
        ValueError: If a transcript or a question cannot be read, or the judge writes no questions.
    """
    if not isinstance(max_concurrency, int) or max_concurrency < 1:
        raise ValueError(f"max_concurrency={max_concurrency!r}: it must be 1 or more.")
    if isinstance(questions, int) and questions < 1:
        raise ValueError(f"questions={questions}: it must be 1 or more.")
    budgets = budgets_in(budget, model)
    transcripts = [*map(_up_to_last_reply, conversations_in(source, config, tools, model))]
    if not any(transcript.messages for transcript in transcripts):
        raise NoQuestionsError("There is no finished exchange to ask about.")
    own = [] if isinstance(questions, int) else questions_by_conversation(questions, transcripts)

    saved = SavedReplies(None if dry_run else resume)
    answering = _chat_model("model", model, saved)
    judging = answering if judge is None else _chat_model("judge", judge, saved)
    if summarizer is None:
        summarizer = answering.llm
    elif summarizer != EXTRACTIVE and isinstance(summarizer, str | BaseChatModel):
        summarizer = _chat_model("summarizer", summarizer, saved).llm
    labels = [label_of(b, limits_of(answering.llm, b.window).window) for b in budgets]
    workers = Workers(max_concurrency)
    room = _judges_budget(judging, budgets if judge is None else [judging.budget or Budget()])
    grader = Judge(MeteredModel(judging.llm, room), partial(workers.ask, judging))

    if isinstance(questions, int):
        subjects = [_Subject(t, [], grader.excerpts(t.messages, questions)) for t in transcripts]
    else:
        subjects = [*map(_Subject, transcripts, own)]
    result = Quiz(
        scores=[],
        calls=_planned(subjects, budgets, answering.llm, summarizer),
        model=model_name(answering.llm),
        judge=grader.name,
        own_questions=bool(own),
    )
    if dry_run:
        return result

    with workers.running(result.calls, progress):
        _write_questions(subjects, grader, workers)
        asked = [subject for subject in subjects if subject.questions]
        by_budget = [
            [Attempt(s.transcript, answering.llm, b, summarizer, [workers]) for s in asked]
            for b in budgets
        ]
        attempts = {a: s for row in by_budget for a, s in zip(row, asked, strict=True)}
        workers.each("Playing", lambda attempt: attempt.run(workers.check), attempts)
        answers = _graded(_answers(attempts, answering, workers), grader, workers)
    return replace(
        result,
        scores=[_score(label, row, answers) for label, row in zip(labels, by_budget, strict=True)],
        skipped=[subject.transcript.name for subject in subjects if not subject.questions],
    )


def _planned(
    subjects: Sequence[_Subject],
    budgets: Sequence[Budget],
    llm: BaseChatModel,
    summarizer: SummarizerLike,
) -> PlannedCalls:
    answers = len(budgets) * sum(subject.wanted for subject in subjects)
    summaries = sum(
        summarizer_calls(subject.transcript, llm, budget, subject.wanted)
        for subject, budget in product(subjects, budgets)
        if subject.wanted and summarizer != EXTRACTIVE
    )
    excerpts = sum(len(subject.excerpts) for subject in subjects)
    return PlannedCalls(excerpts, summaries, answers, ceil(answers / BATCH))


def _write_questions(subjects: Sequence[_Subject], judge: Judge, workers: Workers) -> None:
    jobs = [(subject, excerpt) for subject in subjects for excerpt in subject.excerpts]
    written = workers.each("Writing questions", judge.write, [excerpt for _, excerpt in jobs])
    for (subject, _), questions in zip(jobs, written, strict=True):
        subject.questions += questions
    if not any(subject.questions for subject in subjects):
        raise judge.no_questions()


def _answers(attempts: dict[Attempt, _Subject], model: Unwrapped, workers: Workers) -> _Answers:
    """The model's answers. Those that need a judge are `ungraded`."""

    def answer(job: tuple[Attempt, Question]) -> GradedAnswer:
        attempt, question = job
        grade: Grade
        try:
            reply = workers.ask(model, attempt.request_for(question.question))
            grade = "ungraded" if reply else "evasive"
        except Exception as error:
            if not (isinstance(error, BudgetExceededError) or overflow_in(error)):
                raise
            reply, grade = str(error), "refused"
        turn, text = attempts[attempt].evidence.of(question)
        return GradedAnswer(
            conversation=attempts[attempt].transcript.name,
            question=question.question,
            expected=question.answer,
            reply=reply,
            grade=grade,
            turn=turn,
            evidence=text,
        )

    answers: _Answers = {attempt: [] for attempt in attempts}
    # If a question takes the prompt past the trigger, the first pays for the summary for all.
    for part in (slice(1), slice(1, None)):
        jobs = [(a, question) for a, s in attempts.items() for question in s.questions[part]]
        for (attempt, _), one in zip(jobs, workers.each("Asking", answer, jobs), strict=True):
            answers[attempt].append(one)
    return answers


def _graded(answers: _Answers, judge: Judge, workers: Workers) -> _Answers:
    ungraded = [a for several in answers.values() for a in several if a.grade == "ungraded"]
    due = {a: Submission(a.question, a.expected, a.reply) for a in ungraded}
    grades: dict[Submission, Grade] = {}
    for batch in workers.each("Grading", judge.grade, judge.batches(due.values())):
        grades |= batch
    return {
        attempt: [replace(a, grade=grades[due[a]]) if a in due else a for a in several]
        for attempt, several in answers.items()
    }


def _score(label: str, attempts: Sequence[Attempt], answers: _Answers) -> Score:
    refused = any(attempt.refusal for attempt in attempts)
    return Score(
        label=label,
        answers=[answer for attempt in attempts for answer in answers[attempt]],
        compactions=sum(attempt.compactions for attempt in attempts),
        tokens=None if refused else sum(attempt.tokens for attempt in attempts),
        cost=None if refused else total(attempt.cost for attempt in attempts),
        failures=[failure for attempt in attempts for failure in attempt.failures],
    )


def _up_to_last_reply(transcript: Transcript) -> Transcript:
    """A recording that ends in mid-turn is cut back to where the user could ask something."""
    messages = transcript.messages
    return replace(transcript, messages=messages[: pause_before(messages, len(messages))])


def _chat_model(setting: str, model: Model, saved: SavedReplies) -> Unwrapped:
    if not (found := unwrap(model_named(model) if isinstance(model, str) else model)):
        raise TypeError(f"{setting} must be a chat model or its name, not {type(model).__name__}.")
    return replace(found, llm=saved.keeping(found.llm))


def _judges_budget(judge: Unwrapped, budgets: Sequence[Budget]) -> Budget:
    """The judge's whole window; or if that is not known, the largest that it has been given."""
    largest = max(budgets, key=lambda budget: budget.window or 0)
    try:
        window = limits_of(judge.llm, None).window
    except ValueError:
        window = limits_of(judge.llm, largest.window).window
    return Budget(window=window, tokenizer=largest.tokenizer)
