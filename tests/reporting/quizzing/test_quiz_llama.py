"""The quiz command on a real server, whose tiny model has 2,048 tokens and follows no format."""

import json
import os

import pytest

from langchain_context_budget.reporting.cli import main
from tests.support.quizzing import about, lockers

URL = os.environ.get("CONTEXT_BUDGET_LLAMA_URL")

pytestmark = [
    pytest.mark.skipif(
        not URL, reason="needs llama.cpp at CONTEXT_BUDGET_LLAMA_URL; see .ci/services"
    ),
    pytest.mark.xdist_group("llama"),  # The server has one slot.
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "talk.json").write_text(json.dumps(lockers(22)))
    (tmp_path / "own.json").write_text(json.dumps(about(1, 21)))

    def run(*flags):
        common = ["quiz", "talk.json", "--base-url", URL, "--max-tokens", "64", "--json"]
        status = main([*common, *flags])
        assert sorted(os.listdir()) == ["own.json", "talk.json"]
        return status, *capsys.readouterr()

    return run


def test_own_questions_are_answered_past_the_window(run):
    status, out, err = run(
        "--questions", "own.json", "--max-prompt", "900", "--summarizer", "extractive"
    )
    assert status == 0, err
    result = json.loads(out)
    [budget] = result["budgets"]
    assert (budget["budget"], budget["refused"]) == ("window 2,048, max_prompt=900", 0)
    assert budget["compactions"] > 0
    assert [(a["turn"], bool(a["reply"])) for a in budget["answers"]] == [(3, True), (43, True)]
    assert any("no readable grade" in w for w in result["warnings"]) == bool(budget["ungraded"])


def test_asked_to_write_questions_it_gives_a_result_or_advice(run):
    status, out, err = run("--questions", "1", "--summarizer", "extractive")
    assert err.startswith("This quiz takes about 3 model calls")
    if status:
        assert "wrote no questions in the form that it was asked for. Give your own" in err
    else:
        assert json.loads(out)["budgets"][0]["questions"] == 1
