"""How notes are written, kept, condensed and paid for. Every summarizer here is scripted."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from langchain_context_budget import Budget, BudgetedChatModel
from langchain_context_budget.compaction import policy
from langchain_context_budget.digest import summarizer as summarizing
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.conversation import (
    Prompts,
    Thread,
    chat,
    digests,
    history,
    opening,
    part,
    prose,
    step,
    steps,
)
from tests.support.providers import Anthropic, OpenAIChat, Reply


def turns_in(prompt):
    return prompt.partition("<turns>")[2]


def talk(thread, turns, start=0):
    for n in range(start, start + turns, 5):
        sent = thread.send(*(message for k in range(n, n + 5) for message in chat(k)))
    return sent


def wordy(prompt):
    """Notes that use their allowance: a line for each answer that was read."""
    if prompt.startswith("Shorten"):
        return "Much was discussed."
    lines = [
        f"- Answer {n} was on pots, glazes and kilns."
        for n in re.findall(r"Answer (\d+)", turns_in(prompt))
    ]
    return f"<notes>{'\n'.join(lines)}</notes><rules></rules><now>Pots, at {len(lines)}.</now>"


def test_notes_are_appended_and_the_old_ones_keep_their_bytes(entry):
    thread = Thread(entry, 6_000)
    thread.send(*opening())
    talk(thread, 150)
    first, second = (record["digest"] for record in thread.records[:2])
    assert second.startswith(first[: first.rindex("</notes>")])
    assert "Summary number 1." in thread.summarizer[-1].partition("<turns>")[0]
    assert sum("Answer 3:" in prompt for prompt in thread.summarizer) == 1


def test_notes_are_condensed_with_the_task_and_the_work_in_hand_in_view(entry):
    asked = []
    thread = Thread(entry, summarizer=lambda prompt: asked.append(prompt) or wordy(prompt))
    thread.send(*opening())
    talk(thread, 120)
    prompt = next(prompt for prompt in asked if prompt.startswith("Shorten"))
    assert f"<task>{opening()[-1].text}</task>\n<now>Pots, at " in prompt


def test_the_work_in_hand_is_rewritten(entry):
    thread = Thread(entry, summarizer=wordy, auto_recall=False)
    thread.send(*opening())
    assert len(part(talk(thread, 80), "now")) == 1


def test_old_notes_are_condensed_and_the_digest_stays_bounded(entry):
    thread = Thread(entry, summarizer=wordy, auto_recall=False)
    thread.send(*opening())
    sent = talk(thread, 250)
    assert part(sent, "notes")[0] == "Much was discussed."
    assert "Older notes are no longer shown." in digests(sent)[0].text
    assert max(thread.model.get_num_tokens(r["digest"]) for r in thread.records) < 1_300
    hidden = "".join(text for r in thread.records for text in r.get("notes", {}).values())
    assert "- Answer 2 was on pots, glazes and kilns." in hidden


@pytest.mark.parametrize("summarizer", [wordy, "extractive", lambda prompt: prose(900)])
def test_digest_words_bounds_the_notes(summarizer):
    thread = Thread("wrapper", 6_000, summarizer=summarizer, digest_words=60, auto_recall=False)
    thread.send(*opening())
    sent = talk(thread, 150)
    written = " ".join([*part(sent, "notes"), *part(sent, "excerpts"), *part(sent, "now")])
    assert 0 < len(written.split()) <= 60 + 20  # The sections' own headings.


def test_parts_of_one_fold_are_written_side_by_side(entry):
    barrier = threading.Barrier(2, timeout=30)

    def summarize(prompt):
        barrier.wait() if "Answer 1:" in prompt or "<now>" in prompt else None
        return "Notes."

    thread = Thread(entry, 16_000, summarizer=summarize)
    thread.send(*history(220))
    assert thread.records[0]["summarizer"]["calls"] > 1
    assert thread.records[0]["summarizer"]["failure"] is None


def test_the_users_instructions_reach_the_summarizer_as_plain_text(entry):
    thread = Thread(entry, summary_prompt="Keep every {sku} and {0}.")
    thread.send(*history())
    assert all("Keep every {sku} and {0}." in prompt for prompt in thread.summarizer)


def test_names_from_the_assistants_calls_are_listed_where_the_notes_lack_them():
    acted = [
        *step("ok", name="edit", path="src/ledger.py"),
        *step("ok", name="sh", cmd="grep close_books a.txt"),
    ]
    thread = Thread("wrapper", 6_000, summarizer=lambda prompt: "It read a.txt.")
    (names,) = part(thread.send(*opening(), *acted, *history(90)[2:]), "names")
    assert names.endswith(": close_books path=src/ledger.py")


def test_the_digest_shrinks_to_let_a_long_message_through(entry):
    thread = Thread(entry, keep_turns=1, summarizer=wordy)
    (before,) = digests(thread.send(*history(60)))
    (after,) = digests(thread.send(AIMessage("Yes?"), HumanMessage(prose(2_550))))
    assert len(after.text) < len(before.text) / 2


def test_a_tiny_window_gives_up_its_digest_before_it_refuses(entry):
    thread = Thread(entry, 1_100 + 120 * (entry == "middleware"), summarizer=lambda _: prose(400))
    thread.send(*history(60))
    thread.send(*step(*[prose(300)] * 11))
    assert steps(thread.records[-1])[-2:] == ["clip", "digest"]


@pytest.mark.parametrize(
    ("reply", "failure"),
    [
        (RuntimeError("boom: key sk-123"), "it raised RuntimeError"),
        (TimeoutError("boom"), "it raised TimeoutError"),
        ("  \n", "its reply was blank"),
        ("<think>boom</think>", "its reply was blank"),
        (AIMessage([{"type": "reasoning", "reasoning": "boom"}]), "its reply was blank"),
        (AIMessage("boom", tool_calls=[{"id": "1", "name": "f", "args": {}}]), "it called a tool"),
        (
            AIMessage("boom and", response_metadata={"finish_reason": "length"}),
            "its reply was cut off",
        ),
        (AIMessage("boom", response_metadata={"stop_reason": "refusal"}), "it declined"),
    ],
)
def test_an_unusable_reply_falls_back_and_is_recorded(entry, reply, failure):
    thread = Thread(entry, summarizer=ScriptedChatModel(replies=[reply]))
    sent = thread.send(*history(60))
    (record,) = thread.records
    assert record["summarizer"]["failure"] == failure
    assert record["summarizer"]["unread"] == record["steps"][-1]["ids"]
    assert ", user] Question" in part(sent, "excerpts")[0]
    assert "boom" not in str(record)


@pytest.mark.parametrize(
    "said", ["The parser drops </think> tags.", "Use <think> and </think> in it."]
)
def test_notes_that_mention_thinking_tags_are_kept_whole(entry, said):
    thread = Thread(entry, summarizer=lambda prompt: f"<think>Hm.</think>First this. {said}")
    assert part(thread.send(*history()), "notes")[0] == f"First this. {said}"


def test_a_summarizer_that_fails_once_is_asked_again(entry):
    summarizer = ScriptedChatModel(replies=[RuntimeError("429"), "At last."])
    thread = Thread(entry, summarizer=summarizer)
    assert "At last." in part(thread.send(*history()), "notes")
    assert thread.records[0]["summarizer"]["failure"] is None


def test_turns_that_it_missed_are_read_when_it_is_back(entry):
    def summarize(prompt):
        if not thread.records:
            raise RuntimeError("429")
        return wordy(prompt)

    thread = Thread(entry, 6_000, summarizer=summarize, auto_recall=False)
    assert part(thread.send(*history(70)), "excerpts")
    sent = talk(thread, 60, start=70)
    assert "Answer 7 was on pots" in str([record["digest"] for record in thread.records])
    assert not part(sent, "excerpts")


def test_notes_far_too_long_are_cut_to_size(entry):
    thread = Thread(entry, summarizer=lambda prompt: "Things went nicely. " * 5_000)
    notes = " ".join(part(thread.send(*history(60)), "notes"))
    assert thread.records[0]["summarizer"]["trimmed"]
    assert notes.endswith("nicely.") and len(notes.split()) < 700


def test_what_exceeds_the_summarizers_window_is_read_in_parts(entry):
    summarizer = ScriptedChatModel(window=1_500, max_tokens=400, replies=["So far so good."])
    words = [f"w{n}w" for n in range(2_000)]
    thread = Thread(entry, 8_000, summarizer=summarizer, auto_recall=False)
    thread.send(*opening(), *step(" ".join(words)), *history(120)[2:])
    prompts = [request[0].text for request in summarizer.requests]
    run = thread.records[0]["summarizer"]
    assert not summarizer.rejected and run["unread"] == [] and run["failure"] is None
    assert sorted(re.findall(r"w\d+w", "".join(prompts))) == sorted(words)
    assert run["calls"] == len(prompts) > 5
    assert run["input_tokens"] == sum(
        map(summarizer.get_num_tokens_from_messages, summarizer.requests)
    )


def test_what_is_too_large_to_read_is_recorded_as_unread():
    thread = Thread("wrapper", auto_recall=False)
    call, result = step("log line\n" * 200_000)
    thread.send(*opening(), call, result, *history()[2:])
    assert result.id in thread.records[0]["summarizer"]["unread"]
    assert len(thread.summarizer) <= 200


@pytest.mark.parametrize(
    "shape",
    [
        lambda small: ChatPromptTemplate.from_template("Be brief. {text}") | small,
        lambda small: small.with_fallbacks([ScriptedChatModel(window=50_000)]),
    ],
    ids=["a chain", "fallbacks"],
)
def test_a_small_model_inside_a_runnable_is_held_to_its_own_window(entry, shape):
    small = ScriptedChatModel(window=1_500, replies=["Notes."])
    Thread(entry, 8_000, summarizer=shape(small)).send(*history(120))
    assert small.requests and not small.rejected


def test_a_summarizer_with_a_larger_window_uses_it(entry):
    large = ScriptedChatModel(window=200_000, replies=["Notes."])
    Thread(entry, summarizer=large, auto_recall=False).send(*history(400))
    assert len(large.requests) <= 2


def test_max_prompt_holds_for_the_summarizer_too():
    model = ScriptedChatModel(window=200_000, replies=["Notes."])
    BudgetedChatModel(model, budget=Budget(max_prompt=3_000)).invoke(history(300))
    assert max(map(model.get_num_tokens_from_messages, model.requests)) <= 3_000


def test_the_summarizer_inherits_no_stop_words_and_no_response_format(serve):
    server = serve(OpenAIChat, window=4_000)
    llm = server.model(stop=["\n"], model_kwargs={"response_format": {"type": "json_object"}})
    BudgetedChatModel(llm, budget=Budget(window=4_000)).invoke(history(60))
    *summaries, own = server.bodies
    assert own["stop"] and own["response_format"]
    assert summaries and not any(
        body.get("stop") or body.get("response_format") for body in summaries
    )


def test_a_summarizer_that_thinks_has_room_to_think_and_to_write(serve):
    server = serve(Anthropic, window=200_000)
    thinking = {"type": "enabled", "budget_tokens": 32_000}
    summarizer = server.model(model="claude-sonnet-4-5", thinking=thinking, max_tokens=32_100)
    thread = Thread("wrapper", summarizer=summarizer)
    thread.send(*history())
    assert thread.records[0]["summarizer"]["failure"] is None
    assert all(body["max_tokens"] > 32_400 for body in server.bodies)


def test_the_model_summarizes_for_itself_by_extending_what_it_was_last_sent(serve, kind):
    server = serve(kind, window=24_000)
    server.answer = lambda request: Reply("All is well." if "Take notes" in request.text else "OK.")
    llm, messages = (
        BudgetedChatModel(server.model(max_tokens=4_000), budget=Budget(window=24_000)),
        opening(),
    )
    while "compactions" not in (reply := llm.invoke(messages)).response_metadata:
        messages += chat(len(messages), 900)
    before, asked, after = server.requests[-3:]
    shared = len(asked.messages) - 2
    assert shared > 10 and asked.messages[:shared] == before.messages[:shared]
    assert "All is well." in after.text and not server.rejections
    assert reply.response_metadata["compactions"][0]["summarizer"]["calls"] == 1


def test_if_it_then_calls_a_tool_it_is_asked_again_plainly():
    def reply(messages):
        if len(messages) > 1 and "Take notes" in messages[-1].text:
            return AIMessage("", tool_calls=[{"id": "1", "name": "read", "args": {}}])
        return "All is well."

    model = ScriptedChatModel(window=9_000, max_tokens=1_000, replies=reply)
    BudgetedChatModel(model).invoke(history(84))
    assert len(model.requests[0]) > 1
    assert "All is well." in part(model.requests[-1], "notes")


async def written_later(prompt):
    return "From a summarizer."


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize(
    "summarizer",
    [written_later, ScriptedChatModel(replies=["From a summarizer."]) | StrOutputParser()],
)
def test_any_runnable_or_function_summarizes_in_either_mode(summarizer, sync):
    sent = Thread("wrapper", summarizer=summarizer, sync=sync).send(*history(60))
    assert {*part(sent, "notes")} == {"From a summarizer."}


async def test_a_call_that_timed_out_changes_nothing_and_its_retry_starts_at_once():
    started, records = asyncio.Event(), []

    async def summarizer(prompt):
        if not retrying:
            started.set()
            await asyncio.Event().wait()
        return "Second try."

    model, retrying = ScriptedChatModel(window=3_000), False
    llm = BudgetedChatModel(model, summarizer=summarizer, on_compaction=records.append)
    call = asyncio.create_task(llm.ainvoke(history(60)))
    await started.wait()
    call.cancel()
    try:
        await call
    except asyncio.CancelledError:
        assert not records and not model.requests
        retrying = True
        await asyncio.wait_for(llm.ainvoke(history(60)), 20)
    assert "Second try." in part(model.requests[0], "notes")


@pytest.mark.parametrize("sync", [True, False])
def test_a_summarizer_that_hangs_holds_up_no_request_for_long(entry, sync, monkeypatch):
    monkeypatch.setattr(policy, "_PATIENCE", 0.05)
    monkeypatch.setattr(summarizing, "_ANSWER_SECONDS", 0.3)
    never = threading.Event()

    async def hangs(prompt):
        while not never.is_set():
            await asyncio.sleep(0.02)

    thread = Thread(entry, 3_000, summarizer=hangs, sync=sync, trigger=0.6)
    try:
        assert not digests(thread.send(*history(24)))  # It fits, so it goes out as it is.
        assert part(thread.send(*history(60)[2:]), "excerpts")
        assert thread.records[0]["summarizer"]["failure"] == "it did not answer in time"
    finally:
        never.set()


def test_a_client_that_sends_only_its_last_messages_pays_little_more():
    def summaries(last):
        prompts, messages = Prompts(), history(90)[1:]
        llm = BudgetedChatModel(model, summarizer=prompts, budget=Budget(auto_recall=False))
        for end in range(1, len(messages), 2):
            llm.invoke(messages[max(end - last, 0) : end])
            oldest = max(end - last, 0) // 2
            assert not any(f"Answer {oldest - 1}:" in m.text for m in model.requests[-1])
        return len(prompts)

    model = ScriptedChatModel(window=2_400, max_tokens=50)
    assert summaries(61) <= 2 * summaries(10**6)


async def test_a_sync_summarizer_that_hangs_holds_up_no_other_conversation():
    asked, released = threading.Event(), threading.Event()

    def hanging(prompt):
        asked.set()
        released.wait()
        return "Notes."

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    stuck, other = (
        BudgetedChatModel(ScriptedChatModel(window=3_000), summarizer=summarizer)
        for summarizer in (hanging, "extractive")
    )
    waiting = asyncio.create_task(stuck.ainvoke(history()))
    try:
        while not asked.is_set():
            await asyncio.sleep(0.01)
        reply = await asyncio.wait_for(other.ainvoke(history(41)), 15)
    finally:
        released.set()
        await waiting
    assert reply.response_metadata["compactions"]
