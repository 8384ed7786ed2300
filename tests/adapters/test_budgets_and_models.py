"""Budgets and models in each form that people pass them."""

import asyncio
import copy

import pytest
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.messages import HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import ConfigurableField
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetExceededError,
    CompactionNode,
    ContextBudgetMiddleware,
)
from langchain_context_budget.adapters import budgeter
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, both, run, thread
from tests.support.conversation import Prompts, digests, history
from tests.support.providers import OpenAIChat, Reply
from tests.support.threads import read_page

BUILDERS = [
    lambda **options: BudgetedChatModel(ScriptedChatModel(), **options),
    lambda **options: CompactionNode(ScriptedChatModel(), **options),
    ContextBudgetMiddleware,
]


@pytest.fixture
def policies(monkeypatch):
    """Each policy that is built."""
    built, build = [], budgeter.Policy
    monkeypatch.setattr(budgeter, "Policy", lambda *args: built.append(build(*args)) or built[-1])
    return built


@pytest.fixture
def openai(serve, monkeypatch):
    """The server that a model which is given by name reaches."""
    server = serve(OpenAIChat)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_API_BASE", f"{server.url}/v1")
    return server


def configured(name, **values):
    return {"configurable": {"thread_id": name, **values}}


@both
def test_a_number_is_a_window(entry, sync):
    model, records = ScriptedChatModel(window=50_000), []
    agent = agent_on(entry, model, budget=2_000, summarizer=Prompts(), on_compaction=records.append)
    run(agent, {"messages": history()}, sync=sync)
    assert [record["window"] for record in records] == [2_000] and digests(model.requests[-1])


@both
def test_each_run_gets_the_budget_that_its_config_picks(entry, sync, policies):
    def plan(config):
        if config["configurable"]["plan"] == "pro":
            return 50_000
        return Budget(window=2_000, keep=[lambda call, result: False], auto_recall=False)

    model, records = ScriptedChatModel(window=50_000), []
    options = {"budget": plan, "summarizer": Prompts(), "on_compaction": records.append}
    agent = agent_on(entry, model, checkpointer=InMemorySaver(), **options)
    for given in (history(), ["And then?"], ["And after that?"]):
        for name in ("free", "pro"):
            run(agent, {"messages": copy.deepcopy(given)}, configured(name, plan=name), sync)
            assert bool(digests(model.requests[-1])) == (name == "free")
    assert len(records) == 1 and len(policies) == 2


@pytest.mark.parametrize("answer", [None, "8k", 0])
def test_a_budget_function_that_gives_no_budget_stops_the_call(entry, answer):
    agent = agent_on(entry, model := ScriptedChatModel(), budget=lambda config: answer)
    with pytest.raises((TypeError, ValueError), match="window"):
        agent.invoke({"messages": ["Hello."]})
    assert not model.requests


async def _later(config):
    return 8_000


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("budget", [0, -1, True, 8e3, "8000", {}, lambda: 8_000, _later])
def test_a_wrong_budget_is_an_error_at_construction(build, budget):
    with pytest.raises((TypeError, ValueError), match="window"):
        build(budget=budget)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("name", ["on_reading", "on_compaction"])
def test_a_wrong_listener_is_an_error_at_construction(build, name):
    with pytest.raises((TypeError, ValueError), match=name):
        build(**{name: []})


@pytest.mark.parametrize("build", [BudgetedChatModel, CompactionNode])
@pytest.mark.parametrize(
    "model",
    [
        None,
        "",
        "no such model",
        ScriptedChatModel() | StrOutputParser(),
        ScriptedChatModel().with_fallbacks([StrOutputParser()]),
    ],
)
def test_a_wrong_model_is_an_error_at_construction(build, model):
    with pytest.raises((TypeError, ValueError), match="model"):
        build(model)


def test_a_model_may_be_given_by_name(openai):
    llm = BudgetedChatModel("openai:gpt-4", summarizer="openai:gpt-4o-mini")
    llm.invoke(history(150))
    assert [body["model"] for body in openai.bodies[-2:]] == ["gpt-4o-mini", "gpt-4"]
    state = {"messages": history(150)}
    assert CompactionNode("openai:gpt-4").measure(state).window == 8_192
    assert ContextBudgetMiddleware().measure(state, model="openai:gpt-4").window == 8_192


def by_init_chat_model():
    return init_chat_model(configurable_fields=("model",))


def with_a_default():
    return init_chat_model("openai:gpt-4o", configurable_fields=("model", "temperature"))


@both
@pytest.mark.parametrize("build", [by_init_chat_model, with_a_default])
def test_a_configurable_model_is_budgeted_as_the_run_configures_it(
    entry, sync, build, openai, policies
):
    agent = agent_on(entry, build(), summarizer="extractive")
    for name in ("gpt-4", "gpt-4o") * 2:
        run(agent, {"messages": history(150)}, configured(name, model=name), sync)
        request = openai.requests[-1]
        assert request.body["model"] == name and request.body["tools"]
        assert ("<digest>" in request.text) == (request.tokens < 8_192) == (name == "gpt-4")
    assert len(policies) == 2


def test_a_configurable_model_with_no_name_says_so():
    with pytest.raises(ValueError, match="names none"):
        BudgetedChatModel(by_init_chat_model()).invoke("Hello.")


def test_alternatives_and_fields_are_budgeted_as_the_run_configures_them(policies):
    large, small = ScriptedChatModel(window=50_000), ScriptedChatModel(window=2_000)
    reply = ConfigurableField("reply")
    choice = large.configurable_alternatives(
        ConfigurableField("size"), small=small.configurable_fields(max_tokens=reply)
    )
    llm, config = BudgetedChatModel(choice), configured("1", size="small", reply=500)
    assert llm.measure("Hi").window == 50_000
    for reading in (llm.measure("Hi", config), llm.measure("Hi", config)):
        assert (reading.window, reading.reserved) == (2_000, 500)
    assert len(policies) == 2
    assert CompactionNode(choice).measure({"messages": ["Hi"]}, config).reserved == 500


