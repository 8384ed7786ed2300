"""Protection and excerpts hold however a conversation opens, and whatever its tools are called."""

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_context_budget import Budget, BudgetedChatModel, documents
from tests.compaction.test_protection import SPECIFICATION, filler, texts
from tests.support.conversation import Thread, budgeted, digests, opening, prose, step, steps, text
from tests.support.providers import Anthropic

QUESTION = "What is the deposit for the boathouse?"
ANSWER = "The deposit for the boathouse is 4,210 euros."


def after_two_folds(entry, *first, **settings):
    thread = Thread(entry, unprotected=True, **settings)
    thread.send(*first, *filler())
    return texts(thread.send(*filler(start=50)))


def after_long_work(*first, **settings):
    llm, model, _ = budgeted(budget=Budget(**settings))
    llm.invoke([*opening(), *first, *(m for n in range(12) for m in step(prose(400, n)))])
    assert digests(model.requests[-1])
    return model.requests[-1]


def block(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("opener", ["Hi, can you help me with something?", [block("hi")]])
def test_an_opener_that_asks_nothing_is_not_the_task(entry, opener):
    first = HumanMessage(opener), AIMessage("Sure."), HumanMessage(SPECIFICATION)
    assert after_two_folds(entry, *first)[0] == SPECIFICATION


@pytest.mark.parametrize(
    ("opener", "reply"),
    [
        ("Xin chào", "Chào bạn."),
        ("Guten Tag, ich habe eine Frage", "Nur zu."),
        ("Book a flight to Oslo", "Which day?"),
    ],
)
def test_an_opener_that_may_be_small_talk_stays_with_the_next_message(entry, opener, reply):
    first = HumanMessage(opener), AIMessage(reply), HumanMessage(SPECIFICATION)
    assert after_two_folds(entry, *first)[:3] == [opener, reply, SPECIFICATION]


def test_a_long_document_is_not_taken_for_the_task():
    llm, model, _ = budgeted(window=4_000)
    first = HumanMessage("Check my lease"), AIMessage("Where is it?"), HumanMessage(prose(1_500))
    llm.invoke([*first, *filler()])
    assert first[0].text in texts(model.requests[-1])
    assert first[2].text not in texts(model.requests[-1])


def test_a_task_that_is_sent_in_two_messages_stays_whole(entry):
    first = HumanMessage(f"House style: {prose(40)}"), HumanMessage(SPECIFICATION)
    assert after_two_folds(entry, *first)[:2] == texts(first)
    assert {*after_two_folds(entry, *first, task=None)}.isdisjoint(texts(first))


@pytest.mark.parametrize(
    "answers", [('{"name": "Anna"}', '{"name": "Bob"}'), ("SELECT 1;", "SELECT * FROM people;")]
)
def test_examples_that_answer_with_data_stay_whole(entry, answers):
    first = [
        *(HumanMessage("Anna lives in Rome"), AIMessage(answers[0])),
        *(HumanMessage("Meet Bob, from Oslo"), AIMessage(answers[1])),
        HumanMessage(SPECIFICATION),
    ]
    assert after_two_folds(entry, *first)[:5] == texts(first)


@pytest.mark.parametrize(
    ("name", "args", "stays"),
    [
        ("todo_write", {"todos": ["a"]}, True),
        ("mcp__plan__updateTodoList", {"items": "- a"}, True),
        ("delete_todo", {"id": 3}, False),
        ("activate_skill", {"skill": "pdf"}, True),
        ("mcp__files__read_file", {"path": "pdf/SKILL.md"}, True),
        ("bash", {"command": "cat pdf/SKILL.md"}, True),
        ("str_replace_based_edit_tool", {"command": "view", "path": "pdf/SKILL.md"}, True),
        ("str_replace_based_edit_tool", {"command": "create", "path": "pdf/SKILL.md"}, False),
        ("glob", {"pattern": "**/SKILL.md"}, False),
    ],
)
def test_todo_lists_and_skills_are_known_under_other_names(name, args, stays):
    assert ("Kept?" in texts(after_long_work(*step("Kept?", name=name, **args)))) == stays


def test_a_result_in_anthropics_format_is_kept():
    turn = [
        AIMessage([{"type": "tool_use", "id": "p", "name": "get_plan", "input": {}}]),
        HumanMessage([{"type": "tool_result", "tool_use_id": "p", "content": "The plan."}]),
    ]
    assert after_long_work(*turn, keep=["get_plan"])[2:4] == turn


def test_a_keep_function_is_not_given_a_call_that_could_not_be_parsed():
    broken = {"name": "read", "args": '{"file": ', "id": "b", "error": "Bad JSON."}
    turn = AIMessage("", invalid_tool_calls=[broken]), ToolMessage("Bad JSON.", tool_call_id="b")
    keep = [lambda call, result: call["args"].get("file") == "RULES.md"]
    assert "Be kind." in texts(
        after_long_work(*turn, *step("Be kind.", file="RULES.md"), keep=keep)
    )


def lease():
    return f"{prose(3_000, 1)} {ANSWER} {prose(3_000, 2)}"


@pytest.mark.parametrize(
    "attached",
    [
        [block(prose(6_000)), block(lease())],
        [block(ANSWER if n == 300 else prose(12, n)) for n in range(600)],
        [{"type": "text-plain", "text": lease(), "mime_type": "text/plain"}],
        [block(documents([Document(lease(), id="lease")]))],
    ],
    ids=["two long blocks", "many short blocks", "a document block", "a tagged document"],
)
def test_an_excerpt_is_taken_across_blocks_and_from_a_document(entry, attached):
    thread = Thread(entry, oversized="excerpt", unprotected=True)
    sent = thread.send(HumanMessage([*attached, block(QUESTION)]))
    assert ANSWER in str(sent[-1].content) and text(sent).rstrip().endswith(QUESTION)
    assert "characters left out" in str(sent[-1].content)


def test_an_excerpt_keeps_an_image_among_the_blocks_that_it_leaves_out():
    image = {"type": "image", "url": "https://example.com/plan.png"}
    pages = [block(prose(100, n)) for n in range(200)]
    llm, model, _ = budgeted(window=8_000, budget=Budget(oversized="excerpt"))
    llm.invoke([HumanMessage([*pages[:150], image, *pages[150:], block(QUESTION)])])
    assert image in model.requests[-1][-1].content


@pytest.mark.parametrize(
    "arguments",
    [{"body": prose(9_000)}, {"rows": [prose(9)] * 900}, {f"k{n}": prose(99) for n in range(90)}],
    ids=["a text", "a list", "many arguments"],
)
def test_a_call_that_is_only_a_block_is_clipped(arguments):
    call = {"type": "tool_use", "id": "w", "name": "write", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "w", "content": "Written."}
    with Anthropic(window=4_000) as server:
        llm = BudgetedChatModel(server.model(max_tokens=100), budget=4_000)
        reply = llm.invoke([*opening(), AIMessage([call]), HumanMessage([result])])
        assert not server.rejections and "never reuse it" in str(server.requests[-1].body)
    assert steps(reply.response_metadata["compactions"][0]) == ["clip"]


def test_a_step_may_leave_out_a_message_that_passages_were_recalled_for(entry):
    def latest(messages, protected):
        return [m for m in messages if m.id in protected or m in messages[-2:]]

    thread = Thread(entry, steps=[latest, "turns"])
    thread.send(*opening(), AIMessage(ANSWER), HumanMessage("Go on."), *filler())
    assert "<recalled>" in text(thread.send(AIMessage("Yes."), HumanMessage(QUESTION)))
    sent = thread.send(*filler(start=50))
    assert steps(thread.records[-1])[0] == "latest"
    assert QUESTION not in texts(sent) and ANSWER not in text(sent)


def test_results_that_a_step_shortened_outlast_the_fold_beside_it(entry):
    def shorten(messages, protected):
        for message in messages:
            if message.type == "tool":
                message.content = message.text[:100]
        return messages

    thread = Thread(entry, steps=[shorten, "turns"])
    thread.send(*opening())
    for n in range(40):
        thread.send(*step(prose(400, n)))  # Each request is checked for calls with no result.
    assert ["shorten", "turns"] in map(steps, thread.records[:-1])


def test_the_summarizer_is_shown_a_call_that_is_only_a_block():
    call = {"type": "tool_use", "id": "m", "name": "mail", "input": {"to": "ida@example.com"}}
    result = {"type": "tool_result", "tool_use_id": "m", "content": "Sent."}
    llm, _, prompts = budgeted()
    llm.invoke([*opening(), AIMessage([call]), HumanMessage([result]), *filler()])
    assert "ida@example.com" in "".join(prompts)
