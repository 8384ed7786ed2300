"""Where a model's window and a call's reserve come from."""

import socket

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_ollama import ChatOllama
from langchain_openai import AzureChatOpenAI, ChatOpenAI

from langchain_context_budget.metering import servers
from langchain_context_budget.metering.limits import Limits, limits_of, reserve_of
from tests.support.providers import Anthropic, Failure, OpenAIChat
from tests.support.providers.failures import bedrock_model

LLAMA_CPP = {"id": "model.gguf", "meta": {"n_ctx": 2_048, "n_ctx_train": 8_192}}
LOADED = {"models": [{"name": "llama3.2:latest", "context_length": 4_096}]}


def openai(name, **settings):
    return ChatOpenAI(model=name, api_key="unused", **settings)


def azure(server, **settings):
    return AzureChatOpenAI(azure_endpoint=server.url, api_key="unused", api_version="1", **settings)


@pytest.fixture
def server(serve):
    return serve(OpenAIChat)


@pytest.mark.parametrize(
    ("name", "window", "input_cap"),
    [
        ("gpt-4o", 128_000, None),
        ("gpt-4", 8_192, None),
        ("o3-2025-04-16", 200_000, None),
        ("ft:gpt-4o-mini-2024-07-18:acme::9xyz", 128_000, None),
        ("gpt-5", 400_000, 272_000),
        ("gpt-5.1", 400_000, 272_000),
        ("gpt-5.1-chat-latest", 128_000, None),
        ("gpt-5.4-mini", 400_000, 272_000),
        ("gpt-5.6-sol", 1_050_000, 922_000),
    ],
)
def test_openais_window_and_input_cap_are_kept_apart(name, window, input_cap):
    limits = limits_of(openai(name), None)
    assert (limits.window, limits.input_cap) == (window, input_cap)


@pytest.mark.parametrize(
    "name",
    [
        "claude-sonnet-4-5",
        "anthropic/claude-sonnet-4-5-20250929",
        "claude-sonnet-4-5@20250929",
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
    ],
)
def test_a_hosted_model_is_known_behind_a_silent_gateway(server, name):
    limits = limits_of(server.model(model=name), None)
    assert (limits.window, limits.source) == (200_000, "catalogue")


@pytest.mark.parametrize("name", ["my-model", "gpt-oss-20b", "mistral-7b", "deepseek-r1"])
def test_open_weights_on_a_silent_server_have_no_known_window(server, name):
    with pytest.raises(ValueError, match=r"Budget\(window="):
        limits_of(server.model(model=name), None)


def test_a_vendors_own_address_selects_its_catalogue_and_is_not_asked(monkeypatch):
    monkeypatch.setattr(servers, "_ask_listing", lambda *args: pytest.fail("It was asked."))
    llm = openai("openai/gpt-oss-120b", base_url="https://api.groq.com/openai/v1")
    assert limits_of(llm, None) == Limits(131_072, "catalogue")


def test_an_azure_deployment_name_is_no_evidence_of_the_model(server):
    with pytest.raises(ValueError, match=r"Budget\(window=.*model="):
        limits_of(azure(server, azure_deployment="gpt-4o-support"), None)
    named = azure(server, azure_deployment="support", model="gpt-35-turbo")
    assert limits_of(named, None).window == 16_385
    assert not server.visits


def test_claudes_size_limits_follow_the_platform(server):
    direct = limits_of(ChatAnthropic(model="claude-haiku-4-5", api_key="unused"), None)
    bedrock = limits_of(bedrock_model(server, "us.anthropic.claude-3-haiku-20240307-v1:0"), None)
    assert (direct.window, direct.max_bytes, direct.max_images) == (200_000, 32_000_000, 100)
    assert (bedrock.window, bedrock.max_bytes, bedrock.max_images) == (200_000, 20_000_000, 20)


def test_the_setting_comes_first_and_nothing_is_asked(serve):
    server = serve(OpenAIChat, window=2_048, listed=True)
    limits = limits_of(server.model(), 9_000)
    assert (limits.window, limits.source, server.visits) == (9_000, "setting", [])


def test_setting_the_published_window_keeps_the_input_cap():
    assert limits_of(openai("gpt-5.4-mini"), 400_000).input_cap == 272_000
    assert limits_of(openai("gpt-5.4-mini"), 100_000).input_cap is None