@both
def test_a_smaller_fallback_is_sent_what_fits_it(entry, sync):
    first = ScriptedChatModel(window=50_000, replies=[ConnectionError()])
    second = ScriptedChatModel(window=2_000, replies=["From the second."])
    agent = agent_on(entry, first.with_fallbacks([second]), summarizer=Prompts())
    assert run(agent, {"messages": history()}, sync=sync)["messages"][-1].text == "From the second."
    assert digests(second.requests[-1]) and not second.rejected
    assert bool(digests(first.requests[-1])) == (entry != "wrapper")


def test_the_wrapper_falls_back_when_it_refuses_a_request_for_the_first_model():
    small, large = ScriptedChatModel(window=2_000), ScriptedChatModel(window=50_000)
    llm = BudgetedChatModel(small.with_fallbacks([large]))
    assert "".join(chunk.text for chunk in llm.stream("word " * 5_000)) == "OK."
    assert len(large.requests) == 1 and not small.requests + small.rejected


async def _streamed(llm, messages):
    return [chunk async for chunk in llm.astream(messages)]


@pytest.mark.parametrize(
    "call",
    [
        lambda llm, messages: llm.invoke(messages),
        lambda llm, messages: llm.batch([messages]),
        lambda llm, messages: [*llm.stream(messages)],
        lambda llm, messages: llm.generate([messages]),
        lambda llm, messages: asyncio.run(llm.ainvoke(messages)),
        lambda llm, messages: asyncio.run(llm.agenerate([messages])),
        lambda llm, messages: asyncio.run(_streamed(llm, messages)),
        lambda llm, messages: llm.model_copy(update={"budget": 1_900}).invoke(messages),
    ],
)
def test_tools_that_were_bound_first_are_counted_and_sent(serve, call):
    server = serve(OpenAIChat, window=2_000)
    bound = server.model().bind_tools([read_page], parallel_tool_calls=False)
    llm = BudgetedChatModel(bound, budget=2_000, summarizer="extractive", tags=["ours"])
    assert isinstance(llm, BudgetedChatModel) and llm.tags == ["ours"]
    assert llm.measure("Hi").tools == CompactionNode(bound, budget=2_000).measure(
        {"messages": ["Hi"]}
    ).tools > 0  # fmt: skip
    call(llm, history())
    (request,) = server.requests
    assert not request.rejection and "<digest>" in request.text
    assert request.body["tools"] and request.body["parallel_tool_calls"] is False


def test_a_wrapper_with_fallbacks_compacts_and_parses(serve):
    class Order(BaseModel):
        number: int

    server = serve(OpenAIChat)
    server.script(Reply('{"number": 7}'))
    model = server.model().with_fallbacks([server.model()])
    llm = BudgetedChatModel(model, budget=50_000, summarizer="extractive")
    assert llm.compact(history(), thread("1"))
    assert llm.with_structured_output(Order).invoke(history(), thread("1")) == Order(number=7)
    assert "<digest>" in server.requests[-1].text


def test_an_agent_takes_a_wrapper_around_a_configurable_model(openai, policies):
    openai.script(Reply(calls=[("read_page", {"page": 1})]))
    agent = create_agent(BudgetedChatModel(with_a_default(), summarizer="extractive"), [read_page])
    agent.invoke({"messages": history(150)}, configured("1", model="gpt-4"))
    assert ["<digest>" in request.text for request in openai.requests] == [True, True]
    assert len(policies) == 1


def test_the_supervisor_sends_the_same_request_as_bare(serve):
    supervisor = pytest.importorskip("langgraph_supervisor")
    server = serve(OpenAIChat)
    worker = create_agent(ScriptedChatModel(), name="worker")
    for llm in (server.model(), BudgetedChatModel(server.model(), budget=8_000)):
        team = supervisor.create_supervisor([worker], model=llm).compile()
        team.invoke({"messages": [HumanMessage("Hello.")]})
    bare, wrapped = server.bodies
    assert wrapped == bare and bare["parallel_tool_calls"] is False


@both
def test_a_cap_that_the_config_picks_holds_for_a_model_with_fallbacks(entry, sync):
    first, second, readings = ScriptedChatModel(), ScriptedChatModel(), []
    agent = agent_on(
        entry,
        first.with_fallbacks([second]),
        budget=lambda config: Budget(max_total_tokens=config["configurable"]["cap"]),
        on_reading=readings.append,
        checkpointer=InMemorySaver(),
    )
    with pytest.raises(BudgetExceededError, match="max_total_tokens=50"):
        run(agent, {"messages": history(5)}, configured("free", cap=50), sync)
    for given in (history(5), ["Go on."]):
        state = run(agent, {"messages": given}, configured("pro", cap=50_000), sync)
    spent = state["messages"][-3].usage_metadata["total_tokens"]
    assert [reading.spent_tokens for reading in readings] == [0, spent]
    assert len(first.requests) == 2 and not second.requests


def test_summarizers_that_wrap_different_models_share_no_notes():
    model = ScriptedChatModel(window=2_000)
    for notes in ("The first one's notes.", "The second one's notes."):
        summarizer = BudgetedChatModel(ScriptedChatModel(replies=[notes]).with_retry())
        BudgetedChatModel(model, summarizer=summarizer).invoke(history())
        assert notes in digests(model.requests[-1])[0].text
