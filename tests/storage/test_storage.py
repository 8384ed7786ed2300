import base64
import json
from datetime import date
from itertools import count

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.base import GetOp, PutOp
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import Budget, aforget, forget
from langchain_context_budget.storage.memory import Memory
from langchain_context_budget.testing import ScriptedChatModel
from tests.support import format_1
from tests.support.agents import agent_on, saved_messages, stored, thread
from tests.support.conversation import Prompts, chat, digests, opening, part, prose, step, text
from tests.support.recalling import recaller

_names = count()


class Flaky(InMemoryStore):
    """Fails on the kinds of operation in `failing`."""

    failing = ()

    def batch(self, ops):
        if any(isinstance(op, self.failing) for op in ops):
            raise ConnectionError("postgresql://user:hunter2@db is down")
        return super().batch(ops)


def history(secret="kiln_7"):
    talk = [message for n in range(45) for message in chat(n)]
    return [*opening(), AIMessage(f"The code is {secret}."), HumanMessage("Noted."), *talk]


def new_thread():
    return thread(f"storage.{next(_names)}")


def worker(entry, store, summarizer, replies=("OK.",), **options):
    model = ScriptedChatModel(window=3_000, replies=replies)
    return agent_on(entry, model, store=store, summarizer=summarizer, **options), model


@pytest.mark.parametrize("workers", ["one, with no store", "two, with a store"])
def test_a_run_that_fails_after_a_compaction_resumes_without_a_second_summary(entry, workers):
    store = InMemoryStore() if workers.startswith("two") else None
    prompts, config, saver = Prompts(), new_thread(), InMemorySaver()
    graph, model = worker(entry, store, prompts, [ConnectionError(), "OK."], checkpointer=saver)
    with pytest.raises(ConnectionError):
        graph.invoke({"messages": history()}, config)
    paid, first = len(prompts), model.requests[0]
    if store:
        graph, model = worker(entry, store, prompts, checkpointer=saver)
    state = graph.invoke(None, config)
    assert state["messages"][-1].text == "OK."
    assert len(prompts) == paid > 0
    assert text(model.requests[-1]) == text(first)
    assert len(state["compactions"]) == (entry != "wrapper")


@pytest.mark.parametrize("store", [InMemoryStore(), None], ids=["a store", "no store"])
def test_two_threads_never_see_or_recall_each_others_text(entry, store):
    def echo(prompt):
        return " ".join(word for word in prompt.split() if "_code" in word) or "Talk."

    graph, model = worker(entry, store, echo, checkpointer=InMemorySaver())
    configs = {"ann_code": new_thread(), "bob_code": new_thread()}
    for secret, config in configs.items():
        graph.invoke({"messages": history(secret)}, config)
    for own, other in (("ann_code", "bob_code"), ("bob_code", "ann_code")):
        state = graph.invoke({"messages": [HumanMessage("And now?")]}, configs[own])
        assert own in text(digests(model.requests[-1]))
        assert other not in text(model.requests[-1])
        recall = recaller(state, configs[own], store)
        assert f"The code is {own}." in recall(query="What is the code?")
        assert other not in recall(query=other)


def test_another_threads_records_open_nothing():
    store, config = InMemoryStore(), new_thread()
    state = worker("node", store, "extractive")[0].invoke({"messages": history()}, config)
    assert "kiln_7" in recaller(state, config, store)(query="kiln_7")
    assert "kiln_7" not in recaller(state, new_thread(), store)(query="kiln_7")


@pytest.mark.parametrize("config", [None, thread("1")], ids=["no id", "the same id"])
def test_threads_that_cannot_be_told_apart_by_id_are_kept_apart_by_content(entry, config):
    store = InMemoryStore()
    graph, model = worker(entry, store, lambda prompt: prompt[prompt.find("The code") :][:25])
    graph.invoke({"messages": history("ann_code")}, config)
    state = graph.invoke({"messages": history("bob_code")}, config)
    assert "ann_code" not in text(model.requests[-1])
    assert "ann_code" not in recaller(state, config, store)(query="ann_code")


