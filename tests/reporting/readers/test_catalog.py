import copy
import json
import random

import pytest

from langchain_context_budget import replay
from langchain_context_budget.reporting.transcripts import TranscriptError, read_transcripts
from tests.reporting.readers.samples import (
    CHAT,
    CHATGPT,
    CLAUDE_CODE,
    HEADER,
    SAMPLES,
    TOLD,
    TOOL,
    gen_ai,
    generation,
    invocation,
    item,
    run,
    said,
    span,
)
from tests.reporting.readers.saving import only, read, told

EVERY = {**SAMPLES, "chatgpt": [CHATGPT]}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_gives_the_same_conversation(name, tmp_path):
    sample = SAMPLES[name]
    values = sample if isinstance(sample, list) else [sample]
    path = tmp_path / "saved"
    path.write_text("\n".join(map(json.dumps, values)))
    [transcript] = read_transcripts(path)
    assert told(transcript) == only(sample) == TOLD


@pytest.mark.parametrize("name", EVERY)
def test_every_format_replays(name):
    [played] = replay(read(EVERY[name]), 3_000).runs
    assert len(played.calls) == (2 if name == "chatgpt" else 3)


@pytest.mark.parametrize("name", ["hermes", "langfuse download"])
def test_the_tools_are_found(name):
    [tool] = read(SAMPLES[name])[0].tools
    assert tool.get("function", tool) == TOOL


UNKNOWN = {"speaker": "Ann", "line": "Hello"}
REFUSED = {
    "an object with the keys 'speaker', 'line', which is not": [UNKNOWN],
    "not a line of a Claude Code log": [*CLAUDE_CODE, UNKNOWN],
    "not a line of a Codex rollout": [HEADER, UNKNOWN],
    "its role is 'telepathy_call'": [HEADER, item({"type": "telepathy_call"})],
    "its type is not 'response_item'": [HEADER, {"type": "item", "payload": {"type": "message"}}],
    "not a LangSmith run": [run(2), UNKNOWN],
    "none has messages in": {"run_type": "chain", "inputs": {"question": "When?"}},
    "its input is an object with the keys 'port'": run(2, inputs={"port": "Oban"}),
    "its start time is '1/5/26', not an ISO": run(2, start_time="1/5/26"),
    "not a Langfuse trace": [generation(2), UNKNOWN],
    "export the observations too": {**generation(2), "input": None},
    "turn on the capture": span({"gen_ai.operation.name": "chat"}),
    "may have cut it short": span({key: text[:80] for key, text in gen_ai(7).items()}),
    "its input is not in the log": {**invocation(1), "input": {"inputBodyS3Path": "s3://b/k"}},
    "not Anthropic's events": invocation(1, response=[{"outputText": "At"}]),
    "lacks the node 'gone'": {**CHATGPT, "current_node": "gone"},
    "'a' is its own ancestor": {"mapping": {"a": {"parent": "a"}}, "current_node": "a"},
    "no known kind of part": {"contents": [{"role": "user", "parts": [{"smell": "salt"}]}]},
    "item 2: it is an object with the keys": [CHAT, UNKNOWN],
    "is not as this package wrote it": [said("user", "", response_metadata={"context_budget": 1})],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_understood_is_named_and_nothing_is_read(cause):
    with pytest.raises(TranscriptError) as caught:
        read(REFUSED[cause])
    assert cause in str(caught.value)


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("name", EVERY)
def test_a_damaged_value_is_read_or_refused_and_never_crashes(name):
    chance, refusals = random.Random(name), []
    for _ in range(60):
        sample = copy.deepcopy(EVERY[name])
        holder, key = chance.choice([*places(sample)])
        holder[key] = chance.choice([None, 7, True, "", "x", [], [[]], [7], {}, {"type": {}}])
        try:
            assert all(transcript.messages for transcript in read(sample))
        except TranscriptError as error:
            refusals.append(str(error))
    assert all(refusal.startswith("replay: ") for refusal in refusals)
