import asyncio
import copy
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_openai import ChatOpenAI

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetExceededError,
    CompactionNode,
    ContextBudgetMiddleware,
    documents,
    pin,
)
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.conversation import (
    TASK,
    budgeted,
    chat,
    digests,
    history,
    opening,
    prose,
    text,
)


def lookup(order: str):
    """Find an order."""


def test_measure_reads_the_request_as_given_and_sends_nothing():
    llm, model, prompts = budgeted()
    messages = [
        *history(),
        pin(AIMessage("Kept.")),
        HumanMessage(f"{documents([prose(300)])} Why?"),
    ]
    reading = llm.measure(messages, tools=[lookup], max_tokens=500)
    assert reading.prompt_tokens == pytest.approx(
        model.get_num_tokens_from_messages(messages, [lookup]), rel=0.02
    )
    assert (reading.window, reading.reserved, reading.limit, reading.fits) == (
        3_000,
        500,
        2_500,
        False,
    )
    assert sum(reading.parts.values()) == reading.prompt_tokens
    assert reading.history > reading.documents > reading.protected > reading.system > reading.digest
    assert not model.requests and not prompts


def test_a_message_edited_in_place_is_measured_again():
    llm, messages = budgeted()[0], [*history(5), HumanMessage([{"type": "text", "text": "Hi."}])]
    before = llm.measure(messages).prompt_tokens
    messages[3].content += prose(100)
    messages[-1].content[0]["text"] += prose(100)
    assert llm.measure(messages).prompt_tokens == pytest.approx(before + 200, abs=20)


async def test_an_async_call_counts_off_the_event_loop():
    threads = set()

    def tokenizer(text):
        threads.add(threading.current_thread())
        return len(text) // 3

    await budgeted(budget=Budget(tokenizer=tokenizer))[0].ainvoke(history())
    assert threads and threading.current_thread() not in threads


def test_one_slow_count_holds_up_no_other_call():
    counting, done = threading.Event(), threading.Event()

    def tokenizer(text):
        if text == "Slow.":
            counting.set()
            assert done.wait(10)
        return 1

    llm = budgeted(budget=Budget(tokenizer=tokenizer))[0]
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm.invoke, "Slow.")
        counting.wait()
        llm.invoke("Quick.")
        done.set()
        assert slow.result().text == "OK."


async def test_sync_calls_work_inside_a_running_loop():
    heard = []

    async def listener(record):
        heard.append(record)

    assert budgeted(on_compaction=listener)[0].invoke(history()).text == "OK."
    assert len(heard) == 1 and asyncio.get_running_loop()


def test_a_compaction_is_told_everywhere_and_logged_without_text(caplog):
    heard, runs = [], RunCollectorCallbackHandler()
    llm = budgeted(on_compaction=heard.append)[0]
    with caplog.at_level(logging.INFO, "langchain_context_budget"):
        reply = llm.invoke(history(), {"callbacks": [runs]})
    (record,), (line,) = heard, caplog.messages
    assert reply.response_metadata["compactions"] == [record]
    assert record["id"] in line and "Question" not in line and "Summary" not in line
    assert runs.traced_runs[0].name == "summarize"
    assert runs.traced_runs[-1].metadata["compactions"] == [line]


def test_a_listener_that_raises_does_not_cost_the_call(caplog):
    assert budgeted(on_compaction=lambda record: 1 / 0)[0].invoke(history()).text == "OK."
    assert "ZeroDivisionError" in caplog.text


async def test_every_way_of_calling_compacts_and_says_so():
    async def astream(llm):
        chunks = [chunk async for chunk in llm.astream(history())]
        return sum(chunks[1:], chunks[0])

    async def events(llm):
        return await (await llm.astream_events(history(), version="v3"))

    async def agenerate(llm):
        return (await llm.agenerate([opening(), history()])).generations[1][0].message

    chunks = list(budgeted()[0].stream(history()))
    replies = [
        sum(chunks[1:], chunks[0]),
        budgeted()[0].stream_events(history(), version="v3").output,
        budgeted()[0].generate([history()]).generations[0][0].message,
        budgeted()[0].bind(stop=["x"]).batch([history()])[0],
        *[await call(budgeted()[0]) for call in (astream, events, agenerate)],
    ]
    assert [(r.text, len(r.response_metadata["compactions"])) for r in replies] == [("OK.", 1)] * 7