def test_wrappers_that_share_a_store_share_their_compactions():
    store, prompts, config = InMemoryStore(), Prompts(), new_thread()
    workers = [worker("wrapper", store, prompts) for _ in range(2)]
    messages, previous = history(), []
    for turn in range(4):
        graph, model = workers[turn % 2]
        messages = graph.invoke({"messages": messages}, config)["messages"]
        assert text(model.requests[-1]).startswith(text(previous))
        assert ("compactions" in messages[-1].response_metadata) == (turn == 0)
        previous, messages = model.requests[-1], [*messages, HumanMessage(f"Next, {turn}.")]
    assert sum("kiln_7.</assistant>" in prompt for prompt in prompts) == 1


@pytest.mark.parametrize("failing", [PutOp, GetOp, (PutOp, GetOp)], ids=["put", "get", "both"])
def test_a_failing_store_stops_no_call_and_costs_no_message(entry, failing, caplog):
    store, config = Flaky(), new_thread()
    store.failing = failing
    state = worker(entry, store, Prompts())[0].invoke({"messages": history()}, config)
    assert "ConnectionError" in caplog.text
    assert "hunter2" not in caplog.text
    store.failing = ()
    forget(config["configurable"]["thread_id"])  # As a restart would.
    assert "The code is kiln_7." in recaller(state, config, store)(query="kiln_7")


def test_a_stub_that_folds_while_the_store_is_down_is_recorded_unread_and_not_lost():
    store, config = Flaky(), new_thread()
    graph, _ = worker("node", store, Prompts(), checkpointer=InMemorySaver())
    call, result = step(f"{prose(2_000)} the kiln cracked {prose(2_000)}")
    result.id = "result"
    graph.invoke({"messages": [*opening(), call, result]}, config)
    store.failing = GetOp
    state = graph.invoke({"messages": history()[3:]}, config)
    assert "result" in state["compactions"][-1]["summarizer"]["unread"]
    recall = recaller(state, config, store)
    assert recall(query="kiln").endswith("could not be read from storage.]")
    store.failing = ()
    assert "the kiln cracked" in recall(query="kiln")


@pytest.mark.parametrize("failing", [(), PutOp], ids=["in the store", "in the record"])
def test_saved_originals_are_whole(failing):
    store, config, data = Flaky(), new_thread(), bytes(range(256)) * 8
    store.failing = failing
    image = {"type": "image", "base64": base64.b64encode(data).decode(), "mime_type": "image/png"}
    call, result = step([{"type": "text", "text": "NUL \0, half a pair \ud83d"}, image])
    result.artifact = {
        "raw": data,
        "docs": [Document("A page.", id="p1", metadata={"page": 1})],
        "by_number": {7: date(2026, 5, 1)},
        "lookalike": {"__packed__": ["bytes", ""]},
    }
    call.additional_kwargs = {"signature": data}
    call.id, result.id = "call", "result"
    messages = [*opening(), call, result, *history()[2:]]
    state = worker("node", store, "extractive")[0].invoke({"messages": messages}, config)
    assert ("originals" in state["compactions"][0]) == bool(failing)
    saved = {message.id: message for message in saved_messages(state, config, store)}
    assert (saved["call"], saved["result"]) == (call, result)


def test_an_artifact_that_nothing_can_serialize_does_not_cost_its_message():
    store, config = InMemoryStore(), new_thread()
    call, result = step("The kiln cracked.")
    result.artifact = {"handle": object()}
    messages = [*opening(), call, result, *history()[2:]]
    state = worker("node", store, "extractive")[0].invoke({"messages": messages}, config)
    assert "The kiln cracked." in recaller(state, config, store)(query="cracked")


def test_memory_is_bounded_and_keeps_what_was_used_last():
    memory = Memory(10_000)
    for n in range(100):
        memory.put("thread", "summaries", str(n), "x" * 600)
        assert memory.get("thread", "summaries", "0")
    assert sum(bool(memory.get("thread", "summaries", str(n))) for n in range(100)) == 10


