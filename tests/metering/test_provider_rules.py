"""Providers' own rules on what takes room, and on how much room there is."""

import base64
import json
from types import SimpleNamespace

import httpx
import pytest
from langchain.agents.middleware import ProviderToolSearchMiddleware
from langchain_core.messages import AIMessage, FunctionMessage, HumanMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

from langchain_context_budget import Budget, BudgetedChatModel, BudgetExceededError
from langchain_context_budget.testing import ScriptedChatModel
from tests.metering.test_counting_media import pdf, png
from tests.support.metered import client, measure, o200k, prose, tokens
from tests.support.providers import Anthropic, Failure, OpenAIChat, OpenAIResponses, Reply
from tests.support.threads import CALLERS, TASK, history, middleware, node, wrapper

entry_points = pytest.mark.parametrize("start", [wrapper, middleware, node])
RESPONSES = {"use_responses_api": True}


def reading(llm, budget=None, **kwargs):
    return BudgetedChatModel(llm, budget=budget).measure("hi", **kwargs)


@entry_points
def test_the_cap_that_is_sent_is_reserved_whatever_the_reserve(serve, start):
    server = serve(OpenAIChat, window=20_000)
    llm = server.model(model="gpt-4o", max_tokens=16_384)
    thread = start(llm, budget=Budget(window=20_000, reserve=1_000))
    thread.graph.invoke({"messages": history(25)}, thread.config)
    assert not server.rejections


def test_claudes_default_cap_is_held_against_its_real_window():
    llm = client("claude-haiku-4-5")
    assert reading(llm, Budget(reserve=1_000)).reserved == 64_000
    assert reading(llm, Budget(window=150_000, reserve=1_000)).reserved == 14_000
    assert reading(llm, Budget(window=8_000, reserve=1_000)).reserved == 1_000


def thinking(block):
    usage = {"input_tokens": 9, "output_tokens": 3_005, "total_tokens": 3_014}
    usage["output_token_details"] = {"reasoning": 3_000}
    return [HumanMessage("Why?"), AIMessage([block], usage_metadata=usage), HumanMessage("Go on.")]


BY_ID = thinking({"type": "reasoning", "id": "rs_1", "summary": []})
SIGNED = thinking({"type": "text", "text": "So.", "extras": {"signature": "E" * 14_000}})


@pytest.mark.parametrize(
    ("llm", "messages", "kwargs", "counted"),
    [
        (client("gpt-5.6-sol", **RESPONSES), BY_ID, {}, True),
        (client("gpt-5.6-sol"), BY_ID, {"reasoning": {"context": "current_turn"}}, False),
        (client("gpt-5.4", **RESPONSES), BY_ID, {}, False),
        (client("gpt-5.4", reasoning={"context": "all_turns"}), BY_ID, {}, True),
        (client("gemini-3.5-flash"), SIGNED, {}, True),
        (client("gemini-3.1-pro-preview"), SIGNED, {}, False),
    ],
)
def test_the_reasoning_of_earlier_turns_counts_where_it_is_read(llm, messages, kwargs, counted):
    assert tokens(llm, messages, **kwargs) == pytest.approx(3_000 * counted, abs=60)


@entry_points
def test_reasoning_that_only_usage_shows_is_kept_within_the_window(serve, start):
    server, sizes = serve(OpenAIChat), []

    def answer(request):
        sizes.append(request.tokens + 3_000 * request.text.count("Thought hard."))
        return Reply("Thought hard.", input_tokens=sizes[-1])

    server.answer = answer
    thread = start(server.model(), budget=Budget(window=40_000), summarizer=lambda _: "Notes.")
    for turn in range(20):
        thread.say(prose(150, turn))
    assert 20_000 < max(sizes) < 40_000


