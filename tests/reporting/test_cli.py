import gzip
import io
import json
import os
import subprocess
import sys

import pytest
from langchain_core.messages import HumanMessage

from langchain_context_budget.reporting import audit
from langchain_context_budget.reporting.cli import main
from tests.support.providers import Failure, OpenAIChat, Reply
from tests.support.quizzing import about, lockers, reply_to, role
from tests.support.recorded import HOSTILE, chat

# Ends the process at the first look-up or connection, in whichever thread.
OFFLINE = """
import os, runpy, sys
sys.addaudithook(lambda e, _: e in ("socket.getaddrinfo", "socket.connect") and os._exit(99))
runpy.run_module("langchain_context_budget", run_name="__main__")
"""


@pytest.fixture
def run(capsys):
    def run(*argv):
        status = main([*map(str, argv)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def save(tmp_path):
    def save(*conversations, name="talk.jsonl"):
        (path := tmp_path / name).write_text("\n".join(map(json.dumps, conversations)))
        return path

    return save


def offline(*argv, env=(), **kwargs):
    tracing = {"LANGSMITH_TRACING": "true", "LANGSMITH_ENDPOINT": "http://127.0.0.1:9"}
    command = [sys.executable, "-c", OFFLINE, *map(str, argv)]
    kwargs = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **kwargs}
    return subprocess.run(command, env={**os.environ, **tracing, **dict(env)}, text=True, **kwargs)


def test_the_demo_dies_bare_and_finishes_budgeted_with_no_network(tmp_path):
    done = offline("demo", env={"TIKTOKEN_CACHE_DIR": str(tmp_path)})
    assert (done.returncode, done.stderr) == (0, "")
    bare, budgeted = " ".join(done.stdout.split()).split("2. With a CompactionNode")
    assert "It dies at" in bare
    assert "It is case AUD-7731. You said: never approve anything from Norvik" in budgeted
    assert "INV-4101 had 4 drill bits, at $74 each." in " ".join(budgeted.split())
    assert "Compaction 1" in budgeted
    assert "<digest>" in budgeted


def test_the_demos_model_knows_only_what_it_is_sent():
    assert "nothing from you" in audit.auditor([HumanMessage(audit.QUESTION)])


@pytest.mark.parametrize(("window", "rejections"), [(2_048, 1), (100_000, 0)])
def test_the_demo_runs_on_a_server(run, window, rejections):
    with OpenAIChat(window, listed=True) as server:
        status, out, _ = run("demo", "--base-url", f"{server.url}/v1")
    assert (status, len(server.rejections)) == (0, rejections)
    assert out.index("It dies at") < out.index("It finishes all")
    assert audit.RULE in server.requests[-1].text


def test_a_servers_error_is_one_line(run):
    with OpenAIChat(listed=True) as server:
        server.script(Failure(401, {"error": {"message": "Bad key.\x1b[2J"}}))
        status, _, err = run("demo", "--base-url", f"{server.url}/v1")
    assert status == 1
    assert "Bad key." in err
    assert err[:-1].isprintable()


def test_a_server_that_lists_no_models_needs_one_named(run):
    with OpenAIChat() as server:
        status, _, err = run("demo", "--base-url", f"{server.url}/v1")
    assert status == 1
    assert "give --model" in err


def test_replay_takes_the_window_and_the_summaries_from_a_server(run, save):
    with OpenAIChat(3_000, listed=True) as server:
        _, out, _ = run("replay", save(chat(60)), "--base-url", f"{server.url}/v1", "--json")
    [played] = json.loads(out)["budgets"][0]["runs"]
    assert (played["window"], server.rejections) == (3_000, [])
    assert len(server.requests) == sum(r["summarizer"]["calls"] for r in played["records"]) > 0


def test_replay_of_many_leads_with_the_share_that_died_and_sends_nothing(save):
    path = save(chat(4), chat(60), chat(80), [("user", "word " * 9_000)])
    done = offline("replay", path, "--window", "3k", "--model", "claude-sonnet-4-5")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("3 of 4 conversations (75%) would have died.")
    assert "3 finish and 1 is refused" in done.stdout


def test_replay_of_one_prints_its_log_or_a_trail(run, save):
    path = save(chat(60))
    assert "Compaction 1, turn" in run("replay", path, "--window", 3_000)[1]
    assert "Turn 3, user:" in run("replay", path, "--window", 3_000, "--find", "ord-0003")[1]


def test_replay_reads_standard_input_and_writes_both_reports(run, monkeypatch, tmp_path):
    data = gzip.compress(json.dumps(chat(60)).encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    windows, page = ("--window", "3,000", "--window", 50_000), tmp_path / "report.html"
    status, out, _ = run("replay", "-", *windows, "--reserve", 500, "--json", "--html", page)
    runs = [budget["runs"][0] for budget in json.loads(out)["budgets"]]
    assert [(r["limit"], bool(r["dies_at"])) for r in runs] == [(2_500, True), (49_500, False)]
    assert status == 0
    assert page.read_text(encoding="utf-8").count("<svg") == 2


def test_replay_compares_limits_on_the_prompt_inside_the_models_window(run, save):
    _, out, _ = run("replay", save(chat(90)), "--max-prompt", "2k", "--max-prompt", "4k", "--json")
    runs = [budget["runs"][0] for budget in json.loads(out)["budgets"]]
    assert [(r["limit"], r["dies_at"]) for r in runs] == [(2_000, None), (4_000, None)]
    assert all(r["peak"] <= r["limit"] < r["bare_peak"] for r in runs)


@pytest.fixture
def examined(tmp_path, monkeypatch):
    """A server that plays every part in a quiz, and a working folder with nothing in it."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    with OpenAIChat(20_000, listed=True) as server:
        server.answer = lambda request: Reply(reply_to([m.text for m in request.messages]))
        yield server


def test_quiz_compares_budgets_on_a_server_and_leaves_only_its_report(run, save, examined):
    flags = ["quiz", save(lockers()), "--base-url", f"{examined.url}/v1", "--questions", 4]
    flags += ["--max-prompt", "2k", "--max-prompt", "9k"]
    status, planned, _ = run(*flags, "--dry-run")
    assert (status, examined.requests, os.listdir()) == (0, [], [])
    status, out, err = run(*flags, "--html", "report.html")
    assert (status, examined.rejections, os.listdir()) == (0, [], ["report.html"])
    assert err.startswith(planned)
    assert out.startswith("At best, 4 of 4 answers right")
    assert not any("tools" in request.body for request in examined.requests)


def test_both_commands_take_a_folder(run, tmp_path, examined):
    (folder := tmp_path / "logs").mkdir()
    for count in (3, 5):
        (folder / f"{count}.json").write_text(json.dumps(lockers(count)))
    flags = [folder, "--base-url", f"{examined.url}/v1", "--json"]
    [played] = json.loads(run("replay", *flags)[1])["budgets"]
    [asked] = json.loads(run("quiz", *flags, "--questions", 1)[1])["budgets"]
    assert [one["turns"] for one in played["runs"]] == [6, 10]
    assert [a["conversation"] for a in asked["answers"]] == [r["name"] for r in played["runs"]]


def test_a_quiz_that_stopped_goes_on_when_it_is_run_again(run, save, examined):
    own = save(*about(1, 2, 3), name="questions.jsonl")
    flags = ["quiz", save(lockers(4)), "--base-url", f"{examined.url}/v1", "--questions", own]
    examined.script(Reply("K7037"), Failure(401, {"error": {"message": "Key expired."}}))
    status, _, err = run(*flags, "--jobs", 1)
    assert (status, len(os.listdir())) == (1, 1)
    assert "Run it again" in err
    assert "Key expired." in err
    status, out, _ = run(*flags, "--json")
    assert (status, json.loads(out)["budgets"][0]["right"], os.listdir()) == (0, 3, [])
    asked = [r.messages[-1].text for r in examined.requests]
    assert asked.count("What opens locker 1?") == 1
    assert role(asked[-1]) == "judge"


def test_every_bad_file_is_named(run, save, tmp_path):
    bad = save(chat(4), [{"role": HOSTILE, "content": ""}], name="bad.jsonl")
    status, out, err = run("replay", save(chat(4)), bad, tmp_path / "gone", "--window", 3_000)
    assert (status, out) == (1, "")
    first, second = err.splitlines()
    assert "bad.jsonl: line 2, message 1: its role is" in first
    assert "gone: No such file" in second


@pytest.mark.parametrize("flags", [(), ("--json",), ("--find", "ORD-0003")])
@pytest.mark.parametrize("copies", [1, 2])
def test_no_control_character_reaches_the_terminal(run, save, flags, copies):
    refused = {"role": "user", "content": "word " * 9_000, "id": HOSTILE}
    one = {"id": f"\n\r{HOSTILE}", "messages": [*chat(60, extra=HOSTILE), refused]}
    status, out, _ = run("replay", save(*[one] * copies), "--window", 3_000, *flags)
    assert status == 0
    assert out.replace("\n", "").isprintable()


def test_a_closed_pipe_is_quiet(save):
    read, write = os.pipe()
    os.close(read)
    done = offline("replay", save(chat(4)), "--window", 3_000, stdout=write)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ((), "give --window"),
        (("--window", "3000", "--html", "gone/report.html"), "there is no folder"),
        (("--window", "0"), "whole number of 1 or more"),
        (("--window", "3000", "--html", "talk.jsonl"), "overwrite a transcript"),
    ],
)
def test_wrong_usage_says_what_to_change(run, save, capsys, monkeypatch, flags, advice):
    monkeypatch.chdir(save(chat(4)).parent)
    with pytest.raises(SystemExit, match="2"):
        run("replay", "talk.jsonl", *flags)
    assert advice in capsys.readouterr().err


def test_a_dry_run_needs_no_key(run, save, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    status, out, _ = run("quiz", save(lockers(4)), "--model", "gpt-4.1-mini", "--dry-run")
    assert (status, out.startswith("This quiz takes about")) == (0, True)


def test_an_unknown_window_is_asked_for_as_a_flag(run, save):
    status, _, err = run("replay", save(chat(4)), "--model", "homemade")
    assert (status, "as in --window 32k" in err) == (1, True)


def test_sizes_may_have_a_unit(run, save):
    _, out, _ = run("replay", save(chat(4)), "--window", "1.5M", "--reserve", "2k", "--json")
    [played] = json.loads(out)["budgets"][0]["runs"]
    assert (played["window"], played["reserved"]) == (1_500_000, 2_000)


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_plain_line(run, save, tmp_path):
    save(chat(4))
    save({"score": 1}, name="other.json")
    status, _, err = run("replay", tmp_path, "--window", 3_000)
    [line] = err.splitlines()
    assert (status, line.startswith("context-budget: warning: Left out 1 file")) == (0, True)
