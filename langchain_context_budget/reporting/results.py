"""What became of one conversation under one budget."""

from dataclasses import asdict, dataclass
from typing import Any

from langchain_context_budget.budget import Budget
from langchain_context_budget.metering.spending import total
from langchain_context_budget.reporting.events import sheds
from langchain_context_budget.reporting.log import CompactionLog
from langchain_context_budget.reporting.losses import Loss
from langchain_context_budget.reporting.plain import counted
from langchain_context_budget.reporting.trail import Trail


@dataclass(frozen=True)
class PlayedCall:
    """One model call. All figures but the first are tokens.

    Attributes:
        turn: The turn that it writes.
        bare: The prompt with no budget.
        sent: The prompt with one. `None` from a refusal on.
        cached: How much of that repeats the request before, and so can be read from a cache.
        reply: The recorded reply.
    """

    turn: int
    bare: int
    sent: int | None
    cached: int
    reply: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Run:
    """One conversation, played under one budget.

    Attributes:
        reserved: What is kept free for the reply.
        limit: The room for the prompt.
        trigger: The prompt size above which shedding starts.
        dies_at: The turn at which the bare model would overflow its window, if it would.
        refused_at: The turn at which no shedding could make the request fit, if there was one.
        refusal: Why not.
        needed: How many times a reply used an exact value from earlier in the conversation.
        lost: Those times that the budgeted request no longer held it.
        cost: US dollars, with prompt caching and summaries. `None` where prices are not known,
            or the run was refused.
        bare_cost: The same with no budget, had the window been large enough.
    """

    name: str
    budget: Budget
    model: str
    counted_with: str
    window: int
    reserved: int
    limit: int
    trigger: int
    turns: int
    calls: list[PlayedCall]
    dies_at: int | None
    refused_at: int | None
    refusal: str | None
    needed: int
    lost: list[Loss]
    cost: float | None
    bare_cost: float | None
    log: CompactionLog

    @property
    def bare_peak(self) -> int:
        """The largest prompt with no budget."""
        return max((call.bare for call in self.calls), default=0)

    @property
    def peak(self) -> int:
        """The largest prompt that was sent."""
        return max((call.sent or 0 for call in self.calls), default=0)

    @property
    def compactions(self) -> int:
        """How many times something was shed. The log also has the times that text came back."""
        return sum(map(sheds, self.log))

    @property
    def verdict(self) -> str:
        """How it ends, bare and budgeted."""
        bare = f"dies at turn {self.dies_at:,} of {self.turns:,}" if self.dies_at else "fits"
        end = f"is refused at turn {self.refused_at:,}" if self.refused_at else "finishes"
        after = counted(self.compactions, "compaction")
        return f"Bare, it {bare}. Budgeted, it {end}, after {after}."

    def find(self, text: str) -> Trail:
        """When the model stopped seeing this text, and where it went."""
        return self.log.find(text)

    def figures(self) -> dict[str, Any]:
        """Its figures, with nothing nested."""
        nested = ("budget", "calls", "lost", "log")
        return {
            **{name: value for name, value in vars(self).items() if name not in nested},
            "bare_peak": self.bare_peak,
            "peak": self.peak,
            "compactions": self.compactions,
            "lost": len(self.lost),
        }

    def to_dict(self) -> dict[str, Any]:
        """All of it, as JSON types."""
        return {
            **self.figures(),
            "calls": [asdict(call) for call in self.calls],
            "lost_values": [asdict(loss) for loss in self.lost],
            "records": self.log.records,
        }

    def __repr__(self) -> str:
        return f"<Run {self.name!r} in {self.window:,} tokens. {self.verdict}>"


@dataclass(frozen=True)
class BudgetRuns:
    """All the conversations under one budget."""

    label: str
    runs: list[Run]

    @property
    def died(self) -> int:
        """How many would have overflowed with no budget."""
        return sum(run.dies_at is not None for run in self.runs)

    @property
    def refused(self) -> int:
        """How many the budget could not save."""
        return sum(run.refused_at is not None for run in self.runs)

    @property
    def verdict(self) -> str:
        """How they end, bare and budgeted."""
        count = len(self.runs)
        if count == 1:
            return self.runs[0].verdict
        are = "is" if self.refused == 1 else "are"
        some = f"{count - self.refused:,} finish and {self.refused:,} {are} refused"
        return (
            f"{self.died:,} of {count:,} conversations ({self.died / count:.0%}) would have died. "
            f"Budgeted, {some if self.refused else 'all finish'}."
        )

    def figures(self) -> dict[str, Any]:
        """The totals. Both costs leave out refused conversations, so that they compare."""
        runs, finished = self.runs, [run for run in self.runs if not run.refused_at]
        return {
            "budget": self.label,
            "window": runs[0].window,
            "conversations": len(runs),
            "died": self.died,
            "refused": self.refused,
            "compactions": sum(run.compactions for run in runs),
            "needed": sum(run.needed for run in runs),
            "lost": sum(len(run.lost) for run in runs),
            "cost": total(run.cost for run in finished) if finished else None,
            "bare_cost": total(run.bare_cost for run in finished) if finished else None,
        }