def test_a_screenshot_given_as_a_string_is_an_image():
    url = f"data:image/png;base64,{base64.b64encode(png(512, 512)).decode()}"
    shot = ToolMessage(url, tool_call_id="c1", additional_kwargs={"type": "computer_call_output"})
    found = measure(client("gpt-4o", **RESPONSES), [HumanMessage(TASK), AIMessage("Look."), shot])
    assert found.media == 255
    assert found.prompt_tokens < 300


def test_a_legacy_function_call_and_its_result_are_counted():
    call = {"name": "save", "arguments": json.dumps({"text": prose(1_000)})}
    reply = AIMessage("", additional_kwargs={"function_call": call})
    messages = [HumanMessage(TASK), reply, FunctionMessage(prose(500), name="save")]
    assert tokens("gpt-4o", messages) == pytest.approx(1_530, abs=30)


def test_a_custom_tools_input_is_counted_once_as_raw_text():
    code = 'print("a")\n\tprint("b")\n' * 200
    block = {"type": "custom_tool_call", "call_id": "c1", "name": "run", "input": code}
    call = AIMessage([block], tool_calls=[{"id": "c1", "name": "run", "args": {"__arg1": code}}])
    output = [{"type": "custom_tool_call_output", "output": prose(500)}]
    messages = [HumanMessage(TASK), call, ToolMessage(output, tool_call_id="c1")]
    expected = o200k(code) + 530
    assert tokens(client("gpt-5", **RESPONSES), messages) == pytest.approx(expected, abs=30)


def many_tools(**extras):
    def make(n):
        text = {"name": f"tool_{n}", "description": prose(300, n)}
        return StructuredTool.from_function(lambda: "", extras=extras or None, **text)

    return [make(n) for n in range(40)]


@entry_points
def test_deferred_tools_are_free(serve, start):
    llm = serve(Anthropic).model(max_tokens=100)
    thread = start(llm, many_tools(defer_loading=True), budget=Budget(window=8_000))
    assert thread.say("hi").text
    with pytest.raises(BudgetExceededError):
        start(llm, many_tools(), budget=Budget(window=8_000)).say("hi")


def test_tools_behind_the_providers_tool_search_are_free(serve):
    llm, tools = serve(Anthropic).model(max_tokens=100), many_tools()
    search = ProviderToolSearchMiddleware(searchable_tools=tools)
    assert middleware(llm, tools, [search], budget=Budget(window=8_000)).say("hi").text


@entry_points
def test_what_precedes_openais_newest_compaction_item_is_free(serve, start):
    def compacted(n):
        item = {"type": "compaction", "id": f"cmp_{n}", "encrypted_content": "g" * 7_000}
        return [AIMessage([item, {"type": "text", "text": "Noted."}]), HumanMessage(prose(900, n))]

    messages = [HumanMessage(TASK), *(message for n in range(8) for message in compacted(n))]
    assert tokens(client("gpt-5", **RESPONSES), messages) == pytest.approx(1_900, abs=50)
    thread = start(serve(OpenAIResponses).model(), budget=Budget(window=8_000))
    thread.graph.invoke({"messages": messages}, thread.config)
    assert not thread.records


def attached(kind, mime, data):
    return {"type": kind, "mime_type": mime, "base64": base64.b64encode(data).decode()}


@pytest.mark.parametrize("start", CALLERS)
@pytest.mark.parametrize(
    ("block", "most", "message"),
    [
        (
            attached("image", "image/png", png(2_560, 4)),
            20,
            "messages.4.content.1.image.source.base64.data: At least one of the image dimensions "
            "exceed max allowed size for many-image requests: 2000 pixels",
        ),
        (attached("file", "application/pdf", pdf(8)), 12, "A maximum of 100 PDF pages is allowed."),
        (
            attached("file", "application/pdf", pdf(1)),
            5,
            "You can't include more than 5 documents.",
        ),
    ],
    ids=["large-images", "pages", "documents"],
)
def test_the_oldest_media_go_when_there_are_too_many(serve, start, block, most, message):
    def answer(request):
        held = json.dumps(request.body).count(block["base64"])
        return Failure(400, server.error(message)) if held > most else Reply("Seen.")

    server, messages = serve(Anthropic, window=2_000_000), [HumanMessage(TASK)]
    server.answer = answer
    for n in range(25):
        messages += [
            AIMessage("Next."),
            HumanMessage([{"type": "text", "text": f"No. {n}"}, block]),
        ]
    thread = start(server.model(max_tokens=100), budget=Budget(window=2_000_000))
    thread.graph.invoke({"messages": messages}, thread.config)
    assert len(server.requests) == 2
    assert block["base64"] in json.dumps(server.bodies[-1]["messages"][-1])
    assert [step["step"] for step in thread.records[0]["steps"]] == ["media"]


