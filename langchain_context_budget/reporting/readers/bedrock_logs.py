"""Read Bedrock's model invocation logs, from S3 or from CloudWatch."""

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

_SCHEMA = "ModelInvocationLog"
_MISSING = "it is a Bedrock invocation log, but no call has messages; turn on the logging of text"


def is_record(value: dict[str, Any]) -> bool:
    """Whether an object is the record of a call, or CloudWatch events that hold such records."""
    match value:
        case {"events": [{"message": str(text)}, *_]} | {"logEvents": [{"message": str(text)}, *_]}:
            return _SCHEMA in text
        case {"input": {"inputBodyJson": _}}:
            return True
    return value.get("schemaType") == _SCHEMA


def read(records: Sequence[Saved]) -> Iterator[Transcript]:
    """The conversations that these calls belong to."""
    return stitched(_calls(records), _MISSING)


def _calls(records: Sequence[Saved]) -> Iterator[TracedCall]:
    for place, record in records:
        with reading(place):
            if not isinstance(record, dict) or not is_record(record):
                raise ValueError(f"it is {described(record)}, not a Bedrock invocation record")
            if events := first_of(record, "events", "logEvents"):
                yield from _calls(numbered(place, "event", (parsed(e["message"]) for e in events)))
                continue
            request, response = _body(record, "input"), _body(record, "output")
            if request and first_of(request, "messages", "prompt"):
                reply = _streamed(response) if isinstance(response, list) else response
                yield TracedCall(place, request, reply, started=record.get("timestamp"))


def _body(record: dict[str, Any], side: str) -> Any:
    fields = record.get(side) or {}
    body = parsed(fields.get(f"{side}BodyJson"))
    if not body and (path := fields.get(f"{side}BodyS3Path")):
        raise ValueError(f"its {side} is not in the log; put {path!r} in its {side}BodyJson")
    return body


def _streamed(events: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The reply in the events of Anthropic's stream."""
    blocks: dict[int, dict[str, Any]] = {}
    pieces = defaultdict[tuple[int, str], list[str]](list)
    for event in events:
        if "type" not in event:
            raise ValueError(f"its output streams {described(event)}, not Anthropic's events")
        if event["type"] == "content_block_start":
            blocks[event["index"]] = {**event["content_block"]}
        elif event["type"] == "content_block_delta":
            for name, piece in event["delta"].items():
                if name != "type" and isinstance(piece, str):
                    pieces[event["index"], name].append(piece)
    for (index, name), parts in pieces.items():
        text = "".join(parts)
        blocks[index] |= {"input": parsed(text) or {}} if name == "partial_json" else {name: text}
    return {"role": "assistant", "content": [*blocks.values()]}
