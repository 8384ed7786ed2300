"""What a stub, a marker or a clipped text tells the model is true."""

import base64
import json
import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from langchain_context_budget import recall_tool
from langchain_context_budget.testing import ScriptedChatModel
from tests.compaction.test_shedding import started, until_compacted
from tests.support.conversation import prose, step, steps, text

PIXELS = base64.b64encode(b"not really an image").decode()
CHART = {"type": "image", "url": "https://example.com/q3/chart.png?key=SECRET"}
LEASE = {"type": "file", "base64": PIXELS, "mime_type": "application/pdf", "filename": "lease.pdf"}


def with_recall(entry, window=8_000):
    tools = [] if entry == "middleware" else [recall_tool()]
    return started(entry, window, tools=tools, steps=["tool_results"])


def stubbed(thread, *turn):
    """Send a turn and long results after it, and give what was sent of that turn's result."""
    sent = thread.send(
        *turn, *(m for n in range(14) for m in step(prose(thread.model.window // 16, n)))
    )
    assert steps(thread.records[-1]) == ["tool_results"]
    return next(message for message in sent if message.id == turn[-1].id).text


@pytest.mark.parametrize(
    "row",
    [
        "Flat {} sold for $2.5 million to 12 Baker Street, London.\n",
        "部屋{}の家賃は12万5000円です。",
    ],
)
def test_a_clipped_result_keeps_whole_lines_and_sentences(entry, row):
    rows = [row.format(n) for n in range(3_000)]
    kept = started(entry).send(*step("".join(rows)))[-1].text
    start, count, end = re.split(r"\n\[([\d,]+) characters clipped, ref=\w+\]\n", kept)
    assert start == "".join(rows[: start.count(row[-1])]) != ""
    assert end == "".join(rows[-end.count(row[-1]) :])
    assert len(start) + int(count.replace(",", "")) + len(end) == len("".join(rows))


@pytest.mark.parametrize("verdict", ["3 failed, exit code 1", "43 passed, exit code 0"])
def test_a_stub_keeps_the_outcome_and_no_other_value(entry, verdict):
    thread = with_recall(entry)
    stub = stubbed(thread, *step(f"DB_PASSWORD=hunter2_x9\n{prose(900)}\n{verdict}"))
    assert stub.startswith("[Result of") and verdict in stub
    assert "hunter2" not in stub + json.dumps(thread.records)


def test_a_stub_shows_no_part_of_an_argument(entry):
    turn = step(
        prose(900), note=prose(8), amount="$2.5 million", reason=f"$7.5 billion {prose(40)}"
    )
    stub = stubbed(with_recall(entry), *turn)
    assert "amount=$2.5 million, reason=…)" in stub


def test_the_answer_to_a_question_is_never_stubbed(entry):
    answer = f"No. {prose(400)}"
    assert stubbed(with_recall(entry), *step(answer, name="ask_user")) == answer


def reviewed(decision):
    """A call and its result, as `HumanInTheLoopMiddleware` leaves them."""

    @tool
    def delete_file(path: str) -> str:
        """Delete a file."""
        return prose(400)

    class Deleter(ScriptedChatModel):
        def _generate(self, messages, *args, **kwargs):
            result = super()._generate(messages, *args, **kwargs)
            if len(messages) == 1:
                call = {"name": "delete_file", "args": {"path": "a"}, "id": "d1"}
                result.generations[0].message = AIMessage("", tool_calls=[call])
            return result

    review = HumanInTheLoopMiddleware({"delete_file": True})
    agent = create_agent(
        Deleter(), [delete_file], middleware=[review], checkpointer=InMemorySaver()
    )
    config = {"configurable": {"thread_id": "1"}}
    agent.invoke({"messages": [HumanMessage("Tidy up.")]}, config)
    return agent.invoke(Command(resume={"decisions": [decision]}), config)["messages"][1:3]


@pytest.mark.parametrize(
    "decision",
    [
        {"type": "reject", "message": f"Keep it. {prose(400)}"},
        {"type": "respond", "message": f"I did it myself. {prose(400)}"},
        {"type": "edit", "edited_action": {"name": "delete_file", "args": {"path": "b"}}},
    ],
    ids=lambda decision: decision["type"],
)
def test_a_reviewers_decision_is_never_stubbed(entry, decision):
    call, result = reviewed(decision)
    assert stubbed(with_recall(entry), call, result) == result.text


@pytest.mark.parametrize("kind", ["text", "json"])
def test_clipping_blocks_copies_nothing_into_the_record(entry, kind):
    blocks = [{"type": kind, kind: f"DB_PASSWORD=hunter2_{n}"} for n in range(2_000)]
    thread = started(entry)
    assert "hunter2_0" in thread.send(*step(blocks))[-1].text
    assert "hunter2" not in json.dumps(thread.records)


def test_a_clipped_argument_is_a_note_and_not_a_shorter_file(entry):
    body = "".join(f"def rule_{n}():\n    return {n}\n" for n in range(1_500))
    sent = started(entry, 8_000).send(*step("Disk full.", name="write", path="a.py", body=body))
    args = sent[-2].tool_calls[0]["args"]
    assert args["path"] == "a.py" and len(args["body"]) < 600
    assert re.match(r"\[[\d,]+ characters clipped, ref=\w+\. .*never reuse it", args["body"])
    assert args["body"].endswith("return 1499\n]")


@pytest.mark.parametrize(("block", "name"), [(CHART, "chart.png"), (LEASE, "lease.pdf")])
def test_a_stub_names_its_media_and_does_not_offer_to_recall_them(entry, block, name):
    stub = stubbed(with_recall(entry, 30_000), *step([block]))
    assert name in stub and "recall" not in stub and "SECRET" not in stub


def test_a_caption_stays_when_its_image_goes(entry):
    caption = {"type": "text", "text": "Saved as plot.png"}
    image = {"type": "image", "base64": PIXELS, "mime_type": "image/png"}
    stub = stubbed(with_recall(entry, 30_000), *step([caption, image]))
    assert stub == "Saved as plot.png[Media shed: image]"


def test_recall_is_offered_only_for_the_text_beside_an_image(entry):
    stub = stubbed(with_recall(entry, 30_000), *step([{"type": "text", "text": prose(300)}, CHART]))
    assert "chart.png" in stub and "its text only" in stub


def test_the_summarizer_is_given_the_names_of_media(entry):
    thread = started(entry, 30_000, steps=["turns"])
    thread.send(AIMessage("Show me."), HumanMessage([CHART, LEASE]))
    until_compacted(thread, lambda n: [AIMessage(prose(2_000, n)), HumanMessage("Go on.")])
    assert all(name in "".join(thread.summarizer) for name in ("chart.png", "lease.pdf"))


def test_a_run_of_backslashes_is_clipped(entry):
    assert "characters clipped" in text(started(entry, 8_000).send(*step("\\" * 100_000)))