@pytest.fixture
def ollama(serve):
    server = serve(OpenAIChat)
    server.pages["/api/show"] = {"model_info": {"llama.context_length": 8_192}}
    server.pages["/api/ps"] = {
        "models": [{"name": "hf.co/a/B-GGUF:Q4_K_M", "context_length": 4_096}]
    }
    return server


@entry_points
def test_ollamas_window_is_no_more_than_the_training_length(ollama, start):
    llm = ChatOllama(model="llama3", base_url=ollama.url, num_ctx=32_000)
    with pytest.raises(BudgetExceededError, match="window is 8,192"):
        start(llm).say(prose(9_000))


def test_ollamas_options_on_a_call_replace_the_models(ollama):
    name = "hf.co/a/B-GGUF:Q4_K_M"
    llm = BudgetedChatModel(ChatOllama(model=name, base_url=ollama.url, num_ctx=6_000))
    assert llm.measure("hi", options={"num_ctx": 2_048}).window == 2_048
    assert llm.measure("hi", options={"temperature": 0}).window == 4_096
    assert llm.measure("hi").window == 6_000


def test_ollama_is_recognized_behind_its_openai_api_in_any_namespace(ollama):
    ollama.pages["/v1/models"] = {"data": [{"id": "hf.co/a/B-GGUF:Q4_K_M", "owned_by": "a"}]}
    assert reading(ollama.model(model="hf.co/a/B-GGUF:Q4_K_M")).window == 4_096


LISTED = [{"id": "acme/Open-9B", "context_length": 40_960}]


@pytest.mark.parametrize(
    ("url", "page"),
    [("https://openrouter.ai/api/v1", {"data": LISTED}), ("https://api.together.xyz/v1", LISTED)],
)
def test_a_host_of_open_models_is_asked_for_one_that_the_catalogue_lacks(url, page):
    mock = httpx.MockTransport(lambda request: httpx.Response(200, json=page))
    with httpx.Client(transport=mock) as http:
        llm = ChatOpenAI(model="acme/Open-9B", base_url=url, api_key="unused", http_client=http)
        assert reading(llm).window == 40_960


class LiteLLM(ScriptedChatModel):
    """Names itself as `ChatLiteLLM` does, which has no profile."""

    api_base: str | None = None
    client: object = SimpleNamespace(model_cost={"together_ai/a/B": {"max_input_tokens": 40_960}})

    @property
    def _llm_type(self):
        return "litellm-chat"

    def _resolve_model_profile(self):
        return None


@pytest.mark.parametrize(
    ("name", "window"),
    [("groq/openai/gpt-oss-120b", 131_072), ("together_ai/a/B", 40_960)],
)
def test_litellms_models_are_found_in_the_catalogue_or_its_own_table(name, window):
    assert reading(LiteLLM(model_name=name)).window == window


def test_the_server_behind_litellm_is_asked_for_its_window(serve):
    server = serve(OpenAIChat, window=2_048, listed=True)
    llm = LiteLLM(model_name=f"openai/{server.name}", api_base=f"{server.url}/v1")
    assert reading(llm).window == 2_048


def test_geminis_reply_takes_nothing_from_its_input_limit():
    found = reading(client("gemini-3.5-flash", max_tokens=60_000))
    assert found.limit == found.window == 1_048_576
