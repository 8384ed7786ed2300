import copy
import json
from itertools import pairwise

import pytest
from langchain_core.messages import convert_to_messages
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetState,
    CompactionLog,
    CompactionNode,
    replay,
)
from langchain_context_budget.reporting import playback
from langchain_context_budget.reporting.costs import Bill, cost
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.recorded import TOOLS, agent, chat

THREAD = {"configurable": {"thread_id": "t"}}


def run_of(*args, **kwargs):
    [run] = replay(*args, progress=False, **kwargs).runs
    return run


def test_each_call_is_counted_as_the_wrapper_counts_it():
    messages = agent(20)
    run = run_of({"messages": messages, "tools": TOOLS}, 3_000)
    llm = BudgetedChatModel(ChatOpenAI(model="gpt-4.1", api_key="unused"), budget=run.budget)
    asked = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    readings = [llm.measure(messages[:at], tools=TOOLS) for at in asked]
    assert [call.bare for call in run.calls] == [reading.prompt_tokens for reading in readings]
    fatal = next(n for n, reading in enumerate(readings) if reading.prompt_tokens > reading.limit)
    assert run.dies_at == run.calls[fatal].turn == fatal + 2


def test_a_long_conversation_stays_under_the_limit_and_is_not_changed():
    messages = convert_to_messages(chat(120))
    before = copy.deepcopy(messages)
    run = run_of(messages, 3_000)
    assert run.refused_at is None
    assert run.peak <= run.limit < run.bare_peak
    sent = {call.turn: call.sent for call in run.calls}
    assert [sent[e.turn] for e in run.log.events] == [r["tokens_after"] for r in run.log] != []
    assert messages == before


def test_a_conversation_that_fits_is_left_alone():
    run = run_of(chat(10), 8_000)
    assert (run.dies_at, len(run.log), run.lost) == (None, 0, [])
    assert run.cost == run.bare_cost > 0


def test_what_cannot_fit_is_reported_as_refused():
    messages = chat(10)
    messages[5]["content"] = "word " * 5_000
    run = run_of(messages, 3_000)
    assert run.refused_at == run.dies_at == 6
    assert "never shed" in run.refusal
    assert [call.sent is None for call in run.calls] == [False, False, True, True, True]
    assert run.cost is None


def test_a_greeting_is_no_call_and_an_unanswered_question_is_one():
    run = run_of([("ai", "Hello."), ("user", "Hi."), ("ai", "Yes?"), ("user", "Well?")], 3_000)
    assert [call.turn for call in run.calls] == [3, 5]


def test_only_a_compaction_breaks_the_cache():
    run = run_of(chat(200), 6_000)
    compacted = {event.turn for event in run.log.events}
    for before, call in pairwise(run.calls):
        assert (call.cached < before.sent) == (call.turn in compacted)
    assert 0 < run.cost < run.bare_cost


def test_cost_is_the_list_price_with_the_repeated_prefix_cached():
    run = run_of(chat(4, words=2_000), 50_000)
    first, second = run.calls
    fresh, replies = second.sent, first.reply + second.reply
    assert run.cost == pytest.approx((fresh * 2 + first.sent * 0.5 + replies * 8) / 1e6)


def test_a_value_is_lost_when_a_reply_uses_it_and_the_request_lacks_it():
    def listing(step):
        return " ".join(f"SKU-{step}-{n}" for n in range(100))

    messages = agent(30, result=listing)
    messages[-1]["content"] = listing(10) + " SKU-29-5 NEW-1234"
    small, large = replay(messages, [4_000, 100_000], progress=False).runs
    assert small.needed == large.needed == 101
    assert large.lost == []
    assert {loss.value[:7] for loss in small.lost} == {"SKU-10-"}
    trail = small.find(small.lost[-1].value + " ")
    assert (trail.turns, trail.role) == ([12, 32], "tool")
    assert "Turn 32 brings it up again." in repr(trail)
    assert 12 < trail.forgotten.turn <= small.lost[-1].turn


def test_a_model_gives_its_window_its_counting_and_its_prices():
    claude = run_of(agent(3), model="anthropic:claude-sonnet-4-5", tools=TOOLS)
    gpt = run_of(agent(3), model="gpt-4o", tools=TOOLS)
    assert (claude.window, gpt.window) == (200_000, 128_000)
    assert claude.peak > gpt.peak + 300
    assert run_of(agent(3), 4_000, model="my-own").cost is None


