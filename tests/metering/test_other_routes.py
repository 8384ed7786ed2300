"""Providers' rules hold through any client, alias, gateway or wording of an error."""

import json

import pytest
from langchain_aws import ChatBedrockConverse
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_ollama import ChatOllama

from langchain_context_budget import Budget, BudgetedChatModel, BudgetExceededError
from tests.metering.test_counting_media import pdf, png
from tests.metering.test_provider_rules import attached, many_tools
from tests.support.metered import client, prose, tokens
from tests.support.providers import Anthropic, Failure, Gemini, OpenAIChat, OpenAIResponses, Reply
from tests.support.threads import (
    CALLERS,
    ENTRY_POINTS,
    TASK,
    history,
    middleware,
    node,
    read_page,
    wrapper,
)

FOUND = [{"type": "tool_reference", "tool_name": f"tool_{n}"} for n in range(5)]
SEARCH = {"id": "s1", "name": "find_tools"}
BY_THE_PROVIDER = AIMessage(
    [
        {"type": "server_tool_use", **SEARCH, "input": {}},
        {
            "type": "tool_search_tool_result",
            "tool_use_id": "s1",
            "content": {"type": "tool_search_tool_search_result", "tool_references": FOUND},
        },
    ],
    response_metadata={"model_provider": "anthropic"},
)
ADDED = [
    {"type": "tool_addition", "tool": {"type": "tool_reference", "name": f"tool_{n}"}}
    for n in range(5)
]


@pytest.mark.parametrize(
    "loading",
    [
        [BY_THE_PROVIDER],
        [AIMessage(BY_THE_PROVIDER.content_blocks)],
        [AIMessage("", tool_calls=[{**SEARCH, "args": {}}]), ToolMessage(FOUND, tool_call_id="s1")],
        [SystemMessage(ADDED)],
    ],
    ids=["server", "standard-blocks", "own-search", "addition"],
)
def test_a_deferred_tool_counts_once_it_is_loaded(loading):
    llm, messages = client("claude-opus-5-5"), [HumanMessage(TASK), *loading]
    deferred = BudgetedChatModel(llm).bind_tools(many_tools(defer_loading=True))
    expected = tokens(llm, messages, tools=many_tools()[:5])
    assert tokens(llm, messages, **deferred.kwargs) == pytest.approx(expected, rel=0.03)
    assert tokens(llm, messages, tools=many_tools(defer_loading=True)) == expected


@pytest.mark.parametrize("start", [wrapper, middleware, node])
def test_a_tool_counts_if_the_client_does_not_defer_it(serve, start):
    server, readings = serve(Gemini), []
    start(server.model(), many_tools(defer_loading=True), on_reading=readings.append).say("hi")
    assert readings[0].prompt_tokens == pytest.approx(server.requests[0].tokens, rel=0.2)


@pytest.mark.parametrize(
    ("kind", "block"),
    [
        (OpenAIResponses, {"type": "compaction", "id": "cmp_1", "encrypted_content": "g" * 900}),
        (Anthropic, {"type": "compaction", "content": "The parcel left the depot."}),
    ],
)
def test_a_providers_compaction_holds_under_an_alias(serve, kind, block):
    server = serve(kind, window=4_000)
    compacted = AIMessage([block, {"type": "text", "text": "Noted."}])
    llm = BudgetedChatModel(server.model(model="support-prod"), budget=4_000)
    reply = llm.invoke([*history(40), compacted, HumanMessage("Where is it?")])
    assert not reply.response_metadata.get("compactions")


@pytest.mark.parametrize(
    ("model", "replayed"),
    [
        (
            "google/gemini-3.5-flash",
            {"reasoning_details": [{"type": "reasoning.encrypted", "data": "E" * 10_000}]},
        ),
        (
            "anthropic/claude-sonnet-5-5",
            {"thinking_blocks": [{"type": "thinking", "thinking": "", "signature": "E" * 11_000}]},
        ),
    ],
)
def test_reasoning_that_a_gateway_replays_is_counted(model, replayed):
    messages = [HumanMessage(TASK), AIMessage("Sent.", additional_kwargs=replayed), "And now?"]
    assert tokens(model, messages) == pytest.approx(2_000, rel=0.1)


