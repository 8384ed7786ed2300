import subprocess
import sys

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    wrap_model_call,
)
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import Field, create_model

from langchain_context_budget import BudgetedChatModel, BudgetExceededError, ContextBudgetMiddleware
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.conversation import TASK, Prompts, chat, digests, opening, prose, step, text

THREAD = {"configurable": {"thread_id": "1"}, "recursion_limit": 1_000}


@tool
def read(file: str) -> str:
    """Read a file."""
    return prose(300, file)


def history(turns=40):
    return [opening()[1], *(message for n in range(turns) for message in chat(n))]


def reads(count):
    return [AIMessage(prose(120, n), tool_calls=step("")[0].tool_calls) for n in range(count)]


def budget(**options):
    return ContextBudgetMiddleware(**{"summarizer": "extractive"} | options)


def test_it_works_with_no_arguments_and_keeps_the_transcript_whole():
    script = iter([*reads(40), "Done."])
    model = ScriptedChatModel(
        window=4_000,
        replies=lambda sent: "A summary." if "Take notes" in sent[-1].text else next(script),
    )
    agent = create_agent(
        model, [read], system_prompt="Be careful.", middleware=[ContextBudgetMiddleware()]
    )
    state = agent.invoke({"messages": [TASK]}, THREAD)
    assert len(state["messages"]) == 82 and not digests(state["messages"])
    assert "A summary." in state["compactions"][-1]["digest"] and not model.rejected


def test_the_wrapper_budgets_an_agent_too():
    model = ScriptedChatModel(window=4_000, replies=[*reads(40), "Done."])
    agent = create_agent(BudgetedChatModel(model, summarizer="extractive"), [read])
    assert agent.invoke({"messages": [TASK]}, THREAD)["messages"][-1].text == "Done."
    assert digests(model.requests[-1]) and not model.rejected


@pytest.mark.parametrize(
    "options",
    [
        {"system_prompt": prose(3_000)},
        {"tools": [read.model_copy(update={"description": prose(3_000)})]},
        {"response_format": create_model("Big", x=(str, Field(description=prose(3_000))))},
    ],
    ids=["system prompt", "tools", "response format"],
)
def test_all_that_the_agent_adds_is_metered_and_a_refusal_is_not_retried(options):
    model = ScriptedChatModel(window=3_000)
    middleware = [ModelRetryMiddleware(initial_delay=60), budget()]
    with pytest.raises(BudgetExceededError):
        create_agent(model, **options, middleware=middleware).invoke({"messages": [TASK]})
    assert not model.requests and not model.rejected


