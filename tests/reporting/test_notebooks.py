from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient", reason="needs nbclient, from the `ci` extra")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
ANSWERS = {
    "1-chain": ["My rail pass number is RP-55021", "The night train from Vienna leaves"],
    "2-agent": ["no longer sees it", "'web-03 warning: the certificate"],
    "3-choose-a-budget": ["window 4,000", "Budgeted, it finishes"],
    "4-quiz": ["This quiz takes about", "10 of 10 (100%)", "model-labelled"],
}

pytestmark = pytest.mark.parametrize(
    "path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda p: p.stem
)


def check(notebook, answers):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    text = "\n".join(o.get("text") or o.data["text/plain"] for o in outputs)
    assert [answer for answer in answers if answer not in text] == []
    assert any("context-budget" in o.get("data", {}).get("text/html", "") for o in outputs)


def test_it_is_committed_with_its_outputs(path):
    check(nbformat.read(path, 4), ANSWERS[path.stem])
    assert "site-packages" not in path.read_text(encoding="utf-8")


def test_it_runs_top_to_bottom_with_no_key(path, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    client = nbclient.NotebookClient(nbformat.read(path, 4), timeout=600)
    check(client.execute(cwd=tmp_path), ANSWERS[path.stem])