async def test_events_show_the_compaction_and_nothing_of_the_summarizer():
    summarizer = ScriptedChatModel(replies=["Secret summary."])
    llm = BudgetedChatModel(ScriptedChatModel(window=3_000), summarizer=summarizer)
    events = [event async for event in (llm | StrOutputParser()).astream_events(history())]
    assert [e["name"] for e in events if e["event"] == "on_custom_event"] == ["compaction"]
    assert (
        "".join(e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream")
        == "OK."
    )


def test_a_refusal_costs_nothing_to_retry_and_falls_back_to_a_larger_model():
    small, model, prompts = budgeted()
    large = BudgetedChatModel(ScriptedChatModel(window=20_000, replies=["Large."]))
    chain = small.with_fallbacks([large]).bind_tools([lookup])
    messages = [*history()[:-1], HumanMessage(prose(5_000))]
    assert chain.invoke(messages).text == "Large."
    assert large.requests == [messages]
    with pytest.raises(BudgetExceededError) as refusal:
        small.with_retry(wait_exponential_jitter=False).invoke(messages)
    assert not model.requests and not prompts
    assert isinstance(refusal.value, ContextOverflowError) and isinstance(refusal.value, ValueError)
    assert pickle.loads(pickle.dumps(refusal.value)).reading == refusal.value.reading


def test_settings_given_to_the_wrapper_reach_a_copy_of_the_model():
    class Starts(BaseCallbackHandler):
        count = 0

        def on_chat_model_start(self, *args, **kwargs):
            self.count += 1

    starts = Starts()
    llm, model, _ = budgeted(cache=InMemoryCache(), callbacks=[starts])
    first, second = llm.invoke(history()), llm.invoke(history())
    assert (starts.count, len(model.requests), model.cache) == (2, 1, None)
    assert (
        "compactions" in first.response_metadata and "compactions" not in second.response_metadata
    )


def test_the_wrapper_has_the_models_attributes_and_can_be_copied():
    llm = BudgetedChatModel(ChatOpenAI(model="gpt-4.1", api_key="unused", temperature=0.5))
    assert (llm.model_name, llm.profile, llm._llm_type) == (
        "gpt-4.1",
        llm.llm.profile,
        "openai-chat",
    )
    cold = llm.model_copy(update={"temperature": 0, "budget": Budget(window=999)})
    assert (cold.llm.temperature, cold.measure("Hi.").window, llm.temperature) == (0, 999, 0.5)
    scripted = BudgetedChatModel(ScriptedChatModel(window=3_000), summarizer="extractive")
    for twin in (copy.deepcopy(scripted), pickle.loads(pickle.dumps(scripted))):
        assert twin.invoke(history()).text == "OK." and not scripted.requests


def test_a_model_that_keeps_its_tools_in_a_field_is_still_budgeted():
    class Keeper(GenericFakeChatModel):
        def bind_tools(self, tools, **kwargs):
            return self.model_copy()

    llm = BudgetedChatModel(Keeper(messages=iter(["Hi."])), budget=Budget(window=1_000))
    schema = {"name": "big", "description": prose(2_000), "parameters": {"type": "object"}}
    with pytest.raises(BudgetExceededError, match="tools and schemas"):
        llm.bind_tools([schema]).invoke(TASK)


def test_a_binding_that_hides_the_model_is_an_error():
    class Hider(ScriptedChatModel):
        def bind_tools(self, tools, **kwargs):
            return RunnableLambda(self.invoke)

    with pytest.raises(NotImplementedError, match="would not be budgeted"):
        BudgetedChatModel(Hider()).bind_tools([lookup])


def test_compact_folds_now_with_a_focus_and_later_calls_send_the_result():
    llm, model, prompts = budgeted(50_000)
    record = llm.compact(history()[:-1], focus="the migration details")
    llm.invoke(history())
    assert record["reason"] == "requested" and "the migration details" in prompts[0]
    assert digests(model.requests[0])[0].text == record["digest"]
    assert llm.compact(opening()) is None


@pytest.mark.parametrize(
    "build",
    [
        lambda: Budget(keep_turn=4),
        lambda: Budget(trigger=80),
        lambda: Budget(window="32k"),
        lambda: Budget(window=1_000, reserve=1_000),
        lambda: Budget(steps=["summarise"]),
        lambda: Budget(refetchable="read_file"),
        lambda: Budget(tokenizer="gpt2"),
        lambda: BudgetedChatModel(ScriptedChatModel(), summariser="extractive"),
        lambda: BudgetedChatModel(ScriptedChatModel(), summarizer="extractiv"),
        lambda: BudgetedChatModel(ScriptedChatModel(), budget="32k"),
        lambda: BudgetedChatModel(ScriptedChatModel() | str),
        lambda: CompactionNode(ScriptedChatModel(), keep_transcripts=True),
        lambda: CompactionNode(ScriptedChatModel(), budget=0),
        lambda: ContextBudgetMiddleware(window=1_000),
        lambda: ContextBudgetMiddleware(budget={"window": 1_000}),
    ],
)
def test_a_wrong_setting_is_an_error_at_construction(build):
    with pytest.raises((TypeError, ValueError)):
        build()


@pytest.mark.parametrize(
    ("error", "extra"),
    [
        ("prompt is too long: 900000 tokens > 50000 maximum", []),
        ("Your input exceeds the context window.", [{"type": "file", "file_id": "file-1"}]),
    ],
    ids=["the window is confirmed", "a file may be at fault"],
)
def test_one_miscounted_request_does_not_shrink_everyones_room(error, extra):
    model = ScriptedChatModel(window=50_000, replies=[ContextOverflowError(error), "OK."])
    llm = BudgetedChatModel(model, summarizer="extractive")
    messages = [*opening(), AIMessage("Yes?"), HumanMessage(["See.", *extra]), *history()[2:]]
    assert llm.invoke(messages).response_metadata["compactions"][0]["reason"] == "overflow"
    assert llm.measure("Another conversation.").limit == 50_000 - model.max_tokens
    llm.invoke([*messages, *chat(99)])
    assert text(model.requests[2]).startswith(text(model.requests[1]))
