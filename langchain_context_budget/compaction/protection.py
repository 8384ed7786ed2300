"""Find the messages that a budget protects: the task, examples and kept results."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, count, islice
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from langchain_context_budget.budget import Budget
from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.opening import find_task
from langchain_context_budget.messages.results import results_in
from langchain_context_budget.messages.text import calls_of, to_json

# Tools' names are matched without case or separators, and after any prefix, such as MCP's.
_WRITES_TODOS = re.compile(
    r"(?:write|update|set|save|manage)todo(?:s|list)$|todo(?:s|list)?write$|^updateplan$"
)
_LOADS_SKILL = re.compile(r"(?:^|load|get|read|use|activate|invoke|open|view)skill$")
_SKILL_FILES = ("SKILL.md", "/skill.md")
_READS = re.compile(r"read|view|open|load|getfile|^cat$")


@dataclass(frozen=True)
class Protection:
    """Protected messages, by their positions in the history as the caller gave it.

    Attributes:
        opening: Few-shot examples, and messages beside the task that may be part of it.
        results: The latest result of each kept call, and loaded skills.
        released: Those that lose their protection in this compaction, because they cannot fit.
    """

    task: int | None
    opening: frozenset[int]
    results: frozenset[int]
    released: frozenset[int] = frozenset()

    @property
    def kept(self) -> frozenset[int]:
        """The opening and the results."""
        return self.opening | self.results

    @classmethod
    def of(
        cls, history: History, shown: History, origins: Sequence[int | None], budget: Budget
    ) -> Protection:
        """Find them among the messages that are `shown`, which stand at `origins` in `history`."""

        def placed(positions: Sequence[int | None]) -> frozenset[int]:
            return frozenset(
                n for at in positions if at is not None and (n := origins[at]) is not None
            )

        first, opening, beside = find_task(shown)
        if budget.task == "first":
            task, opening = min(placed([first]), default=None), [*opening, *beside]
        else:
            task = _picked(history, budget)
        latest = _kept_results(history, origins, budget)
        return cls(task, placed(opening), frozenset(latest.values()))


def _picked(history: History, budget: Budget) -> int | None:
    if not callable(budget.task):
        return None
    picked = budget.task([m for m in history.messages if not marks_of(m).get("role")])
    if picked is None:
        return None
    if (at := next((at for at, m in enumerate(history.messages) if m is picked), None)) is None:
        raise ValueError(
            "Budget(task=...) must return one of the messages that it was given, or None, and it "
            f"returned another {type(picked).__name__}."
        )
    return at


def _kept_results(
    history: History, origins: Sequence[int | None], budget: Budget
) -> dict[str, int]:
    """Where the latest of each kept result stands, among the messages that are shown."""
    messages = history.messages

    def by_default(_: object, first: int) -> Iterator[str]:
        start = history.turn_start(first)
        return islice(_names(messages[start:], ()), first - start, None)

    if budget.keep:  # A function of the user's is asked afresh.
        shown = [at for at in origins if at is not None]
        named = zip(_names([messages[at] for at in shown], budget.keep), shown, strict=True)
        return {name: at for name, at in named if name}
    names = history.derive(_kept_results, by_default)
    kept = {*compress(count(), names)}
    return {names[at]: at for at in origins if at in kept} if kept else {}


def _names(messages: Sequence[BaseMessage], keep: Collection[Any]) -> Iterator[str]:
    """For each kept result, a name that it shares with those that replace it. For others, ""."""
    calls: dict[Any, Mapping[str, Any]] = {}
    for message in messages:
        if message.additional_kwargs.get("lc_source") == "pinned_skill":  # As deepagents loads one.
            yield to_json(message.additional_kwargs.get("skill"))
        elif results := results_in(message):
            names = (_name(calls.get(result.tool_call_id), result, keep) for result in results)
            yield "".join(names)
        else:
            calls = {call.get("id"): call for call in calls_of(message)}
            yield ""


def _name(call: Mapping[str, Any] | None, result: ToolMessage, keep: Collection[Any]) -> str:
    # A call whose arguments could not be parsed never ran.
    if not call or not isinstance(call.get("args"), dict) or result.status == "error":
        return ""
    tool = _plain(str(call.get("name")))
    if _WRITES_TODOS.search(tool):  # Each list replaces the last, whatever is in it.
        return tool
    named = (one == call["name"] if isinstance(one, str) else one(call, result) for one in keep)
    kept = _loads_a_skill(tool, call["args"]) or any(named)
    return to_json([call["name"], call["args"]]) if kept else ""


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _loads_a_skill(tool: str, args: Mapping[str, Any]) -> bool:
    """Whether a tool is for loading skills, or it or its `command` reads a `SKILL.md`."""
    if not any(isinstance(value, str) and value.endswith(_SKILL_FILES) for value in args.values()):
        return "skill" in tool and bool(_LOADS_SKILL.search(tool))
    command = str(args.get("command") or args.get("cmd") or "")
    reads = _READS.search(command.partition(" ")[0] or tool)
    return bool(reads or _LOADS_SKILL.search(tool)) and ">" not in command