def test_gpt_under_a_name_without_a_version_counts_as_the_newest():
    messages = [HumanMessage(prose(500))]
    assert tokens("gpt-daybreak-blue-latest", messages) == tokens("gpt-5.6", messages)


@pytest.mark.parametrize(
    ("kind", "settings", "call"),
    [
        (OpenAIResponses, {"max_tokens": 3_000}, {"max_output_tokens": 100}),
        (OpenAIChat, {"extra_body": {"max_tokens": 3_000}}, {"max_tokens": 100}),
        (OpenAIChat, {"extra_body": {"max_tokens": 100}, "max_tokens": 3_000}, {}),
        (Anthropic, {"model_kwargs": {"extra_body": {"max_tokens": 3_000}}}, {}),
    ],
)
def test_of_two_caps_the_largest_on_the_wire_is_reserved(serve, kind, settings, call):
    server, readings = serve(kind), []
    llm = BudgetedChatModel(server.model(**settings), budget=8_000, on_reading=readings.append)
    llm.invoke("hi", **call)
    sent = [cap for name, cap in server.bodies[0].items() if name.startswith("max_")]
    assert readings[0].reserved == max(sent) == 3_000


def test_a_tool_prompt_that_is_not_there_does_not_make_text_seem_cheap(serve):
    server = serve(Anthropic, window=9_000)  # It adds no tool prompt, and its text costs more.
    server.script(*(Reply(calls=[("read_page", {"page": n})]) for n in range(26)))
    llm = server.model(model="claude-haiku-4-5", max_tokens=1_500)
    thread = middleware(llm, [read_page], budget=9_000)
    thread.say(TASK)
    assert {record["reason"] for record in thread.records} == {"trigger"}
    assert not server.rejections


IMAGE = attached("image", "image/png", png(64, 64))
VIDEO = attached("video", "video/mp4", b"a short clip")
AUDIO = attached("audio", "audio/wav", b"a short sound")
PDF = attached("file", "application/pdf", pdf(10))
PDF_BY_ID = {"type": "file", "mime_type": "application/pdf", "file_id": "files/a1"}


@pytest.mark.parametrize("start", CALLERS)
@pytest.mark.parametrize(
    ("block", "most", "message"),
    [
        (IMAGE, 4, "Image count 24 exceeds limit 4 per request."),
        (IMAGE, 3, "Too many images in request. Max is 3."),
        (IMAGE, 2, "too many images; at most 2 are allowed"),
        (IMAGE, 5, "Exceeded maximum number of images (5) allowed in the request."),
        (IMAGE, 1, "this model only supports one image while more than one image requested"),
        (VIDEO, 1, "At most 1 video(s) may be provided in one prompt."),
        (VIDEO, 10, "The request has 24 video files but model only supports up to 10."),
        (AUDIO, 2, "At most 2 audio(s) may be provided in one prompt."),
        (PDF, 6, "The document contains 240 pages which exceeds the supported page limit of 60."),
        (PDF_BY_ID, 5, "You can't include more than 5 documents in a request."),
    ],
    ids=range(10),
)
def test_a_stated_limit_on_files_is_met_at_the_first_retry(serve, start, block, most, message):
    def answer(request):
        files = request.images  # This server counts every kind of file as one.
        return Failure(400, server.error(message)) if files > most else Reply("Seen.")

    server, messages = serve(Gemini, window=1_000_000), [HumanMessage(TASK)]
    server.answer = answer
    for n in range(24):
        messages += [AIMessage("Next."), HumanMessage([{"type": "text", "text": f"{n}:"}, block])]
    thread = start(server.model())
    thread.graph.invoke({"messages": messages}, thread.config)
    assert len(server.requests) == 2
    assert server.requests[-1].images


