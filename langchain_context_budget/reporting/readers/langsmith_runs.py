"""Read LangSmith runs: one, a list of them, or a trace with its `child_runs`."""

from collections.abc import Iterator, Sequence
from typing import Any

from langchain_context_budget.reporting.readers.model_calls import TracedCall, stitched
from langchain_context_budget.reporting.readers.saved import (
    Saved,
    Transcript,
    first_of,
    numbered,
    parsed,
    reading,
)

_MISSING = 'it holds LangSmith runs, but none has messages in its "inputs"; export the LLM runs too'


def is_run(value: dict[str, Any]) -> bool:
    """Whether an object is a run."""
    return "run_type" in value and ("inputs" in value or "trace_id" in value)


def read(runs: Sequence[Saved]) -> Iterator[Transcript]:
    """The conversations that the model calls among these runs belong to."""
    return stitched(_calls(runs, None), _MISSING)


def _calls(runs: Sequence[Saved], parent: TracedCall | None) -> Iterator[TracedCall]:
    for place, run in runs:
        with reading(place):
            extra = parsed(run.get("extra")) or {}
            metadata = extra.get("metadata") or run.get("metadata") or {}
            # A run's own `session_id` is its project.
            thread = first_of(metadata, "thread_id", "session_id", "conversation_id")
            call = TracedCall(
                place,
                run.get("inputs"),
                run.get("outputs"),
                started=run.get("start_time"),
                trace=parent.trace if parent else first_of(run, "trace_id", "id"),
                session=thread or (parent and parent.session),
                tools=first_of(extra.get("invocation_params") or {}, "tools", "functions"),
                outer=run["run_type"].strip().lower() not in ("llm", "chat_model"),
            )
            if not call.outer or not (parent or run.get("parent_run_id")):
                yield call
            yield from _calls(numbered(place, "child", run.get("child_runs") or ()), call)
