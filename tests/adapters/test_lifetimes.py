"""Summaries and records belong to the conversation, whatever object or graph serves it."""

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.messages import HumanMessage
from langchain_core.prompts import ChatPromptTemplate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from langchain_context_budget import Budget, BudgetedChatModel, BudgetState, ContextBudgetMiddleware
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, restart, thread
from tests.support.conversation import TASK, Prompts, digests, history, opening, prose, step, text

TURNS = 24


def question(n):
    return f"Question {n}: {prose(200, n)}"


def scripted(**fields):
    return ScriptedChatModel(window=3_000, **fields)


def resend(answer):
    """Hold a conversation with a function that is given the whole history each time."""
    messages = [HumanMessage(TASK)]
    for n in range(TURNS):
        messages += [answer(messages), HumanMessage(question(n))]


def built_once():
    resend(BudgetedChatModel(scripted(), summarizer=(prompts := Prompts())).invoke)
    assert prompts
    return len(prompts)


def wrapper_each_time(prompts):
    return lambda messages: BudgetedChatModel(scripted(), summarizer=prompts).invoke(messages)


def function_each_time(prompts):
    def answer(messages):
        return BudgetedChatModel(scripted(), summarizer=lambda p: prompts(p)).invoke(messages)

    return answer


def chain_each_time(prompts):
    def write(sent):
        return prompts(text(sent))

    def answer(messages):
        chain = ChatPromptTemplate([("user", "{text}")]) | ScriptedChatModel(replies=write)
        return BudgetedChatModel(scripted(), summarizer=chain).invoke(messages)

    return answer


def own_summarizer_each_time(prompts):
    def reply(sent):
        return prompts(text(sent)) if "Take notes" in sent[-1].text else "OK."

    return lambda messages: BudgetedChatModel(scripted(replies=reply)).invoke(messages)


def copy_each_time(prompts):
    llm = BudgetedChatModel(scripted(), summarizer=prompts)
    return lambda m: llm.model_copy(update={"tags": [str(len(m))], "max_tokens": 200}).invoke(m)


def agent_each_time(prompts):
    def answer(messages):
        agent = create_agent(scripted(), middleware=[ContextBudgetMiddleware(summarizer=prompts)])
        return agent.invoke({"messages": messages})["messages"][-1]

    return answer


@pytest.mark.parametrize(
    "server",
    [
        wrapper_each_time,
        function_each_time,
        chain_each_time,
        own_summarizer_each_time,
        copy_each_time,
        agent_each_time,
    ],
)
def test_objects_built_for_each_request_pay_for_no_more_summaries(server):
    resend(server(prompts := Prompts()))
    assert 0 < len(prompts) <= 2 * built_once()


def saying(words):
    return lambda prompt: words


@pytest.mark.parametrize(
    "settings",
    [
        lambda words: (scripted(), {"summarizer": saying(words)}),
        lambda words: (scripted(), {"summarizer": ScriptedChatModel(replies=[words])}),
        lambda words: (scripted(replies=[words]), {}),
    ],
    ids=["function", "model", "itself"],
)
def test_different_summarizers_never_get_each_others_summaries(entry, settings):
    for words in ("Apples are red.", "Pears are green."):
        model, options = settings(words)
        agent_on(entry, model, **options).invoke({"messages": history()})
        assert words in text(digests(model.requests[-1]))


@pytest.mark.parametrize(
    ("fields", "budget"), [({"model_name": "other"}, None), ({}, Budget(keep_turns=2))]
)
def test_different_models_and_budgets_never_get_each_others_records(fields, budget):
    BudgetedChatModel(scripted(), summarizer="extractive").invoke(history())
    other = BudgetedChatModel(scripted(**fields), budget=budget, summarizer="extractive")
    assert other.invoke(history()).response_metadata["compactions"]


def test_the_same_text_from_another_users_files_never_names_them(entry):
    model = scripted()
    graph, pages = (
        agent_on(entry, model, summarizer="extractive"),
        [prose(900, n) for n in range(5)],
    )
    call, result = step("\n\n".join(pages), name="search")
    for user in ("alice", "bob"):
        docs = [
            Document(page, metadata={"source": f"{user}-{n}.pdf"}) for n, page in enumerate(pages)
        ]
        found = result.model_copy(update={"artifact": docs})
        state = graph.invoke({"messages": [*opening(), call, found]})
    assert "bob-" in text(model.requests[-1])
    assert "alice" not in f"{text(model.requests[-1])} {state}"


def around(child, state=MessagesState):
    parent = StateGraph(state).add_node("child", child).add_edge(START, "child")
    return parent.compile(InMemorySaver())


def talk(graph, turns=range(TURNS)):
    for n in turns:
        state = graph.invoke({"messages": [question(n) if n else TASK]}, thread("1"))
    return state


@pytest.mark.parametrize("state", [MessagesState, BudgetState])
def test_a_subgraph_is_as_cheap_as_standing_alone_and_leaves_its_parent_whole(entry, state):
    model, prompts = scripted(), Prompts()
    messages = talk(around(agent_on(entry, model, summarizer=prompts), state))["messages"]
    assert [m.text for m in messages[2::2]] == [*map(question, range(1, TURNS))]
    assert len(messages) == 2 * TURNS
    assert 0 < len(prompts) <= built_once() + 1
    assert len(digests(model.requests[-1])) == 1 and not model.rejected


def test_agents_that_take_turns_in_one_transcript_pay_for_no_more_summaries():
    prompts = Prompts()
    parent = StateGraph(MessagesState)
    for name in "ab":
        middleware = [ContextBudgetMiddleware(summarizer=prompts)]
        parent.add_node(name, create_agent(scripted(), system_prompt=name, middleware=middleware))
    parent.add_conditional_edges(START, lambda state: "ab"[len(state["messages"]) // 2 % 2])
    talk(parent.compile(InMemorySaver()))
    assert 0 < len(prompts) <= 2 * built_once()


def test_turns_that_a_subgraph_folds_within_one_run_are_in_its_next_digest_and_recalled():
    def read(file: str) -> str:
        """Read a file."""
        return "The kiln cracked." if file == "0" else "Fine."

    calls = [step("", file=str(n))[0] for n in range(14)]
    calls = [call.model_copy(update={"content": prose(300, n)}) for n, call in enumerate(calls)]
    model = scripted(replies=[*calls, "Read.", step("", name="recall", query="kiln")[0], "OK."])
    graph = around(agent_on("node", model, [read], summarizer=Prompts()))
    assert "kiln" not in text(talk(graph, [0])["messages"])
    last = model.requests[-1]
    restart()
    state = graph.invoke({"messages": ["Thanks."]}, thread("1"))
    assert text(model.requests[-2]).startswith(text(last)) and not digests(state["messages"])
    assert "The kiln cracked." in model.requests[-1][-1].text


def test_a_subgraph_applies_no_digest_that_its_parent_has_edited_under():
    model, prompts = scripted(), Prompts()
    graph = around(agent_on("node", model, summarizer=prompts))
    old = talk(graph, range(16))["messages"][2]
    graph.invoke({"messages": [HumanMessage("Use Oslo.", id=old.id), "Go on."]}, thread("1"))
    assert "Use Oslo." in str(prompts)
