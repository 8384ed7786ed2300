"""Under the trigger, a wrapped model cannot be told from the bare one."""

import asyncio
import inspect
import json
import re

import pytest
from langchain.agents import create_agent
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from pydantic import BaseModel

from langchain_context_budget import BudgetedChatModel
from tests.support.providers import Anthropic, Failure, OpenAIChat, Reply
from tests.support.threads import read_page

CHAT = [SystemMessage("Be brief."), HumanMessage("Hi."), AIMessage("Hello."), HumanMessage("Well?")]
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Parcel(BaseModel):
    """Where a parcel is."""

    depot: str


class Runs(BaseCallbackHandler):
    run_inline = True

    def __init__(self):
        self.seen = []

    def on_chat_model_start(self, serialized, messages, *, tags, metadata, **kwargs):
        self.seen.append(("start", serialized["name"], messages, tags, metadata["ls_model_name"]))

    def on_llm_new_token(self, token, **kwargs):
        self.seen.append(("token", token))

    def on_llm_end(self, response, **kwargs):
        self.seen.append(("end", response.generations[0][0].message.usage_metadata))

    def on_llm_error(self, error, **kwargs):
        self.seen.append(("error", type(error)))


def answer(request):
    """Reply by the request alone, so that bare and wrapped get the same."""
    body = json.dumps(request.body)
    if "read_page" in body and request.messages[-1].role != "tool":
        return Reply("Reading.", calls=[("read_page", {"page": 1})])
    if "Parcel" in json.dumps(request.body.get("tools")):
        return Reply(calls=[("Parcel", {"depot": "north"})])
    return Reply('{"depot": "north"}' if "depot" in body else "All is well here.")


def comparable(value):
    """Spell a value out in full, without the ids that LangChain draws at random."""

    def spell(item):
        is_model = isinstance(item, BaseModel)
        return (type(item).__name__, dict(item)) if is_model else repr(item)

    return UUID.sub("id", json.dumps(value, default=spell, indent=1, sort_keys=True))


async def observe(server, llm, use):
    server.answer = answer
    runs = Runs()
    output = use(llm, {"callbacks": [runs], "tags": ["mine"], "max_concurrency": 1})
    if inspect.isawaitable(output):
        output = await output
    assert server.requests
    assert not server.rejections
    return [comparable(part) for part in (server.bodies, output, runs.seen)]


async def assert_same(serve, kind, use, **settings):
    first, second = serve(kind), serve(kind)
    bare = await observe(first, first.model(**settings), use)
    wrapped = await observe(second, BudgetedChatModel(second.model(**settings)), use)
    for expected, found in zip(bare, wrapped, strict=True):
        assert found == expected


async def gathered(stream):
    return [item async for item in stream]


async def events_v2(llm, config):
    events = await gathered(llm.astream_events(CHAT, config, version="v2"))
    return [(event["event"], event["name"], event["data"]) for event in events]


def events_v3(llm, config):
    stream = llm.stream_events(CHAT, config, version="v3")
    return list(stream), stream.output


async def aevents_v3(llm, config):
    stream = await llm.astream_events(CHAT, config, version="v3")
    events, output = await gathered(stream), await stream.output
    # The stream's producer tells callbacks of the end after it has given the output.
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    return events, output


def chain(llm):
    return ChatPromptTemplate([("human", "How is {thing}?")]) | llm | StrOutputParser()


def agent(llm, **settings):
    return create_agent(llm, [read_page], system_prompt="Be brief.", **settings)


