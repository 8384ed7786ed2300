"""The many ways in which libraries write the same calls and results."""

import json

import pytest

from langchain_context_budget import replay
from tests.reporting.readers.samples import (
    ANSWER,
    ASK,
    BYE,
    CHAT,
    CONVERSE,
    ITEMS,
    PORTS,
    PROMPT,
    REPLIES,
    THANKS,
    TOLD,
    flat,
    function,
    gemini,
    generation,
    openinference,
    run,
    said,
    span,
    started,
)
from tests.reporting.readers.saving import only, read

VERCEL_CALLS = [{"toolCallId": p, "toolName": "tide", "input": {"port": p}} for p in PORTS]
VERCEL_RESULTS = [
    {"type": "tool-result", "toolCallId": "Oban", "output": {"type": "text", "value": "06:00"}},
    {"type": "tool-result", "toolCallId": "Wick", "result": "09:00"},
]
VERCEL = [
    *CHAT[:2],
    said("assistant", [{"type": "tool-call", **call} for call in VERCEL_CALLS]),
    said("tool", VERCEL_RESULTS),
    *CHAT[5:],
]
NAMED_BY_TOOL = [*CHAT[:3], *(said("tide", time) for time in PORTS.values()), *CHAT[5:]]
SPEAKERS = {"user": "human", "assistant": "gpt"}


def turn(message):
    fields = {k: v for k, v in message.items() if k not in ("role", "content")}
    role = message["role"]
    return {"from": SPEAKERS.get(role, role), "value": message["content"], **fields}


def event(message):
    body = {"content": message["content"], "tool_calls": message.get("tool_calls")}
    return f"gen_ai.{message['role']}.message", {**body, "id": message.get("tool_call_id")}


def log_records(at):
    events = [*map(event, CHAT[:at]), ("gen_ai.choice", {"index": 0, "message": CHAT[at]})]
    ids = {"trace_id": "1", "span_id": str(at), "timestamp": started(at), "attributes": {}}
    return [{**ids, "event_name": name, "body": body} for name, body in events]


def strands(at):
    def named(message):
        kind = "tool" if "toolResult" in message["content"][0] else message["role"]
        attributes = {"content": json.dumps(message["content"])}
        return {"name": f"gen_ai.{kind}.message", "attributes": attributes}

    reply = {
        "name": "gen_ai.choice",
        "attributes": {"message": json.dumps(CONVERSE[at]["content"])},
    }
    prompt = said("system", [{"text": PROMPT}])
    return {**span({}, at), "events": [*map(named, [prompt, *CONVERSE[:at]]), reply]}


def vercel_span(at, **reply):
    attributes = {"ai.prompt.messages": json.dumps(VERCEL[:at]), **flat("ai.response", reply)}
    return span(attributes, at)


def as_json(message):
    if message["role"] != "tool":
        return message
    block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], **message}
    return said("user", json.dumps([block]))


def with_nulls(message):
    return {
        **message,
        "content": [{"toolUse": None, "note": "New.", **block} for block in message["content"]],
    }


SHAPES = {
    "vercel's parts": VERCEL,
    "vercel's spans": [
        vercel_span(2, toolCalls=json.dumps(VERCEL_CALLS)),
        vercel_span(6, text=BYE),
    ],
    "langfuse's javascript handler": {**generation(7), "input": NAMED_BY_TOOL[:7]},
    "a list saved as text": {"messages": json.dumps(CHAT)},
    "sharegpt with openai's calls": {"conversations": [*map(turn, CHAT)]},
    "text in place of content": [
        {("text" if key == "content" else key): value for key, value in m.items()} for m in CHAT
    ],
    "bedrock with nulls and other keys": {
        "system": PROMPT,
        "messages": [*map(with_nulls, CONVERSE)],
    },
    "a result after other messages": [*CHAT[:4], CHAT[5], CHAT[4], *CHAT[6:]],
    "a reply as a pair": run(7, outputs=["assistant", BYE]),
    "responses without their object": run(7, outputs={"id": "r", "output": [ITEMS[1], ITEMS[-1]]}),
    "one log record a message": [record for at in REPLIES for record in log_records(at)],
    "one span event a message": [*map(strands, (5, 1, 3))],
    "blocks as text in an attribute": span(
        flat("gen_ai", {"prompt": [*map(as_json, CHAT[:7])], "completion": CHAT[7:]})
    ),
    "spans that are no chat": [
        span(openinference(7)),
        span({"gen_ai.prompt.0.content": ASK, "llm.request.type": "embedding"}),
        span({"gen_ai.prompt": '{"input": "Oban"}', "langsmith.span.kind": "tool"}),
    ],
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_gives_the_same_conversation(name):
    assert only(SHAPES[name]) == TOLD
    assert len(replay(SHAPES[name], 3_000).runs[0].calls) == 3


def test_calls_that_a_tracer_lists_bare_are_a_reply():
    assert only({**generation(2), "output": VERCEL_CALLS}) == TOLD[:3]


def test_a_function_message_answers_its_call():
    messages = [said("assistant", None, function_call=function("Oban")), said("function", "06:00")]
    assert only(messages) == ["ai: tide(Oban)", "tide(Oban): 06:00"]


def test_calls_that_gemini_streamed_apart_get_their_own_results():
    asked, called, results, *_ = gemini()
    apart = [{"role": "model", "parts": [part]} for part in called["parts"]]
    assert only([asked, *apart, results, {"role": "model"}])[1:] == [
        "ai: tide(Oban)",
        "tide(Oban): 06:00",
        "ai: tide(Wick)",
        "tide(Wick): 09:00",
        "ai:",
    ]


@pytest.mark.parametrize("rows", [[{"type": 3, "port": "Oban"}], [{"url": "u", "content": "6"}]])
def test_a_result_that_is_a_list_of_rows_stays_whole(rows):
    [transcript] = read([*CHAT[:3], said("tool", rows, tool_call_id="Oban")])
    assert json.loads(transcript.messages[-1].text) == rows


def test_a_span_that_lost_attributes_is_refused():
    with pytest.raises(ValueError, match="raise OTEL_ATTRIBUTE_COUNT_LIMIT"):
        read({**span(openinference(7)), "droppedAttributesCount": 3})


def test_messages_may_be_numbered_from_one():
    kept = {k: v for k, v in openinference(7).items() if "input_messages.0." not in k}
    assert only(span(kept)) == TOLD[1:]


def test_events_without_content_are_refused():
    with pytest.raises(ValueError, match="turn on the capture"):
        read([{**record, "body": None} for record in log_records(2)])


def test_calls_and_results_that_lack_each_other_still_replay():
    rounds = [
        [said("user", f"{THANKS} {n} " * 30), *CHAT[2 + n % 2 : 4], said("assistant", ANSWER)]
        for n in range(30)
    ]
    [played] = replay([m for messages in rounds for m in messages], 3_000).runs
    assert played.compactions
    assert played.refusal is None
