"""Ask a model about recorded conversations under each budget, and grade its answers."""

import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from math import ceil
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.runnables import Runnable, RunnableConfig
from tqdm import tqdm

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
from langchain_context_budget.reporting.asking import pause_before
from langchain_context_budget.reporting.grading import Grade, Submission
from langchain_context_budget.reporting.judge import BATCH, Judge, NoQuestionsError
from langchain_context_budget.reporting.own_questions import Evidence, questions_by_conversation
from langchain_context_budget.reporting.played import Played, rehearse
from langchain_context_budget.reporting.questions import Question
from langchain_context_budget.reporting.replies import SavedReplies
from langchain_context_budget.reporting.scores import GradedAnswer, PlannedCalls, Quiz, Score
from langchain_context_budget.reporting.transcripts import Transcript

QUESTIONS, CONCURRENCY = 10, 8

_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_THINKING_ALOUD = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.DOTALL)

type Model = Runnable[LanguageModelInput, Any] | str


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
    budgets = budgets_in(budget, model)
    transcripts = [*map(_up_to_last_reply, conversations_in(source, config, tools, model))]
    if not any(transcript.messages for transcript in transcripts):
        raise NoQuestionsError("There is no finished exchange to ask about.")
    own = None if _is_number(questions) else questions_by_conversation(questions, transcripts)
    saved = SavedReplies(None if dry_run else resume)
    reader = _chat_model("model", model, saved)
    grader = reader if judge is None else _chat_model("judge", judge, saved)
    if summarizer is None:
        summarizer = reader.llm
    elif summarizer != EXTRACTIVE and isinstance(summarizer, str | BaseChatModel):
        summarizer = _chat_model("summarizer", summarizer, saved).llm
    labels = [label_of(b, limits_of(reader.llm, b.window).window) for b in budgets]

    calls = _Calls(max_concurrency)
    sized = _judges_budget(grader, budgets if judge is None else [grader.budget or Budget()])
    examiner = Judge(MeteredModel(grader.llm, sized), lambda prompt: calls.ask(grader, prompt))
    parts = [
        (number, part)
        for number, transcript in enumerate(transcripts)
        if isinstance(questions, int)
        for part in examiner.excerpts(transcript.messages, questions)
    ]
    asked = own or [[] for _ in transcripts]
    wanted = [*map(len, asked)]
    for number, part in parts:
        wanted[number] += part.count
    answers = sum(wanted) * len(budgets)
    summaries = sum(
        rehearse(transcript, reader.llm, one, count)
        for transcript, count in zip(transcripts, wanted, strict=True)
        for one in budgets
        if count and summarizer != EXTRACTIVE
    )
    result = Quiz(
        scores=[],
        calls=PlannedCalls(len(parts), summaries, answers, ceil(answers / BATCH)),
        model=model_name(reader.llm),
        judge=examiner.name,
        own_questions=own is not None,
    )
    if dry_run:
        return result

    with calls.running(result.calls, progress):
        written = calls.each("Writing questions", examiner.write, [part for _, part in parts])
        for (number, _), new in zip(parts, written, strict=True):
            asked[number] += new
        if not any(asked):
            raise examiner.no_questions()
        papers = [(t, own) for t, own in zip(transcripts, asked, strict=True) if own]
        scores = _scores(papers, budgets, labels, reader, summarizer, examiner, calls)
    skipped = [t.name for t, own in zip(transcripts, asked, strict=True) if not own]
    return replace(result, scores=scores, skipped=skipped)


