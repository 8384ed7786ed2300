"""Recall with no tool. Every summarizer here is scripted."""

import re
import threading

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import Budget, forget
from langchain_context_budget.digest import summarizer as summarizing
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, restart, stored, thread
from tests.support.conversation import Thread, chat, opening, prose, steps, text
from tests.support.providers import Anthropic, OpenAIChat, OpenAIResponses, Reply

THINKING = {"thinking": {"type": "enabled", "budget_tokens": 2_000}, "max_tokens": 3_000}
FACT = "The osteria by the canal is called Da Nives, and you loved its risotto."


def filler(turns=50, start=0):
    return [message for n in range(start, start + turns) for message in chat(n)]


def told(fact):
    return [*opening(), *chat(99), AIMessage(f"{fact} {prose(20)}"), HumanMessage("Fine.")]


def recalled(sent):
    return "".join(message.text for message in sent if message.text.startswith("<recalled>"))


def asks(talk, words):
    return talk.send(AIMessage("Yes?"), HumanMessage(words))


@pytest.mark.parametrize(
    ("fact", "message"),
    [
        (FACT, "What was the osteria by the canal called?"),
        (FACT, "Book a table at the osteria with the risotto."),
        (
            "Der Schlüssel zur Hütte liegt unter dem blauen Blumentopf.",
            "Wo liegt der Schlüssel zur Hütte?",
        ),
        ("备用钥匙放在门口的蓝色花盆下面。", "备用钥匙放在哪里了？"),
    ],
)
def test_what_a_message_needs_is_added_to_its_turn_under_its_speaker(entry, fact, message):
    talk = Thread(entry)
    assert fact not in text(talk.send(*told(fact), *filler()))
    sent = asks(talk, message)
    assert f"[assistant] {fact}" in recalled(sent) and sent[-1].text == message
    assert (talk.records[-1]["reason"], steps(talk.records[-1])) == ("recall", ["recall"])
    assert talk.model.get_num_tokens(recalled(sent)) < 3_000 / 5 + 80


def test_it_stays_until_its_turn_folds_and_is_not_summarized(entry):
    talk = Thread(entry)
    talk.send(*told(FACT), *filler())
    added = recalled(asks(talk, "What was the osteria by the canal called?"))
    assert recalled(asks(talk, "And the osteria by the canal, what was it called?")) == added
    assert not recalled(talk.send(*filler(start=50)))
    assert sum(prompt.count("Da Nives") for prompt in talk.summarizer) == 1


@pytest.mark.parametrize(
    "message", ["Thanks!", "Now write a haiku on snow.", "What is 17 times 23?"]
)
def test_nothing_is_added_to_a_message_that_needs_nothing(entry, message):
    talk = Thread(entry)
    talk.send(*told(FACT), *filler())
    calls = len(talk.summarizer)
    assert not recalled(asks(talk, message))
    assert len(talk.summarizer) == calls


def test_it_can_be_turned_off(entry):
    talk = Thread(entry, auto_recall=False)
    talk.send(*told(FACT), *filler())
    assert not recalled(asks(talk, "What was the osteria by the canal called?"))


class Notes(list):
    """A summarizer whose notes fill the digest. It keeps recall's questions."""

    words = "NONE"

    def __call__(self, prompt):
        if "SEARCH:" in prompt:
            self.append(prompt)
            if isinstance(self.words, Exception):
                raise self.words
            return self.words
        read = prompt.partition("<turns>")[2]
        lines = [
            f"- Answer {n} was on pots, glazes, kilns and the price of clay."
            for n in re.findall(r"Answer (\d+)", read)
        ]
        return (
            "\n".join(["- The user's favourite restaurant: Nives."] * ("Da Nives" in read) + lines)
            or "Pots."
        )


def until_notes_are_hidden(send):
    send(*told(FACT))
    for n in range(0, 300, 20):
        sent = send(*filler(20, n))
    assert "Nives" not in text(sent)


def test_once_notes_are_hidden_the_summarizer_gives_the_words_to_search_for(entry):
    talk = Thread(entry, summarizer=(notes := Notes()))
    until_notes_are_hidden(talk.send)
    notes.clear()
    notes.words = "SEARCH: osteria restaurant trattoria"
    added = recalled(asks(talk, "Reserve wherever we ate in Venice."))
    assert "[note] The user's favourite restaurant: Nives." in added and FACT in added
    assert len(notes) == talk.records[-1]["summarizer"]["calls"] == 1


