"""`recall` returns what every compaction shed, though only the newest record has been kept."""

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import BudgetedChatModel, documents, recall_tool
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, both, restart, run, thread
from tests.support.conversation import Prompts, chat, history, prose, step

FACT = "The Lisbon voucher is good until May."
QUESTION = "Search, please."


def searching(window=3_000):
    def reply(sent):
        asked = sent[-1].text == QUESTION
        return step("", name="recall", query="Lisbon voucher")[0] if asked else "OK."

    return ScriptedChatModel(window=window, replies=reply)


def with_fact():
    messages = history()[1:]
    messages[3] = AIMessage(FACT)
    return messages


def more(number):
    return [message for n in range(40) for message in chat(100 * number + n)]


@both
@pytest.mark.parametrize("stored", [False, True])
def test_after_several_calls_of_compact_in_a_row(sync, stored):
    store, messages = InMemoryStore() if stored else None, with_fact()
    llm = BudgetedChatModel(searching(50_000), summarizer=Prompts(), store=store)
    for number in (1, 2, 3):
        assert llm.compact(messages, thread("1"))
        messages += more(number)
        if stored:
            restart()
    agent = create_agent(llm, [recall_tool()], store=store)
    state = run(agent, {"messages": [*messages, AIMessage("Yes?"), QUESTION]}, thread("1"), sync)
    assert FACT in state["messages"][-2].text


def test_a_document_that_the_first_of_two_calls_of_compact_shed():
    llm = BudgetedChatModel(searching(), summarizer=Prompts()).bind_tools([recall_tool()])
    found = documents([Document(f"{FACT} {prose(300)}")])
    messages = [*history(1)[1:], AIMessage("Yes?"), HumanMessage(found), *more(1)]
    for number in (2, 3):
        assert llm.compact(messages, thread("1"))
        messages += more(number)
    agent = create_agent(llm, [recall_tool()])
    state = agent.invoke({"messages": [*messages, AIMessage("Yes?"), QUESTION]}, thread("1"))
    assert FACT in state["messages"][-2].text


@pytest.mark.parametrize("graphs_store", [InMemoryStore, lambda: None], ids=["another", "none"])
def test_a_document_that_a_wrapper_with_a_store_of_its_own_shed(graphs_store):
    llm = BudgetedChatModel(searching(), summarizer=Prompts(), store=InMemoryStore())
    pages = [f"{FACT} {prose(900)}", *(f"{QUESTION} {prose(900, n)}" for n in range(4))]
    agent = create_agent(llm, [recall_tool()], system_prompt=documents(pages), store=graphs_store())
    state = agent.invoke({"messages": QUESTION}, thread("1"))
    assert FACT in state["messages"][-2].text


@both
@pytest.mark.parametrize("entry", ["wrapper", "middleware", "node keeping the transcript"])
def test_when_a_caller_hands_back_only_the_text(entry, sync):
    agent, said = agent_on(entry, searching(), summarizer=Prompts()), []
    for new in (with_fact(), more(1)[1:], more(2)[1:], [QUESTION]):
        state = run(agent, {"messages": [*said, *new]}, thread("1"), sync)
        said = [(message.type, message.text) for message in state["messages"]]
    assert FACT in state["messages"][-2].text


@both
def test_when_a_caller_hands_back_only_the_messages(entry, sync):
    agent, messages = agent_on(entry, searching(), summarizer=Prompts()), []
    for new in (with_fact(), more(1)[1:], more(2)[1:], [QUESTION]):
        messages = run(agent, {"messages": [*messages, *new]}, thread("1"), sync)["messages"]
    assert FACT in messages[-2].text


@both
def test_in_a_subgraph_whose_parent_keeps_no_records(entry, sync):
    child = agent_on(entry, searching(), summarizer=Prompts())
    parent = StateGraph(MessagesState).add_node("child", child).add_edge(START, "child")
    graph = parent.compile(InMemorySaver())
    for new in (with_fact(), more(1)[1:], more(2)[1:], [QUESTION]):
        state = run(graph, {"messages": new}, thread("1"), sync)
    assert FACT in state["messages"][-2].text


def test_automatic_recall_works_in_a_subgraph_whose_parent_keeps_no_records(entry):
    model = searching()
    child = agent_on(entry, model, summarizer=Prompts())
    parent = StateGraph(MessagesState).add_node("child", child).add_edge(START, "child")
    graph = parent.compile(InMemorySaver())
    for new in (with_fact(), more(1)[1:], ["How long is the Lisbon voucher good for?"]):
        graph.invoke({"messages": new}, thread("1"))
    assert FACT in model.requests[-1][-3].text
