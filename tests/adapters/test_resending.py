"""Which compaction holds when a history is sent again, extended, edited or forked."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from langchain_context_budget import Budget, BudgetedChatModel, ContextBudgetMiddleware, documents
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.conversation import (
    Prompts,
    Thread,
    budgeted,
    chat,
    digests,
    history,
    opening,
    prose,
    step,
    text,
)

KEEPING = ["wrapper", "node keeping the transcript", "middleware"]


def test_a_resent_history_is_not_summarized_again_even_under_a_new_system_prompt():
    llm, model, prompts = budgeted()
    llm.invoke(history())
    paid = len(prompts)
    llm.invoke([message.model_dump() for message in history()])
    llm.invoke([SystemMessage("It is now 10:31."), *history(41)[1:]])
    first, second, third = (text(request[1:]) for request in model.requests)
    assert len(prompts) == paid
    assert first == second and third.startswith(first)


def test_a_chain_that_wraps_each_question_in_documents_keeps_its_prefix():
    records = []
    llm, model, _ = budgeted(6_000, on_compaction=records.append)
    prompt = ChatPromptTemplate([("placeholder", "{history}"), ("user", "{context}\n{question}")])
    chain, past = prompt | llm | StrOutputParser(), []
    for n in range(80):
        context = documents([prose(100, n)])
        chain.invoke({"history": past, "context": context, "question": f"Question {n}?"})
        past += [HumanMessage(f"Question {n}?"), AIMessage(prose(100, n))]
    assert 1 <= len(records) == len({d.text for sent in model.requests for d in digests(sent)}) <= 3


CLOSINGS = {
    "context": lambda n, question: [HumanMessage(documents([prose(300, n)])), question],
    "acknowledged": lambda n, question: [HumanMessage(prose(300, n)), AIMessage("Read."), question],
    "reminder": lambda n, question: [question, SystemMessage(f"It is minute {n}.")],
    "prefill": lambda n, question: [question, AIMessage("{")],
}


@pytest.mark.parametrize("closing", CLOSINGS.values(), ids=CLOSINGS)
@pytest.mark.parametrize("entry", ["wrapper", "middleware"])
def test_messages_that_a_template_adds_for_one_call_cost_no_new_summary(entry, closing):
    model, prompts = ScriptedChatModel(window=6_000), Prompts()
    llm = BudgetedChatModel(model, summarizer=prompts)
    agent = create_agent(model, middleware=[ContextBudgetMiddleware(summarizer=prompts)])
    past, records = history(3)[:-1], []
    for n in range(80):
        question = HumanMessage(f"Question {n}?")
        messages = [*past, *closing(n, question)]
        if entry == "wrapper":
            records += llm.invoke(messages).response_metadata.get("compactions", ())
        else:
            records = agent.invoke({"messages": messages, "compactions": records})["compactions"]
        assert text(model.requests[-1]).endswith(text(closing(n, question)))
        past += [question, AIMessage(prose(100, n))]
    folds = [record for record in records if record["reason"] != "recall"]
    assert 1 <= len(folds) <= 3
    assert sum("<user>Question 5?" in prompt for prompt in prompts) == 1


def test_tool_results_that_are_marked_for_the_cache_in_passing_cost_no_new_summary():
    def marked(message):
        block = {"type": "text", "text": message.text, "cache_control": {"type": "ephemeral"}}
        return message.model_copy(update={"content": [block]})

    llm, _, prompts = budgeted(6_000)
    past = opening()
    for n in range(80):
        past += step(prose(80, n))
        llm.invoke([*past[:-3], *(marked(m) if m.type == "tool" else m for m in past[-3:])])
    assert 1 <= sum("<now>" in prompt for prompt in prompts) <= 3


def test_a_compaction_soon_after_a_requested_one_stays_in_force():
    llm, model, _ = budgeted(8_000, budget=Budget(auto_recall=False))
    past = history(20)
    llm.compact(past)
    llm.invoke(past := [*past, *step(prose(9_000))])
    assert "compactions" not in llm.invoke([*past, *chat(99)]).response_metadata
    assert text(model.requests[1]).startswith(text(model.requests[0]))


def test_a_rewound_history_finds_the_record_before_the_one_that_it_left():
    llm, model, prompts = budgeted()
    turns, records = 30, []
    while len(records) < 3:
        records += llm.invoke(history(turns := turns + 1)).response_metadata.get("compactions", ())
    paid = len(prompts)
    llm.invoke(history(turns))
    llm.invoke(history(turns - 1))
    assert len(prompts) == paid
    assert text(model.requests[-1]) == text(model.requests[-4])


def test_a_record_holds_nothing_of_a_conversation_that_began_the_same_way():
    llm, _, _ = budgeted()
    for user in ("alice", "bob"):
        docs = [Document(prose(900, f"{user}{n}"), id=f"{user}-{n}") for n in range(5)]
        reply = llm.invoke([*history(1)[:-1], HumanMessage(f"{documents(docs)} Which?")])
    assert "bob-" in str(reply.response_metadata) and "alice" not in str(reply.response_metadata)


@pytest.mark.parametrize("entry", KEEPING)
def test_an_edit_under_the_digest_makes_a_new_one(entry):
    thread = Thread(entry)
    thread.send(*history())
    edited = [*thread.transcript]
    edited[3] = HumanMessage("Never mind, use Oslo.", id=edited[3].id)
    thread.rewind(edited)
    assert "use Oslo" in text(thread.send(*chat(99)))
    assert len(thread.records) == 2


@pytest.mark.parametrize("entry", KEEPING)
def test_every_fork_of_a_compacted_thread_shows_its_newest_question(entry):
    thread = Thread(entry)
    thread.send(*history(30))
    thread.send(*history(70)[62:])
    whole = thread.transcript
    for end in range(len(whole) - 1, 2, -6):
        thread.rewind(whole[:end])
        assert thread.send(HumanMessage("A new question?"))[-1].text == "A new question?"


def test_replacing_a_long_last_message_with_a_short_one_sends_the_history_whole():
    llm, model, _ = budgeted()
    llm.invoke([*history(20)[:-1], HumanMessage(prose(1_200))])
    llm.invoke(history(20))
    assert digests(model.requests[0]) and model.requests[1] == history(20)


def test_concurrent_calls_pay_for_one_summary():
    llm, model, prompts = budgeted(8_000)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(llm.invoke, [history(85)] * 8))
    assert len(prompts) == len(set(prompts)) > 0
    assert len({text(request) for request in model.requests}) == 1


async def test_conversations_that_share_a_wrapper_never_mix():
    model = ScriptedChatModel(window=3_000, replies=lambda sent: text(sent))
    llm = BudgetedChatModel(model, summarizer="extractive")

    def of(user):
        return [*opening(), AIMessage("Who?"), HumanMessage(f"I am user_{user}_x."), *history()[2:]]

    for user, reply in enumerate(await llm.abatch([of(user) for user in range(20)])):
        assert {n for n in range(20) if f"user_{n}_x" in reply.text} == {user}
