"""What providers sign, store or summarize for themselves stays valid through every compaction."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langchain_context_budget import Budget, BudgetedChatModel
from tests.support.providers import Anthropic, OpenAIResponses, Reply
from tests.support.threads import (
    CALLERS,
    ENTRY_POINTS,
    TASK,
    chat,
    history,
    prose,
    read_page,
)

WINDOW = 5_000
entry_points = pytest.mark.parametrize("start", ENTRY_POINTS)


def thoughtful(server):
    """Think before every reply, and read seven pages for each thing that the user says."""

    def answer(request):
        thinking = f"Step {request.number}: {prose(20, request.number)}"
        if request.number % 8 == 7:
            return Reply("That is all of them.", thinking=thinking)
        return Reply(calls=[("read_page", {"page": request.number})], thinking=thinking)

    server.answer = answer
    return server


@entry_points
@pytest.mark.parametrize("refetchable", [(), ("read_page",)], ids=["folded", "stubbed"])
def test_reasoning_stays_valid_through_a_long_tool_loop(serve, kind, start, refetchable):
    server = thoughtful(serve(kind, WINDOW))
    budget = Budget(window=WINDOW, refetchable=refetchable)
    thread = chat(start(server.model(), [read_page], budget=budget), 3)
    assert len(thread.records) >= 2
    assert not server.rejections


@entry_points
@pytest.mark.parametrize("settings", [{"streaming": True}, {"output_version": "v1"}], ids=str)
def test_reasoning_stays_valid_in_langchains_other_message_forms(serve, kind, start, settings):
    server = thoughtful(serve(kind, WINDOW))
    thread = chat(start(server.model(**settings), [read_page], budget=Budget(window=WINDOW)), 2)
    assert thread.records
    assert not server.rejections


@entry_points
@pytest.mark.parametrize("giant", ["result", "arguments"])
def test_reasoning_stays_valid_when_the_newest_turn_is_clipped(serve, kind, start, giant):
    def echo(text: str) -> str:
        """Echo some text."""
        return prose(9_000) if giant == "result" else "Done."

    server = serve(kind, WINDOW)
    call = ("echo", {"text": prose(9_000) if giant == "arguments" else "Hello."})
    server.script(Reply(calls=[call], thinking="Echo it."), Reply("Echoed.", thinking="Good."))
    thread = chat(start(server.model(), [echo], budget=Budget(window=WINDOW)), 1)
    assert "clip" in [step["step"] for step in thread.records[0]["steps"]]
    assert not server.rejections


@entry_points
def test_claude_keeps_the_thinking_that_came_after_a_compaction(serve, start):
    server = thoughtful(serve(Anthropic, WINDOW))
    thread = chat(start(server.model(), [read_page], budget=Budget(window=WINDOW)), 3)
    without_the_latest = [
        request
        for request in server.requests[1:]
        if f"Step {request.number - 1}:" not in json.dumps(request.body)
    ]
    assert 0 < len(without_the_latest) <= len(thread.records)


@pytest.mark.parametrize("start", CALLERS)
def test_claude_as_its_own_summarizer_keeps_its_thinking_valid(serve, start):
    server = thoughtful(serve(Anthropic, WINDOW))
    work = server.answer
    server.answer = lambda r: work(r) if "tools" in r.body else Reply(prose(40), thinking="Sum up.")
    llm = server.model(thinking={"type": "adaptive"})
    thread = chat(start(llm, [read_page], budget=Budget(window=WINDOW), summarizer=None), 3)
    runs = [record["summarizer"] for record in thread.records if record["summarizer"]]
    assert {run["failure"] for run in runs} == {None}
    assert not server.rejections


@entry_points
def test_a_chain_of_stored_responses_starts_anew_at_each_compaction(serve, start):
    server = thoughtful(serve(OpenAIResponses, WINDOW))
    llm = server.model(use_previous_response_id=True)
    thread = chat(start(llm, [read_page], budget=Budget(window=WINDOW)), 3)
    new_chains = [body for body in server.bodies[1:] if "previous_response_id" not in body]
    assert len(new_chains) == len(thread.records) > 0
    assert all(TASK in request.text for request in server.requests)
    assert not server.rejections


@entry_points
@pytest.mark.parametrize("kind", [Anthropic, OpenAIResponses])
def test_a_providers_own_compaction_block_is_never_shed(serve, kind, start):
    server = serve(kind, WINDOW)
    thread = chat(start(server.model(), budget=Budget(window=WINDOW)), 3)
    server.script(Reply("Carrying on.", compaction="Order 7 is at the north depot."))
    thread.say("Go on.")
    since = len(server.requests)
    for turn in range(40):
        thread.say(prose(200, 100 + turn))
    assert thread.records
    assert all("Order 7 is at the north depot." in r.text for r in server.requests[since:])
    assert thread.records[-1]["digest"] in server.requests[-1].text
    assert not server.rejections


def test_what_precedes_claudes_compaction_block_costs_nothing(serve):
    server = serve(Anthropic, WINDOW)
    block = {"type": "compaction", "content": "Order 7 is at the north depot."}
    compacted = AIMessage([block, {"type": "text", "text": "Carrying on."}])
    llm = BudgetedChatModel(server.model(), budget=Budget(window=WINDOW), summarizer="extractive")
    reply = llm.invoke([*history(60), compacted, HumanMessage("Where is it?")])
    assert not reply.response_metadata.get("compactions")
    assert len(server.requests) == 1


@entry_points
def test_claudes_signed_compaction_block_stays_first(serve, start):
    server = serve(Anthropic, WINDOW)
    block = {"type": "compaction", "content": "Order 7 is at the north depot.", "signature": "c2ln"}
    thread = start(server.model(), budget=Budget(window=WINDOW))
    thread.graph.invoke({"messages": [AIMessage([block]), *history(1)]}, thread.config)
    chat(thread, 30)
    assert thread.records
    assert all(body["messages"][0]["content"] == [block] for body in server.bodies)
    assert not server.rejections