@pytest.mark.parametrize(
    "listed",
    [
        [LLAMA_CPP],
        [{"id": "other", "max_model_len": 99}, {"id": "gpt-4o", "max_model_len": 2_048}],
        [{"id": "base", "max_model_len": 2_048}, {"id": "gpt-4o", "parent": "base"}],
    ],
)
def test_a_servers_word_beats_the_profile_of_the_name_it_answers_to(server, listed):
    server.pages["/v1/models"] = {"data": listed}
    assert limits_of(server.model(model="gpt-4o"), None) == Limits(2_048, "server")
    [(_, headers)] = server.visits
    assert headers["Authorization"] == "Bearer unused"


def test_an_older_llama_cpp_gives_its_window_among_its_properties(server):
    listed = {"id": "model.gguf", "owned_by": "llamacpp", "meta": {"n_ctx_train": 8_192}}
    server.pages["/v1/models"] = {"data": [listed]}
    server.pages["/props"] = {"default_generation_settings": {"n_ctx": 2_048}}
    assert limits_of(server.model(), None) == Limits(2_048, "server")


def test_a_server_is_asked_through_anthropics_client_too(serve):
    server = serve(Anthropic)
    server.pages["/v1/models"] = {"data": [LLAMA_CPP]}
    assert limits_of(server.model(), None) == Limits(2_048, "server")


@pytest.mark.parametrize(
    "page",
    [
        Failure(500, {}),
        Failure(200, "<html>"),
        {"data": "none"},
        {"data": [{"id": "gpt-4o", "max_model_len": "many"}]},
        {"data": [{"id": "other", "max_model_len": 2_048}]},
        Failure(307, {}, headers={"Location": "/elsewhere"}),
    ],
)
def test_a_server_that_will_not_say_is_asked_once_and_not_followed(server, page):
    server.pages["/v1/models"] = page
    assert limits_of(server.model(model="gpt-4o", max_retries=3), None).source == "profile"
    assert [path for path, _ in server.visits] == ["/v1/models"]


def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(servers, "_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        llm = openai("gpt-4o", base_url=f"http://127.0.0.1:{mute.getsockname()[1]}/v1")
        assert limits_of(llm, None).source == "profile"


def test_ollamas_window_is_num_ctx_then_the_running_models_then_the_modelfiles(server):
    def window(**settings):
        return limits_of(ChatOllama(model="llama3.2", base_url=server.url, **settings), None).window

    server.pages |= {"/api/ps": LOADED, "/api/show": {"parameters": "top_k 5\nnum_ctx   16384"}}
    assert window(num_ctx=8_192) == 8_192
    assert window() == 4_096
    server.pages["/api/ps"] = {"models": []}
    assert window() == 16_384
    server.pages["/api/show"] = {"model_info": {"llama.context_length": 131_072}}
    with pytest.raises(ValueError, match="num_ctx"):
        window()


def test_ollama_is_recognized_behind_its_openai_api(server):
    listing = {"data": [{"id": "llama3.2:latest", "owned_by": "library"}]}
    server.pages |= {"/v1/models": listing, "/api/ps": LOADED}
    assert limits_of(server.model(model="llama3.2"), None) == Limits(4_096, "server")


@pytest.mark.parametrize(
    ("settings", "call", "expected"),
    [
        ({}, {}, None),
        ({"max_tokens": 50}, {}, (50, "max_tokens")),
        ({"max_tokens": 50}, {"max_completion_tokens": 70}, (70, "max_completion_tokens")),
        ({"model_kwargs": {"max_output_tokens": 60}}, {}, (60, "max_output_tokens")),
        ({"extra_body": {"max_tokens": 80}}, {}, (80, "max_tokens")),
        ({}, {"generation_config": {"max_output_tokens": 90}}, (90, "max_output_tokens")),
        ({}, {"options": {"num_predict": -1}}, None),
    ],
)
def test_the_reserve_is_the_calls_cap_or_else_the_models(settings, call, expected):
    assert reserve_of(openai("gpt-4o", **settings), call) == expected


def test_each_integrations_own_cap_is_found(server):
    gemini = ChatGoogleGenerativeAI(model="gemini-3.5-flash", api_key="unused", max_tokens=40)
    ollama = ChatOllama(model="llama3.2", base_url=server.url, num_predict=30)
    claude = ChatAnthropic(model="claude-haiku-4-5", api_key="unused")
    assert reserve_of(gemini, {}) == (40, "max_output_tokens")
    assert reserve_of(ollama, {}) == (30, "num_predict")
    assert reserve_of(claude, {}) == (64_000, "max_tokens")