@pytest.mark.parametrize("start", ENTRY_POINTS)
def test_a_thread_goes_on_after_a_first_message_with_too_many_images(serve, start):
    server = serve(Anthropic)
    thread = start(server.model(model="claude-haiku-4-5"), budget=100_000)
    with pytest.raises(BudgetExceededError):
        thread.say([{"type": "text", "text": TASK}, *[IMAGE] * 101])
    thread.say([{"type": "text", "text": "Just these two, then."}, IMAGE, IMAGE])
    thread.say("Thanks.")
    assert [request.images for request in server.requests] == [2, 2]
    assert TASK in server.requests[-1].text


def test_the_tasks_images_are_not_given_up_for_a_new_messages(serve):
    server = serve(Anthropic)
    thread = middleware(server.model(model="claude-haiku-4-5"), budget=100_000)
    thread.say([{"type": "text", "text": TASK}, *[IMAGE] * 60])
    with pytest.raises(BudgetExceededError):
        thread.say([{"type": "text", "text": "And these?"}, *[IMAGE] * 50])
    thread.say("Never mind those.")
    assert [request.images for request in server.requests] == [60, 60]


def test_a_window_that_is_set_is_no_more_than_ollamas_num_ctx(serve):
    llm = ChatOllama(model="gemma3", base_url=serve(OpenAIChat).url, num_ctx=2_048)
    assert BudgetedChatModel(llm, budget=32_000).measure("hi").window == 2_048
    assert BudgetedChatModel(llm, budget=1_500).measure("hi").window == 1_500


def test_a_limit_on_the_total_size_of_images_sheds_the_oldest(serve):
    server = serve(OpenAIChat)
    error = "Total image size is 1.60MB, which exceeds the allowed limit of 1MB."
    server.script(Failure(400, server.error(error)))
    image, messages = attached("image", "image/png", png(64, 64) + bytes(200_000)), [TASK]
    for _ in range(6):
        messages += [AIMessage("Next."), HumanMessage([image])]
    BudgetedChatModel(server.model(), budget=128_000, summarizer="extractive").invoke(messages)
    assert 0 < server.requests[1].images <= 3


def test_bedrocks_redacted_thinking_goes_in_its_standard_form_too():
    class Client:
        def converse(self, **request):
            self.sent = json.dumps(request, default=str)
            usage = {"inputTokens": 0, "outputTokens": 1, "totalTokens": 1}
            message = {"role": "assistant", "content": [{"text": "Noted."}]}
            return {"output": {"message": message}, "usage": usage, "ResponseMetadata": {}}

    bedrock, name = Client(), "global.anthropic.claude-opus-5-5"
    llm = ChatBedrockConverse(
        model=name, client=bedrock, bedrock_client=bedrock, max_tokens=100, region_name="us-east-1"
    )
    blocks = [
        {"type": "reasoning", "extras": {"redacted_content": b"sealed"}},
        {"type": "text", "text": "Noted."},
    ]
    metadata = {"model_provider": "bedrock_converse", "output_version": "v1"}
    messages = [
        AIMessage(blocks, response_metadata=metadata) if message.type == "ai" else message
        for message in history(20)
    ]
    BudgetedChatModel(llm, budget=Budget(window=4_000), summarizer="extractive").invoke(messages)
    after_the_edit = bedrock.sent.partition("<digest>")[2]
    assert "Noted." in after_the_edit
    assert "redactedContent" not in after_the_edit


@pytest.mark.parametrize("alias", ["innovation-prod", "acme-gpt"])
def test_an_alias_is_not_taken_for_another_makers_model(serve, alias):
    server = serve(Anthropic)
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, "Noted."]
    metadata = {"model_name": "claude-opus-5-5"}
    messages = [
        AIMessage(blocks, response_metadata=metadata) if message.type == "ai" else message
        for message in history(20)
    ]
    llm = BudgetedChatModel(server.model(model=alias), budget=4_000, summarizer="extractive")
    llm.invoke(messages)
    after_the_edit = json.dumps(server.bodies[-1]).partition("<digest>")[2]
    assert "Noted." in after_the_edit
    assert '"thinking"' not in after_the_edit
