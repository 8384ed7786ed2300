"""`recall` returns a message that other middleware rewrote, as the model was given it."""

import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import Budget, BudgetedChatModel, ContextBudgetMiddleware, recall_tool
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import restart, stored, thread
from tests.support.threads import prose


def read_file(page: int) -> str:
    """Read one page."""
    return f"{prose(200, page)} The card on page {page} is 4111. {prose(200, -page)}"


@wrap_model_call
def redact(request, handler):
    hidden = [
        m.model_copy(update={"content": m.content.replace("4111", "[card]")})
        if m.type == "tool" and m.name == "read_file"
        else m
        for m in request.messages
    ]
    return handler(request.override(messages=hidden))


def calling(name, id, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": id}])


def run(entry, outer, store):
    """Read pages until one is a stub, and recall it after a restart."""

    def answer(messages):
        if messages[-1].name == "recall":
            return "Done."
        if refs := re.findall(
            r"ref=\W?(\w{8,})", "".join(m.text for m in messages if m.type == "tool")
        ):
            restart()
            return calling("recall", "again", ref=refs[0])
        return calling("read_file", f"call {len(messages)}", page=len(messages))

    model, tools = ScriptedChatModel(window=6_000, replies=answer), [read_file]
    options = {"budget": Budget(refetchable=["read_file"]), "summarizer": "extractive"}
    if entry == "wrapper":
        model, tools = BudgetedChatModel(model, store=store, **options), [*tools, recall_tool()]
    inner = [] if entry == "wrapper" else [ContextBudgetMiddleware(**options)]
    agent = create_agent(
        model, tools, middleware=[*outer, *inner], store=store, checkpointer=InMemorySaver()
    )
    return agent.invoke({"messages": "Read it all."}, thread("one"))["messages"][-2].text


@pytest.mark.parametrize("entry", ["wrapper", "middleware"])
@pytest.mark.parametrize("with_store", [True, False])
def test_a_redacted_result_is_recalled_redacted(entry, with_store):
    recalled = run(entry, [redact], InMemoryStore() if with_store else None)

    assert "The card on page 1 is [card]." in recalled
    assert "4111" not in recalled


@pytest.mark.parametrize("entry", ["wrapper", "middleware"])
def test_what_the_transcript_holds_is_not_saved_again(entry):
    store = InMemoryStore()

    assert "The card on page 1 is 4111." in run(entry, [], store)
    assert "originals" not in {item.namespace[-1] for item in stored(store)}
