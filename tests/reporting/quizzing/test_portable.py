"""A quiz puts one provider's log to another's model."""

import json

import pytest

from langchain_context_budget import quiz
from tests.reporting.readers.samples import CHAT, CHATGPT, ITEMS, SAMPLES, said
from tests.reporting.readers.saving import read
from tests.support.providers import PROVIDERS

THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "sealed"}
CHART = {"type": "image", "file_id": "file-1"}
BROKEN = {"id": "b", "function": {"name": "tide", "arguments": "{"}}
DOTTED = {"id": "web.run:0", "function": {"name": "web.run", "arguments": "{}"}}
MESSY = [
    said("assistant", "Ahoy."),
    said("user", [CHART]),
    said("system", "It is May."),
    said("user", "The buoy is red.", name="harbour master"),
    *CHAT[2:4],
    said("user", "Stop."),
    said("assistant", [THINKING]),
    said("tool", "Stray.", tool_call_id="lost"),
    said("assistant", "", tool_calls=[BROKEN, DOTTED]),
    said("tool", "Bad JSON.", tool_call_id="b"),
    said("tool", [CHART], tool_call_id="web.run:0"),
    said("assistant", "Sail at 5."),
    said("assistant", "Or at 6."),
]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_every_provider_takes_every_log(provider):
    logs = [MESSY, CHATGPT, ITEMS, SAMPLES["claude code"], SAMPLES["gemini rest"]]
    with provider() as server:
        for log in logs:
            asked = {"questions": [("When?", "6")], "summarizer": "extractive", "progress": False}
            quiz(read(log), 100_000, model=server.model(), **asked)
    assert not server.rejections
    sent = json.dumps(server.bodies)
    assert not [word for word in ("sealed", "c2VhbGVk", "file_id", "web.run") if word in sent]
    said_first = ("It is May.", "harbour master: The buoy", "06:00", "Stray.", "Bad JSON.", "at 6")
    assert all(words in server.requests[0].text for words in said_first)
