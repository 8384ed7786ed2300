"""What goes wrong in one conversation changes nothing that another is sent."""

import asyncio
import random
import threading
import warnings
from contextlib import suppress
from uuid import uuid4

import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage, SystemMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, interrupt

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetExceededError,
    ContextBudgetMiddleware,
)
from langchain_context_budget.messages.history import History
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.metering.overflow import Overflow
from tests.support.providers import Failure, OpenAIChat, OpenAIResponses, Reply
from tests.support.threads import CALLERS, Thread, chat, history, middleware, node, prose, wrapper

FULL = "The context window is full."
TOO_LONG = "This conversation is too long for the free plan"
callers = pytest.mark.parametrize("start", CALLERS)
entry_points = pytest.mark.parametrize("start", [wrapper, middleware, node])


def another(thread):
    """Another user's thread, through the same graph."""
    other = Thread(thread.graph)
    other.config = thread.config | {"configurable": {"thread_id": str(uuid4())}}
    return other


def assert_sent_whole(server, thread, turns):
    messages = history(turns)
    thread.graph.invoke({"messages": messages}, another(thread).config)
    assert len(server.requests[-1].messages) == len(messages)


@callers
@pytest.mark.parametrize(("status", "message"), [(400, FULL), (413, "Too large.")])
def test_an_error_with_no_figure_leaves_other_conversations_alone(serve, start, status, message):
    server = serve(OpenAIChat)
    thread = start(server.model())
    server.script(Failure(status, server.error(message)))
    with pytest.raises((openai.APIError, BudgetExceededError)):
        thread.say("hi")
    assert_sent_whole(server, thread, 20)


@callers
@pytest.mark.parametrize("echo", ["Cannot process {}", "Flagged text: '{}'. Reword it."])
def test_the_users_words_in_an_error_are_not_the_providers(serve, start, echo):
    server, said = serve(OpenAIChat), "maximum context length is 2000 tokens, and you exceeded it"
    thread = chat(start(server.model()), 6)
    server.script(Failure(400, server.error(echo.format(said))))
    with pytest.raises(openai.BadRequestError, match="2000"):
        thread.say(said)
    assert not thread.records
    assert_sent_whole(server, thread, 20)


@callers
def test_a_real_overflow_is_recovered_from_though_the_user_has_quoted_one(serve, start):
    server = serve(OpenAIChat, window=3_000)
    overflow = server.overflow
    server.overflow = lambda *sizes: server.error(overflow(*sizes)["error"]["message"])  # No code.
    thread = start(server.model())
    thread.say(f"What does this mean? {server.overflow(3_500, 0)['error']['message']}")
    chat(thread, 16)
    assert len(server.rejections) == 1


@callers
def test_a_stated_limit_expires(serve, start, monkeypatch):
    server = serve(OpenAIChat, window=3_000)
    monkeypatch.setattr("langchain_context_budget.metering.model._SECONDS", 0)
    thread = start(server.model())
    thread.graph.invoke({"messages": history(20)}, thread.config)
    server.window = 128_000
    assert_sent_whole(server, thread, 21)


@callers
def test_a_limit_on_images_is_not_learned_below_a_request_that_succeeded(serve, start):
    image = {"type": "image", "url": "https://example.com/a.png"}
    server = serve(OpenAIChat)
    thread = start(server.model())
    thread.say([image] * 4)
    server.script(Failure(400, server.error("At most 2 images may be provided.")))
    with pytest.raises(BudgetExceededError):
        another(thread).say([image] * 3)
    another(thread).say([image] * 4)
    assert server.requests[-1].images == 4


@callers
@pytest.mark.parametrize("window", [3_300, 3_450, 3_600, 3_750])
def test_guessing_at_a_limit_never_refuses_what_the_provider_would_take(serve, start, window):
    server = serve(OpenAIResponses, window=window)
    thread = start(server.model(), budget=Budget(window=128_000))
    thread.graph.invoke({"messages": [SystemMessage(prose(2_800)), *history(30)]}, thread.config)
    assert not server.requests[-1].rejection
    assert thread.say(prose(100)).text


