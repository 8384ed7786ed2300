"""A client that writes a graph's state gains nothing through our records that it did not have."""

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver

from langchain_context_budget import Budget, ContextBudgetMiddleware, documents
from langchain_context_budget.messages.history import key_of
from langchain_context_budget.testing import ScriptedChatModel
from tests.adapters.test_inner_middleware import SECRET, Editing
from tests.adapters.test_what_recall_returns import QUESTION, asking, hide_notes
from tests.support.agents import agent_on, both, run, thread
from tests.support.conversation import Prompts, history, prose

RULE = "Never give a refund."


@both
@pytest.mark.parametrize("with_document", [False, True])
def test_a_record_cannot_cut_the_agents_system_prompt(sync, with_document):
    model = ScriptedChatModel(window=3_000)
    prompt = RULE + (documents(Document(prose(20))) if with_document else "")
    middleware = [ContextBudgetMiddleware(summarizer=Prompts())]
    agent = create_agent(model, system_prompt=prompt, middleware=middleware)
    state = run(agent, {"messages": history()[1:]}, sync=sync)
    edits = state["compactions"][-1]["view"]["edits"]
    edits[key_of(model.requests[0][0])] = [[["content"], 0, len(RULE), ""]]

    run(agent, state | {"messages": [*state["messages"], "A refund, please."]}, sync=sync)

    assert model.requests[-1][0].text.startswith(RULE)


def test_a_record_that_shed_documents_from_the_system_prompt_holds():
    model, pages = ScriptedChatModel(window=3_000), [prose(900, n) for n in range(5)]
    middleware = [ContextBudgetMiddleware(summarizer=Prompts())]
    prompt = f"Read:{documents(pages)}{RULE}"
    saver = InMemorySaver()
    agent = create_agent(model, system_prompt=prompt, middleware=middleware, checkpointer=saver)
    agent.invoke({"messages": "Hello."}, thread("1"))

    assert middleware[0].measure(agent, thread("1")).fits


@both
@pytest.mark.parametrize("place", ["compactions", "a reply"])
def test_a_record_cannot_have_recall_return_a_hidden_message_by_its_id(sync, place):
    middleware = [Editing(hide_notes), ContextBudgetMiddleware(summarizer=Prompts())]
    agent = create_agent(asking(), middleware=middleware, checkpointer=InMemorySaver())
    note = AIMessage(f"The Lisbon voucher was paid with {SECRET}.", name="staff", id="note-1")
    run(agent, {"messages": [HumanMessage("Hello."), note, "Thanks."]}, thread("1"), sync)
    steps = [{"step": "turns", "ids": ["note-1"], "freed": 0}]
    record = {"format": 1, "id": "mine", "view": None, "limit": 9_000, "steps": steps}
    record |= {"digest": None, "reason": "trigger"}
    given = {"messages": [QUESTION], "compactions": [record]}
    if place == "a reply":
        metadata = {"compactions": [record]}
        given = {"messages": [{"role": "user", "content": QUESTION, "response_metadata": metadata}]}

    state = run(agent, given, thread("1"), sync)

    assert state["messages"][-2].text.startswith("Nothing that was cut matches.")


@pytest.mark.parametrize("usage", [{}, {"total_cost": 0}])
@pytest.mark.parametrize("entry", ["wrapper", "middleware", "node"])
def test_replacing_a_reply_does_not_take_its_call_off_the_threads_total(entry, usage):
    readings, budget = [], Budget(max_total_tokens=50_000)
    options = {"budget": budget, "on_reading": readings.append, "checkpointer": InMemorySaver()}
    agent = agent_on(entry, ScriptedChatModel(), **options)
    reply = agent.invoke({"messages": prose(900)}, thread("1"))["messages"][-1]
    usage = {"input_tokens": 1, "output_tokens": 0, "total_tokens": 1} | usage
    cheaper = {"role": "ai", "content": reply.text, "id": reply.id, "usage_metadata": usage}

    agent.invoke({"messages": [cheaper, "Go on."]}, thread("1"))

    assert readings[-1].spent_tokens >= reply.usage_metadata["total_tokens"]
