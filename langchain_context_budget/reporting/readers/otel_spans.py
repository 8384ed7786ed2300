"""Read OpenTelemetry spans, as OTLP, the Python SDK, Jaeger and Phoenix write them in JSON.

Several conventions put messages in a span: OpenTelemetry's own (`gen_ai.input.messages`, and
before that an event for each message), OpenInference's (`llm.input_messages`), OpenLLMetry's
(`gen_ai.prompt`) and Vercel's (`ai.prompt.messages`).
"""

import re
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
    "it holds OpenTelemetry spans, but none has messages, such as in gen_ai.input.messages; "
    "turn on the capture of message content"
)
_BATCHES = ("resourceSpans", "resource_spans", "resourceLogs", "batches")
_GROUPS = (
    *_BATCHES,
    *("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "scopeLogs"),
    *("spans", "logRecords"),
)
_SPAN_IDS = ("spanId", "span_id", "spanID", "context.span_id")
_TRACE_IDS = ("traceId", "trace_id", "traceID", "context.trace_id")
_STARTS = (
    *("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime"),
    *("timeUnixNano", "timestamp"),
)
_AGENT_WORK = ("invoke_agent", "invoke_workflow", "create_agent", "execute_tool")
_BLOCKS = (
    *("text", "image", "image_url", "document", "thinking", "tool_use", "tool_result"),
    *("reasoningContent", "guardContent", "toolUse", "toolResult"),
)
_FLATTENED = ("llm.input_messages.", "gen_ai.prompt.")
_MOST_ATTRIBUTES = 128
_MESSAGE_EVENT = re.compile(r"gen_ai\.(?:(\w+)\.message|choice)")

type _Exchanged = tuple[Any, Any, Any]
"""A call's request, response and tools."""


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
    """A call for each span. Log records of one message each are the events of their span."""
    logged: dict[str, Saved] = {}
    for place, record in _ungrouped(records):
        with reading(place):
            if _MESSAGE_EVENT.fullmatch(_event_name(record)):
                key = str(first_of(record, *_SPAN_IDS))
                span = logged.setdefault(key, Saved(place, {**record, "events": []}))
                span.value["events"].append(record)
            else:
                yield _call(place, record)
    for place, record in logged.values():
        with reading(place):
            yield _call(place, record)


def _ungrouped(records: Sequence[Saved]) -> Iterator[Saved]:
    for place, record in records:
        with reading(place):
            if not isinstance(record, dict) or "messages" in record or "role" in record:
                raise ValueError(f"it is {described(record)}, not a span")
            if group := next((key for key in _GROUPS if key in record), None):
                yield from _ungrouped(numbered(place, group, record[group] or ()))
            else:
                yield Saved(place, record)


def _call(place: str, span: dict[str, Any]) -> TracedCall:
    attributes = _attributes(_get(span, "attributes") or span.get("tags"))
    _check_whole(span, attributes)
    events = parsed(span.get("events")) or ()
    for event in events:
        attributes = _attributes(event.get("attributes")) | attributes
    gen_ai, llm = _get(attributes, "gen_ai"), _get(attributes, "llm")
    request, response, tools = (
        _opentelemetry(gen_ai)
        or _openinference(llm)
        or _vercel(_get(attributes, "ai"))
        or _openllmetry(gen_ai, llm)
        or _from_events(events)
    )
    return TracedCall(
        place,
        request,
        response,
        started=first_of(span, *_STARTS),
        trace=first_of(span, *_TRACE_IDS) or _get(span, "context.trace_id"),
        session=_get(gen_ai, "conversation.id") or _get(attributes, "session.id"),
        tools=tools,
        outer=_get(gen_ai, "operation.name") in _AGENT_WORK
        or _get(attributes, "openinference.span.kind") in ("CHAIN", "AGENT")
        or _get(attributes, "langsmith.span.kind") not in (None, "llm", "LLM"),
    )


def _check_whole(span: dict[str, Any], attributes: dict[str, Any]) -> None:
    """Messages that take an attribute for each field soon fill a span, which drops its oldest."""
    dropped = int(first_of(span, "droppedAttributesCount", "dropped_attributes_count") or 0)
    full = dropped or len(attributes) == _MOST_ATTRIBUTES  # The console exporter has no count.
    if full and any(name.startswith(_FLATTENED) for name in attributes):
        raise ValueError(
            f"it was cut to {len(attributes)} attributes, so it may lack messages; "
            "raise OTEL_ATTRIBUTE_COUNT_LIMIT"
        )


def _opentelemetry(gen_ai: Any) -> _Exchanged | None:
    if not (request := _get(gen_ai, "input.messages")):
        return None
    response = _get(gen_ai, "output.messages")
    if isinstance(choices := parsed(response), list):
        response = choices[:1]
    if (system := parsed(_get(gen_ai, "system_instructions"))) and _items(request):
        request = [{"role": "system", "parts": system}, *_items(request)]
    return request, response, _get(gen_ai, "tool.definitions")


def _openinference(llm: Any) -> _Exchanged | None:
    def message(item: Any) -> dict[str, Any]:
        fields = _get(item, "message")
        parts = (_get(part, "message_content") for part in _items(_get(fields, "contents")))
        calls = [_get(call, "tool_call") for call in _items(_get(fields, "tool_calls"))]
        return _message(fields, _get(fields, "content") or [*map(block, parts)], calls)

    def block(part: Any) -> dict[str, Any]:
        if url := _get(part, "image.image.url") or _get(part, "image.url"):
            return {"type": "image", "url": url}
        kind = "reasoning" if _get(part, "type") == "reasoning" else "text"
        return {"type": kind, kind: _get(part, "text") or ""}

    if not (request := [*map(message, _items(_get(llm, "input_messages")))]):
        return None
    tools = [_get(tool, "tool.json_schema") for tool in _items(_get(llm, "tools"))]
    return request, [*map(message, _items(_get(llm, "output_messages")))], tools


def _vercel(ai: Any) -> _Exchanged | None:
    if not (request := _get(ai, "prompt.messages")):
        return None
    response = {"content": _get(ai, "response.text"), "tool_calls": _get(ai, "response.toolCalls")}
    return request, response if any(response.values()) else None, _get(ai, "prompt.tools")


def _openllmetry(gen_ai: Any, llm: Any) -> _Exchanged | None:
    def messages(value: Any) -> Any:
        if not isinstance(value, dict):  # Some libraries write them all as one JSON text.
            return value
        return [_message(m, m.get("content"), _items(_get(m, "tool_calls"))) for m in _items(value)]

    if not (request := _get(gen_ai, "prompt")) or _get(llm, "request.type") == "embedding":
        return None
    functions = _items(_get(llm, "request.functions"))
    tools = [{key: parsed(value) for key, value in tool.items()} for tool in functions]
    return messages(request), messages(_get(gen_ai, "completion")), tools


def _from_events(events: Sequence[dict[str, Any]]) -> _Exchanged:
    """The messages of events such as `gen_ai.user.message`, and the first `gen_ai.choice`."""
    request, choices = [], []
    for event in events:
        if not (named := _MESSAGE_EVENT.fullmatch(_event_name(event))):
            continue
        body = parsed(_plain(event.get("body"))) or _attributes(event.get("attributes"))
        if named[1]:
            request.append(_in_event(named[1], body))
        else:
            choices.append(_in_event("assistant", body.get("message")))
    captured = any(message["content"] for message in request)
    return request if captured else None, choices[:1], None


def _event_name(event: dict[str, Any]) -> str:
    name = first_of(event, "event_name", "eventName", "name")
    return str(name or _attributes(event.get("attributes")).get("event.name"))


def _in_event(role: str, body: Any) -> dict[str, Any]:
    fields = body if isinstance(body, dict) else {"content": body}
    speaker = {"role": role, "tool_call_id": fields.get("id")}
    return _message(speaker, fields.get("content"), _items(fields.get("tool_calls")))


def _message(fields: dict[str, Any], content: Any, calls: Sequence[Any]) -> dict[str, Any]:
    """A chat message. An attribute holds no objects, so content of several blocks is JSON text."""
    match parsed(content):
        case [dict(first), *_] as blocks if _is_block(first):
            content = blocks
    return {
        "role": fields.get("role") or "assistant",
        "content": content or "",
        "name": fields.get("name"),
        "tool_call_id": fields.get("tool_call_id"),
        "tool_calls": [{"id": c.get("id"), "function": _get(c, "function") or c} for c in calls],
    }


def _is_block(item: dict[str, Any]) -> bool:
    return item.get("type") in _BLOCKS or (len(item) == 1 and next(iter(item)) in _BLOCKS)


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
    if not kind.endswith(("Value", "_value")):
        return value or None
    inner = value[kind]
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
