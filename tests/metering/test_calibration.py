import random
import warnings
from collections.abc import Callable

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from langchain_context_budget import Budget, BudgetedChatModel
from langchain_context_budget.messages.history import History
from langchain_context_budget.metering.model import MeteredModel
from tests.support.metered import TEXTS, chinese, numbers, o200k, prose
from tests.support.providers import PROVIDERS, OpenAIChat, Reply


def honest(messages):
    return sum(o200k(message.text) + 4 for message in messages) + 3


def small_vocabulary(messages):
    """Counts about as SmolLM2 does: each digit alone, and Chinese in pieces of a character."""
    text = "".join(message.text for message in messages)
    extra = sum(0.6 * c.isdigit() + 1.4 * (not c.isascii()) + 0.1 * (c in '{}":,') for c in text)
    return round(1.07 * honest(messages) + extra + len(messages))


class Reporting(BaseChatModel):
    """Reports whatever `count` says of each request."""

    count: Callable = honest
    model_name: str = "gpt-4o"
    details: dict = {}  # noqa: RUF012
    reply: dict = {"content": "Noted."}  # noqa: RUF012

    @property
    def _llm_type(self):
        return "reporting"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        tokens = self.count(messages)
        usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        usage = None if tokens is None else {**usage, "input_token_details": self.details}
        reply = AIMessage(**self.reply, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=reply)])


@pytest.fixture(autouse=True)
def no_false_alarms():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*truncated")
        yield


def budgeted(llm=None, window=100_000, **fields):
    llm = llm or Reporting(**fields)
    return BudgetedChatModel(llm, budget=Budget(window=window), summarizer="extractive")


def converse(llm, texts):
    messages = []
    for text in texts:
        messages.append(HumanMessage(text))
        messages.append(llm.invoke(messages))
    return [*messages, HumanMessage("Go on.")]


def turns(count, size=500, text=prose):
    return [text(size, seed) for seed in range(count)]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("streamed", [False, True])
def test_reported_usage_anchors_the_prompt_that_it_measured(provider, streamed):
    with provider(ratio=1.5) as server:
        llm = budgeted(server.model(max_tokens=100))
        before = llm.measure(prose(3_000))
        list(llm.stream(prose(3_000))) if streamed else llm.invoke(prose(3_000))
        after = llm.measure(prose(3_000))
    assert before.prompt_tokens < after.prompt_tokens == server.requests[0].tokens
    assert after.margin < 0.02 * after.prompt_tokens


def test_an_anchor_does_not_outlive_an_edit_or_another_system_prompt():
    llm = budgeted()
    messages = converse(llm, turns(3))
    for changed in ([SystemMessage(prose(400)), *messages], [HumanMessage("Hi."), *messages[1:]]):
        assert llm.measure(changed).prompt_tokens == honest(changed)


def test_usage_on_an_old_reply_is_not_an_anchor():
    usage = {"input_tokens": 90_000, "output_tokens": 5, "total_tokens": 90_005}
    messages = [HumanMessage("Hi."), AIMessage("Hello.", usage_metadata=usage), HumanMessage("Go.")]
    assert budgeted().measure(messages).prompt_tokens == honest(messages)


def shortened(messages, text):
    """The conversation without its middle, which no reported figure has measured."""
    return [messages[0], messages[-2], HumanMessage(text)]


@pytest.mark.parametrize("ratio", [0.8, 1.4, 2.2])
def test_a_ratio_outlasts_a_compaction_and_stays_in_its_conversation(ratio):
    llm = budgeted(count=lambda messages: round(ratio * honest(messages)))
    later = shortened(converse(llm, turns(4)), prose(4_000, seed=9))
    reading = llm.measure(later)
    assert reading.prompt_tokens == pytest.approx(ratio * honest(later), rel=0.06)
    assert not reading.exact
    assert llm.measure(later[-1:]).prompt_tokens == honest(later[-1:])


def test_a_conversation_is_recognized_from_its_text_alone():
    llm = budgeted(count=lambda messages: 2 * honest(messages))
    messages = converse(llm, turns(4))
    resent = [{"role": message.type, "content": message.text} for message in messages]
    assert llm.measure(resent).prompt_tokens == pytest.approx(2 * honest(messages), rel=0.01)


def test_a_meter_for_a_conversation_counts_any_of_its_text_as_its_provider_does():
    llm, said = Reporting(count=lambda messages: 2 * honest(messages)), [HumanMessage(prose(900))]
    shared = MeteredModel(llm, Budget(window=100_000))
    ours = shared.for_conversation(History.of(said), "ours")
    ours.commit(ours.meter.estimate((), History.of(said), {}), llm.invoke(said))
    unrelated = History.of([HumanMessage("Hi.")])
    for thread, tokens in [("ours", 2_000), ("theirs", 1_000)]:
        meter = shared.for_conversation(unrelated, thread).meter
        assert meter.count(prose(1_000)) == pytest.approx(tokens, rel=0.06)


def test_one_low_figure_frees_no_room():
    factors = iter([1, 0.65])
    llm = budgeted(count=lambda messages: round(honest(messages) * next(factors)))
    messages = converse(llm, [prose(100), prose(9_000)])
    reading = llm.measure(messages)
    assert reading.prompt_tokens + reading.margin >= 0.97 * honest(messages)


