"""What reaches `recall` and the summarizer, whatever stands between the state and the model."""

import json
import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import LLMToolSelectorMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import BudgetedChatModel, ContextBudgetMiddleware, recall_tool
from langchain_context_budget.testing import ScriptedChatModel
from tests.adapters.test_inner_middleware import SECRET, Editing, redact
from tests.support.agents import both, run, stored, thread
from tests.support.conversation import Prompts, history, prose, step, text
from tests.support.providers import OpenAIChat, Reply
from tests.support.threads import read_page

QUESTION = "What did we say earlier about the Lisbon voucher?"


def asking(name="recall"):
    """A model that searches once for each question, and is otherwise brief."""

    def reply(sent):
        return (
            step("", name=name, query="Lisbon voucher")[0] if sent[-1].text == QUESTION else "OK."
        )

    return ScriptedChatModel(window=3_000, replies=reply)


def hide_notes(request):
    return request.override(messages=[m for m in request.messages if m.name != "staff"])


def recalled(model):
    return [m.text for sent in model.requests for m in sent if m.text.startswith("<recalled>")]


@both
@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("edit", [hide_notes, redact])
def test_what_other_middleware_keeps_from_the_model_comes_back_by_no_route(sync, place, edit):
    model, prompts, store = asking(), Prompts(), InMemoryStore()
    middleware = [Editing(edit), ContextBudgetMiddleware(summarizer=prompts)]
    agent = create_agent(
        model,
        middleware=middleware if place == "before" else middleware[::-1],
        checkpointer=InMemorySaver(),
        store=store,
    )
    messages = history()[1:]
    messages[4:4] = [
        HumanMessage("Look up my booking."),
        AIMessage("The Lisbon voucher is good until May."),
        AIMessage(f"The Lisbon voucher was paid with {SECRET}.", name="staff"),
    ]
    run(agent, {"messages": messages}, thread("1"), sync)
    state = run(agent, {"messages": [QUESTION]}, thread("1"), sync)
    assert "good until May" in state["messages"][-2].text
    assert "good until May" in str(recalled(model)) and "good until May" in str(prompts)
    for route in (model.requests, prompts, json.dumps(state["compactions"]), stored(store)):
        assert SECRET not in str(route)


def pages():
    results = [f"{prose(300, n)} The Lisbon voucher is number {n}." for n in range(12)]
    return [*history(1), *(message for result in results for message in step(result))]


@pytest.mark.parametrize(
    "change",
    [
        {"name": "look_back"},
        {"description": "Search."},
        {"name": "look_back", "description": "Search."},
    ],
)
@pytest.mark.parametrize("entry", ["wrapper", "middleware"])
def test_stubs_call_recall_by_the_name_that_it_has(entry, change):
    tool = recall_tool().model_copy(update=change)
    model = asking(tool.name)
    if entry == "wrapper":
        agent = create_agent(BudgetedChatModel(model, summarizer=Prompts()), [tool])
    else:
        ours = ContextBudgetMiddleware(recall=False, summarizer=Prompts())
        agent = create_agent(model, [tool], middleware=[ours])
    state = agent.invoke({"messages": [*pages(), AIMessage("Read."), HumanMessage(QUESTION)]})
    assert {*re.findall(r"\b(?:recall|look_back)\b", text(model.requests[0]))} == {tool.name}
    assert "voucher is number" in state["messages"][-2].text


@pytest.mark.parametrize("dropped_from", [0, 1], ids=["from the start", "after a compaction"])
def test_stubs_never_name_a_tool_that_a_selector_has_dropped(serve, dropped_from):
    server = serve(OpenAIChat, window=3_000)

    def select(request):
        chosen = [tool for tool in request.tools if tool.name != "recall"]
        return request.override(tools=chosen) if len(server.requests) >= dropped_from else request

    middleware = [Editing(select), ContextBudgetMiddleware(budget=3_000, summarizer=Prompts())]
    agent = create_agent(server.model(), [read_page], middleware=middleware)
    state = agent.invoke({"messages": pages()})
    agent.invoke(state | {"messages": [*state["messages"], "Thanks."]})
    for request in server.requests:
        offered = "recall" in [tool["function"]["name"] for tool in request.body["tools"]]
        assert offered == ("recall" in request.text) == bool(dropped_from)


@both
@pytest.mark.parametrize("kind", ["LangChain's", "a user's"])
def test_a_later_selector_cannot_drop_recall_once_stubs_name_it(serve, sync, kind):
    server, chooser = serve(OpenAIChat, window=3_000), serve(OpenAIChat)
    chooser.answer = lambda request: Reply('{"tools": ["read_page"]}')
    selector = LLMToolSelectorMiddleware(model=chooser.model())
    if kind == "a user's":
        selector = Editing(lambda r: r.override(tools=[t for t in r.tools if t.name != "recall"]))
    middleware = [ContextBudgetMiddleware(budget=3_000, summarizer=Prompts()), selector]
    agent = create_agent(
        server.model(), [read_page], middleware=middleware, checkpointer=InMemorySaver()
    )
    for messages in ("Hello.", [*pages()[1:], AIMessage("Read."), "Thanks."], "Go on."):
        run(agent, {"messages": messages}, thread("1"), sync)
    offered = [[tool["function"]["name"] for tool in body["tools"]] for body in server.bodies]
    assert offered == [["read_page"], ["read_page", "recall"], ["read_page", "recall"]]
    assert ["recall" in request.text for request in server.requests] == [False, True, True]


def carried(state):
    return [r for m in state["messages"] for r in m.response_metadata.get("compactions", ())]


@both
@pytest.mark.parametrize("maker", ["compact", "a failed call"])
def test_the_next_reply_carries_a_record_that_no_reply_has(sync, maker):
    model, config, records = asking(), thread("1"), []
    llm = BudgetedChatModel(model, summarizer=Prompts(), on_compaction=records.append)
    agent = create_agent(llm, [recall_tool()], checkpointer=InMemorySaver())
    messages = history()[1:]
    messages[3] = AIMessage("The Lisbon voucher is good until May.")
    if maker == "compact":
        llm.compact(messages, config)
    else:
        script, model.replies = model.replies, [ConnectionError()]
        with pytest.raises(ConnectionError):
            run(agent, {"messages": messages}, config, sync)
        model.replies, messages = script, []
    assert carried(run(agent, {"messages": messages}, config, sync)) == records[:1] == records
    state = run(agent, {"messages": [QUESTION]}, config, sync)
    assert "good until May" in state["messages"][-2].text and carried(state) == records
