"""Replay recorded conversations under one budget or several, and compare."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.runnables import RunnableConfig
from tqdm import tqdm

from langchain_context_budget.digest.summarizer import EXTRACTIVE, SummarizerLike, resolve
from langchain_context_budget.metering.bindings import unwrap
from langchain_context_budget.reporting import tables
from langchain_context_budget.reporting.arguments import (
    Budgets,
    budgets_in,
    conversations_in,
    label_of,
)
from langchain_context_budget.reporting.charts import Chart, Plot
from langchain_context_budget.reporting.display import Report, frame
from langchain_context_budget.reporting.plain import inline, table
from langchain_context_budget.reporting.playback import Playback
from langchain_context_budget.reporting.results import BudgetRuns, Run
from langchain_context_budget.reporting.trail import Trail

DEFAULT_MODEL = "gpt-4.1"
"""Whose counting and prices stand in when no model is named."""

_QUIET_SECONDS = 2
_PROVIDER = re.compile(r"^(?!ft:)[a-z_]+:(?=\D)")


@dataclass(frozen=True, repr=False)
class Replay(Report):
    """The outcome of `replay`: each conversation under each budget."""

    template = "replay"
    helpers = frozendict(Chart=Chart, tables=tables)

    budgets: list[BudgetRuns]

    @property
    def runs(self) -> list[Run]:
        """Each conversation under the first budget, then each under the next."""
        return [run for budget in self.budgets for run in budget.runs]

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
        return frame([{"budget": t.label, **run.figures()} for t in self.budgets for run in t.runs])

    def to_dict(self) -> dict[str, Any]:
        """All of it, as JSON types."""
        return {
            "budgets": [
                {**budget.figures(), "runs": [run.to_dict() for run in budget.runs]}
                for budget in self.budgets
            ]
        }

    def plot(self, conversation: int = 0) -> Plot:
        """The report's charts of one conversation's tokens by turn, under each budget."""
        return Plot([(budget.label, budget.runs[conversation]) for budget in self.budgets])

    def __str__(self) -> str:
        return "\n\n".join(self._paragraphs())

    def _paragraphs(self) -> Iterator[str]:
        yield "\n".join(inline(f"{budget.verdict} ({budget.label})") for budget in self.budgets)
        yield table(tables.of_budgets(self.budgets))
        for budget in self.budgets:
            if len(runs := budget.runs) > 1:
                heading = budget.label if len(self.budgets) > 1 else "Conversation"
                yield table(tables.of_runs(runs, [run.name for run in runs], heading))
            if refused := next((run for run in runs if run.refusal), None):
                yield inline(f"{refused.name}, turn {refused.refused_at}: {refused.refusal}")
        yield inline(self.method)


def replay(
    source: Any,
    budget: Budgets = None,
    *,
    model: str | BaseChatModel | None = None,
    summarizer: SummarizerLike = EXTRACTIVE,
    tools: Sequence[Any] | None = None,
    config: RunnableConfig | None = None,
    progress: bool = True,
) -> Replay:
    """Play recorded conversations through the policy. Only a summarizer that you give is called.

    Args:
        source: A list of messages, a graph's state, a file or folder, a list of those, or a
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
    llm, chosen = _model(model), budgets_in(budget, model)
    if model is None and not all(b.window or b.max_prompt for b in chosen):
        raise ValueError("Give a window, as in replay(source, 8_000), or a model that has one.")
    transcripts = conversations_in(source, config, tools, model)
    writer = resolve(summarizer) or llm
    total = len(chosen) * sum(len(one.messages) for one in transcripts)
    style: dict[str, Any] = {"unit": " messages", "delay": _QUIET_SECONDS, "leave": False}
    with tqdm(total=total, disable=not progress, **style) as bar:
        played = [
            [Playback(t, llm, b, writer).run(bar.update) for t in transcripts] for b in chosen
        ]
    return Replay([BudgetRuns(label_of(runs[0].budget, runs[0].window), runs) for runs in played])


class _Named(FakeListChatModel):
    """A model's name, which is all that counting and the catalogue need."""

    model_name: str


def _model(model: str | BaseChatModel | None) -> BaseChatModel:
    if model is None or isinstance(model, str):
        return _Named(model_name=_PROVIDER.sub("", model or DEFAULT_MODEL), responses=[])
    if not (unwrapped := unwrap(model)):
        raise TypeError(f"model must be a chat model or its name, not {type(model).__name__}.")
    return unwrapped.llm
