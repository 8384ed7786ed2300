"""What the work depends on survives a nudge to go on, and a history in Anthropic's format."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langchain_context_budget import Budget, view
from tests.compaction.test_protection import filler, texts
from tests.support.conversation import (
    Prompts,
    Thread,
    budgeted,
    digests,
    opening,
    prose,
    step,
    text,
)

REQUEST = "Rename every payment class, and keep the old names as aliases."


def work(start=0):
    return [message for n in range(start, start + 10) for message in step(prose(400, n))]


def asked(request=REQUEST):
    return [*opening(), AIMessage(prose(100)), HumanMessage(request)]


@pytest.mark.parametrize("nudge", ["continue", "Yes, go on please.", "Mach weiter!", "请继续"])
def test_a_nudge_leaves_the_request_in_hand(entry, nudge):
    thread = Thread(entry)
    thread.send(*asked())
    for start in (0, 20):
        sent = thread.send(AIMessage("Half is done."), HumanMessage(nudge), *work(start))
        assert digests(sent) and REQUEST in texts(sent)
    sent = thread.send(AIMessage("Done."), HumanMessage("Continue with the docs."), *work(40))
    assert REQUEST not in texts(sent)


def test_a_nudge_does_not_hold_a_pasted_document():
    llm, model, _ = budgeted(window=4_000)
    llm.invoke([*asked(prose(1_500)), AIMessage("Read."), HumanMessage("ok"), *work()])
    assert prose(1_500) not in texts(model.requests[-1])


def test_the_summarizer_is_given_the_request_and_not_the_nudge():
    prompts = Prompts()
    thread = Thread("wrapper", summarizer=prompts)
    thread.send(*asked(), AIMessage("Half is done."), HumanMessage("go on"), *work())
    thread.send(*work(20))
    assert f"<request>{REQUEST}</request>" in prompts[-1]


def test_examples_whose_answers_share_a_form_are_not_the_task():
    pairs = {"Loved it": "Mood: glad", "What a mess": "Mood: cross", "So-so": "Mood: flat"}
    shots = [m for said, mood in pairs.items() for m in (HumanMessage(said), AIMessage(mood))]
    llm, model, _ = budgeted()
    llm.invoke([*shots, HumanMessage(REQUEST), *filler()])
    assert texts(model.requests[-1])[:7] == [*texts(shots), REQUEST]


def in_blocks(id, **results):
    """A call to each of these tools, and their results, as Anthropic's API has them."""
    uses = [{"type": "tool_use", "id": id + n, "name": n, "input": {"on": id}} for n in results]
    answers = [
        {"type": "tool_result", "tool_use_id": id + name, "content": content}
        for name, content in results.items()
    ]
    return [AIMessage(uses), HumanMessage(answers)]


@pytest.mark.parametrize("wrap", [str, lambda words: [{"type": "text", "text": words}]])
def test_only_the_refetchable_result_in_a_message_of_several_is_stubbed(wrap):
    llm, model, _ = budgeted(budget=Budget(refetchable=["test"], steps=["tool_results"]))
    output = wrap(f"{prose(700)}\n3 failed, exit code 1")
    turns = [m for n in "abcde" for m in in_blocks(n, pay=prose(100), test=output)]
    llm.invoke([*opening(), *turns])
    paid, tested = model.requests[-1][3].content
    assert paid == turns[1].content[0] and tested["tool_use_id"] == "atest"
    assert "test(on=a) shed" in str(tested) and "3 failed, exit code 1" in str(tested)
    assert model.requests[-1][-1].content == turns[-1].content


def test_the_digest_has_the_calls_and_answers_that_were_blocks(entry):
    turn = in_blocks("orders_2", ask_user="No, keep it.", test="2 passed")
    thread = Thread(entry, summarizer="extractive", unprotected=True)
    digest = text(digests(thread.send(*opening(), *turn, *work())))
    assert 'ask_user(on=orders_2) -> a person answered "No, keep it."' in digest
    assert "test(on=orders_2) -> reported 2 passed" in digest


def test_recall_names_the_call_of_a_result_that_was_a_block():
    llm, model, _ = budgeted()
    turn = in_blocks("pier", lookup="The boathouse deposit is 4,210 euros.")
    llm.invoke([*opening(), *turn, *filler(), AIMessage("So."), HumanMessage("Boathouse deposit?")])
    assert "[tool lookup(on=pier)] The boathouse deposit" in text(model.requests[-1])


@pytest.mark.parametrize("state", [{"chat": [HumanMessage("Hi")]}, [HumanMessage("Hi")]])
def test_view_refuses_a_state_without_its_key(state):
    with pytest.raises(ValueError, match="messages_key='messages'"):
        view(state)


@pytest.mark.parametrize("state", [{}, {"compactions": []}, {"messages": [], "user": "ada"}])
def test_the_view_of_an_empty_thread_is_empty(state):
    assert view(state) == []
