"""Replay recorded conversations under one budget or several, and compare."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot
from tqdm import tqdm

from langchain_context_budget.budget import Budget
from langchain_context_budget.digest.summarizer import EXTRACTIVE, SummarizerLike, resolve
from langchain_context_budget.metering.bindings import unwrap
from langchain_context_budget.reporting import tables
from langchain_context_budget.reporting.plain import inline, table
from langchain_context_budget.reporting.playback import Playback
from langchain_context_budget.reporting.results import Run, Trial
from langchain_context_budget.reporting.showing import Shown, frame
from langchain_context_budget.reporting.threads import Thread
from langchain_context_budget.reporting.trail import Trail
from langchain_context_budget.reporting.transcripts import (
    Transcript,
    TranscriptError,
    read_transcripts,
    transcripts_in,
)

DEFAULT_MODEL = "gpt-4.1"
"""Whose counting and prices stand in when no model is named."""

_QUIET_SECONDS = 2
_PROVIDER = re.compile(r"^(?!ft:)[a-z_]+:(?=\D)")


@dataclass(frozen=True, repr=False)
class Replay(Shown):
    """The outcome of `replay`, with a trial for each budget."""

    template = "replay"

    trials: list[Trial]

    @property
    def runs(self) -> list[Run]:
        """Each conversation under the first budget, then each under the next."""
        return [run for trial in self.trials for run in trial.runs]

    @property
    def method(self) -> str:
        """How the figures were come by."""
        run = self.runs[0]
        prices = (
            f"No prices are known for {run.model}."
            if run.bare_cost is None
            else "Costs are its list prices with prompt caching; bare cost ignores the window."
        )
        return f"Counted as {run.model}, with {run.counted_with}. {prices}"

    def find(self, text: str) -> Trail:
        """When the model stopped seeing this text, and where it went, if there is just one run."""
        if len(self.runs) > 1:
            raise ValueError(f"There are {len(self.runs)} runs. Ask one: .runs[0].find(...)")
        return self.runs[0].find(text)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each run."""
        return frame([{"budget": t.label, **run.figures()} for t in self.trials for run in t.runs])

    def to_dict(self) -> dict[str, Any]:
        """All of it, as JSON types."""
        return {
            "budgets": [
                {**trial.figures(), "runs": [run.to_dict() for run in trial.runs]}
                for trial in self.trials
            ]
        }

    def to_html(self) -> str:
        """A report in one page, which loads nothing and runs no script."""
        from langchain_context_budget.reporting.pages import page

        return page(self)

    def plot(self, conversation: int = 0) -> Any:
        """A matplotlib figure of one conversation's tokens by turn, under each budget."""
        from langchain_context_budget.reporting.charts import figure

        return figure({trial.label: trial.runs[conversation] for trial in self.trials})

    def __str__(self) -> str:
        return "\n\n".join(self._paragraphs())

    def _paragraphs(self) -> Iterator[str]:
        yield "\n".join(inline(f"{trial.verdict} ({trial.label})") for trial in self.trials)
        yield table(tables.of_trials(self.trials))
        for trial in self.trials:
            if len(runs := trial.runs) > 1:
                heading = trial.label if len(self.trials) > 1 else "Conversation"
                yield table(tables.of_runs(runs, [run.name for run in runs], heading))
            if refused := next((run for run in runs if run.refusal), None):
                yield inline(f"{refused.name}, turn {refused.refused_at}: {refused.refusal}")
        yield inline(self.method)


def replay(
    source: Any,
    budget: int | Budget | Sequence[int | Budget] | None = None,
    *,
    model: str | BaseChatModel | None = None,
    summarizer: SummarizerLike = EXTRACTIVE,
    tools: Sequence[Any] | None = None,
    config: RunnableConfig | None = None,
    progress: bool = True,
) -> Replay:
    """Play recorded conversations through the policy. Only a summarizer that you give is called.

    Args:
        source: A list of messages, a graph's state, a file, a list of states or files, or a
            compiled graph whose thread `config` names.
        budget: A window in tokens or a `Budget`, or several to compare.
        model: A chat model or its name, for its way of counting, its prices and its window.
        summarizer: As for `BudgetedChatModel`.
        tools: The tools that were bound, in place of any that the transcript lists.
        config: Names the thread, if `source` is a graph.
        progress: Show a progress bar once a run has taken two seconds.

    Raises:
        TranscriptError: If a transcript cannot be read.
    """
    llm, budgets = _model(model), budget if isinstance(budget, Sequence) else [budget]
    own = (unwrapped := unwrap(model)) and unwrapped.budget
    chosen = [b if isinstance(b, Budget) else _sized(own or Budget(), b) for b in budgets]
    if not chosen or (model is None and not all(b.window or b.max_prompt for b in chosen)):
        raise ValueError("Give a window, as in replay(source, 8_000), or a model that has one.")
    if tools is None and unwrapped:
        tools = unwrapped.kwargs.get("tools")
    transcripts = [
        one if tools is None else replace(one, tools=tools) for one in _transcripts(source, config)
    ]
    writer = resolve(summarizer) or llm
    total = len(chosen) * sum(len(one.messages) for one in transcripts)
    style: dict[str, Any] = {"unit": " messages", "delay": _QUIET_SECONDS, "leave": False}
    with tqdm(total=total, disable=not progress, **style) as bar:
        played = [
            [Playback(t, llm, b, writer).run(bar.update) for t in transcripts] for b in chosen
        ]
    return Replay([Trial(_label(runs[0]), runs) for runs in played])


class _Named(FakeListChatModel):
    """A model's name, which is all that counting and the catalogue need."""

    model_name: str


def _model(model: str | BaseChatModel | None) -> BaseChatModel:
    if model is None or isinstance(model, str):
        return _Named(model_name=_PROVIDER.sub("", model or DEFAULT_MODEL), responses=[])
    if not (unwrapped := unwrap(model)):
        raise TypeError(f"model must be a chat model or its name, not {type(model).__name__}.")
    return unwrapped.llm


def _sized(budget: Budget, window: int | None) -> Budget:
    return budget if window is None else replace(budget, window=window)


def _transcripts(source: Any, config: RunnableConfig | None) -> list[Transcript]:
    if isinstance(source, Transcript):
        return [source]
    if isinstance(source, str | os.PathLike):
        return read_transcripts(source)
    if isinstance(source, StateSnapshot):
        return transcripts_in(source.values)
    if isinstance(source, Pregel):
        if config is None:
            raise ValueError("Name the thread: config={'configurable': {'thread_id': ...}}.")
        name = str(config.get("configurable", {}).get("thread_id"))
        if not (messages := Thread.of(source, config).messages):
            raise TranscriptError(f"The thread {name!r} has no messages.")
        return [Transcript(name, messages)]
    several = isinstance(source, list) and source
    if several and all(isinstance(item, str | os.PathLike | Transcript) for item in source):
        return [one for item in source for one in _transcripts(item, config)]
    return transcripts_in(source)


def _label(run: Run) -> str:
    """The window, and whatever else differs from the defaults."""
    usual = Budget(window=run.budget.window, tokenizer=run.budget.tokenizer)
    values = {field.name: getattr(run.budget, field.name) for field in fields(Budget)}
    changes = [f"{name}={value}" for name, value in values.items() if value != getattr(usual, name)]
    return ", ".join([f"window {run.window:,}", *changes])