def _scores(
    papers: Sequence[tuple[Transcript, Sequence[Question]]],
    budgets: Sequence[Budget],
    labels: Sequence[str],
    reader: Unwrapped,
    summarizer: SummarizerLike,
    judge: Judge,
    calls: _Calls,
) -> list[Score]:
    """Play each conversation under each budget, put its questions, and have them graded."""
    evidence = [Evidence(transcript.messages) for transcript, _ in papers]
    played = {
        (b, n): Played(transcript, reader.llm, budget, summarizer, [calls])
        for b, budget in enumerate(budgets)
        for n, (transcript, _) in enumerate(papers)
    }
    calls.each("Playing", lambda one: one.run(calls.check), played.values())

    def answer(job: tuple[int, int, Question]) -> GradedAnswer:
        b, n, question = job
        grade: Grade
        try:
            reply = calls.ask(reader, played[b, n].request_for(question.question))
            grade = "ungraded" if reply else "evasive"
        except Exception as error:
            if not (isinstance(error, BudgetExceededError) or overflow_in(error)):
                raise
            reply, grade = str(error), "refused"
        turn, text = evidence[n].of(question)
        return GradedAnswer(
            conversation=papers[n][0].name,
            question=question.question,
            expected=question.answer,
            reply=reply,
            grade=grade,
            turn=turn,
            evidence=text,
        )

    # If a question takes the prompt past the trigger, the first pays for the summary for all.
    first = [(b, n, papers[n][1][0]) for b, n in played]
    rest = [(b, n, question) for b, n in played for question in papers[n][1][1:]]
    replies = [*calls.each("Asking", answer, first), *calls.each("Asking", answer, rest)]
    answers = defaultdict(list)
    for (b, n, _), graded in zip([*first, *rest], _graded(replies, judge, calls), strict=True):
        answers[b, n].append(graded)
    scores = []
    for b, label in enumerate(labels):
        runs = [played[b, n] for n in range(len(papers))]
        refused = any(run.refusal for run in runs)
        score = Score(
            label=label,
            answers=[one for n in range(len(papers)) for one in answers[b, n]],
            compactions=sum(run.compactions for run in runs),
            tokens=None if refused else sum(run.tokens for run in runs),
            cost=None if refused else total(run.cost for run in runs),
            failures=[failure for run in runs for failure in run.failures],
        )
        scores.append(score)
    return scores


def _graded(answers: Sequence[GradedAnswer], judge: Judge, calls: _Calls) -> list[GradedAnswer]:
    due = {a: Submission(a.question, a.expected, a.reply) for a in answers if a.grade == "ungraded"}
    grades: dict[Submission, Grade] = {}
    for batch in calls.each("Grading", judge.grade, judge.batches(due.values())):
        grades |= batch
    return [replace(a, grade=grades[due[a]]) if a in due else a for a in answers]


class _Calls(BaseCallbackHandler):
    """Runs work side by side, and counts its model calls on a progress bar."""

    def __init__(self, workers: int) -> None:
        self._pool = ThreadPoolExecutor(workers)
        self._stopped = threading.Event()
        self._counting = threading.Lock()
        self._bar = tqdm(disable=True)

    @contextmanager
    def running(self, planned: PlannedCalls, progress: bool) -> Iterator[None]:
        """On an error or an interrupt, calls in flight finish and are saved, and no more start."""
        if progress:
            print(planned, file=sys.stderr, flush=True)
        self._bar = tqdm(total=planned.total, unit=" calls", leave=False, disable=not progress)
        try:
            yield
        finally:
            self._stopped.set()
            self._bar.close()
            self._pool.shutdown(cancel_futures=True)

    def each[T, R](self, stage: str, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The result for each item, in order. The first error ends it."""
        self._bar.set_description(stage)
        futures = [self._pool.submit(copy_context().run, work, item) for item in items]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]

    def check(self) -> None:
        """Raise if the quiz has been stopped."""
        if self._stopped.is_set():
            raise CancelledError

    def ask(self, model: Unwrapped, request: LanguageModelInput) -> str:
        """The text of a model's reply. It is given no tools."""
        self.check()
        kwargs = {name: value for name, value in model.kwargs.items() if name not in _ABOUT_TOOLS}
        reply = model.llm.invoke(request, {"callbacks": [self]}, **kwargs)
        return _THINKING_ALOUD.sub("", reply.text).strip()

    def on_llm_end(self, *args: Any, **kwargs: Any) -> None:
        with self._counting:
            self._bar.update()


def _is_number(questions: object) -> bool:
    if isinstance(questions, int) and questions < 1:
        raise ValueError(f"questions={questions}: it must be 1 or more.")
    return isinstance(questions, int)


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
