"""Each entry point on a real `langgraph dev`, which raises on a call that blocks its event loop."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from langgraph_sdk import get_sync_client

from tests.support.providers import OpenAIChat, Reply
from tests.support.threads import TASK, prose

ROOT = Path(__file__).parents[2]
PROGRAM = os.environ.get("CONTEXT_BUDGET_LANGGRAPH")
GRAPHS = ("middleware", "node", "wrapper")
NOTES = "The parcel left the north depot."

pytestmark = pytest.mark.skipif(
    not PROGRAM, reason="needs `langgraph dev`: run install_langgraph from .ci/services"
)


@pytest.fixture(scope="module")
def provider():
    with OpenAIChat(window=3_000) as server:
        server.answer = lambda request: Reply(
            NOTES if "<notes>" in request.messages[-1].text else "OK."
        )
        yield server


@pytest.fixture(scope="module")
def client(provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    graphs = {name: f"{ROOT}/tests/support/served.py:{name}" for name in (*GRAPHS, "blocking")}
    (folder / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # With no key of LangSmith's in its environment, it sends no traces and no usage.
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "PYTHONPATH": str(ROOT),
        "TIKTOKEN_CACHE_DIR": os.environ["TIKTOKEN_CACHE_DIR"],
        "OPENAI_API_BASE": f"{provider.url}/v1",
        "OPENAI_API_KEY": "unused",
        "LANGSMITH_TRACING": "false",
        "LANGGRAPH_CLI_NO_ANALYTICS": "1",
        "LANGGRAPH_NO_VERSION_CHECK": "true",
    }
    command = [PROGRAM, "dev", "--host=127.0.0.1", f"--port={port}", "--no-browser", "--no-reload"]
    url, log = f"http://127.0.0.1:{port}", folder / "log"
    with (
        log.open("w") as out,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=out) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not is_up(url):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            with get_sync_client(url=url, api_key=None) as client:
                yield client
        finally:
            server.kill()
    # The package goes on without a store or a summarizer that raises, and only logs it.
    blocked = re.findall(
        r"Blocking call to ([\w.]*\w)|(?:with|raised) BlockingError", log.read_text()
    )
    assert {*blocked} <= {"time.sleep"}


def is_up(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/ok", trust_env=False).is_success
    return False


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


def turns(count):
    """The user's messages, and the replies between them."""
    pairs = (
        [{"role": "ai", "content": "OK."}, *said(prose(200, n))["messages"]] for n in range(count)
    )
    return [message for pair in pairs for message in pair]


def ordering(command):
    return {
        "input": {"messages": []},
        "config": {"configurable": {"context_budget_command": command}},
    }


def records_in(state):
    on_replies = (m["response_metadata"].get("compactions", ()) for m in state["messages"])
    return state.get("compactions") or [record for records in on_replies for record in records]


def test_the_server_does_raise_on_a_blocking_call(client):
    with pytest.raises(Exception, match="BlockingError"):
        client.runs.wait(None, "blocking", input=said(TASK))


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_client_runs_streams_compacts_and_forgets_a_long_thread(client, provider, graph):
    thread = client.threads.create()["thread_id"]
    client.runs.wait(thread, graph, input=said(TASK))

    modes = ["messages-tuple", "custom"]
    events = [
        *client.runs.stream(thread, graph, input={"messages": turns(30)[1:]}, stream_mode=modes)
    ]
    assert "".join(e.data[0]["content"] for e in events if e.event == "messages") == "OK."
    announced = [e.data["id"] for e in events if e.event == "custom"]
    state = client.threads.get_state(thread)["values"]
    assert announced and [record["id"] for record in records_in(state)] == announced
    assert NOTES in provider.requests[-1].text and TASK in provider.requests[-1].text

    state = client.runs.wait(thread, graph, input={"messages": turns(5)[1:]})
    before = provider.requests[-1].tokens
    stop = ["compact" if graph == "node" else "model"]
    compacted = client.runs.wait(thread, graph, **ordering("compact"), interrupt_after=stop)
    assert compacted["messages"][-1]["id"] == state["messages"][-1]["id"]
    state = client.runs.wait(thread, graph, input=said("Thanks."))
    assert state["messages"][-2]["content"] == "Thanks." and provider.requests[-1].tokens < before
    assert records_in(state)[-1]["reason"] == "requested" and not provider.rejections

    assert graph == "wrapper" or client.store.search_items(["context_budget"])["items"]
    (stopped,) = client.runs.wait(thread, graph, **ordering("forget"))["__interrupt__"]
    client.threads.delete(thread)
    assert stopped["value"]["forgotten"] > 0
    assert client.store.search_items(["context_budget"])["items"] == []


@pytest.mark.parametrize("graph", ["middleware", "node"])
def test_studio_does_not_ask_for_records_and_a_caller_may_pass_them_back(client, provider, graph):
    (assistant,) = client.assistants.search(graph_id=graph)
    schemas = client.assistants.get_schemas(assistant["assistant_id"])
    assert [*schemas["input_schema"]["properties"]] == ["messages"]

    state = client.runs.wait(None, graph, input={"messages": [*said(TASK)["messages"], *turns(30)]})
    sent, state["messages"] = (
        len(provider.requests),
        state["messages"] + said("Thanks.")["messages"],
    )
    again = client.runs.wait(None, graph, input=state)
    assert [r["id"] for r in again["compactions"]] == [r["id"] for r in state["compactions"]]
    assert len(provider.requests) == sent + 1 and NOTES in provider.requests[-1].text
