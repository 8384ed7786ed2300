"""When the provider disagrees with the meter, or says something that only looks as if it did."""

import base64
import io
import random
from itertools import pairwise

import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_ollama import ChatOllama
from PIL import Image

from langchain_context_budget import Budget, BudgetedChatModel
from tests.support.providers import Anthropic, Failure, OpenAIChat, OpenAIResponses, Reply
from tests.support.threads import CALLERS, ENTRY_POINTS, TASK, chat, history, prose

FULL = "The context window is full."
callers = pytest.mark.parametrize("start", CALLERS)


def screenshot(seed, side=16):
    pixels = random.Random(seed).randbytes(side * side)
    file = io.BytesIO()
    Image.frombytes("L", (side, side), pixels).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return [
        {"type": "text", "text": f"Screen {seed}."},
        {"type": "image", "base64": data, "mime_type": "image/png"},
    ]


def assert_each_retry_is_smaller(requests):
    for sent, resent in pairwise(requests):
        assert resent.size < sent.size


@callers
def test_a_window_smaller_than_published_is_learned_from_one_refusal(serve, kind, start):
    server = serve(kind, window=4_000)
    thread = chat(start(server.model()), 50)
    # The Responses API states no figure, and a guess is kept only from the second refusal.
    assert len(server.rejections) == 1 + (kind is OpenAIResponses)
    assert thread.records[0]["reason"] == "overflow"
    assert all(TASK in request.text for request in server.requests)


@callers
def test_a_provider_that_counts_far_more_is_believed(serve, start):
    server = serve(OpenAIChat, window=6_000, ratio=2.5)
    thread = start(server.model(), budget=Budget(window=6_000))
    thread.graph.invoke({"messages": history(15)}, thread.config)
    chat(thread, 20)
    assert len(server.rejections) == 1


def test_a_refusal_without_figures_is_met_by_shrinking_until_it_fits(serve):
    server = serve(OpenAIResponses, window=3_000)
    reply = BudgetedChatModel(server.model(), summarizer="extractive").invoke(history(60))
    assert reply.response_metadata["compactions"][-1]["reason"] == "overflow"
    assert_each_retry_is_smaller(server.requests)


def test_the_model_can_be_its_own_summarizer_while_its_window_is_being_learned(serve):
    server = serve(OpenAIChat, window=4_000)
    server.answer = lambda request: Reply("The user is tracking order 7, which left the depot.")
    [record] = (
        BudgetedChatModel(server.model()).invoke(history(40)).response_metadata["compactions"]
    )
    assert record["summarizer"]["failure"] is None
    assert len(server.rejections) == 1


@callers
@pytest.mark.parametrize("status", [400, 413, 422, 500])
def test_an_overflow_is_recovered_from_at_any_status(serve, start, status):
    server = serve(OpenAIChat)
    thread = chat(start(server.model()), 12)
    server.script(Failure(status, server.error(FULL)), "Here I am.")
    assert thread.say("Still there?").text == "Here I am."
    assert_each_retry_is_smaller(server.requests[-2:])


@callers
@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, Anthropic])
def test_an_overflow_inside_a_stream_is_recovered_from(serve, kind, start):
    server = serve(kind)
    thread = chat(start(server.model()), 12)
    server.script(Failure(200, server.error(FULL)), "Here I am.")
    assert "".join(thread.stream("Still there?")) == "Here I am."
    assert_each_retry_is_smaller(server.requests[-2:])


@callers
def test_nothing_is_resent_once_output_has_been_streamed(serve, start):
    server = serve(OpenAIChat)
    thread = chat(start(server.model()), 12)
    before, seen = len(server.requests), []
    server.script(Failure(200, server.error(FULL), after="Here I"))
    with pytest.raises(openai.APIError, match=FULL):
        seen.extend(thread.stream("Still there?"))
    assert "".join(seen) == "Here I"
    assert len(server.requests) == before + 1


async def streamed(llm, messages):
    return "".join([chunk.text async for chunk in llm.astream(messages)])


async def invoked(llm, messages):
    return (await llm.ainvoke(messages)).text


async def generated(llm, messages):
    return (await llm.agenerate([messages])).generations[0][0].text


async def evented(llm, messages):
    return (await (await llm.astream_events(messages, version="v3")).output).text


async def streamed_in_sync(llm, messages):
    return "".join(chunk.text for chunk in llm.stream(messages))


async def evented_in_sync(llm, messages):
    return llm.stream_events(messages, version="v3").output.text


@pytest.mark.parametrize(
    "ask", [invoked, streamed, generated, evented, streamed_in_sync, evented_in_sync]
)
async def test_every_way_of_calling_the_wrapper_recovers(serve, ask):
    server = serve(OpenAIChat, window=3_000)
    server.script("Here I am.")
    llm = BudgetedChatModel(server.model(), summarizer="extractive")
    assert await ask(llm, history(20)) == "Here I am."
    assert len(server.requests) == 2


@callers
def test_the_windows_stop_reason_is_an_overflow(serve, start):
    server = serve(Anthropic)
    thread = chat(start(server.model()), 12)
    server.script(Reply("Here", stop="model_context_window_exceeded"), "Here I am.")
    assert thread.say("Still there?").text == "Here I am."
    assert_each_retry_is_smaller(server.requests[-2:])


