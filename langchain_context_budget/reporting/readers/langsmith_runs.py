"""Read LangSmith runs: one, a list of them, or a trace with its `child_runs`."""

from collections.abc import Iterator, Sequence
from typing import Any

from langchain_context_budget.reporting.readers.model_calls import TracedCall, stitched
from langchain_context_budget.reporting.readers.saved import (
    Saved,
    Transcript,
    described,
    first_of,
    numbered,
    parsed,
    reading,
)

_MISSING = 'it holds LangSmith runs, but none has messages in its "inputs"; export the LLM runs too'
_KEYS = ({"inputs", "outputs"}, {"run_type", "inputs"}, {"run_type", "start_time"})


def is_run(value: dict[str, Any]) -> bool:
    """Whether an object is a run, or a dataset's example, which is a run without a type."""
    keys = value.keys()
    return "messages" not in keys and any(keys >= pair for pair in _KEYS)


def read(runs: Sequence[Saved]) -> Iterator[Transcript]:
    """The conversations that the model calls among these runs belong to."""
    return stitched(_calls(runs, None), _MISSING)


def _calls(runs: Sequence[Saved], parent: TracedCall | None) -> Iterator[TracedCall]:
    for place, run in runs:
        with reading(place):
            if not is_run(run):
                raise ValueError(f"it is {described(run)}, not a LangSmith run")
            extra = parsed(run.get("extra")) or {}
            metadata = extra.get("metadata") or first_of(run, "metadata", "custom_metadata") or {}
            # A run's own `session_id` is its project.
            thread = first_of(metadata, "thread_id", "session_id", "conversation_id")
            call = TracedCall(
                place,
                run.get("inputs"),
                run.get("outputs"),
                started=run.get("start_time"),
                trace=parent.trace if parent else first_of(run, "trace_id", "id") or place,
                session=thread or (parent and parent.session),
                tools=first_of(extra.get("invocation_params") or {}, "tools", "functions"),
                outer=run.get("run_type", "").strip().lower() not in ("llm", "chat_model"),
            )
            if not call.outer or not (parent or run.get("parent_run_id")):
                yield call
            yield from _calls(numbered(place, "child", run.get("child_runs") or ()), call)