def test_a_retry_pays_for_no_second_summary_and_doubles_no_record():
    model, prompts = ScriptedChatModel(window=4_000, replies=[OSError(), "Done."]), Prompts()
    middleware = [ModelRetryMiddleware(initial_delay=0), budget(summarizer=prompts)]
    state = create_agent(model, middleware=middleware).invoke({"messages": history(41)})
    assert model.requests[0] == model.requests[1]
    assert len(set(prompts)) == len(prompts) and len(state["compactions"]) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_a_smaller_fallback_gets_a_cut_that_the_larger_model_does_not(order):
    large = ScriptedChatModel(window=50_000, model_name="large", replies=[OSError()])
    small = ScriptedChatModel(window=3_000, model_name="small")
    middleware = [ModelFallbackMiddleware(small), budget()][::order]
    agent = create_agent(large, middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke({"messages": history()}, THREAD)
    large.replies = ["Back again."]
    state = agent.invoke({"messages": ["More?"]}, THREAD)
    assert digests(small.requests[-1]) and len(small.rejected) == (order == -1)
    assert large.requests[-1] == state["messages"][:-1]


def test_a_call_that_a_person_edits_after_a_compaction_runs_as_edited():
    model = ScriptedChatModel(window=3_000, replies=[*reads(1), "Done."])
    middleware = [HumanInTheLoopMiddleware({"read": True}), budget()]
    agent = create_agent(model, [read], middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke({"messages": history()}, THREAD)
    edit = {"type": "edit", "edited_action": {"name": "read", "args": {"file": "safe.txt"}}}
    state = agent.invoke(Command(resume={"decisions": [edit]}), THREAD)
    assert prose(300, "safe.txt") in model.requests[-1][-1].text
    assert len(state["compactions"]) == 1 and digests(model.requests[-1])


async def test_the_stream_has_the_record_and_nothing_of_the_summarizer():
    summarizer = ScriptedChatModel(replies=["Secret."])
    agent = create_agent(
        ScriptedChatModel(window=3_000), middleware=[budget(summarizer=summarizer)]
    )
    stream = agent.astream({"messages": history()}, stream_mode=["messages", "custom"])
    parts = [part async for part in stream]
    assert "".join(data[0].text for mode, data in parts if mode == "messages") == "OK."
    assert [data["reason"] for mode, data in parts if mode == "custom"] == ["limit"]


def test_a_deep_agent_and_its_subagent_each_keep_their_own_task():
    delegate = step("", name="task", description="Audit the logs.", subagent_type="general-purpose")
    scripts = {
        TASK: iter([*reads(40), delegate[0], *reads(5), "Moved."]),
        "Audit the logs.": iter([*reads(40), "Audited."]),
    }
    model = ScriptedChatModel(window=12_000, replies=lambda sent: next(scripts[sent[1].text]))
    agent = create_deep_agent(model, [read], system_prompt="Be careful.", middleware=[budget()])
    state = agent.invoke({"messages": [TASK]}, THREAD)
    ids = [record["id"] for record in state["compactions"]]
    assert len(state["messages"]) == 94 and state["messages"][-1].text == "Moved."
    assert len(set(ids)) == len(ids) > 1 and not model.rejected
    assert all(TASK not in text(sent) for sent in model.requests if sent[1].text != TASK)


def test_compact_folds_a_checkpointed_thread_on_demand():
    model, prompts, saver = ScriptedChatModel(window=50_000), Prompts(), InMemorySaver()
    create_agent(model, checkpointer=saver).invoke({"messages": history()}, THREAD)
    middleware = budget(summarizer=prompts)
    agent = create_agent(model, middleware=[middleware], checkpointer=saver)
    record = middleware.compact(agent, THREAD, focus="the migration")
    assert agent.invoke({"messages": ["More?"]}, THREAD)["compactions"] == [record]
    assert digests(model.requests[-1]) and "the migration" in prompts[0]


def test_without_the_extra_the_package_imports_and_says_what_to_install():
    program = (
        "import sys; sys.modules['langchain'] = None; from langchain_context_budget import *; "
        "from langchain_context_budget import ContextBudgetMiddleware"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs the `langchain` extra" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("order", [1, -1], ids=["after", "before"])
def test_beside_context_editing_there_is_no_false_alarm_and_no_summary_on_every_call(order):
    model, prompts = ScriptedChatModel(window=32_000, replies=[*reads(220), "Done."]), Prompts()
    editing = ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=500)])
    middleware = [editing, budget(summarizer=prompts)][::order]
    state = create_agent(model, [read], middleware=middleware).invoke({"messages": TASK}, THREAD)
    assert 1 <= sum("<now>" in prompt for prompt in prompts) <= 8
    assert not any("input_truncated" in m.response_metadata for m in state["messages"])


def test_inner_middleware_that_drops_tools_is_not_taken_for_truncation():
    @wrap_model_call
    def select(request, handler):
        return handler(request.override(tools=request.tools[:1]))

    tools = [tool(f"read_{n}", description=prose(100, n))(read.func) for n in range(30)]
    agent = create_agent(ScriptedChatModel(), tools, middleware=[budget(), select])
    assert agent.invoke({"messages": TASK})["messages"][-1].response_metadata == {}
