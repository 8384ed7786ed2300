"""Histories that a bare model takes, and that are hard to recognize or to keep."""

import numpy as np
import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_context_budget import Budget, BudgetedChatModel
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.metered import measure, prose
from tests.support.threads import ENTRY_POINTS

CALL = AIMessage("", tool_calls=[{"id": "c1", "name": "read", "args": {}}])


def nested(depth, leaf):
    for _ in range(depth):
        leaf = {"child": leaf}
    return leaf


def with_result(data):
    return [HumanMessage("Read it."), CALL, ToolMessage([data], tool_call_id="c1")]


@pytest.mark.parametrize("start", ENTRY_POINTS)
def test_a_deeply_nested_result_does_not_end_its_thread(start):
    thread = start(ScriptedChatModel())
    thread.graph.invoke({"messages": with_result(nested(120, "leaf"))}, thread.config)
    assert thread.say("What is 2+2?").text == "OK."


def test_what_lies_deep_is_counted_and_an_edit_of_it_is_noticed():
    leaf = {"text": prose(500)}
    messages = with_result(nested(600, leaf))
    before = measure("gpt-4o", messages).prompt_tokens
    leaf["text"] = prose(1_500)
    assert measure("gpt-4o", messages).prompt_tokens == pytest.approx(before + 1_000, abs=10)


def test_a_message_that_holds_itself_is_refused():
    messages = with_result({"children": []})
    block = messages[-1].content[0]
    block["children"] += [block, block]
    with pytest.raises(ValueError, match="holds itself"):
        measure("gpt-4o", messages)


@pytest.mark.parametrize("start", ENTRY_POINTS)
@pytest.mark.parametrize("field", ["response_metadata", "additional_kwargs"])
def test_an_array_on_a_reply_is_no_obstacle(start, field):
    model = ScriptedChatModel(replies=lambda _: AIMessage("OK.", **{field: {"scores": np.ones(3)}}))
    thread = start(model)
    assert [thread.say(f"Turn {n}.").text for n in range(4)] == ["OK."] * 4


def test_many_live_conversations_are_each_counted_once():
    counted = []
    budget = Budget(window=128_000, tokenizer=lambda text: counted.append(1) or len(text) // 4)
    llm = BudgetedChatModel(ScriptedChatModel(), budget=budget)
    filler, roles = "word " * 400, (HumanMessage, AIMessage)
    live = [[roles[at % 2](f"{n} {at} {filler}") for at in range(171)] for n in range(150)]
    for messages in live:
        llm.measure(messages)
    counted.clear()
    for messages in live:
        llm.measure([*messages, AIMessage("Noted."), HumanMessage("Go on.")])
    assert len(counted) <= 2
