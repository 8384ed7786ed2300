import pytest
from langchain_core.messages import AIMessage, SystemMessage

from langchain_context_budget.messages.blocks import can_lead, open_server_calls, server_results

SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
PROGRAM = {"type": "program", "id": "p", "call_id": "s1", "code": ""}
PAIRS = {
    "anthropic": (SEARCH, {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}),
    "bedrock": (SEARCH, {"type": "server_tool_result", "tool_use_id": "s1", "content": []}),
    "openai": (PROGRAM, {"type": "program_output", "id": "o", "call_id": "s1", "result": ""}),
}


def forms(provider, *blocks):
    """A message in its provider's form, and in LangChain's standard one."""
    message = AIMessage([*blocks], response_metadata={"model_provider": provider})
    return message, AIMessage(message.content_blocks)


@pytest.mark.parametrize("provider", PAIRS)
def test_a_server_call_is_paired_with_its_result_across_messages(provider):
    call, result = PAIRS[provider]
    assert all(open_server_calls(message) == {"s1"} for message in forms(provider, call))
    assert all(server_results(message) == {"s1"} for message in forms(provider, result))
    for message in forms(provider, call, result):
        assert not open_server_calls(message) and not server_results(message)


def test_a_call_made_from_a_servers_code_continues_that_code():
    caller = {"type": "code_execution_20250825", "tool_id": "s1"}
    block = {"type": "tool_use", "id": "t1", "name": "read", "input": {}, "caller": caller}
    for message in forms("anthropic", block):
        assert server_results(message) == {"s1"} and not open_server_calls(message)


def test_openais_tool_search_leaves_nothing_open():
    call = {"type": "tool_search_call", "id": "a", "call_id": None, "execution": "server"}
    for message in forms("openai", call, call | {"type": "tool_search_output", "id": "b"}):
        assert not open_server_calls(message) and not server_results(message)


def test_only_a_system_message_of_text_can_lead():
    assert can_lead(SystemMessage("Be brief."))
    assert can_lead(SystemMessage(["Be brief.", {"type": "text", "text": "Be kind."}]))
    assert not can_lead(SystemMessage([{"type": "tool_addition", "tool": {"name": "read"}}]))
