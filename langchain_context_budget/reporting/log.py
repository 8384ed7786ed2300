"""The log of a conversation's compactions, for people to read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from textwrap import indent
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from langchain_context_budget.budget import STEPS
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.messages.turns import as_messages
from langchain_context_budget.reporting.display import Displayed, frame
from langchain_context_budget.reporting.events import Entry, Event, entries_of, events_of
from langchain_context_budget.reporting.plain import counted, inline, printable
from langchain_context_budget.reporting.threads import Snapshot, Thread
from langchain_context_budget.reporting.trail import Trail, trail

_LISTED = 4
_EXCERPT = 70


class CompactionLog(Displayed):
    """What each compaction took and left. It shows itself as text, and as HTML in a notebook.

    Iterating over it gives the records.

    Args:
        records: From `state["compactions"]`, or collected by `on_compaction`.
        messages: The whole conversation, without which the log has ids and no text. For a
            transcript that `CompactionNode` has rewritten, use `from_thread`.
        snapshots: What each rewrite left, by its record's id, as `from_thread` finds it.
    """

    template = "log"

    def __init__(
        self,
        records: Iterable[Compaction],
        messages: Sequence[Any] = (),
        *,
        snapshots: Mapping[str, Snapshot] | None = None,
    ) -> None:
        self.records = list(records)
        self.messages = as_messages(messages)
        self._snapshots = snapshots or {}

    @classmethod
    def from_thread(
        cls, graph: Pregel[Any, Any, Any, Any], config: RunnableConfig
    ) -> CompactionLog:
        """The log of a checkpointed thread, with the text of all that was shed from it."""
        thread = Thread.of(graph, config)
        return cls(thread.records, thread.messages, snapshots=thread.snapshots)

    @cached_property
    def events(self) -> list[Event]:
        """Each record, with what went and what stayed."""
        return events_of(self.records, self._entries, self._snapshots)

    def find(self, text: str) -> Trail:
        """When the model stopped seeing this text, and where it went."""
        return trail(text, self._entries, self.events)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each compaction, and nothing nested."""
        used = (step["step"] for record in self.records for step in record["steps"])
        steps = [*dict.fromkeys([*STEPS, "digest", "reasoning", *used])]
        return frame([_row(event, steps) for event in self.events])

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Compaction]:
        return iter(self.records)

    def __str__(self) -> str:
        if not self.records:
            return "No compactions."
        lines = [inline(line) for event in self.events for line in _lines(event)]
        if digest := self.records[-1]["digest"]:
            lines += ["The digest now:", indent(printable(digest), "  ")]
        return "\n".join(lines)

    @cached_property
    def _entries(self) -> list[Entry]:
        return entries_of(self.messages)


def headline(event: Event) -> str:
    """When a compaction came, and what it gained."""
    record = event.record
    return f"{event.title}: {record['tokens_before']:,} -> {record['tokens_after']:,} tokens"


def _lines(event: Event) -> Iterator[str]:
    yield f"{headline(event)} ({event.record['reason']})"
    for taken in event.went:
        yield f"  {taken}, {taken.effect}"
        for entry in taken.entries[:_LISTED]:
            place = f"turn {entry.turn} {entry.role}: " if entry.message else ""
            yield f"    {place}{entry.excerpt(_EXCERPT)}"
        if (more := len(taken.entries) - _LISTED) > 0:
            yield f"    and {more:,} more"
    if event.stayed is not None and event.sheds:
        turns = dict.fromkeys(str(e.turn or e.role) for e in event.stayed)
        yield f"  kept {counted(len(event.stayed), 'message')}, by turn: {_abridged([*turns])}"
    if (run := event.record["summarizer"]) and run["failure"]:
        yield f"  the summary is extractive, because the summarizer failed: {run['failure']}"


def _abridged(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) < 14 else [*names[:6], "…", *names[-6:]])


def _row(event: Event, steps: Sequence[str]) -> dict[str, Any]:
    record, run = event.record, event.record["summarizer"]
    freed: Counter[str] = Counter()
    for step in record["steps"]:
        freed[step["step"]] += step["freed"]
    return {
        "turn": event.turn,
        "reason": record["reason"],
        "tokens_before": record["tokens_before"],
        "tokens_after": record["tokens_after"],
        "messages": len({name for step in record["steps"] for name in step["ids"]}),
        **{f"freed_{name}": freed[name] for name in steps},
        "summarizer": run and run["name"],
        "summarizer_tokens": run["input_tokens"] + run["output_tokens"] if run else 0,
        "summarizer_failure": run and run["failure"],
        "model": record["model"],
        "limit": record["limit"],
        "time": record["time"],
        "id": record["id"],
        "digest": record["digest"],
    }
