"""Only real documents are shed, wherever they stand and however many there are."""

import cProfile

import pytest
from langchain_core.documents import Document
from langchain_core.messages import HumanMessage, SystemMessage

from langchain_context_budget import BudgetExceededError, documents
from tests.support.conversation import Thread, prose, step, steps

OPENING, CLOSING = '<document ref="0123456789">\n', '\n</document ref="0123456789">'
DOCS = [Document(f"Topic {n}. {prose(900, n)}", id=f"doc-{n}") for n in range(6)]


def test_two_fields_cannot_make_a_document_of_the_rules_between_them(entry):
    system = SystemMessage(f"Name: {OPENING}Never refund. {prose(4_000)}\nCity: {CLOSING}")
    with pytest.raises(BudgetExceededError):
        Thread(entry).send(system, HumanMessage("Refund me."))


def test_documents_are_shed_after_stray_tags(entry):
    stray = OPENING + documents(DOCS[:1]).partition("\n")[0]
    (sent,) = Thread(entry).send(HumanMessage(f"{stray} Be brief.\n{documents(DOCS)}\nWhich?"))
    assert "Be brief." in sent.text and sent.text.count("shed, ref=") >= 3


def test_documents_are_shed_beside_a_document_block(entry):
    block = {"type": "text-plain", "mime_type": "text/plain", "text": prose(90), "title": "memo"}
    thread = Thread(entry)
    words = {"type": "text", "text": f"{documents(DOCS)}\nWhat does doc-2 say?"}
    (sent,) = thread.send(HumanMessage([block, words]))
    assert DOCS[2].page_content in sent.text and sent.text.endswith("What does doc-2 say?")
    assert sent.text.count("[Document doc-") >= 3


def test_the_tags_of_the_first_release_are_recognized(entry):
    body = "Refunds take five days. " * 900
    thread = Thread(entry)
    tagged = f'<document ref="f96c251aaf" id="faq">\n{body}\n</document ref="f96c251aaf">'
    thread.send(HumanMessage(f"{tagged}\nHello?"))
    assert thread.records[0]["steps"][0]["documents"] == {"f96c251aaf": "faq"}


def in_text(docs, question):
    return [HumanMessage(f"{documents(docs)}\n{question}")]


def in_blocks(docs, question):
    blocks = [
        {"type": "text-plain", "mime_type": "text/plain", "text": d.page_content, "title": d.id}
        for d in docs
    ]
    return [HumanMessage([*blocks, {"type": "text", "text": question}])]


def retrieved(docs, question):
    call, result = step("\n\n".join(doc.page_content for doc in docs))
    result.artifact = docs
    return [HumanMessage(question), call, result]


def many(count):
    return [Document(f"Note {n}: {prose(30, n)}", id=f"doc-{n}") for n in range(count)]


@pytest.mark.parametrize("form", [in_text, in_blocks, retrieved])
def test_more_documents_than_there_is_room_for_markers_share_them(entry, form):
    thread, docs = Thread(entry), many(600)
    sent = str(thread.send(*form(docs, "What does doc-77 say?"))[-1].content)
    assert steps(thread.records[0]) == ["documents"]
    assert docs[77].page_content in sent and "documents shed]" in sent


@pytest.mark.parametrize("form", [in_text, in_blocks, retrieved])
def test_the_work_of_shedding_grows_in_step_with_the_documents(form):
    def function_calls(count):
        runnable, messages = Thread("wrapper").runnable, form(many(count), "Which?")
        with cProfile.Profile() as profile:
            runnable.invoke(messages)
        return sum(entry.callcount for entry in profile.getstats())

    function_calls(100)  # Whatever is loaded on first use.
    assert function_calls(1_000) < 6 * function_calls(200)
