import threading

import pytest
import tiktoken

from langchain_context_budget import Budget, BudgetedChatModel
from langchain_context_budget.metering import counters as counting
from tests.support.metered import TEXTS, client, measure, o200k, prose
from tests.support.providers import OpenAIChat


@pytest.fixture
def download(monkeypatch):
    """Stands in for tiktoken's loader, in a process that has loaded nothing yet."""
    monkeypatch.setattr(counting, "_loads", {})
    return lambda load: monkeypatch.setattr(tiktoken, "get_encoding", load)


def unreachable(name):
    raise ConnectionError(name)


@pytest.mark.parametrize("text", TEXTS)
def test_without_the_vocabulary_the_reading_says_so_and_does_not_undercount(download, text):
    truth = o200k(text(3_000)) + 7
    download(unreachable)
    reading = measure("gpt-4o", text(3_000))
    assert "estimate" in reading.counted_with
    assert not reading.exact
    assert truth <= reading.prompt_tokens + reading.margin < 2 * truth


def test_a_download_that_hangs_is_waited_for_once(download, monkeypatch):
    encoding, arrived, waits = tiktoken.get_encoding("o200k_base"), threading.Event(), []
    wait = counting.wait
    monkeypatch.setattr(counting, "LOAD_SECONDS", 0.2)
    monkeypatch.setattr(counting, "wait", lambda *args: waits.append(args[1]) or wait(*args))
    download(lambda name: arrived.wait() and encoding)
    llm = BudgetedChatModel(client("gpt-4o"))
    try:
        readings = [llm.measure("Hi"), llm.measure("Hi again"), measure("gpt-4", "Hi")]
    finally:
        arrived.set()
    assert all("estimate" in reading.counted_with for reading in readings)
    assert not any(waits[1:])
    counting._loads["o200k_base"][0].result()
    assert llm.measure(prose(100)).counted_with == "o200k_base"


def test_usage_corrects_the_estimate(download):
    with OpenAIChat() as server:
        llm = BudgetedChatModel(server.model(), budget=Budget(window=8_000))
        server.model().invoke("Load the server's own vocabulary first.")
        load = tiktoken.get_encoding
        download(unreachable)
        assert "estimate" in llm.measure("Hi").counted_with
        download(load)
        llm.invoke(prose(2_000))
        reading = llm.measure(prose(2_000))
    assert "estimate" in reading.counted_with
    assert reading.prompt_tokens == server.requests[-1].tokens
