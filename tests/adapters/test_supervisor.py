"""langgraph-supervisor around the wrapper, past the window."""

import pytest

from langchain_context_budget import BudgetedChatModel
from tests.support.agents import agent_on, both, run
from tests.support.conversation import Prompts, digests, history
from tests.support.providers import OpenAIChat, Reply

supervisor = pytest.importorskip("langgraph_supervisor")


@both
@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
def test_a_supervisor_hands_a_long_conversation_to_a_worker_and_back(serve, entry, sync):
    # The supervisor's handoff puts two assistant messages in a row, which OpenAI takes.
    leading, working = serve(OpenAIChat, 3_000, strict=False), serve(OpenAIChat, 3_000)
    leading.script(Reply(calls=[("transfer_to_worker", {})]), Reply("All done."))
    options = {"budget": 3_000, "summarizer": Prompts()}
    worker = agent_on(entry, working.model(), **options).copy({"name": "worker"})
    model = BudgetedChatModel(leading.model(), **options)
    team = supervisor.create_supervisor([worker], model=model).compile()

    messages = run(team, {"messages": history(60)[1:]}, sync=sync)["messages"]

    assert messages[-1].text == "All done." and not digests(messages)
    assert [body["parallel_tool_calls"] for body in leading.bodies] == [False, False]
    assert ["<digest>" in r.text for r in (*leading.requests, *working.requests)] == [True] * 3
    assert not leading.rejections and not working.rejections