@pytest.mark.parametrize("sync", [True, False])
async def test_forget_deletes_one_thread_and_leaves_the_rest(entry, sync):
    store, prompts = InMemoryStore(), Prompts()
    graph, _ = worker(entry, store, prompts)
    store.put(("memories", "1"), "own", {"text": "The user's own entry."})
    graph.invoke({"messages": history()}, thread("12"))
    kept = stored(store)
    graph.invoke({"messages": history()}, thread("1"))
    [space] = {item.namespace[:2] for item in stored(store) if item not in kept}
    for n in range(250):
        store.put((*space, "summaries"), str(n), {})
    forget(1, store) if sync else await aforget(1, store)
    assert stored(store) == kept != []
    assert store.get(("memories", "1"), "own")


def test_forget_clears_memory_too(entry):
    prompts, config = Prompts(), new_thread()
    graph, _ = worker(entry, None, prompts)
    graph.invoke({"messages": history()}, config)
    paid = len(prompts)
    forget(config["configurable"]["thread_id"])
    graph.invoke({"messages": history()}, config)
    assert len(prompts) == 2 * paid


def test_forget_raises_when_it_could_not_delete():
    store = Flaky()
    worker("node", store, "extractive")[0].invoke({"messages": history()}, thread("kept"))
    store.failing = PutOp
    with pytest.raises(ConnectionError):
        forget("kept", store)


def test_an_entry_from_a_later_release_is_refused_by_name(entry):
    store, config = InMemoryStore(), new_thread()
    worker(entry, store, Prompts())[0].invoke({"messages": history()}, config)
    for item in stored(store):
        assert item.value["format"] == 2
        store.put(item.namespace, item.key, {"format": 3})
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        worker(entry, store, Prompts())[0].invoke({"messages": history()}, config)


@pytest.mark.parametrize("entry", ["node", "middleware"])
def test_a_record_from_a_later_release_is_refused_by_name(entry):
    graph, _ = worker(entry, None, "extractive")
    state = graph.invoke({"messages": history()})
    state["compactions"][0]["format"] = 3
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        graph.invoke(state)


@pytest.mark.parametrize("entry", format_1.ENTRIES)
def test_a_thread_stored_in_format_1_goes_on_where_it_stopped(entry):
    kept = json.loads(format_1.PATH.read_text("utf-8"))[entry]
    state, store = format_1.opened(kept)
    graph, model = format_1.agent(entry, store)
    state = graph.invoke(state | {"messages": [*state["messages"], "Go on."]}, format_1.THREAD)
    assert [m.text for m in model.requests[-1]] == [*kept["sent"], "OK.", "Go on."]
    assert state["compactions"] == kept["compactions"]
    assert "compactions" not in state["messages"][-1].response_metadata
    assert "kiln_7 cracked" in recaller(state, format_1.THREAD, store)(query="kiln_7")
    assert "kiln_7 cracked" in recaller(state, format_1.THREAD, store)(ref=kept["ref"])


def test_a_worker_that_would_cut_earlier_takes_the_summary_that_is_stored(entry):
    store, prompts, config = InMemoryStore(), Prompts(), new_thread()
    for keep_turns in (2, 6):  # Workers that have calibrated apart differ in the same way.
        graph, model = worker(entry, store, prompts, budget=Budget(keep_turns=keep_turns))
        graph.invoke({"messages": history()}, config)
        assert digests(model.requests[0])
    assert sum("kiln_7.</assistant>" in prompt for prompt in prompts) == 1


@pytest.mark.parametrize("entry", format_1.ENTRIES)
def test_a_summary_of_format_1_becomes_the_first_notes_and_its_originals_stay(entry):
    kept = json.loads(format_1.PATH.read_text("utf-8"))[entry]
    state, store = format_1.opened(kept)
    graph, model = format_1.agent(entry, store)
    more = [HumanMessage("Go on."), *(message for n in range(12) for message in chat(n))]
    state = graph.invoke(state | {"messages": [*state["messages"], *more]}, format_1.THREAD)
    (digest,) = digests(model.requests[-1])
    assert part(model.requests[-1], "notes")[0] == "The pots are not fired yet."
    assert "exact_values" not in digest.text and "Understood." not in text(model.requests[-1])
    assert "kiln_7 cracked" in recaller(state, format_1.THREAD, store)(ref=kept["ref"])
