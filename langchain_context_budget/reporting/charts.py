"""Tokens by turn against the window: as geometry for the page's SVG, and with matplotlib."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import floor, log10
from typing import Any

from langchain_context_budget.reporting.results import Call, Run
from langchain_context_budget.reporting.showing import needing

_HEADROOM = 1.25
"""A bare run may reach a hundred windows. Drawn whole, it would flatten the budgeted one."""


@dataclass(frozen=True)
class Chart:
    """Where things go in a drawing of one run."""

    run: Run
    width: int = 900
    height: int = 260
    left: int = 56
    right: int = 826
    top: int = 24
    bottom: int = 232

    @cached_property
    def last_turn(self) -> int:
        """The right end of the axis."""
        return max(self.run.calls[-1].turn if self.run.calls else 0, 2)

    @cached_property
    def most(self) -> float:
        """The top of the axis. It leaves out a window that the conversation never nears."""
        return max(min(self.run.window * _HEADROOM, self.run.bare_peak * 3), 10)

    def x(self, turn: float) -> float:
        """Where a turn goes."""
        return round(self.left + (self.right - self.left) * (turn - 1) / (self.last_turn - 1), 1)

    def y(self, tokens: float) -> float:
        """Where a size goes."""
        return round(self.bottom - (self.bottom - self.top) * tokens / self.most, 1)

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
    def sent(self) -> list[Call]:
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


def figure(runs: Mapping[str, Run]) -> Any:
    """A matplotlib figure with a panel for each run, by its title."""
    pyplot = needing("matplotlib.pyplot", "matplotlib")
    size = 9, 0.5 + 2.1 * len(runs)
    drawing, panels = pyplot.subplots(
        len(runs), sharex=True, squeeze=False, figsize=size, layout="constrained"
    )
    for axes, (title, run) in zip(panels[:, 0], runs.items(), strict=True):
        _draw(axes, run)
        axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    panels[-1, 0].set_xlabel("turn")
    pyplot.close(drawing)  # Or a notebook would show it twice: as drawn, and as returned.
    return drawing


def _draw(axes: Any, run: Run) -> None:
    turns, chart = [call.turn for call in run.calls], Chart(run)
    axes.plot(turns, [call.bare for call in run.calls], color="gray", ls="--", label="bare")
    axes.plot(turns, [call.sent for call in run.calls], color="C0", label="budgeted")
    if events := run.log.events:
        after = [event.record["tokens_after"] for event in events]
        axes.plot([e.turn for e in events], after, "o", color="C1", ms=4, label="compaction")
    axes.axhline(run.window, color="black", lw=0.8, label="window")
    for turn, label in ((run.dies_at, "bare dies"), (run.refused_at, "refused")):
        if turn:
            axes.axvline(turn, color="C3", lw=0.8, ls=":", label=f"{label} at turn {turn:,}")
    axes.set(ylim=(0, chart.most), ylabel="prompt tokens")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)


def _ticks(most: float, count: int) -> list[int]:
    unit = 10 ** max(floor(log10(most / count)), 0)
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times * count >= most)
    return [*range(0, int(most) + 1, step)]