TURN = {"messages": [("human", "Read page 1.")]}
USES = {
    "invoke": lambda llm, c: llm.invoke(CHAT, c),
    "ainvoke": lambda llm, c: llm.ainvoke(CHAT, c),
    "string": lambda llm, c: llm.invoke("Hi.", c),
    "dicts": lambda llm, c: llm.invoke([{"role": "user", "content": "Hi.", "name": "ada"}], c),
    "stream": lambda llm, c: list(llm.stream(CHAT, c)),
    "astream": lambda llm, c: gathered(llm.astream(CHAT, c)),
    "batch": lambda llm, c: llm.batch([CHAT, "Hi."], c),
    "abatch": lambda llm, c: llm.abatch([CHAT, "Hi."], c),
    "generate": lambda llm, c: llm.generate([CHAT], callbacks=c["callbacks"]),
    "generate many": lambda llm, c: llm.generate([CHAT, CHAT[:2]]),
    "agenerate": lambda llm, c: llm.agenerate([CHAT], callbacks=c["callbacks"]),
    "events v2": events_v2,
    "events v3": events_v3,
    "async events v3": aevents_v3,
    "bind": lambda llm, c: llm.bind(stop=["END"]).invoke(CHAT, c),
    "config": lambda llm, c: llm.with_config(run_name="Mine", tags=["more"]).invoke(CHAT, c),
    "tools": lambda llm, c: llm.bind_tools([read_page]).invoke(CHAT, c),
    "streamed tools": lambda llm, c: list(llm.bind_tools([read_page]).stream(CHAT, c)),
    "schema": lambda llm, c: llm.with_structured_output(Parcel, method="json_schema").invoke(
        CHAT, c
    ),
    "schema with raw": lambda llm, c: llm.with_structured_output(
        Parcel, method="json_schema", include_raw=True
    ).ainvoke(CHAT, c),
    "chain": lambda llm, c: list(chain(llm).stream({"thing": "the parcel"}, c)),
    "agent": lambda llm, c: agent(llm).invoke(TURN, c),
    "async agent": lambda llm, c: agent(llm).ainvoke(TURN, c),
    "streamed agent": lambda llm, c: [
        chunk for chunk, _ in agent(llm).stream(TURN, c, stream_mode="messages")
    ],
    "agent with schema": lambda llm, c: create_agent(llm, response_format=Parcel).invoke(TURN, c),
}


@pytest.mark.parametrize("use", USES)
async def test_wire_bodies_outputs_and_callbacks_are_the_same(serve, kind, use):
    await assert_same(serve, kind, USES[use])


@pytest.mark.parametrize(
    ("kind", "name"), [(OpenAIChat, "gpt-4o"), (Anthropic, "claude-haiku-4-5")]
)
async def test_structured_output_by_a_forced_call_is_the_same(serve, kind, name):
    def use(llm, config):
        return llm.with_structured_output(Parcel, method="function_calling").invoke(CHAT, config)

    await assert_same(serve, kind, use, model=name)


@pytest.mark.parametrize("use", ["invoke", "stream", "events v2"])
@pytest.mark.parametrize(
    "settings",
    [{"streaming": True}, {"disable_streaming": True}, {"output_version": "v1"}],
    ids=str,
)
async def test_the_inner_models_own_settings_hold(serve, use, settings):
    await assert_same(serve, OpenAIChat, USES[use], **settings)


@pytest.mark.parametrize("use", ["invoke", "ainvoke"])
async def test_anthropics_caching_middleware_still_places_its_breakpoints(serve, use):
    def cached(llm, config):
        caching = AnthropicPromptCachingMiddleware(unsupported_model_behavior="raise")
        return getattr(agent(llm, middleware=[caching]), use)(TURN, config)

    await assert_same(serve, Anthropic, cached)


def test_the_inner_models_cache_is_used(serve):
    server = serve(OpenAIChat)
    llm = BudgetedChatModel(server.model(cache=InMemoryCache()))
    assert llm.invoke(CHAT).text == llm.invoke(CHAT).text
    assert len(server.requests) == 1


def test_fallbacks_keep_the_bound_tools(serve):
    failing, spare = serve(OpenAIChat), serve(OpenAIChat)
    failing.answer = lambda request: Failure(500, failing.error("Try later."))
    llm = BudgetedChatModel(failing.model()).with_fallbacks([BudgetedChatModel(spare.model())])
    llm.bind_tools([read_page]).invoke(CHAT)
    assert spare.bodies == failing.bodies
    assert spare.bodies[0]["tools"]


def test_with_retry_tries_again(serve):
    server = serve(OpenAIChat)
    server.script(Failure(500, server.error("Try later.")), "Second time.")
    retrying = BudgetedChatModel(server.model()).with_retry(wait_exponential_jitter=False)
    assert retrying.invoke(CHAT).text == "Second time."