def test_a_working_limit_is_not_the_bare_models_death():
    run = run_of(chat(100), Budget(max_prompt=2_000), model="gpt-4o")
    assert run.dies_at is None
    assert run.peak <= 2_000


def test_only_the_summarizer_is_called():
    model, writer = ScriptedChatModel(window=3_000), ScriptedChatModel(replies=["In short."])
    run = run_of(chat(60), model=model, summarizer=writer)
    assert model.requests == []
    assert "In short." in run.log.records[-1]["digest"]


@pytest.fixture
def seen(monkeypatch):
    """The last message of each state that the node is shown."""
    seen, invoke = [], CompactionNode.invoke

    def watched(node, state, config):
        seen.append(state["messages"][-1])
        return invoke(node, state, config)

    monkeypatch.setattr(CompactionNode, "invoke", watched)
    return seen


def test_skipping_the_node_far_under_the_trigger_changes_nothing(seen, monkeypatch):
    messages = agent(600, result=lambda step: f"Order {step} is on its way.")
    quick = run_of(messages, 16_000)
    assert len(seen) < len(quick.calls) * 0.7
    monkeypatch.setattr(playback, "_LONG", 10_000)
    assert len(quick.log) > 0
    assert run_of(messages, 16_000).calls == quick.calls


def test_once_something_is_shed_the_node_sees_every_user_turn(seen, monkeypatch):
    monkeypatch.setattr(playback, "_LONG", 0)
    messages = chat(100)
    first = run_of(messages, 6_000).log.events[0].turn
    later = [message["content"] for message in messages[first - 1 :: 2]]
    assert [message.text for message in seen[-len(later) :]] == later
    assert len(seen) < 50


def test_summaries_are_priced_at_the_summarizers_own_rates():
    summarizer = ScriptedChatModel(replies=["In short."], model_name="gpt-4.1-mini", window=50_000)
    paid, free = (run_of(chat(60), 3_000, summarizer=s) for s in (summarizer, "extractive"))
    unpriced = run_of(chat(60), 3_000, summarizer=ScriptedChatModel(replies=["In short."]))
    read = sum(map(summarizer.get_num_tokens_from_messages, summarizer.requests))
    replies = [Bill(call.sent, call.cached, call.reply) for call in paid.calls]
    assert paid.cost - cost("gpt-4.1", replies) == pytest.approx(read * 0.4 / 1e6, rel=0.05)
    assert (unpriced.cost, free.cost > 0) == (None, True)


def test_repeated_ids_do_not_merge_messages():
    plain = run_of(chat(60), 3_000)
    assert run_of([{**m, "id": "same"} for m in chat(60)], 3_000).calls == plain.calls


def test_files_and_budgets_are_compared(tmp_path):
    path = tmp_path / "all.jsonl"
    path.write_text("\n".join(json.dumps(chat(turns)) for turns in (4, 60, 120)))
    result = replay(path, [3_000, Budget(window=5_000, keep_turns=2)], progress=False)
    budgets = json.loads(json.dumps(result.to_dict()))["budgets"]
    assert [(b["budget"], b["died"], len(b["runs"])) for b in budgets] == [
        ("window 3,000", 2, 3),
        ("window 5,000, keep_turns=2", 1, 3),
    ]
    with pytest.raises(ValueError, match="6 runs"):
        result.find("ORD-0003")


def test_without_a_window_it_says_what_to_give():
    with pytest.raises(ValueError, match="Give a window"):
        replay(chat(4))


@pytest.mark.parametrize("keep_transcript", [False, True])
def test_a_checkpointed_thread_comes_back_whole(keep_transcript):
    model = ScriptedChatModel(window=2_000)
    node = CompactionNode(model, summarizer="extractive", keep_transcript=keep_transcript)
    builder = StateGraph(BudgetState).add_edge(START, "compact")
    builder.add_sequence([("compact", node), ("model", lambda _: {"messages": [("ai", "OK.")]})])
    graph = builder.compile(checkpointer=InMemorySaver())
    said = [message["content"] for message in chat(60)[1::2]]
    for text in said:
        graph.invoke({"messages": [("user", text)]}, THREAD)

    log = CompactionLog.from_thread(graph, THREAD)
    assert [m.text for m in log.messages] == [text for s in said for text in (s, "OK.")]
    assert len(log) > 1
    for event in log.events:
        assert all(entry.message for taken in event.went for entry in taken.entries)
        assert (event.stayed[0].turn, event.stayed[-1].turn) == (1, event.turn - 1)
    assert run_of(graph, 100_000, config=THREAD).turns == 60
