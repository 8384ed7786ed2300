"""The tables of a replay, as cells of text. The terminal and the page show the same ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_context_budget.reporting.results import BudgetRuns, Run

Table = list[list[str]]

_OUTCOME = ("Compactions", "Values lost", "Cost", "Bare cost")


def of_runs(runs: Sequence[Run], labels: Sequence[str], heading: str) -> Table:
    """A row for each run, under a row of headings."""
    rows = [
        [
            _shortened(label),
            f"{run.turns:,}",
            f"{run.bare_peak:,}",
            f"dies at {run.dies_at:,}" if run.dies_at else "fits",
            f"refused at {run.refused_at:,}" if run.refused_at else "finishes",
            *_outcome(run.figures()),
        ]
        for label, run in zip(labels, runs, strict=True)
    ]
    return [[heading, "Turns", "Tokens", "Bare", "Budgeted", *_OUTCOME], *rows]


def of_budgets(budgets: Sequence[BudgetRuns]) -> Table:
    """A row for each budget, under a row of headings."""
    if len(budgets[0].runs) == 1:
        return of_runs([t.runs[0] for t in budgets], [t.label for t in budgets], "Budget")
    rows = [
        [t.label, f"{t.died:,} of {len(t.runs):,}", f"{t.refused:,}", *_outcome(t.figures())]
        for t in budgets
    ]
    return [["Budget", "Die bare", "Refused", *_OUTCOME], *rows]


def dollars(amount: float | None) -> str:
    """An amount, to a tenth of a cent where it is small."""
    return "-" if amount is None else f"${amount:,.{3 if amount < 1 else 2}f}"


def _shortened(label: str) -> str:
    """Names from one source tend to differ only at the end."""
    return label if len(label) <= 44 else f"{label[:20]}…{label[-23:]}"


def _outcome(figures: Mapping[str, Any]) -> list[str]:
    lost = f"{figures['lost']:,} of {figures['needed']:,}"
    return [
        f"{figures['compactions']:,}",
        lost,
        *map(dollars, (figures["cost"], figures["bare_cost"])),
    ]
