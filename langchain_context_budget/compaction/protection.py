"""Find the messages that a budget protects: the task, examples and kept results."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, count, islice
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from langchain_context_budget.budget import Budget
from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.opening import find_task
from langchain_context_budget.messages.text import calls_of, to_json

_TODO_TOOLS = ("write_todos", "TodoWrite", "update_plan")


@dataclass(frozen=True)
class Protection:
    """Protected messages, by their positions in the history as the caller gave it.

    Attributes:
        examples: Few-shot examples.
        results: The latest result of each kept call, and loaded skills.
        released: Those that lose their protection in this compaction, because they cannot fit.
    """

    task: int | None
    examples: frozenset[int]
    results: frozenset[int]
    released: frozenset[int] = frozenset()

    @property
    def kept(self) -> frozenset[int]:
        """The examples and the results."""
        return self.examples | self.results

    @classmethod
    def of(
        cls, history: History, shown: History, origins: Sequence[int | None], budget: Budget
    ) -> Protection:
        """Find them among the messages that are `shown`, which stand at `origins` in `history`."""

        def placed(positions: Sequence[int | None]) -> frozenset[int]:
            return frozenset(
                n for at in positions if at is not None and (n := origins[at]) is not None
            )

        first, examples = find_task(shown)
        task = (
            min(placed([first]), default=None)
            if budget.task == "first"
            else _picked(history, budget)
        )
        latest = _kept_results(history, origins, budget)
        return cls(task, placed(examples), frozenset(latest.values()))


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
        name = ""
        if message.additional_kwargs.get("lc_source") == "pinned_skill":  # As deepagents loads one.
            name = to_json(message.additional_kwargs.get("skill"))
        elif not isinstance(message, ToolMessage):
            calls = {call.get("id"): call for call in calls_of(message)}
        elif (call := calls.get(message.tool_call_id)) and message.status != "error":
            if call.get("name") in _TODO_TOOLS:  # Each list replaces the last, whatever is in it.
                name = call["name"]
            elif _loads_a_skill(call) or any(
                one == call.get("name") if isinstance(one, str) else one(call, message)
                for one in keep
            ):
                name = to_json([call.get("name"), call.get("args")])
        yield name


def _loads_a_skill(call: Mapping[str, Any]) -> bool:
    name, args = str(call.get("name")).lower(), call.get("args")
    paths = args.values() if isinstance(args, dict) and name.startswith(("read", "view")) else ()
    return name in ("skill", "load_skill") or any(str(path).endswith("SKILL.md") for path in paths)