@callers
def test_a_provider_that_refuses_everything_is_given_up_on(serve, start):
    server = serve(OpenAIChat)
    thread = chat(start(server.model()), 30)
    before = len(server.requests)
    server.answer = lambda request: Failure(400, server.error(FULL))
    with pytest.raises(Exception, match=r"window|fit"):
        thread.say("Still there?")
    assert 2 <= len(server.requests) - before <= 6
    assert_each_retry_is_smaller(server.requests[before:])


@callers
def test_a_request_that_cannot_shrink_is_not_resent(serve, start):
    server = serve(OpenAIChat, window=1_000)
    with pytest.raises(Exception, match=r"context length|fit"):
        start(server.model()).say(prose(2_000))
    assert len(server.requests) == 1


@callers
@pytest.mark.parametrize(
    ("status", "message", "error"),
    [
        (429, "Request too large: 900 tokens per min, requested 2500.", openai.RateLimitError),
        (400, "max_tokens is too large: at most 100 completion tokens.", openai.BadRequestError),
    ],
)
def test_a_look_alike_is_raised_unchanged_and_nothing_is_shed(serve, start, status, message, error):
    server = serve(OpenAIChat)
    thread = chat(start(server.model()), 12)
    server.script(Failure(status, server.error(message)))
    turn = {"messages": [HumanMessage("Still there?")]}
    with pytest.raises(error, match=message):
        thread.graph.invoke(turn, thread.config)
    thread.graph.invoke(None, thread.config)
    assert server.bodies[-1] == server.bodies[-2]
    assert not thread.records


@callers
def test_silent_truncation_is_surfaced(serve, start):
    server = serve(OpenAIChat)
    thread = chat(start(server.model()), 12)
    server.script(Reply("What order?", input_tokens=700))
    with pytest.warns(RuntimeWarning, match="silently truncated"):
        reply = thread.say("Still there?")
    assert reply.response_metadata["input_truncated"]


@pytest.mark.parametrize("method", ["invoke", "stream"])
def test_ollama_dropping_the_oldest_messages_is_surfaced(serve, method):
    server = serve(OpenAIChat)
    said = {"message": {"role": "assistant", "content": "What order?"}, "eval_count": 3}
    server.pages["/api/chat"] = said | {"done": True, "prompt_eval_count": 2_000}
    ollama = ChatOllama(model="llama3.2", base_url=server.url)
    llm = BudgetedChatModel(ollama, budget=Budget(window=128_000))
    with pytest.warns(RuntimeWarning, match="num_ctx"):
        parts = list(llm.stream(history(40))) if method == "stream" else [llm.invoke(history(40))]
    assert any(part.response_metadata.get("input_truncated") for part in parts)


@pytest.mark.parametrize("start", ENTRY_POINTS)
def test_the_oldest_images_go_before_claudes_limit_on_their_number(serve, start):
    server = serve(Anthropic, max_images=100)
    thread = start(server.model(model="claude-haiku-4-5"))
    thread.say(TASK)
    for turn in range(13):
        thread.say([block for shot in range(10) for block in screenshot(turn * 10 + shot)])
    assert not server.rejections
    assert screenshot(129)[1]["base64"] in str(server.bodies[-1])
    assert screenshot(0)[1]["base64"] not in str(server.bodies[-1])
    assert "Screen 0." in server.requests[-1].text
    assert [step["step"] for step in thread.records[0]["steps"]] == ["media"]


@callers
@pytest.mark.parametrize("limit", [{"max_images": 5}, {"max_bytes": 2_000_000}], ids=str)
def test_an_unpublished_limit_on_size_is_recovered_from(serve, start, limit):
    server = serve(OpenAIChat, **limit)
    thread = start(server.model())
    thread.say(TASK)
    for turn in range(16):
        thread.say(screenshot(turn, side=512))
    # A stated limit is kept, and a guess holds for one call.
    assert len(server.rejections) == (1 if "max_images" in limit else len(thread.records))
    assert "Screen 0." in server.requests[-1].text
    assert thread.records[0]["reason"] == "overflow"


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, FULL), (413, "Too large."), (400, "Bad text: maximum context length is 300 tokens")],
)
def test_one_users_error_leaves_every_other_users_window_alone(serve, status, message):
    server = serve(OpenAIChat)
    llm = BudgetedChatModel(server.model(), summarizer="extractive")
    before = llm.measure("hi")
    server.script(Failure(status, server.error(message)))
    with pytest.raises(Exception, match=r"full|large|300|fit"):
        llm.invoke("hi")
    assert llm.measure("hi").limit == before.limit
    assert "compactions" not in llm.invoke(history(40)).response_metadata


def test_no_limit_is_learned_below_a_request_that_succeeded(serve):
    server = serve(OpenAIChat)
    llm = BudgetedChatModel(server.model(), summarizer="extractive")
    llm.invoke(history(60))
    server.script(Failure(400, server.error("The maximum context length is 2000 tokens, exceeded")))
    llm.invoke(history(20))
    assert llm.measure("hi").window_source != "provider error"
