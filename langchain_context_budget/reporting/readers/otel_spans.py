"""Read OpenTelemetry spans, as OTLP, the Python SDK, Jaeger and Phoenix write them in JSON.

Three conventions put messages in a span: OpenTelemetry's own (`gen_ai.input.messages`),
OpenInference's (`llm.input_messages`) and OpenLLMetry's (`gen_ai.prompt`).
"""

from collections import defaultdict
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

_MISSING = (
    "it holds OpenTelemetry spans, but none has gen_ai.input.messages, llm.input_messages or "
    "gen_ai.prompt; turn on the capture of message content"
)
_BATCHES = ("resourceSpans", "resource_spans", "resourceLogs", "batches")
_GROUPS = (
    *_BATCHES,
    *("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "scopeLogs"),
    *("spans", "logRecords"),
)
_SPAN_IDS = ("spanId", "span_id", "spanID", "context.span_id")
_STARTS = ("startTimeUnixNano", "start_time_unix_nano", "timeUnixNano", "start_time", "startTime")
_AGENT_WORK = ("invoke_agent", "invoke_workflow", "create_agent", "execute_tool")


def is_record(value: dict[str, Any]) -> bool:
    """Whether an object is a span, or a batch of them."""
    if "messages" in value or "role" in value:
        return False
    if any(isinstance(value.get(key), list) for key in _BATCHES):
        return True
    if value.keys() >= {"traceID", "spans"}:  # Jaeger's trace.
        return True
    context = value.get("context")
    ids = context if isinstance(context, dict) else value
    return not ids.keys().isdisjoint(_SPAN_IDS) and any(
        key.startswith(("attributes", "tags")) for key in value
    )


def read(records: Sequence[Saved]) -> Iterator[Transcript]:
    """The conversations that the model calls among these spans belong to."""
    return stitched(_calls(records), _MISSING)


def _calls(records: Sequence[Saved]) -> Iterator[TracedCall]:
    for place, record in records:
        with reading(place):
            if not isinstance(record, dict) or "messages" in record or "role" in record:
                raise ValueError(f"it is {described(record)}, not a span")
            if group := next((key for key in _GROUPS if key in record), None):
                yield from _calls(numbered(place, group, record[group] or ()))
            else:
                yield _call(place, record)


def _call(place: str, span: dict[str, Any]) -> TracedCall:
    attributes = _attributes(_get(span, "attributes") or span.get("tags"))
    for event in parsed(span.get("events")) or ():
        attributes = _attributes(event.get("attributes")) | attributes
    gen_ai, llm = _get(attributes, "gen_ai"), _get(attributes, "llm")
    if request := _get(gen_ai, "input.messages"):
        response, tools = _get(gen_ai, "output.messages"), _get(gen_ai, "tool.definitions")
        if isinstance(choices := parsed(response), list):
            response = choices[:1]
        if (system := parsed(_get(gen_ai, "system_instructions"))) and _items(request):
            request = [{"role": "system", "parts": system}, *_items(request)]
    elif listed := _items(_get(llm, "input_messages")):
        request = [*map(_openinference, listed)]
        response = [*map(_openinference, _items(_get(llm, "output_messages")))]
        tools = [_get(tool, "tool.json_schema") for tool in _items(_get(llm, "tools"))]
    else:
        request, response = (_openllmetry(_get(gen_ai, key)) for key in ("prompt", "completion"))
        functions = _items(_get(llm, "request.functions"))
        tools = [{key: parsed(value) for key, value in tool.items()} for tool in functions]
    return TracedCall(
        place,
        request,
        response,
        started=first_of(span, *_STARTS),
        trace=first_of(span, "traceId", "trace_id", "traceID") or _get(span, "context.trace_id"),
        session=_get(gen_ai, "conversation.id") or _get(attributes, "session.id"),
        tools=tools,
        outer=_get(gen_ai, "operation.name") in _AGENT_WORK
        or _get(attributes, "openinference.span.kind") in ("CHAIN", "AGENT"),
    )


def _openinference(item: Any) -> dict[str, Any]:
    message = _get(item, "message")
    parts = (_get(part, "message_content") for part in _items(_get(message, "contents")))
    blocks = [
        {"type": "image", "url": url}
        if (url := _get(part, "image.image.url") or _get(part, "image.url"))
        else {"type": "reasoning", "reasoning": _get(part, "text") or ""}
        if _get(part, "type") == "reasoning"
        else {"type": "text", "text": _get(part, "text") or ""}
        for part in parts
    ]
    calls = [_get(call, "tool_call") for call in _items(_get(message, "tool_calls"))]
    return _message(message, _get(message, "content") or blocks, calls)


def _openllmetry(value: Any) -> Any:
    """Messages that are flattened into numbered attributes. Some libraries write them as JSON."""
    if not isinstance(value, dict):
        return value
    return [_message(m, m.get("content"), _items(_get(m, "tool_calls"))) for m in _items(value)]


def _message(fields: dict[str, Any], content: Any, calls: Sequence[Any]) -> dict[str, Any]:
    return {
        "role": fields.get("role") or "assistant",
        "content": content or "",
        "name": fields.get("name"),
        "tool_call_id": fields.get("tool_call_id"),
        "tool_calls": [{"id": c.get("id"), "function": _get(c, "function") or c} for c in calls],
    }


def _attributes(saved: Any) -> dict[str, Any]:
    """Attributes by name. OTLP and Jaeger list them as keys and values."""
    saved = parsed(saved)
    if isinstance(saved, list):
        return {pair["key"]: _plain(pair.get("value")) for pair in saved}
    return {**(saved or {})}


def _plain(value: Any) -> Any:
    """An OTLP value without the object that names its type."""
    if not isinstance(value, dict):
        return value
    kind = next(iter(value), "")
    inner: Any = value.get(kind)
    if kind.startswith("array"):
        return [*map(_plain, inner.get("values", ()))]
    if kind.startswith("kvlist"):
        return _attributes(inner.get("values"))
    return int(inner) if kind.startswith("int") and inner else inner


def _get(fields: Any, path: str) -> Any:
    """The value at a dotted path. Exporters nest such names, flatten them, or do both."""
    for name in path.split("."):
        if not isinstance(fields, dict):
            return None
        own, prefix = fields.get(name), f"{name}."
        dotted = {k.removeprefix(prefix): v for k, v in fields.items() if k.startswith(prefix)}
        fields = own | dotted if isinstance(own, dict) else dotted or own
    return fields


def _items(value: Any) -> list[Any]:
    """The items of a list, which may be JSON text, or flattened as `0.name`, `1.name`."""
    value = parsed(value)
    if not isinstance(value, dict):
        return value if isinstance(value, list) else []
    items = defaultdict[int, dict[str, Any]](dict)
    for key, item in value.items():
        number, _, name = key.partition(".")
        if number.isdecimal():
            items[int(number)] |= {name: item} if name else item
    return [items[number] for number in sorted(items)]
