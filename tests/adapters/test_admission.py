"""Each call is held against the window of the model that will answer it."""

import pytest
from langchain.agents.middleware import ModelFallbackMiddleware, wrap_model_call
from langchain_openai import AzureChatOpenAI

from langchain_context_budget import Budget, BudgetedChatModel, BudgetExceededError
from tests.support.providers import Failure, OpenAIChat
from tests.support.threads import ENTRY_POINTS, chat, history, middleware

entry_points = pytest.mark.parametrize("start", ENTRY_POINTS)


@entry_points
def test_a_long_chat_is_never_rejected(serve, kind, start):
    server = serve(kind, window=4_000)
    thread = chat(start(server.model(), budget=Budget(window=4_000)), 40)
    assert thread.records
    assert not server.rejections


@entry_points
def test_a_servers_window_is_asked_for_once(serve, start):
    server = serve(OpenAIChat, window=4_000, listed=True)
    thread = chat(start(server.model()), 30)
    assert {record["window"] for record in thread.records} == {4_000}
    assert not server.rejections
    assert len(server.visits) == 1


@entry_points
def test_a_reply_cap_as_large_as_the_window_is_refused_by_name(serve, start):
    server, summaries = serve(OpenAIChat, window=4_000, listed=True), []
    thread = start(server.model(max_tokens=4_000), summarizer=summaries.append)
    with pytest.raises(BudgetExceededError, match="max_tokens"):
        thread.graph.invoke({"messages": history(10)}, thread.config)
    assert (server.requests, summaries) == ([], [])


@entry_points
def test_an_unknown_window_is_an_error_that_names_the_setting(serve, start):
    server = serve(OpenAIChat)
    deployment = AzureChatOpenAI(
        azure_endpoint=server.url, azure_deployment="gpt-4o-eu", api_key="unused", api_version="1"
    )
    for llm in (server.model(model="our-model"), deployment):
        with pytest.raises(ValueError, match=r"Budget\(window="):
            start(llm).say("Hello.")
    assert not server.requests


def test_a_model_named_in_the_call_is_held_to_its_own_window(serve):
    server = serve(OpenAIChat, window=8_192)
    BudgetedChatModel(server.model(), summarizer="extractive").invoke(history(60), model="gpt-4")
    assert not server.rejections


@pytest.fixture
def large(serve):
    return serve(OpenAIChat, window=50_000, listed=True)


@pytest.fixture
def small(serve):
    return serve(OpenAIChat, window=3_000, listed=True)


def test_a_smaller_fallback_wrapper_cuts_for_itself_alone(large, small):
    first, spare = (BudgetedChatModel(s.model(), summarizer="extractive") for s in (large, small))
    llm = first.with_fallbacks([spare])
    large.script(Failure(503, large.error("Try later.")))
    llm.invoke(history(30))
    llm.invoke(history(31))
    assert (len(small.requests), small.rejections) == (1, [])
    assert len(large.requests[-1].messages) == len(history(31))


def test_a_refusal_falls_back_to_the_larger_model(large, small):
    refusing = BudgetedChatModel(small.model(), budget=Budget(steps=()))
    refusing.with_fallbacks([large.model()]).invoke(history(30))
    assert (len(small.requests), len(large.requests)) == (0, 1)


def test_the_middleware_cuts_for_a_smaller_fallback_alone(large, small):
    thread = chat(middleware(large.model(), around=[ModelFallbackMiddleware(small.model())]), 30)
    large.script(Failure(503, large.error("Try later.")))
    thread.say("Still there?")
    thread.say("Good.")
    assert (len(small.requests), small.rejections) == (1, [])
    assert len(large.requests[-1].messages) == len(history(32))


def test_the_middleware_follows_a_router(large, small):
    cheap = small.model()

    @wrap_model_call
    def route(request, handler):
        is_easy = request.messages[-1].text == "Thanks."
        return handler(request.override(model=cheap) if is_easy else request)

    thread = chat(middleware(large.model(), around=[route]), 30)
    thread.say("Thanks.")
    thread.say("One more thing.")
    assert (len(small.requests), small.rejections) == (1, [])
    assert len(large.requests[-1].messages) == len(history(32))
