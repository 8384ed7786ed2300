"""A real model on a real server: SmolLM2 on llama.cpp, with 2,048 tokens and a strict template."""

import json
import os
import random
import re

import httpx
import openai
import pytest
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI

from langchain_context_budget import Budget, BudgetedChatModel
from tests.support.threads import middleware, node

URL = os.environ.get("CONTEXT_BUDGET_LLAMA_URL")
TASK = "Keep the stock ledger for warehouse W-17, and answer in one line."

pytestmark = [
    pytest.mark.skipif(
        not URL, reason="needs llama.cpp at CONTEXT_BUDGET_LLAMA_URL; see .ci/services"
    ),
    pytest.mark.xdist_group("llama"),  # The server has one slot.
]


def turns(count):
    """Text that this model's tokenizer counts at up to three times OpenAI's."""
    rng = random.Random(0)
    yield TASK
    for turn in range(1, count):
        figures = [rng.randrange(10**7) for _ in range(8)]
        yield [
            f"Today's counts are {', '.join(map(str, figures))}.",
            json.dumps({"sku": f"SKU-{figures[0]}", "bins": figures[1:4], "checked": True}),
            f"第{turn}批货物已经到达上海仓库，请核对数量并更新库存记录，发现破损立即通知采购部门。",
            f"Shelf {turn} was tidied this morning, and nothing on it needs to be ordered again.",
        ][turn % 4]


@pytest.fixture
def wire():
    """The server's reply to each chat request, with that request attached."""
    return []


@pytest.fixture
def llm(wire):
    def note(response):
        if response.request.method == "POST":
            wire.append(response)

    with httpx.Client(event_hooks={"response": [note]}) as client:
        # The name has a profile of 128,000 tokens, and the server answers to any name.
        yield ChatOpenAI(
            model="gpt-4o",
            base_url=URL,
            api_key="unused",
            max_tokens=16,
            temperature=0,
            http_client=client,
        )


def converse(llm, count):
    messages = [SystemMessage("You keep stock records.")]
    for text in turns(count):
        messages.append(HumanMessage(text))
        messages.append(llm.invoke(messages))
    return messages


def test_the_bare_model_dies(llm):
    with pytest.raises(openai.BadRequestError, match="context size"):
        converse(llm, 60)


def test_sixty_turns_finish_given_only_the_url(llm, wire):
    messages = converse(
        BudgetedChatModel(llm, budget=Budget(digest_words=20, auto_recall=False)), 60
    )
    records = [r for message in messages for r in message.response_metadata.get("compactions", ())]
    assert {record["window"] for record in records} == {2_048}
    assert {response.status_code for response in wire} == {200}
    assert TASK in wire[-1].request.content.decode()
    for record in (r for r in records if "turns" in (step["step"] for step in r["steps"])):
        # So small a model often runs on until it is cut off, and then excerpts stand in.
        wanted = "excerpts" if record["summarizer"]["failure"] else "notes"
        assert re.fullmatch(
            rf"(?s)<digest>\n.*<{wanted}>\n.+</{wanted}>\n.*</digest>", record["digest"]
        )
        assert record["digest"].count("</digest>") == 1


@pytest.mark.parametrize("start", [middleware, node])
def test_a_graph_carries_on_past_the_window(llm, wire, start):
    thread = start(llm)
    for text in turns(36):
        thread.say(text)
    assert thread.records
    assert {response.status_code for response in wire} == {200}


def test_a_wrong_setting_is_corrected_by_the_servers_own_error(llm, wire):
    converse(BudgetedChatModel(llm, budget=Budget(window=32_000), summarizer="extractive"), 40)
    assert [response.status_code for response in wire].count(400) == 1