def test_the_size_stated_by_an_overflow_error_rescales_smaller_requests_too():
    with OpenAIChat(window=8_000, ratio=4) as server:
        llm = budgeted(server.model(max_tokens=100), window=8_000)
        roles = (HumanMessage, AIMessage)
        messages = [roles[at % 2](text) for at, text in enumerate(turns(21, size=200))]
        later = [messages[0], llm.invoke(messages), HumanMessage(prose(1_000))]
    assert len(server.rejections) == 1
    assert llm.measure(later).prompt_tokens == pytest.approx(4 * honest(later), rel=0.1)


def test_the_margin_narrows_only_for_kinds_of_text_that_were_seen():
    llm = budgeted(count=small_vocabulary, model_name="local")
    first = llm.measure(prose(1_000, seed=9))
    messages = converse(llm, turns(10))
    assert llm.measure(shortened(messages, prose(500))).margin < 0.8 * first.margin
    for unseen in ([*messages[:-1], HumanMessage(text(400))] for text in (chinese, numbers)):
        reading = llm.measure(unseen)
        assert reading.prompt_tokens + reading.margin >= small_vocabulary(unseen)


@pytest.mark.parametrize("name", ["gpt-4o", "claude-sonnet-4-5", "local"])
@pytest.mark.parametrize("seed", range(3))
def test_a_small_model_under_any_name_is_never_undercounted(name, seed):
    rng, messages = random.Random(seed), []
    with OpenAIChat() as server:
        llm = budgeted(server.model(model=name))
        for turn in range(20):
            # Dropping the middle now and then leaves a request that no anchor covers.
            messages = [*messages[:2], *messages[-2:]] if len(messages) > 8 else messages
            messages.append(HumanMessage(rng.choice(TEXTS)(rng.choice([50, 250]), turn)))
            reading, truth = llm.measure(messages), small_vocabulary(messages)
            assert 0 <= reading.prompt_tokens + reading.margin - truth < 1_000
            server.script(Reply("Noted.", input_tokens=truth))
            messages.append(llm.invoke(messages))


def test_a_prompt_that_we_are_not_shown_is_learned_as_a_constant():
    llm = budgeted(count=lambda messages: honest(messages) + 5_000)
    messages = converse(llm, turns(5, size=100))
    longer = shortened(messages, prose(3_000))
    assert llm.measure(longer).prompt_tokens == pytest.approx(honest(longer) + 5_000, rel=0.02)
    assert llm.measure(prose(3_000)).prompt_tokens == pytest.approx(3_007, rel=0.02)


@pytest.mark.parametrize(
    "fields",
    [
        {"count": lambda messages: None},
        {"count": lambda messages: 0},
        {"count": lambda messages: 10},
        {"count": lambda messages: 100},
        {"count": lambda messages: 50_000},
        {"count": lambda messages: honest(messages) * (12 if len(messages) % 4 == 1 else 1)},
        {"count": lambda messages: honest(messages) - 400, "details": {"cache_read": 400}},
        {"count": honest, "details": {"cache_read": 300, "cache_creation": 100}},
        {"count": lambda messages: honest(messages[-2:])},
        {
            "count": lambda messages: honest(messages) * 2,
            "reply": {"content": [{"type": "server_tool_use", "name": "web_search", "input": {}}]},
        },
        {
            "count": lambda messages: honest(messages) * 2,
            "reply": {"content": "Found.", "response_metadata": {"grounding_metadata": {"a": 1}}},
        },
    ],
    ids=[
        *("absent", "zero", "toy", "larger-toy", "huge", "inflated", "cache-left-out"),
        *("cache-included", "uncached-only", "server-tool", "grounding"),
    ],
)
def test_a_figure_that_does_not_measure_the_prompt_misleads_nothing(fields):
    llm = budgeted(**fields)
    messages = converse(llm, turns(6))
    for request in (messages, [HumanMessage(prose(3_000))]):
        assert llm.measure(request).prompt_tokens == pytest.approx(honest(request), rel=0.02)


def test_an_excess_that_grows_with_every_reply_is_believed_and_goes_with_those_replies():
    def with_reasoning(messages):
        return honest(messages) + 3_000 * sum(message.type == "ai" for message in messages)

    llm = budgeted(count=with_reasoning)
    messages = converse(llm, turns(12, size=100))
    assert llm.measure(messages).prompt_tokens == pytest.approx(with_reasoning(messages), rel=0.02)
    later = shortened(messages, prose(5_000))
    assert llm.measure(later).prompt_tokens == pytest.approx(with_reasoning(later), abs=2_000)


def test_one_inflated_figure_is_forgotten_at_the_next():
    factors = iter([1, 2, 1, 1])
    llm = budgeted(count=lambda messages: honest(messages) * next(factors))
    messages = converse(llm, turns(4))
    assert llm.measure(messages).prompt_tokens == pytest.approx(honest(messages), rel=0.01)


def test_a_constant_toy_figure_is_not_taken_for_truncation():
    llm = budgeted(count=lambda messages: 1_000)
    messages = converse(llm, turns(8, size=400))
    assert llm.measure(messages).prompt_tokens >= honest(messages)


@pytest.mark.parametrize("sizes", [[6_000], [1_000, 900, 900]], ids=["at-once", "gradually"])
def test_a_count_that_stops_at_the_servers_window_is_truncation_and_teaches_nothing(sizes):
    llm = budgeted(count=lambda messages: min(honest(messages), 2_048), model_name="local")
    with pytest.warns(RuntimeWarning, match="truncated"):
        messages = converse(llm, [prose(size) for size in sizes])
    assert llm.measure(messages).prompt_tokens > 0.95 * honest(messages)
