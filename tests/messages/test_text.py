from langchain_core.messages import AIMessage, ToolMessage

from langchain_context_budget.messages.text import text_of


def test_the_text_of_a_legacy_call_has_its_arguments():
    call = {"name": "write", "arguments": '{"path": "a"}'}
    message = AIMessage("", additional_kwargs={"function_call": call})
    assert text_of(message) == 'write({"path": "a"})'


def test_a_screenshot_given_as_a_string_is_not_text():
    kind = {"type": "computer_call_output"}
    result = ToolMessage("data:image/png;base64,AAAA", tool_call_id="1", additional_kwargs=kind)
    assert text_of(result) == "[image]"


def test_a_custom_tools_output_is_read_without_its_wrapping():
    block = {"type": "custom_tool_call_output", "output": "one\ntwo"}
    for content in ([block], [{"type": "non_standard", "value": block}]):
        assert text_of(ToolMessage(content, tool_call_id="1")) == "one\ntwo"


def test_an_empty_text_block_says_nothing():
    assert text_of(AIMessage([{"type": "text", "text": ""}])) == ""
