"""A recalled passage comes with what it needs so as not to mislead. Summarizers are scripted."""

import json
import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage

from langchain_context_budget import ContextBudgetMiddleware
from langchain_context_budget.testing import ScriptedChatModel
from tests.recall.test_automatic import asks, filler, recalled
from tests.support.conversation import Thread, opening, part, prose, step, text


def no_rules(prompt):
    return "<notes>\n- They talked.\n</notes>\n<rules></rules>"


def says(words):
    return [AIMessage("Go on."), HumanMessage(words)]


@pytest.mark.parametrize(
    ("stamp", "date"),
    [
        ("[2026-03-14 09:30]", "2026-03-14"),
        ("(9:30 am on 14 March, 2026)", "14 March, 2026"),
        ("2026-03-14T09:30:00Z", "2026-03-14"),
        ("Today is Saturday, March 14th, 2026.", "March 14th, 2026"),
        ("【2026年3月14日】", "2026年3月14日"),
        ("[14. März 2026]", "14. März 2026"),
    ],
)
def test_a_passage_comes_with_the_date_on_which_it_was_said(entry, stamp, date):
    talk = Thread(entry, summarizer=no_rules)
    talk.send(
        *opening(), *says(f"{stamp} Hello."), *filler(5), *says("I adopted a ferret yesterday."),
        *filler(5, start=5), *says("[2026-09-01 10:00] Hello."), *filler(start=10),
    )  # fmt: skip
    found = recalled(asks(talk, "When did I adopt the ferret?"))
    assert "ferret yesterday" in found and "2026-09-01" not in found
    assert f"on or after {date}]" in found.partition("ferret")[0]


def test_a_date_in_a_sentence_dates_nothing():
    talk = Thread("wrapper", summarizer=no_rules)
    born = says("On 14 March 1990 I was born in Leeds.")
    talk.send(*opening(), *born, *filler(5), *says("I adopted a ferret."), *filler(start=5))
    found = recalled(asks(talk, "What about the ferret?"))
    assert "ferret" in found and "on or after" not in found


def test_an_excerpt_comes_after_its_date(entry):
    talk = Thread(entry, summarizer="extractive")
    talk.send(*opening(), *says("[2026-03-14 09:30] Hello."), *filler())
    talk.send(*says("I never eat ferret food, since yesterday."), *filler(start=50))
    sent = talk.send(*says("[2026-09-01 10:00] Hello."), *filler(start=100))
    before, _, _ = "".join(part(sent, "excerpts")).partition("never eat ferret")
    assert before.rpartition(", date] ")[2].startswith("2026-03-14")


@pytest.mark.parametrize(
    ("old", "new", "question"),
    [
        ("Always book me a window seat.", "Aisle is better.", "Which seat do I book?"),
        ("Deliver parcels to 12 Elm Street.", "I moved to 9 Oak Road.", "Where do parcels go?"),
    ],
)
def test_a_statement_is_not_recalled_without_its_withdrawal(entry, old, new, question):
    talk = Thread(entry, summarizer=no_rules)
    talk.send(*opening(), *says(old), *filler(10), *says(new), *filler(start=10))
    found = recalled(asks(talk, question))
    assert 0 < found.find(old) < found.find(new)


def test_an_argument_comes_with_its_call_and_how_that_ended(entry):
    talk = Thread(entry, summarizer=no_rules)
    letter = f"{prose(300)} The quokka sanctuary is closing. {prose(300, 1)}"
    mailed = step("Error: the mailbox is full.", name="send_mail", to=["ann"], body=letter)
    talk.send(*opening(), *mailed, *filler())
    found = recalled(asks(talk, "What did you say about the quokka sanctuary?"))
    found = re.sub(r", ref=[\w@]+", "", found)
    assert '[assistant] send_mail(to=["ann"], body=' in found
    assert "[assistant, within its call to send_mail, after a gap] …" in found
    assert '[tool send_mail(to=["ann"], body=…)] Error: the mailbox is full.' in found


