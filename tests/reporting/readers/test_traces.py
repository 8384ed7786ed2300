import json

from langchain.agents import create_agent
from langchain_core.load import dumpd
from langchain_core.messages import convert_to_messages
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver

from langchain_context_budget.testing import ScriptedChatModel
from tests.reporting.readers.samples import (
    ASK,
    CHAT,
    PORTS,
    PROMPT,
    REPLIES,
    THANKS,
    TOLD,
    invocation,
    run,
    said,
)
from tests.reporting.readers.saving import only, read, told


def tide(port: str) -> str:
    """The time of high tide."""
    return PORTS[port]


def test_the_runs_that_langchain_traces_give_back_the_conversation():
    replies = convert_to_messages([CHAT[at] for at in sorted(REPLIES)])
    model, tracer = ScriptedChatModel(replies=replies), RunCollectorCallbackHandler()
    tracer._schema_format = "original+chat"  # As LangSmith's own tracer has it.
    agent = create_agent(model, [tide], system_prompt=PROMPT, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "voyage"}, "callbacks": [tracer]}
    for question in (ASK, THANKS):
        agent.invoke({"messages": [("user", question)]}, config)

    def exported(one):
        fields = {name: getattr(one, name) for name in ("run_type", "inputs", "outputs", "extra")}
        children = [*map(exported, one.child_runs)]
        return {**fields, "start_time": str(one.start_time), "child_runs": children}

    saved = json.dumps([*map(exported, tracer.traced_runs)], default=dumpd)
    [transcript] = read(json.loads(saved))
    assert told(transcript) == TOLD
    assert (transcript.name, transcript.tools[0]["function"]["name"]) == ("voyage", "tide")


def test_a_history_that_was_trimmed_between_calls_is_put_together():
    thread = {"extra": {"metadata": {"thread_id": "voyage"}}}
    trimmed = run(7, inputs={"messages": [CHAT[0], said("user", "So far: tides."), *CHAT[5:7]]})
    assert only([{**one, **thread} for one in (run(2), run(5), trimmed)]) == TOLD


def test_a_call_that_failed_and_was_tried_again_counts_once():
    assert only([run(2, outputs=None, error="Overloaded"), run(2), run(5), run(7)]) == TOLD


def test_a_side_call_is_a_conversation_of_its_own():
    title = [said("system", "Write a title."), CHAT[1], said("assistant", "Tides")]
    found = read([run(2), run(2, title), run(5), run(7)])
    assert [*map(told, found)] == [TOLD, ["system: Write a title.", TOLD[1], "ai: Tides"]]


def test_conversations_that_open_alike_stay_apart():
    other = [*CHAT[:6], said("user", "And Leith?"), said("assistant", "At 11.")]
    calls = [
        run(at, messages, trace_id=f"{name}-{at}")
        for at in REPLIES
        for name, messages in enumerate([CHAT, other])
    ]
    assert [*map(told, read(calls))] == [TOLD, [*TOLD[:6], "human: And Leith?", "ai: At 11."]]


def test_a_structured_reply_is_its_json():
    verdict = {"type": "forecast", "output": "calm", "content": "Sail."}
    assert only(run(2, outputs=verdict))[-1] == f"ai: {json.dumps(verdict)}"


def test_a_streamed_reply_in_a_bedrock_log_is_put_together():
    def delta(index, **piece):
        return {"type": "content_block_delta", "index": index, "delta": {"type": "d", **piece}}

    call = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}
    events = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(delta(0, text=text) for text in ("Let me ", "see.")),
        {"type": "content_block_start", "index": 1, "content_block": call},
        *(delta(1, partial_json=text) for text in ('{"port": ', '"Oban"}')),
        {"type": "message_stop"},
    ]
    assert only(invocation(1, response=events))[-1] == "ai: Let me see. tide(Oban)"
