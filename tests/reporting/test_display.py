import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from langchain_context_budget import Budget, BudgetedChatModel, CompactionLog, replay
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.recorded import HOSTILE, agent, chat

RULE = "Never ship anything on a Friday."


@pytest.fixture(scope="module")
def talk():
    """The records and the messages of a chat through the wrapper."""
    messages, records = chat(80), []
    messages[5]["content"] = RULE
    messages[6]["content"] = "The warehouse cat is asleep."
    llm = BudgetedChatModel(
        ScriptedChatModel(window=3_000),
        summarizer=lambda _: "Orders.",
        on_compaction=records.append,
    )
    for end in range(2, len(messages), 2):
        llm.invoke(messages[:end])
    return records, messages


def test_the_log_says_what_went_what_stayed_and_the_digest(talk):
    log = CompactionLog(*talk)
    for shown in (repr(log), log._repr_html_()):
        assert "ORD-0003 has shipped." in shown
        assert "Orders." in shown
    first = log.events[0]
    went, stayed = ({e.turn for e in part} for part in (first.went[0].entries, first.stayed))
    assert went.isdisjoint(stayed)
    assert went | stayed == {None, *range(first.turn)}


def test_the_records_alone_give_ids(talk):
    log = CompactionLog(talk[0])
    for shown in (repr(log), log._repr_html_()):
        assert talk[0][0]["steps"][0]["ids"][0] in shown
    assert log.find(RULE).place == "user_said"
    assert repr(CompactionLog([])) == "No compactions."


def test_find_says_when_a_text_went_and_where(talk):
    log = CompactionLog(*talk)
    rule, cat = log.find("never  SHIP anything"), log.find("warehouse cat")
    assert (rule.turns, rule.place, rule.forgotten) == ([5], "user_said", None)
    assert (cat.turns, cat.place, cat.forgotten.turn) == ([6], "nowhere", log.events[0].turn)
    assert f"recall(ref='{cat.ref}')" in repr(cat)
    assert log.find("ORD-0079").place == log.find("ORD-0001").place == "verbatim"
    assert "in no message" in repr(log.find("giraffe"))


def test_find_knows_what_a_clipped_message_still_holds():
    text = f"the opening words {'and so on ' * 2_000} the middle words {'and so on ' * 2_000}"
    result = replay(agent(1, result=lambda _: text), 3_000)
    assert result.find("the opening words").place == "edited"
    assert result.find("the middle words").forgotten.step == "clip"


def test_records_load_into_pandas(talk):
    pandas = pytest.importorskip("pandas")
    log = CompactionLog(*talk)
    assert [*pandas.DataFrame(talk[0])["id"]] == [*pandas.DataFrame(log)["id"]]
    flat = log.to_frame()
    freed = flat.filter(like="freed_").sum(axis=1)
    assert [*freed] == [*(flat.tokens_before - flat.tokens_after)]
    assert [*replay(chat(60), [3_000, 9_000]).to_frame().window] == [3_000, 9_000]


def test_the_plot_has_a_panel_for_each_budget():
    result = replay(chat(60), [3_000, Budget(window=2_000, steps=())])
    for html in (result.plot()._repr_html_(), result.plot().to_html()):
        charts = re.findall("<svg.*?</svg>", html, re.DOTALL)
        assert [chart in result.to_html() for chart in charts] == [True, True]
        assert "refused at turn" in charts[1]


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        replay(chat(4), 3_000).to_frame()


@pytest.mark.parametrize(
    ("reason", "step", "freed", "words"),
    [
        ("recall", "recall", -300, ["Recall 1", "recalled earlier text"]),
        ("restored", "restore", -900, ["Restore 1", "restored what was shed"]),
        ("limit", "excerpt", 900, ["Compaction 1", "cut 1 message down to excerpts"]),
        ("trigger", "drop_{logs}", 40, ["Compaction 1", "ran drop_{logs} on 1 message"]),
    ],
)
def test_each_kind_of_step_is_put_in_words(talk, reason, step, freed, words):
    steps = [{"step": step, "ids": ["m1"], "freed": freed}]
    log = CompactionLog([talk[0][0] | {"reason": reason, "steps": steps}])
    for shown in (repr(log), log._repr_html_()):
        assert [phrase for phrase in words if phrase not in shown] == []
    assert f"{'adding' if freed < 0 else 'freeing'} {abs(freed)} tokens" in repr(log)
    assert [*log.to_frame()[f"freed_{step}"]] == [freed]


def test_transcript_text_stays_text():
    messages = [{**m, "id": f"{HOSTILE}{n}"} for n, m in enumerate(chat(60, extra=HOSTILE))]
    result = replay({"id": HOSTILE, "messages": messages}, 3_000)
    log = result.runs[0].log
    for text in map(repr, (result, log, CompactionLog(log), result.find("<script>"))):
        assert text.replace("\n", "").isprintable()
    for page in (result.to_html(), result._repr_html_(), CompactionLog(log)._repr_html_()):
        assert "<script" not in page
        assert "&lt;script&gt;" in page
        assert page.replace("\n", "").isprintable()


@pytest.mark.parametrize("messages", [[("system", "Hi.")], [("user", "Hi.")], [("ai", "Hi.")]])
def test_the_shortest_conversations_have_a_report(messages):
    result = replay(messages, 3_000)
    assert "Bare, it fits." in str(result)
    assert "<svg" in result.to_html()


def test_no_modules_of_reporting_import_each_other_in_a_circle():
    grimp = pytest.importorskip("grimp", reason="needs import-linter, from the `ci` extra")
    graph = grimp.build_graph("langchain_context_budget", cache_dir=None)
    modules = graph.find_children("langchain_context_budget.reporting")
    assert len(modules) > 10
    TopologicalSorter({m: graph.find_modules_directly_imported_by(m) for m in modules}).prepare()


def test_importing_the_package_loads_no_reporting():
    code = "import sys, langchain_context_budget as p; p.CompactionNode; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "langchain_context_budget.adapters.node" in loaded
    assert "langchain_context_budget.reporting" not in loaded
