"""Read Langfuse's traces and observations, from its UI, its API or a batch export."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from langchain_context_budget.reporting.readers.dialects import has_role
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

_MISSING = "it holds Langfuse records, but no generation has an input; export the observations too"
_TRACE_KEYS = ("projectId", "project_id", "htmlPath", "html_path", "bookmarked")
_DEFINITIONS = (
    *({"type", "function"}, {"name", "parameters"}, {"name", "input_schema"}),
    *({"toolSpec"}, {"function_declarations"}),
)


def is_record(value: dict[str, Any]) -> bool:
    """Whether an object is an observation or a trace."""
    return _is_observation(value) or _is_trace(value)


def read(records: Sequence[Saved]) -> Iterator[Transcript]:
    """The conversations that the generations in these records belong to."""
    return stitched(_calls(records, None), _MISSING)


def _is_observation(value: dict[str, Any]) -> bool:
    keys = value.keys()
    return keys >= {"type", "traceId", "startTime"} or keys >= {"type", "trace_id", "start_time"}


def _is_trace(value: dict[str, Any]) -> bool:
    trace = value["trace"] if isinstance(value.get("trace"), dict) else value
    if "messages" in value or "id" not in trace:
        return False
    observed = isinstance(value.get("observations", trace.get("observations")), list)
    return observed or ("timestamp" in trace and not trace.keys().isdisjoint(_TRACE_KEYS))


def _calls(records: Sequence[Saved], trace: TracedCall | None) -> Iterator[TracedCall]:
    for place, record in records:
        with reading(place):
            if trace and isinstance(record, str):
                continue  # A list of traces gives only the ids of their observations.
            if trace or _is_observation(record):
                if record["type"].strip().upper() == "GENERATION":
                    yield _generation(_call(place, record, trace))
            elif _is_trace(record):
                # A download lists the observations twice, with their content only at the top.
                fields = {**(record.get("trace") or {}), **record}
                whole = replace(_call(place, fields, None), trace=fields["id"], outer=True)
                observations = numbered(place, "observation", fields.get("observations") or ())
                yield whole
                yield from _calls(observations, whole)
            else:
                raise ValueError(f"it is {described(record)}, not a Langfuse trace or observation")


def _call(place: str, record: dict[str, Any], trace: TracedCall | None) -> TracedCall:
    return TracedCall(
        place,
        record.get("input"),
        record.get("output"),
        started=first_of(record, "startTime", "start_time", "timestamp"),
        trace=trace.trace if trace else first_of(record, "traceId", "trace_id"),
        session=first_of(record, "sessionId", "session_id") or (trace and trace.session),
    )


def _generation(call: TracedCall) -> TracedCall:
    """Undo two habits of Langfuse's handlers for LangChain.

    The bound tools are listed as messages with the role `tool`. And in JavaScript, a result has
    its tool's name for a role.
    """
    request = parsed(call.request)
    if not isinstance(request, list):
        return replace(call, request=request)
    messages, tools, called = [], [], False
    for message in request:
        if _is_definition(message):
            tools.append(message["content"])
        elif called and not has_role(message):
            messages.append({**message, "role": "tool", "name": message.get("role")})
        else:
            messages.append(message)
            called = _has_calls(message)
    return replace(call, request=messages, tools=tools)


def _has_calls(message: Any) -> bool:
    match message:
        case {"tool_calls": [_, *_]} | {"additional_kwargs": {"tool_calls": [_, *_]}}:
            return True
    return False


def _is_definition(message: Any) -> bool:
    match message:
        case {"role": "tool", "content": dict(tool), **rest} if not rest:
            return any(tool.keys() >= keys for keys in _DEFINITIONS)
    return False