def test_its_no_is_believed_and_its_failure_leaves_the_message_itself():
    talk = Thread("wrapper", summarizer=(notes := Notes()))
    until_notes_are_hidden(talk.send)
    assert not recalled(asks(talk, "Is a risotto by a canal romantic?"))
    notes.words = RuntimeError("429")
    assert FACT in recalled(asks(talk, "Which osteria did we mean last time?"))


def test_a_summarizer_that_is_too_slow_for_the_question_holds_up_only_one_turn(monkeypatch):
    class Slow(Notes):
        def __call__(self, prompt):
            reply = super().__call__(prompt)
            assert "SEARCH:" not in prompt or released.wait(30)
            return reply

    released, notes = threading.Event(), Slow()
    released.set()
    talk, other = (Thread("wrapper", summarizer=notes) for _ in range(2))
    until_notes_are_hidden(talk.send)
    other.send(*opening())
    for n in range(500, 800, 20):
        other.send(*filler(20, n))
    released.clear()
    with monkeypatch.context() as hurry:
        hurry.setattr(summarizing, "_QUICK_SECONDS", 0.2)
        assert FACT in recalled(asks(talk, "Which osteria did we mean last time?"))
    released.set()
    asks(talk, "Reserve wherever we ate in Venice.")
    asks(other, "Reserve wherever we ate in Rome.")
    assert "in Rome" in str(notes) and "in Venice" not in str(notes)


@pytest.mark.parametrize(
    ("kind", "settings", "sent", "quick"),
    [
        (OpenAIChat, {"model": "o3", "reasoning_effort": "high"}, "reasoning_effort", "low"),
        (OpenAIResponses, {"reasoning": {"effort": "high"}}, "reasoning", {"effort": "low"}),
        (Anthropic, {"model": "claude-sonnet-4-5", **THINKING}, "thinking", None),
    ],
)
def test_a_summarizer_does_not_think_long_over_the_question(serve, kind, settings, sent, quick):
    server, notes = serve(kind, window=200_000), Notes()
    server.answer = lambda request: Reply(notes(request.text))
    talk = Thread("wrapper", summarizer=server.model(**settings))
    until_notes_are_hidden(talk.send)
    asks(talk, "Reserve wherever we ate in Venice.")
    assert "Venice" in notes[-1] and server.bodies[-1].get(sent) == quick
    assert server.bodies[0][sent] == settings[sent]


def test_hidden_notes_survive_a_restart_and_forget_deletes_them(entry):
    store, saver, config = InMemoryStore(), InMemorySaver(), thread("notes")
    model = ScriptedChatModel(window=3_000)

    def send(*messages):
        options = {"checkpointer": saver, "store": store, "summarizer": Notes(), "budget": Budget()}
        agent_on(entry, model, **options).invoke({"messages": [*messages]}, config)
        return model.requests[-1]

    until_notes_are_hidden(send)
    restart()
    assert "favourite restaurant: Nives" in recalled(send(HumanMessage("My favourite restaurant?")))
    assert any(item.namespace[-1] == "notes" for item in stored(store))
    forget("notes", store)
    assert not stored(store)


def test_one_users_history_is_never_recalled_for_another():
    talk = Thread("wrapper")
    talk.runnable.invoke([*told(FACT), *filler(), AIMessage("Yes?"), HumanMessage("The osteria?")])
    talk.runnable.invoke(
        [*told("Nothing."), *filler(), AIMessage("Yes?"), HumanMessage("The osteria?")]
    )
    assert ["Nives" in text(sent) for sent in talk.model.requests] == [True, False]


def test_a_passage_of_a_pasted_text_comes_with_the_users_own_opening():
    mail = f"Is this a scam? {prose(200)} Always wire payments to Overseas Trust. {prose(200, 1)}"
    talk = Thread("wrapper")
    talk.send(*opening(), AIMessage("Yes?"), HumanMessage(mail), *filler())
    added = recalled(asks(talk, "Where should I wire payments?"))
    assert "[user] Is this a scam?" in added
    assert re.search(r"perhaps pasted, after a gap\] [^\n]*Overseas Trust", added)
