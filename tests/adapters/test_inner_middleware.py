"""The middleware beside others that interrupt, redact or hide, and the tool calls that it sees."""

import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRetryMiddleware, dynamic_prompt
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from langchain_context_budget import ContextBudgetMiddleware, documents
from langchain_context_budget.adapters.handlers import Handler
from langchain_context_budget.flow import adrive, drive
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import stored, thread
from tests.support.conversation import TASK, Prompts, history, prose, step, text

SECRET = "4111-1111"
both = pytest.mark.parametrize("sync", [True, False], ids=["sync", "async"])


def run(agent, given, config=None, sync=True):
    return agent.invoke(given, config) if sync else asyncio.run(agent.ainvoke(given, config))


class Editing(AgentMiddleware):
    """Passes each request through a function."""

    def __init__(self, edit):
        self.edit = edit

    def wrap_model_call(self, request, handler):
        return handler(self.edit(request))

    async def awrap_model_call(self, request, handler):
        return await handler(self.edit(request))


def redact(request):
    hidden = [
        m.model_copy(update={"content": m.text.replace(SECRET, "[card]")}) for m in request.messages
    ]
    return request.override(messages=hidden)


@both
def test_an_interrupt_that_sounds_like_an_overflow_passes_through(sync):
    def gate(request):
        interrupt("This conversation is too long: the maximum context length is 1000 tokens.")
        return request

    model, records = ScriptedChatModel(), []
    budget = ContextBudgetMiddleware(summarizer="extractive", on_compaction=records.append)
    agent = create_agent(model, middleware=[budget, Editing(gate)], checkpointer=InMemorySaver())
    assert run(agent, {"messages": history(20)}, thread("1"), sync)["__interrupt__"]
    state = run(agent, Command(resume=True), thread("1"), sync)
    assert not records and model.requests == [state["messages"][:-1]]


@both
def test_a_call_copied_from_a_clipped_one_is_not_run(sync):
    written, body = [], prose(9_000)

    def write_file(content: str) -> str:
        """Write the file."""
        written.append(content)
        return "The disk was busy. Try again."

    def reply(sent):
        calls = [call for message in sent for call in getattr(message, "tool_calls", ())]
        if sent[-1].type == "tool" and sent[-1].status == "error":
            return "Giving up."
        args = {"content": json.dumps(calls[-1]["args"]) if calls else body}
        return step("", name="write_file", **args)[0] if len(written) < 2 else "Done."

    model, budget = ScriptedChatModel(replies=reply), ContextBudgetMiddleware(summarizer=Prompts())
    state = run(
        create_agent(model, [write_file], middleware=[budget]), {"messages": TASK}, sync=sync
    )
    assert written == [body]
    assert "was not run" in state["messages"][-2].text


class Starts(BaseCallbackHandler):
    count = 0

    def on_chat_model_start(self, *args, **kwargs):
        self.count += 1


@both
@pytest.mark.parametrize("system", [None, "Be careful."])
def test_a_dry_run_gives_what_the_model_would_get_and_sends_nothing(sync, system):
    given, starts = [], Starts()
    model, judge = ScriptedChatModel(callbacks=[starts]), ScriptedChatModel()
    raw = [HumanMessage(f"My card is {SECRET}."), AIMessage("Noted.")]

    class Trying(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            given.extend(drive(Handler(handler, is_async=False).as_given(request, {}, raw)))
            return AIMessage("Done.")

        async def awrap_model_call(self, request, handler):
            inner = Handler(handler, is_async=True)
            given.extend(await adrive(inner.as_given(request, {}, raw)))
            # As a background job does.
            assert await asyncio.to_thread(drive, inner.as_given(request, {}, raw)) == given
            return AIMessage("Done.")

    def judged(request):
        judge.invoke(
            request.messages
        )  # A call of its own, which must not be taken for the agent's.
        return redact(request)

    middleware = [Trying(), ModelRetryMiddleware(initial_delay=60), Editing(judged)]
    agent = create_agent(model, system_prompt=system, middleware=middleware)
    run(agent, {"messages": TASK}, {"callbacks": [run_starts := Starts()]}, sync)
    assert [message.text for message in given] == ["My card is [card].", "Noted."]
    assert judge.requests and not model.requests
    assert starts.count == run_starts.count == 0


@both
def test_shed_documents_are_stored_as_a_later_redactor_leaves_them(sync):
    docs = [Document(f"{prose(900, n)} Card {SECRET}.") for n in range(5)]
    model, store = ScriptedChatModel(window=3_000), InMemoryStore()
    middleware = [ContextBudgetMiddleware(summarizer=Prompts()), Editing(redact)]
    agent = create_agent(model, middleware=middleware, store=store)
    run(agent, {"messages": f"{documents(docs)} Which?"}, thread("1"), sync)
    assert "[card]" in str(stored(store)) and SECRET not in str(stored(store))


@both
def test_compact_keeps_from_the_summarizer_what_earlier_middleware_hides(sync):
    @dynamic_prompt
    def greeting(request):
        return f"Help {request.runtime.context['user']}."

    model, prompts, config = ScriptedChatModel(window=50_000), Prompts(), thread("1")
    budget, context = ContextBudgetMiddleware(summarizer=prompts), {"user": "Ann"}
    middleware = [greeting, Editing(redact), budget]
    agent = create_agent(model, middleware=middleware, checkpointer=InMemorySaver())
    messages = history()[1:]
    messages[4] = HumanMessage(f"My card is {SECRET}.")
    agent.invoke({"messages": messages}, config, context=context)
    if sync:
        record = budget.compact(agent, config, context=context)
    else:
        record = asyncio.run(budget.acompact(agent, config, context=context))
    assert "[card]" in str(prompts) and SECRET not in f"{prompts} {record}"
    state = agent.invoke({"messages": "More?"}, config, context=context)
    assert state["compactions"] == [record] and len(model.requests) == 2
    assert len(text(model.requests[1])) < len(text(model.requests[0])) / 2
