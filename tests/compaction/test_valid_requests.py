"""An edited message is still one that its provider takes."""

import base64
import io
import json
import random

import pytest
from langchain_core.messages import (
    AIMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from PIL import Image

from langchain_context_budget import Budget, BudgetedChatModel
from langchain_context_budget.testing import ScriptedChatModel
from tests.compaction.test_reasoning import thoughtful
from tests.support.conversation import Thread, chat, opening, step, steps
from tests.support.providers import Anthropic, OpenAIChat, OpenAIResponses
from tests.support.threads import ENTRY_POINTS, TASK, prose, read_page

WINDOW = 5_000
entry_points = pytest.mark.parametrize("start", ENTRY_POINTS)


def sent(server, start, *messages, model=None, **settings):
    """Send a history, and give the body that arrived and the steps that were recorded."""
    budget = Budget(window=server.window, **settings)
    thread = start(server.model(**model or {}), budget=budget)
    thread.graph.invoke({"messages": [HumanMessage(TASK), *messages]}, thread.config)
    assert not server.rejections
    done = [one for record in thread.records for one in record["steps"]]
    assert all(one["freed"] > 0 for one in done if one["step"] != "reasoning")
    return server.bodies[-1], [one["step"] for one in done]


def custom_turn(n, code, output):
    block = {"type": "custom_tool_call", "call_id": f"c{n}", "name": "run", "input": code}
    call = {"name": "run", "args": {"__arg1": code}, "id": f"c{n}"}
    result = [{"type": "custom_tool_call_output", "output": output}]
    return [AIMessage([block], tool_calls=[call]), ToolMessage(result, tool_call_id=f"c{n}")]


@entry_points
def test_the_stub_of_a_custom_tool_is_a_custom_tools_output(serve, start):
    turns = [m for n in range(8) for m in custom_turn(n, f"print({n})", prose(700, n))]
    body, done = sent(
        serve(OpenAIResponses, WINDOW), start, *turns, refetchable=["run"], steps=["tool_results"]
    )
    assert done == ["tool_results"] and body["input"][2]["output"].startswith("[Result of")


@entry_points
@pytest.mark.parametrize("giant", ["input", "output"])
def test_a_custom_tools_input_and_output_are_clipped_as_strings(serve, start, giant):
    texts = (prose(9_000), "Done.") if giant == "input" else ("go()", prose(9_000))
    body, done = sent(serve(OpenAIResponses, WINDOW), start, *custom_turn(0, *texts))
    item = next(item for item in body["input"] if giant in item)
    assert done == ["clip"] and "characters clipped" in item[giant]


def screenshot(side):
    image = Image.frombytes("L", (side, side), random.Random(0).randbytes(side * side))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def computer_turn(n, content):
    call = {"type": "computer_call", "call_id": f"c{n}", "action": {"type": "screenshot"}}
    kind = {"type": "computer_call_output"}
    return [AIMessage([call]), ToolMessage(content, tool_call_id=f"c{n}", additional_kwargs=kind)]


@entry_points
@pytest.mark.parametrize("form", ["block", "string"])
def test_a_shed_screenshot_is_still_an_image(serve, start, form):
    url = screenshot(1_400)
    image = url if form == "string" else [{"type": "input_image", "image_url": url}]
    body, done = sent(serve(OpenAIResponses, 1_500), start, *computer_turn(0, image))
    assert done == ["clip"] and len(body["input"][-1]["output"]["image_url"]) < 1_000


@entry_points
def test_a_limit_on_images_sheds_images_by_name_and_leaves_other_files(serve, start):
    pdf = {"type": "file", "base64": "JVBERg==", "mime_type": "application/pdf"}
    shots = [{"type": "image", "url": f"https://example.com/{n}.png"} for n in range(101)]
    said = [[pdf, "Read."], shots[:60], shots[60:], "Which is best?"]
    messages = [m for content in said for m in (AIMessage("Yes?"), HumanMessage(content))]
    model = {"model": "claude-haiku-4-5"}
    body, done = sent(serve(Anthropic, 200_000), start, *messages, model=model)
    assert done == ["media"] and body["messages"][2]["content"][0]["type"] == "document"
    assert body["messages"][4]["content"][0]["text"] == "[Media shed: image 0.png]"
    assert body["messages"][6]["content"][-1]["type"] == "image"


@entry_points
def test_a_legacy_calls_arguments_are_clipped_and_still_json(serve, start):
    call = {"name": "write", "arguments": json.dumps({"path": "a.txt", "body": prose(9_000)})}
    turn = (
        AIMessage("", additional_kwargs={"function_call": call}),
        FunctionMessage("Ok.", name="write"),
    )
    body, done = sent(serve(OpenAIChat, WINDOW), start, *turn)
    args = json.loads(body["messages"][1]["function_call"]["arguments"])
    assert done == ["clip"] and args["path"] == "a.txt" and "characters clipped" in args["body"]


@entry_points
def test_a_malformed_call_is_clipped_where_its_content_repeats_it(serve, start):
    broken = '{"body": "' + prose(9_000)
    block = {"type": "function_call", "call_id": "c", "name": "write", "arguments": broken}
    call = AIMessage([block], invalid_tool_calls=[{"id": "c", "name": "write", "args": broken}])
    result = ToolMessage("Not JSON.", tool_call_id="c")
    body, _ = sent(serve(OpenAIResponses, WINDOW), start, call, result)
    assert "characters clipped" in body["input"][1]["arguments"]


@pytest.mark.parametrize(
    ("kind", "block"),
    [
        (Anthropic, {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}),
        (OpenAIResponses, {"type": "clock_call_output", "call_id": "s1", "output": "Noon."}),
    ],
)
def test_the_servers_refuse_a_server_tools_result_without_its_call(serve, kind, block):
    reply = AIMessage([block, {"type": "text", "text": "Found."}])
    with pytest.raises(Exception, match=r"no such call|No call"):
        serve(kind).model().invoke([HumanMessage(TASK), reply, HumanMessage("And?")])


def search_results(count, words):
    return [
        {
            "type": "search_result",
            "source": f"kb/{n}",
            "title": f"Page {n}",
            "content": [{"type": "text", "text": f"Fact {n}. {prose(words, n)}"}],
        }
        for n in range(count)
    ]


@entry_points
@pytest.mark.parametrize(("count", "words"), [(8, 700), (200, 40), (1, 9_000)])
def test_no_text_is_mixed_among_a_tools_search_results(serve, start, count, words):
    body, done = sent(serve(Anthropic, WINDOW), start, *step(search_results(count, words)))
    blocks = body["messages"][-1]["content"][0]["content"]
    assert done and {block["type"] for block in blocks} == {"search_result"}


def cited_answer(index, form):
    citation = {
        "type": "char_location",
        "cited_text": f"Fact {index}.",
        "document_index": index,
        "document_title": None,
        "start_char_index": 0,
        "end_char_index": 7,
    }
    block = {"type": "text", "text": "It is so.", "citations": [citation]}
    answer = AIMessage([block], response_metadata={"model_provider": "anthropic"})
    if form == "v1":
        answer.content = answer.content_blocks
        answer.response_metadata["output_version"] = "v1"
    return answer


def document(n, words):
    text = f"Fact {n}. {prose(words, n)}"
    return {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": text},
    }


@entry_points
@pytest.mark.parametrize("form", ["v0", "v1"])
@pytest.mark.parametrize("by", ["documents", "turns"])
def test_no_citation_points_at_a_document_that_has_gone_or_moved(serve, start, by, form):
    shown = HumanMessage([*(document(n, 700) for n in range(6)), {"type": "text", "text": "Read."}])
    since = [AIMessage("Read."), HumanMessage("Well?"), cited_answer(5, form), HumanMessage("Why?")]
    body, done = sent(serve(Anthropic, WINDOW), start, AIMessage("Yes."), shown, *since, steps=[by])
    assert by in done and body["messages"][-2]["content"] == [{"type": "text", "text": "It is so."}]


@entry_points
def test_citations_stay_while_their_documents_do(serve, start):
    shown = HumanMessage([document(0, 20), {"type": "text", "text": "Read."}])
    older = [AIMessage(prose(5_000)), HumanMessage("Go on."), AIMessage("Yes.")]
    messages = *older, shown, cited_answer(0, "v0"), HumanMessage("Why?")
    body, done = sent(serve(Anthropic, WINDOW), start, *messages)
    assert "turns" in done and body["messages"][-2]["content"][0]["citations"]


@entry_points
@pytest.mark.parametrize("name", ["claude-sonnet-4-5", "deepseek-v4-pro", "an-alias"])
@pytest.mark.parametrize("refetchable", [(), ("read_page",)], ids=["folded", "stubbed"])
def test_thinking_stays_for_a_model_that_needs_it_back(serve, start, name, refetchable):
    server = thoughtful(serve(Anthropic, WINDOW))
    llm = server.model(model=name, thinking={"type": "enabled", "budget_tokens": 128})
    thread = start(llm, [read_page], budget=Budget(window=WINDOW, refetchable=refetchable))
    thread.say(TASK)
    thread.say("Read on.")
    assert thread.records and not server.rejections
    assert all("reasoning" not in steps(record) for record in thread.records)


@entry_points
def test_thinking_ahead_of_the_first_edit_stays(serve, start):
    server = thoughtful(serve(Anthropic, WINDOW))

    def read_page(page: int) -> str:
        """Read one page of the shipping log."""
        return prose(9_000 if page == 6 else 5)

    budget = Budget(window=WINDOW, steps=["clip"])
    start(server.model(), [read_page], budget=budget).say(TASK)
    last = json.dumps(server.bodies[-1])
    assert "characters clipped" in last and last.count('"signature"') == 7
    assert not server.rejections


@pytest.mark.parametrize(
    ("model", "stays"),
    [
        ("anthropic/claude-fable-5.1", False),
        ("anthropic/claude-sonnet-5.5", False),
        ("us.anthropic.claude-opus-5-5-v1:0", False),
        ("anthropic/claude-opus-5", True),
        ("claude-sonnet-4-20250514", True),
        ("claude-3-7-sonnet-20250219", True),
        ("google/gemini-3-pro", True),
    ],
)
def test_signatures_that_a_gateway_replays_go_only_where_they_are_bound(entry, model, stays):
    call, result = step("Done.")
    call.additional_kwargs["reasoning_details"] = [{"type": "reasoning.text", "signature": "c2ln"}]
    call.response_metadata = {"model_provider": "openrouter", "model_name": model}
    older = [message for n in range(50) for message in chat(n)]
    request = Thread(entry).send(*opening(), *older, call, result)
    assert ("reasoning_details" in request[-2].additional_kwargs) == stays


@pytest.mark.parametrize("keep_turns", [1, 2, 3])
@entry_points
def test_a_server_tools_call_and_its_later_result_move_together(serve, start, keep_turns):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "x"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    asking, result = step("Read.")
    messages = [
        *(message for n in range(70) for message in chat(n)),
        asking.model_copy(update={"content": [search]}),
        result,
        AIMessage([found, {"type": "text", "text": "Found."}]),
        HumanMessage("And?"),
    ]
    body, done = sent(serve(Anthropic, WINDOW), start, *messages, keep_turns=keep_turns)
    assert "turns" in done
    assert ("server_tool_use" in str(body)) == ("web_search_tool_result" in str(body))


def test_a_system_message_that_adds_a_tool_is_not_moved_to_the_front():
    added = SystemMessage([{"type": "tool_addition", "tool": {"name": "read"}}])
    turns = [message for n in range(60) for message in chat(n)]
    model = ScriptedChatModel(window=3_000)
    BudgetedChatModel(model, summarizer="extractive").invoke(
        [*opening(), *turns[:6], added, *turns[6:]]
    )
    (request,) = model.requests
    at = [message.content for message in request].index(added.content)
    assert len(request) < 30 and request[at - 1].type == "human"
