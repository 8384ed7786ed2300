"""A shedding step of the user's own."""

import pytest
from langchain_core.messages import HumanMessage

from tests.support.conversation import Thread, chat, digests, history, opening, prose, step, steps


def shorten_results(messages, protected):
    for message in messages[:-1]:
        if message.type == "tool" and message.id not in protected:
            message.content = "[Removed.]"
    return messages


def drop_old_answers(messages, protected):
    return [m for m in messages[:-6] if m.type != "ai" or m.id in protected] + messages[-6:]


@pytest.mark.parametrize("sync", [True, False])
def test_its_edits_are_recorded_and_hold_on_later_calls(entry, sync):
    thread, results = Thread(entry, steps=[shorten_results, "turns"], sync=sync), []
    for n in range(7):
        results += step(prose(400, n))
    sent = thread.send(*opening(), *results)
    assert [m.text for m in sent if m.type == "tool"][:-1] == ["[Removed.]"] * 6
    assert steps(thread.records[0]) == ["shorten_results"] and not digests(sent)
    assert thread.records[0]["steps"][0]["ids"] == [m.id for m in results[1:-1:2]]
    thread.send(*chat(1))


def test_it_may_leave_whole_turns_out_and_the_history_stays_valid(entry):
    thread = Thread(entry, steps=[drop_old_answers, "turns"])
    sent = thread.send(*history(35))
    assert "Answer 9:" not in str(sent) and steps(thread.records[0])[0] == "drop_old_answers"
    for n in range(40, 120, 10):
        thread.send(*(message for k in range(n, n + 10) for message in chat(k)))


def edits_the_task(messages, protected):
    messages[0].content = "Do something else."
    return messages


def edits_a_call(messages, protected):
    messages[1].tool_calls[0]["args"]["file"] = "other"
    return messages


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (edits_the_task, "protected"),
        (edits_a_call, "only its content"),
        (lambda messages, protected: messages[1:], "protected"),
        (lambda messages, protected: [messages[0], *messages[2:]], "part of a turn"),
        (lambda messages, protected: [*messages, HumanMessage("More.")], "added"),
        (lambda messages, protected: "fewer", "returned str"),
    ],
)
def test_one_that_breaks_a_guarantee_is_named_and_nothing_is_sent(entry, broken, cause):
    thread, messages = (
        Thread(entry, steps=[broken, "turns"]),
        [*opening(), *step("Fine."), *history()[2:]],
    )
    with pytest.raises(ValueError, match=f"The step '{broken.__name__}' .*{cause}"):
        thread.send(*messages)
    assert not thread.model.requests and not thread.records
    assert "other" not in str(messages) and "something else" not in str(messages)