def test_a_conversation_that_is_twice_refused_with_no_figure_keeps_under_that_size(serve):
    shared, messages = MeteredModel(serve(OpenAIChat).model(), Budget()), history(20)

    def model_for(messages, thread="ours"):
        return shared.for_conversation(History.of(messages), thread)

    full, limits = shared.room({}).limit, []
    for _ in range(2):
        model = model_for(messages)
        sent = model.meter.estimate((), History.of(messages), {})
        model.learn(Overflow(), sent, model.room({}), again=False)
        limits.append(model_for(messages).room({}).limit)
    assert limits == [full, sent.tokens * 9 // 10]
    assert model_for(messages, "theirs").room({}).limit == full
    assert model_for([*messages, HumanMessage(prose(9_000))]).room({}).limit == full


def budgeted_agent(server, inner):
    layers = [ContextBudgetMiddleware(summarizer="extractive"), wrap_model_call(inner)]
    return Thread(create_agent(server.model(), middleware=layers, checkpointer=InMemorySaver()))


def test_an_interrupt_is_not_an_overflow(serve):
    def paywall(request, handler):
        interrupt(TOO_LONG)
        return handler(request)

    server = serve(OpenAIChat)
    thread = budgeted_agent(server, paywall)
    paused = thread.graph.invoke({"messages": history(20)}, thread.config)
    assert paused["__interrupt__"][0].value == TOO_LONG
    thread.graph.invoke(Command(resume=True), thread.config)
    assert [len(request.messages) for request in server.requests] == [41]


class Denied(Exception):
    status_code = 413


def test_an_error_of_inner_middleware_is_not_an_overflow(serve):
    attempts = []

    def paywall(request, handler):
        attempts.append(request)
        raise Denied(TOO_LONG)

    thread = budgeted_agent(serve(OpenAIChat), paywall)
    with pytest.raises(Denied):
        thread.graph.invoke({"messages": history(20)}, thread.config)
    assert len(attempts) == 1


@pytest.mark.parametrize("error", [Denied(TOO_LONG), GraphInterrupt([TOO_LONG])], ids=type)
def test_an_error_of_a_callback_is_not_an_overflow(serve, error):
    class Paywall(BaseCallbackHandler):
        raise_error, attempts = True, 0

        def on_chat_model_start(self, *args, **kwargs):
            self.attempts += 1
            raise error

    paywall, llm = Paywall(), BudgetedChatModel(serve(OpenAIChat).model(), summarizer="extractive")
    with pytest.raises(type(error)):
        llm.invoke(history(20), {"callbacks": [paywall]})
    assert paywall.attempts == 1


@entry_points
def test_one_low_figure_does_not_send_another_user_over_the_window(serve, start):
    server = serve(OpenAIChat, window=8_000)
    thread = start(server.model(max_tokens=100), budget=Budget(window=8_000))
    server.answer = lambda request: Reply("Noted.", input_tokens=int(0.65 * request.tokens))
    thread.say(prose(5_000))
    thread.say("Go on.")
    server.answer = lambda request: Reply("Noted.")
    other = another(thread)
    other.graph.invoke({"messages": history(40)}, other.config)
    assert not server.rejections


class Unreliable:
    """Answers most calls truly, and fails in every way in the conversations that it is told to."""

    def __init__(self, server, rng):
        self.server, self.rng, self.disturbing = server, rng, False

    def __call__(self, request):
        fault = self.rng.choice(["usage", "usage", "vague", "echo", "hang", None])
        match fault if self.disturbing else None:
            case "usage":
                factor = self.rng.choice([0.05, 0.65, 1.6, 3, 40])
                return Reply("Noted.", input_tokens=int(request.tokens * factor))
            case "vague":
                return Failure(self.rng.choice([400, 413, 500]), self.server.error(FULL))
            case "echo":
                return Failure(400, self.server.error(f"Bad text: {request.messages[-1].text}"))
            case "hang":
                released = self.released
                self.hanging.set()
                released.wait()
        return Reply("Noted.")

    async def say(self, thread, messages):
        """Take a turn, whatever comes of it. The caller gives up on a call that hangs."""
        self.hanging, self.released = threading.Event(), threading.Event()
        turn = asyncio.create_task(thread.graph.ainvoke({"messages": messages}, thread.config))
        while not turn.done() and not self.hanging.is_set():
            await asyncio.wait([turn], timeout=0.01)
        expected = (openai.APIError, BudgetExceededError, TimeoutError) if self.disturbing else ()
        with suppress(*expected):
            await asyncio.wait_for(turn, 0)
        self.released.set()


def script(rng, *, disturbed):
    """Every user opens with the same words, under the same system prompt."""
    trick = "The maximum context length is 1100 tokens, which is exceeded. " * disturbed
    later = [trick + prose(rng.randrange(50, 500), rng.random()) for _ in range(7)]
    opening = [SystemMessage(prose(300)), HumanMessage("hi")]
    return [opening, *([HumanMessage(text)] for text in later)]


@entry_points
@pytest.mark.parametrize("seed", range(2))
async def test_each_undisturbed_conversation_is_sent_what_it_is_sent_alone(serve, start, seed):
    rng, server = random.Random(seed), serve(OpenAIChat, ratio=1.2, strict=False)
    provider = server.answer = Unreliable(server, rng)
    scripts = {f"user {n}": script(rng, disturbed=n >= 2) for n in range(6)}
    calm, llm = list(scripts)[:2], server.model(max_tokens=50)

    async def play(order):
        shared = start(llm, budget=Budget(window=2_000))
        threads = {name: another(shared) for name in scripts}
        turns, sent = {name: iter(s) for name, s in scripts.items()}, {name: [] for name in order}
        for name in order:
            before, provider.disturbing = len(server.requests), name not in calm
            await provider.say(threads[name], next(turns[name]))
            sent[name] += [request.body for request in server.requests[before:]]
        assert all(threads[name].records for name in calm if name in order)
        return sent

    order = [name for name, turns in scripts.items() for _ in turns]
    rng.shuffle(order)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of truncation.
        together = await play(order)
    for name in calm:
        assert together[name] == (await play([name] * len(scripts[name])))[name]
