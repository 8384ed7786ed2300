"""Where things go in the reports' SVG charts."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from math import floor, log10

from langchain_context_budget.reporting.display import Report
from langchain_context_budget.reporting.plain import inline
from langchain_context_budget.reporting.results import PlayedCall, Run

_HEADROOM = 1.25
"""A bare run may reach a hundred windows. Drawn whole, it would flatten the budgeted one."""


@dataclass(frozen=True)
class Frame:
    """A drawing's size, and the edges of what is inside its axes."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int

    def across(self, share: float) -> float:
        """The place this far along the bottom axis."""
        return round(self.left + (self.right - self.left) * share, 1)

    def up(self, share: float) -> float:
        """The place this far up the side axis."""
        return round(self.bottom - (self.bottom - self.top) * share, 1)


@dataclass(frozen=True)
class Chart:
    """Where things go in a drawing of one run."""

    frame = Frame(width=900, height=260, left=56, right=826, top=24, bottom=232)

    run: Run

    @cached_property
    def last_turn(self) -> int:
        """The right end of the axis."""
        return max(self.run.calls[-1].turn if self.run.calls else 0, 2)

    @cached_property
    def most(self) -> float:
        """The top of the axis. It leaves out a window that the conversation never nears."""
        run = self.run
        ceiling = min(run.window * _HEADROOM, 2 * (run.budget.max_prompt or run.window))
        return max(min(ceiling, run.bare_peak * 3), 10)

    def x(self, turn: float) -> float:
        """Where a turn goes."""
        return self.frame.across((turn - 1) / (self.last_turn - 1))

    def y(self, tokens: float) -> float:
        """Where a size goes."""
        return self.frame.up(tokens / self.most)

    @property
    def turn_ticks(self) -> list[int]:
        """Round numbers along the bottom."""
        return [turn for turn in _ticks(self.last_turn, 10) if turn]

    @property
    def token_ticks(self) -> list[int]:
        """Round numbers up the side."""
        return _ticks(self.most, 5)

    @property
    def bare(self) -> str:
        """The points of the bare line, which ends where it leaves the drawing."""
        points: list[tuple[float, float]] = []
        for call in self.run.calls:
            if call.bare > self.most:
                turn, tokens = points[-1] if points else (call.turn, 0)
                share = (self.most - tokens) / (call.bare - tokens)
                points.append((turn + (call.turn - turn) * share, self.most))
                break
            points.append((call.turn, call.bare))
        return self._path(points)

    @property
    def sent(self) -> list[PlayedCall]:
        """The calls that were admitted."""
        return [call for call in self.run.calls if call.sent is not None]

    @property
    def line(self) -> str:
        """The points of the budgeted line."""
        return self._path((call.turn, call.sent or 0) for call in self.sent)

    @property
    def area(self) -> str:
        """The outline of what is under that line."""
        ends = [(call.turn, 0) for call in (*self.sent[-1:], *self.sent[:1])]
        return f"{self.line} {self._path(ends)}"

    def _path(self, points: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(turn):g},{self.y(tokens):g}" for turn, tokens in points)


@dataclass(frozen=True, repr=False)
class Plot(Report):
    """A chart for each run, under its title. A notebook draws it, and `to_html` saves it."""

    template = "plot"
    helpers = frozendict(Chart=Chart)

    panels: list[tuple[str, Run]]

    def __str__(self) -> str:
        return "\n".join(inline(f"{title}: {run.verdict}") for title, run in self.panels)


@dataclass(frozen=True)
class Scatter:
    """Where things go in a drawing of right answers against cost.

    Attributes:
        points: Each budget's number, its cost and its share of right answers.
        priced: Costs are in US dollars, and not in tokens.
    """

    frame = Frame(width=440, height=240, left=44, right=412, top=30, bottom=196)

    points: list[tuple[int, float, float]]
    priced: bool

    @property
    def unit(self) -> str:
        """What the bottom axis measures."""
        return "cost" if self.priced else "tokens"

    @property
    def most(self) -> float:
        """The right end of that axis."""
        return 1.1 * max(cost for _, cost, _ in self.points)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Round numbers along it, and how each is written."""
        if not self.priced:
            return [(tokens, f"{tokens:,}") for tokens in _ticks(self.most, 4)]
        return [(n / 1e6, f"${Decimal(n) / 10**6:f}") for n in _ticks(self.most * 1e6, 5)]

    def x(self, cost: float) -> float:
        """Where a cost goes."""
        return self.frame.across(cost / self.most)


def _ticks(most: float, count: int) -> list[int]:
    unit = 10 ** max(floor(log10(most / count)), 0)
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times * count >= most)
    return [*range(0, int(most) + 1, step)]
