"""The side-by-side benchmark's instruments, on a transcript whose answers are known."""

import gzip
import json
from collections import Counter
from dataclasses import replace

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_openai_messages

from tests.benchmarks import limits, speed
from tests.benchmarks.__main__ import main
from tests.benchmarks.contenders import CONTENDERS, agent, graph, installed
from tests.benchmarks.needs import holds, needed, needs_of
from tests.benchmarks.playback import Outcome, play
from tests.benchmarks.provider import REPLY, Strict, prompt_tokens, summarizing
from tests.benchmarks.quality import paired
from tests.benchmarks.synthetic import LOOKUP, calling, history, prose
from tests.benchmarks.transcripts import Conversation, halves

TURNS = 12


def asking(**arguments):
    return AIMessage("", tool_calls=[{"name": "lookup", "args": arguments, "id": "asked"}])


@pytest.fixture(scope="module")
def row():
    """A tool loop whose last call needs an id from its first result, after a user speaks."""
    messages = history(2 * TURNS, 400)
    messages[2].content += " Its parcel is PCL-77120."
    messages += [HumanMessage("Where is the parcel?"), asking(order="PCL-77120")]
    messages += [ToolMessage("In Oslo.", tool_call_id="asked"), AIMessage("It is in Oslo.")]
    recorded = [{"role": "system", "content": "Be brief."}, *convert_to_openai_messages(messages)]
    return {"id": "one", "source": "here", "kind": "shop", "tools": [LOOKUP], "messages": recorded}


def played(build, row, window="quarter"):
    conversation = Conversation.of(row)
    summarize = summarizing(conversation.messages)
    return play(build, conversation, conversation.window(window), needs_of(conversation), summarize)


def strict(window):
    bill = Counter()
    return Strict(answer=lambda _: AIMessage("OK."), window=window, bill=bill.update), bill


def test_a_value_is_needed_only_if_it_is_exact_and_came_earlier():
    reply = asking(command="cat src/app.py lib/load_all.py && open ORD-17 ORD-99 SHOP_1")
    earlier = "open src/app.py, call load_all for ORD-17 and ORD-991 in SHOP_1"
    assert needed(reply, earlier, given="You run SHOP_1.") == ["ORD-17", "load_all", "src/app.py"]


def test_a_piece_of_a_longer_word_is_not_the_value():
    assert not holds("ORD-171 XORD-17", "ORD-17")
    assert holds(r"first\nORD-17.", "ORD-17")


def test_the_provider_caches_only_an_unchanged_prefix():
    model, bill = strict(5_000)
    first, second, other = HumanMessage("one"), AIMessage("two"), HumanMessage("three")
    for request in ([first], [first, second], [other, second]):
        model.invoke(request)
    assert bill["cached"] == prompt_tokens([first])
    assert bill["fresh"] == prompt_tokens([first, second, other, second])


def test_the_provider_rejects_one_token_too_many_and_broken_pairs():
    task = HumanMessage("Hello.")
    window = prompt_tokens([task]) + REPLY
    assert strict(window)[0].invoke([task]).usage_metadata["input_tokens"] == window - REPLY
    model, bill = strict(window - 1)
    with pytest.raises(ContextOverflowError):
        model.invoke([task])
    for broken in ([calling()], [calling(), task], [ToolMessage("?", tool_call_id="none")]):
        with pytest.raises(ValueError, match="tool"):
            model.invoke([task, *broken])
    assert bill == {"rejected": 4}


def test_the_summary_has_200_words_whatever_the_prompt_says():
    text = prose(2_000)
    summarize = summarizing([HumanMessage(text)])
    summary = summarize([HumanMessage(text)]).text
    assert len(summary.split()) == 200
    assert summarize([HumanMessage(f"Summarize this well.\n<log>{text}</log>")]).text == summary


def test_cost_weighs_the_cache_and_the_summarizer():
    model, summarizer = Counter(cached=1000, fresh=7, output=99), Counter(fresh=400, output=40)
    assert Outcome(model=model, summarizer=summarizer).cost == 100 + 7 + 100 + 50


def test_pairs_leave_out_a_conversation_that_either_side_fails():
    own = Outcome(calls=3, needed=9, lost=["a"], model=Counter(fresh=10))
    peer = replace(own, lost=[*"abcd"], model=Counter(fresh=20))
    runs = [{"own": own, "peer": peer}, {"own": own, "peer": replace(peer, error="died")}]
    assert [*paired(runs, "own", "peer").values()][2:] == [1, 3, 9, 1, 4, 0.25, 0.5]


def test_sources_of_one_kind_go_to_different_halves(row):
    sources = {"a": "chat", "b": "chat", "c": "code", "d": "code"}
    half = halves([Conversation.of(row | {"source": s, "kind": k}) for s, k in sources.items()])
    assert half["a"] != half["b"]
    assert half["c"] != half["d"]


@pytest.mark.parametrize("build", [graph, agent])
def test_with_room_to_spare_each_token_is_fresh_once_and_nothing_is_lost(row, build):
    outcome, conversation = played(build, row, "32k"), Conversation.of(row)
    assert (outcome.error, outcome.calls, outcome.needed) == (None, TURNS + 2, 1)
    assert (outcome.lost, outcome.no_task, outcome.no_latest) == ([], 0, 0)
    assert outcome.model["fresh"] == conversation.size(conversation.messages[:-1])


def test_an_overflow_and_a_forgotten_value_are_counted(row):
    bare, trimmed = played(graph, row), played(CONTENDERS["trim-messages"], row)
    assert "ContextOverflowError" in bare.error
    assert bare.model["rejected"] == 1
    assert [value for _, value in trimmed.lost] == ["PCL-77120"]
    assert trimmed.no_task == trimmed.no_latest + 2


@pytest.mark.parametrize("name", sorted(CONTENDERS.keys() - {"bare"}))
def test_every_contender_is_set_up_to_finish(row, name):
    if not installed(name):
        pytest.skip("This peer is not installed.")
    # As they come, these two do not allow for a reply that takes a quarter of the window.
    outcome = played(
        CONTENDERS[name], row, "6k" if name in ("summarization", "deepagents") else "quarter"
    )
    assert (outcome.error, outcome.calls) == (None, TURNS + 2)


def test_the_command_prints_tables(row, tmp_path, capsys):
    (tmp_path / "shop.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    main([str(tmp_path), "quality", "--half=all", "--contenders", "node", "--windows", "4k", "1k"])
    printed = capsys.readouterr().out
    assert f"| node | 1 of 1 | 0 | 0 | {TURNS + 2} | 0 | 0 |" in printed
    assert "1k window (1 left out" in printed


@pytest.mark.parametrize("mode", ["sync", "async"])
async def test_every_loop_is_timed_for_the_same_steps(mode):
    times = await speed.steps(["node"], 20, speed.ROOMY, mode, repeats=1)
    assert [*map(len, times.values())] == [speed.STEPS] * 3


def test_all_checkpoints_weigh_more_than_the_latest():
    sizes = limits.checkpoints("node", steps=5)
    assert 0 < sizes["The latest"] <= sizes["The largest"] < sizes["All checkpoints"]