def test_a_call_that_failed_comes_with_the_cause_and_the_gap_is_marked():
    talk = Thread("wrapper", summarizer=no_rules)
    traceback = "Traceback:\n" + "  File x.py\n" * 200 + "KeyError: 'pen'"
    call, result = step(traceback, name="run")
    call.content = "Let me feed the quokka."
    talk.send(*opening(), call, result, *filler())
    found = recalled(asks(talk, "Did you feed the quokka?"))
    assert "reported an error, after a gap] …File x.py" in found and "KeyError: 'pen'" in found


def test_a_part_of_a_result_says_how_the_call_ended():
    talk = Thread("wrapper", summarizer=no_rules)
    log = f"test_quokka PASSED\n{prose(600)}\n3 failed, 40 passed"
    talk.send(*opening(), *step(log, name="run", suite="all"), *filler())
    found = recalled(asks(talk, "What happened to test_quokka?"))
    assert "[tool run(suite=all), reported 3 failed, 40 passed] test_quokka PASSED" in found


def test_a_part_of_a_result_comes_with_the_start_of_its_record_and_its_tables_header():
    rows = "".join(f"| Region {n} | {n}.5 | {n}.7 |\n" for n in range(60))
    table = f"{prose(150)}\n| Place | 2024 | 2025 |\n{rows}| Tasmania | 8.1 | 9.2 |\n"
    pages = [{"title": "Costs", "text": prose(300)}, {"title": "Sales by place", "text": table}]
    talk = Thread("wrapper", window=4_000, summarizer=no_rules)
    talk.send(*opening(), *step(json.dumps(pages)), *filler(70))
    found = recalled(asks(talk, "How did Tasmania do?"))
    places = [found.find(s) for s in ("Sales by place", "| Place | 2024 | 2025 |", "| Tasmania")]
    assert 0 < places[0] < places[1] < places[2]


@pytest.mark.parametrize("summarizer", [no_rules, "extractive"])
def test_a_yes_comes_with_what_it_answers(summarizer):
    offer = AIMessage("Shall I take the later one?")
    talk = Thread("wrapper", summarizer=summarizer)
    talk.send(*opening(), *filler(9), offer, HumanMessage("Yes, always, for Tasmania."), *filler())
    sent = text(asks(talk, "What did I say about Tasmania?"))
    assert 0 < sent.find(offer.text) < sent.find("Yes, always")


def test_a_heading_shows_nothing_that_a_redactor_would_hide():
    @wrap_model_call
    def redact(request, handler):
        for message in request.messages:
            if message.type == "ai":
                message.tool_calls = [call | {"args": {}} for call in message.tool_calls]
        return handler(request)

    model = ScriptedChatModel(window=3_000)
    agent = create_agent(model, middleware=[ContextBudgetMiddleware(summarizer=no_rules), redact])
    found = step("The quokka is in pen four.", name="find", keeper="mary smith")
    agent.invoke({"messages": [*opening(), *found, *filler(), *says("Where is the quokka?")]})
    assert "mary smith" not in text(model.requests[-1])


def test_a_hidden_note_keeps_its_heading_and_the_note_that_it_leans_on():
    def summarize(prompt):
        if "SEARCH:" in prompt:
            return "SEARCH: ferret"
        pet = (
            "## 14 March\n- Ann went to Leeds.\n- She adopted a ferret.\n"
            if "<user>Ferret!" in prompt
            else ""
        )
        return f"<notes>\n{pet}\nLater:\n- {prose(150, len(prompt))}\n</notes>\n<rules></rules>"

    talk = Thread("wrapper", summarizer=summarize)
    talk.send(*opening(), *says("Ferret!"))
    for start in range(0, 400, 25):
        talk.send(*filler(25, start))
    found = recalled(asks(talk, "Who adopted a pet?"))
    assert "[note] 14 March: Ann went to Leeds.\n[note] 14 March: She adopted a ferret." in found


@pytest.mark.parametrize("indent", [None, 2])
def test_a_clip_falls_between_records_and_not_inside_one(indent):
    items = [{"id": n, "options": {"size": n}, "price": n} for n in range(1_000, 1_600)]
    talk = Thread("wrapper")
    sent = talk.send(*opening(), *step(json.dumps(items, indent=indent)))
    head, _, rest = sent[-1].text.partition("\n[")
    assert json.loads(head + rest.partition("]\n")[2])[-1] == items[-1]
