"""The loopback servers refuse what real providers refuse; otherwise passing them proves nothing."""

import functools
import operator

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from tests.support.providers import Anthropic, Gemini, OpenAIChat, OpenAIResponses, Reply

TASK = HumanMessage("Where is order 7?")
CALL = AIMessage("", tool_calls=[{"id": "c1", "name": "lookup", "args": {}}])
RESULT = ToolMessage("shipped", tool_call_id="c1")
THOUGHTFUL_CALL = Reply(calls=[("lookup", {"order": 7})], thinking="I should look.")


def lookup(order: int) -> str:
    """Find an order."""
    return "shipped"


def result_of(reply):
    return ToolMessage("shipped", tool_call_id=reply.tool_calls[0]["id"])


def streamed(llm, messages):
    return functools.reduce(operator.add, llm.stream(messages))


@pytest.mark.parametrize("ask", [lambda llm, messages: llm.invoke(messages), streamed])
def test_a_tool_round_with_reasoning_goes_through_a_real_client(serve, kind, ask):
    server = serve(kind)
    server.script(THOUGHTFUL_CALL, "It has shipped.")
    llm = server.model().bind_tools([lookup])
    call = ask(llm, [TASK])
    reply = ask(llm, [TASK, call, result_of(call)])
    assert call.tool_calls[0]["args"] == {"order": 7}
    assert reply.text == "It has shipped."
    assert reply.usage_metadata["input_tokens"] == server.requests[1].tokens


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([TASK, RESULT], "no such call"),
        ([TASK, CALL, TASK], "no result"),
        ([TASK, CALL, RESULT, TASK], "alternate"),
        ([TASK, TASK], "alternate"),
        ([TASK, AIMessage("a"), AIMessage("b"), TASK], "alternate"),
        ([TASK, AIMessage("a"), SystemMessage("late"), TASK], "only come first"),
        ([AIMessage("a"), TASK], "open with a user"),
        ([TASK, AIMessage("a")], "end on an assistant"),
        ([HumanMessage(" ")], "empty"),
    ],
)
def test_a_misshapen_history_is_rejected(serve, messages, complaint):
    with pytest.raises(Exception, match=complaint):
        serve(OpenAIChat).model().invoke(messages)


def test_a_prompt_past_the_window_is_rejected(serve, kind):
    with pytest.raises(Exception, match=r"exceeds|too long|maximum context"):
        serve(kind, window=500).model().invoke("word " * 600)


def test_claude_rejects_thinking_once_its_prefix_is_edited(serve):
    server = serve(Anthropic)
    server.script(THOUGHTFUL_CALL)
    call = server.model().invoke([TASK])
    with pytest.raises(Exception, match="different conversation"):
        server.model().invoke([HumanMessage("Where is order 8?"), call, result_of(call)])


def test_claude_rejects_a_signed_compaction_block_that_is_not_first(serve):
    block = AIMessage([{"type": "compaction", "content": "So far...", "signature": "c2ln"}])
    llm = serve(Anthropic).model()
    llm.invoke([block, TASK])
    with pytest.raises(Exception, match="misplaced"):
        llm.invoke([TASK, block, TASK])


def test_openai_rejects_a_call_without_its_reasoning_item(serve):
    server = serve(OpenAIResponses)
    server.script(THOUGHTFUL_CALL)
    call = server.model().invoke([TASK])
    call.content = call.content[1:]
    with pytest.raises(Exception, match="lacks its reasoning"):
        server.model().invoke([TASK, call, result_of(call)])


def test_openai_counts_the_stored_responses_of_a_chain(serve):
    server = serve(OpenAIResponses)
    llm = server.model(use_previous_response_id=True)
    llm.invoke([TASK, llm.invoke([TASK]), HumanMessage("Well?")])
    assert len(server.bodies[1]["input"]) == 1
    assert TASK.text in server.requests[1].text


def test_gemini_rejects_a_rebuilt_call(serve):
    server = serve(Gemini)
    server.script(THOUGHTFUL_CALL)
    call = AIMessage("", tool_calls=server.model().invoke([TASK]).tool_calls)
    with pytest.raises(Exception, match="lacks its signature"):
        server.model().invoke([TASK, call, result_of(call)])
