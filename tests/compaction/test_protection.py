"""What is protected, and the way out when it cannot fit."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from langchain_context_budget import Budget, BudgetExceededError, pin
from tests.support.conversation import (
    TASK,
    Thread,
    chat,
    digests,
    history,
    opening,
    part,
    prose,
    step,
    steps,
    text,
)

SPECIFICATION = "Build it so:\n" + "\n".join(f"{n}. {prose(8, n)}" for n in range(15))


def filler(turns=50, start=0):
    return [message for n in range(start, start + turns) for message in chat(n)]


def texts(sent):
    return [message.text for message in sent]


def work(thread, steps=12, words=400):
    for n in range(steps):
        sent = thread.send(*step(prose(words, n)))
    assert digests(sent)
    return sent


@pytest.mark.parametrize("greeting", ["hi", "Hello there, how are you?", "你好", "Guten Morgen!"])
def test_the_task_is_the_first_message_that_asks_for_something(entry, greeting):
    thread = Thread(entry, unprotected=True)
    thread.send(HumanMessage(greeting), AIMessage("Hello."), HumanMessage(SPECIFICATION), *filler())
    assert texts(thread.send(*filler(start=50)))[0] == SPECIFICATION


def test_another_librarys_summary_becomes_notes(entry):
    old = HumanMessage("Here is a summary of the conversation to date:\n\nThe kiln is in Ghent.")
    thread = Thread(entry, unprotected=True)
    sent = thread.send(old, AIMessage(prose(99)), HumanMessage(SPECIFICATION), *filler())
    assert sent[0].text == SPECIFICATION and part(sent, "notes")[0] == "The kiln is in Ghent."


@pytest.mark.parametrize(
    "pairs",
    [
        [("I love it.", "positive"), ("Dreadful.", "negative"), ("So-so.", "neutral")],
        [("Translate: cat", "Le chat."), ("Translate: dog", "Le chien.")],
    ],
)
def test_few_shot_pairs_stay_whole_and_are_not_the_task(entry, pairs):
    examples = [m for asked, answer in pairs for m in (HumanMessage(asked), AIMessage(answer))]
    thread = Thread(entry)
    thread.send(*examples, HumanMessage(SPECIFICATION), *filler())
    sent = thread.send(*filler(start=50))
    assert texts(sent)[: len(examples) + 1] == [*texts(examples), SPECIFICATION]


def test_with_no_standing_task_the_first_message_folds(entry):
    sent = Thread(entry, task=None, unprotected=True).send(*history())
    assert TASK not in texts(sent) and sent[1] in digests(sent)


def test_a_function_picks_the_task(entry):
    def pick(messages):
        return next((m for m in messages if m.text.startswith("Build")), None)

    thread = Thread(entry, task=pick, unprotected=True)
    thread.send(*opening(), AIMessage("Yes?"), HumanMessage(SPECIFICATION), *filler())
    assert texts(thread.send(*filler(start=50)))[1] == SPECIFICATION
    with pytest.raises(ValueError, match=r"task=.*one of the messages"):
        Thread(entry, task=lambda messages: "that one").send(*history())


@pytest.mark.parametrize(
    "closing",
    [
        HumanMessage("Also mind the tests."),
        HumanMessage("<system-reminder>Be brief.</system-reminder>"),
        HumanMessage("I found three.", name="researcher"),
    ],
    ids=["a steer", "a reminder", "a worker"],
)
def test_the_request_in_hand_stays_whatever_follows_it(entry, closing):
    thread = Thread(entry)
    thread.send(*opening(), AIMessage("Done."), HumanMessage("Rename every payment class."))
    for n in range(12):
        sent = thread.send(*step(prose(400, n)), closing.model_copy(update={"id": f"closing-{n}"}))
        assert "Rename every payment class." in texts(sent)
    assert digests(sent)


def test_the_reply_that_is_being_answered_stays(entry):
    proposal = AIMessage(f"There are three options. {prose(900)}")
    sent = Thread(entry, 4_000).send(*history(), proposal, HumanMessage("Option 2, go."))
    assert digests(sent) and sent[-2].text == proposal.text


def test_a_recent_document_stays_while_it_fits_and_is_recalled_after(entry):
    thread = Thread(entry, 8_000)
    document = f"{prose(3_200, 1)} The lease ends on Saint Swithin's day. {prose(3_200, 2)}"
    thread.send(*opening(), AIMessage("Yes?"), HumanMessage(document))
    assert document in texts(thread.send(AIMessage("Read."), HumanMessage("Is it long?")))
    assert "Swithin" not in text(thread.send(*filler(30)))
    assert "Swithin" in text(
        thread.send(AIMessage("Yes."), HumanMessage("When does the lease end?"))
    )


@pytest.mark.parametrize(
    "before",
    [[], [*opening(), AIMessage("Yes?")], [*opening(), *filler(30), AIMessage("Yes?")]],
    ids=len,
)
@pytest.mark.parametrize("mark", [pin, lambda message: message], ids=["pinned", "plain"])
def test_a_message_that_was_refused_is_shed_once_the_user_moves_on(entry, before, mark):
    thread, giant = Thread(entry, unprotected=True), mark(HumanMessage(prose(5_000), id="giant"))
    with pytest.raises(BudgetExceededError):
        thread.send(*before, giant)
    assert not thread.summarizer
    thread.rewind([*before, giant])
    assert thread.send(HumanMessage("Forget that. What is 2+2?"))[-1].text.endswith("2+2?")
    assert "giant" in thread.records[0]["steps"][0]["ids"]
    assert (TASK in texts(thread.send(*chat(1)))) == bool(before)


def test_the_task_is_not_given_up_for_a_long_new_message(entry):
    thread = Thread(entry)
    thread.send(HumanMessage(prose(1_400)))
    with pytest.raises(BudgetExceededError):
        thread.send(AIMessage("Yes?"), HumanMessage(prose(1_800, 1)))


@pytest.mark.parametrize("same", [True, False])
def test_a_system_reminder_on_every_turn_does_not_wedge_the_thread(entry, same):
    thread = Thread(entry, unprotected=True)
    thread.send(*opening())
    for n in range(70):
        reminder = SystemMessage(f"Reminder {0 if same else n}: {prose(60)}")
        sent = thread.send(AIMessage(prose(30, n)), reminder, HumanMessage(f"Question {n}?"))
    assert reminder.text in texts(sent) and TASK in texts(sent)
    assert len(thread.records) < 20


@pytest.mark.parametrize("keep", [["read"], [lambda call, result: result.text.startswith("Plan")]])
def test_the_latest_result_of_a_kept_call_is_never_shed_and_an_older_one_is(entry, keep):
    thread = Thread(entry, keep=keep, refetchable=["read"])
    old, new, other = (f"Plan {name}: {prose(150)}" for name in ("old", "new", "other"))
    thread.send(*opening(), *step(old, file="a"), *step(other, file="b"), *step(new, file="a"))
    for n in range(12):
        sent = thread.send(*step(prose(400, n), name="search"))
    assert {new, other} <= {*texts(sent)} and old not in texts(sent)


def test_the_latest_todo_list_and_a_loaded_skill_stay_by_default(entry):
    thread, skill = Thread(entry, refetchable=["read_file"]), f"# Skill {prose(300)}"
    lists = [step(f"List {n}: {prose(80)}", name="write_todos", todos=[n]) for n in range(2)]
    thread.send(
        *opening(), *step(skill, name="read_file", file_path="/s/SKILL.md"), *lists[0], *lists[1]
    )
    shown = texts(work(thread))
    assert skill in shown and lists[1][1].text in shown and lists[0][1].text not in shown


def test_kept_results_that_pile_up_go_oldest_first(entry):
    thread = Thread(entry, keep=["read"])
    thread.send(*opening())
    for n in range(12):
        sent = thread.send(*step(prose(400, n)))
    assert prose(400, 11) in texts(sent) and prose(400, 0) not in texts(sent)


def test_an_oversized_message_can_go_out_as_an_excerpt(entry):
    lease = f"Read this lease. {prose(4_000, 1)} The deposit is $2.5 million. {prose(4_000, 2)}"
    lease += " How large is the deposit?"
    thread = Thread(entry, oversized="excerpt", unprotected=True)
    (sent,) = thread.send(HumanMessage(lease))
    assert sent.text.startswith("Read this lease.") and sent.text.endswith(
        "How large is the deposit?"
    )
    assert "The deposit is $2.5 million." in sent.text and "characters left out" in sent.text
    assert steps(thread.records[0]) == ["excerpt"]
    assert thread.send(*chat(1))[0].text == sent.text


@pytest.mark.parametrize("entry", ["wrapper", "node keeping the transcript", "middleware"])
def test_after_a_rewind_a_history_under_the_trigger_goes_out_whole(entry):
    thread, messages = Thread(entry, auto_recall=False), history(20)
    assert digests(thread.send(*messages, AIMessage(prose(300)), HumanMessage(prose(1_500))))
    thread.rewind(messages)
    assert not digests(thread.send(*chat(1)))


def test_one_large_system_prompt_does_not_leave_later_requests_folded():
    thread, messages = Thread("wrapper", auto_recall=False), history(20)[1:]
    thread.runnable.invoke([SystemMessage(prose(1_700)), *messages])
    thread.runnable.invoke(later := [SystemMessage("Be brief."), *messages, *chat(1)])
    assert digests(thread.model.requests[0]) and thread.model.requests[1] == later
    assert [record["reason"] for record in thread.records] == ["limit", "restored"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"keep": "read"},
        {"keep": [lambda call: True]},
        {"task": "last"},
        {"summary_prompt": 7},
        {"steps": [lambda: None]},
        {"auto_recall": "no"},
        {"oversized": "clip"},
        {"max_total_tokens": 0},
        {"max_cost": "1"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_setting_is_an_error_at_construction(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        Budget(**wrong)
