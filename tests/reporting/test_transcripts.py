import gzip
import json

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import convert_to_messages, messages_to_dict

from langchain_context_budget.reporting.readers import json_files
from langchain_context_budget.reporting.transcripts import TranscriptError, read_transcripts

CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": '{"n": 7}'}}
OPENAI = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où est 七?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Shipped."},
    {"role": "assistant", "content": "It has shipped."},
]
USE = {"type": "tool_use", "id": "c1", "name": "track", "input": {"n": 7}}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": "Shipped."}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        OPENAI[1],
        {"role": "assistant", "content": [USE]},
        {"role": "user", "content": [RESULT]},
        {"type": "message", "role": "assistant", "content": "It has shipped.", "usage": {}},
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        OPENAI[1],
        {"type": "reasoning", "id": "r1", "summary": []},
        {"type": "function_call", "call_id": "c1", "name": "track", "arguments": '{"n": 7}'},
        {"type": "function_call_output", "call_id": "c1", "output": "Shipped."},
        OPENAI[4],
    ],
}
MESSAGES = convert_to_messages(OPENAI)


def lines(values, end="\n"):
    return "".join(json.dumps(value, ensure_ascii=False) + end for value in values)


def gist(messages):
    return [
        (m.type, m.text, getattr(m, "tool_calls", None), getattr(m, "tool_call_id", None))
        for m in messages
    ]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "talk.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_transcripts(path)

    return read


FORMS = {
    "bare list": json.dumps(OPENAI, indent=2),
    "object": json.dumps({"messages": OPENAI}),
    "message a line": lines(OPENAI),
    "windows": "\ufeff" + lines(OPENAI, "\r\n\r\n"),
    "gzip under any name": gzip.compress(lines(OPENAI).encode()),
    "anthropic": json.dumps(ANTHROPIC),
    "responses": json.dumps(RESPONSES),
    "messages_to_dict": json.dumps(messages_to_dict(MESSAGES)),
    "dumpd": json.dumps(dumpd(MESSAGES)),
    "model_dump": lines(message.model_dump() for message in MESSAGES),
    "graph state": json.dumps({"values": {"messages": dumpd(MESSAGES)}}),
    "batch request": lines([{"custom_id": "a", "body": {"messages": OPENAI}}]),
    "log entries": lines({"time": 1, "message": message} for message in OPENAI),
    "capitals": json.dumps([{**message, "role": message["role"].title()} for message in OPENAI]),
    "nulls": json.dumps([{"name": None, "tool_calls": None, "id": None, **m} for m in OPENAI]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_same_conversation(read, form):
    [transcript] = read(FORMS[form])
    assert gist(transcript.messages) == gist(MESSAGES)
    assert transcript.name == "talk.json"


@pytest.mark.parametrize("dump", [lines, json.dumps, lambda v: json.dumps({"conversations": v})])
def test_a_file_holds_many_conversations_with_their_names_and_tools(read, dump):
    first, second = read(dump([{"id": 7, "messages": OPENAI, "tools": [{"name": "t"}]}, OPENAI]))
    assert (first.name, first.tools) == ("7", [{"name": "t"}])
    assert (second.name, gist(second.messages)) == ("talk.json #2", gist(MESSAGES))


def test_broken_arguments_are_kept_as_an_invalid_call(read):
    call = {**CALL, "function": {"name": "track", "arguments": '{"n": '}}
    [transcript] = read(json.dumps([OPENAI[1], {"role": "assistant", "tool_calls": [call]}]))
    assert transcript.messages[1].invalid_tool_calls[0]["args"] == '{"n": '


def test_words_beside_anthropic_results_stay_the_users(read):
    mixed = {"role": "user", "content": [RESULT, {"type": "text", "text": "Hurry."}]}
    [transcript] = read(json.dumps([mixed]))
    assert [(m.type, m.text) for m in transcript.messages] == [
        ("tool", "Shipped."),
        ("human", "Hurry."),
    ]


BAD = {
    "line 1: it is empty": " \n",
    "line 3: not JSON": lines(OPENAI[:2]) + '{"role": oops}\n',
    "starts on line 2": lines(OPENAI[:1]) + '{"role": "user"\n' + lines(OPENAI),
    "line 2: it is not UTF-8": b'[\n"caf\xe9"]',
    "gzip data is damaged": gzip.compress(lines(OPENAI).encode())[:-12],
    "line 3: its role is 'narrator'": lines([*OPENAI[:2], {"role": "narrator", "content": ""}]),
    'line 2: it has no "content"': lines([OPENAI[0], {"role": "user", "words": "Hello"}]),
    'line 2, message 2: it has no "role"': lines([OPENAI, [OPENAI[0], {"content": "Hello"}]]),
    "message 2: it is '7', not an object": json.dumps([OPENAI[0], 7]),
    "a tool call is not an object": json.dumps([{"role": "assistant", "tool_calls": ["track"]}]),
    'a tool call has no "name"': json.dumps([{"role": "assistant", "tool_calls": [{"id": "1"}]}]),
    "near '```json": "```json\n[]\n```",
    "has no 'tool_use_id'": json.dumps([{"role": "user", "content": [{"type": "tool_result"}]}]),
    "content block is not a string": json.dumps([{"role": "user", "content": [{"type": []}]}]),
    "has the wrong type": json.dumps([{"role": "assistant", "tool_calls": 3}]),
    "message 1: content": json.dumps([{"role": "user", "content": [1, 2]}]),
    "line 1: it has no messages": '{"messages": []}',
    'a list of "messages"': '{"rows": 3}',
    "line 2: it is a single message": lines([OPENAI, OPENAI[0]]),
    '"tools" is not a list of objects': json.dumps({"messages": OPENAI, "tools": "all"}),
    "line 1: it is nested more than 64": "[" * 100_000,
    "line 2: it is nested more than 64": lines([OPENAI]) + "[" * 80 + "]" * 80,
    "a number is too long": "[" + "9" * 5_000 + "]",
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_its_name_the_line_and_the_cause(read, cause):
    with pytest.raises(TranscriptError) as caught:
        read(BAD[cause])
    assert "talk.json: " in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_holds_after_decompression(read, monkeypatch, pack):
    monkeypatch.setattr(json_files, "MAX_BYTES", 2**20)
    with pytest.raises(TranscriptError, match="more than 1 MiB"):
        read(pack(b" " * 2**21))
