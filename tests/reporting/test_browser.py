"""The report and the notebook views, as headless Chromium lays them out from local files."""

import shutil

import pytest

from langchain_context_budget import BudgetedChatModel, quiz, replay
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.quizzing import about, code, lockers, scripted
from tests.support.recorded import HOSTILE, TOOLS, chat

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, from `ci`")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

SIDEWAYS = "document.documentElement.scrollWidth > innerWidth"
COLOURS = """() => {
    const style = getComputedStyle(document.documentElement);
    return [style.color, style.backgroundColor].map(colour => +colour.match(/\\d+/g)[1]);
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Open a page, which may load nothing but itself and raise no error."""
    asked, errors, pages = [], [], []

    def show(html, width=1_100, **settings):
        (path := tmp_path / f"{len(pages)}.html").write_text(html, encoding="utf-8")
        pages.append(page := browser.new_page(viewport={"width": width, "height": 900}, **settings))
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(120_000)
        page.goto(path.as_uri())
        return page

    yield show
    assert (asked, errors) == ([page.url for page in pages], [])
    for page in pages:
        page.close()


def in_notebook(shown):
    """With no policy against scripts, so that only escaping protects it."""
    return f"<!doctype html><meta charset=utf-8><h1>Host</h1>{shown._repr_html_()}"


@pytest.mark.parametrize(("turns", "words"), [(10, 700), (1_000, 40)])
def test_the_report_reads_in_light_and_dark_and_on_a_phone(show, turns, words):
    result = replay(chat(turns, words=words), 3_000, progress=False)
    [run] = result.runs
    for scheme, width in (("light", 1_100), ("dark", 390)):
        page = show(result.to_html(), width, color_scheme=scheme)
        ink, paper = page.evaluate(COLOURS)
        assert (ink - paper if scheme == "dark" else paper - ink) > 150
        assert f"dies at turn {run.dies_at}" in page.inner_text("h1")
        assert not page.evaluate(SIDEWAYS)
        assert page.evaluate("document.body.scrollHeight") < 1_200

        line, window = (page.locator(s).bounding_box() for s in (".cb-sent", ".cb-window"))
        assert line["y"] > window["y"]
        assert line["width"] > 0.8 * window["width"]
        assert page.locator("circle").count() == len(run.log)

        last = page.locator(".cb-events > details").last
        assert not last.locator("pre").is_visible()
        last.locator("summary").click()
        assert last.locator("pre").inner_text() == run.log.records[-1]["digest"]


def test_many_conversations_are_a_row_each_which_opens(show):
    result = replay([chat(4 + n % 3 * 8, words=400) for n in range(95)], 3_000, progress=False)
    page = show(result.to_html())
    assert page.inner_text("h1").startswith(f"{result.budgets[0].died} of 95 conversations")
    rows = page.locator("summary.cb-row")
    assert rows.count() == 95
    assert rows.first.bounding_box()["height"] < 40
    rows.nth(2).click()
    assert page.locator("details[open] svg").is_visible()


def test_a_script_in_a_transcript_is_shown_and_not_run(show):
    result = replay({"id": HOSTILE, "messages": chat(60, extra=HOSTILE)}, 3_000, progress=False)
    for html in (result.to_html(), in_notebook(result), in_notebook(result.runs[0].log)):
        page = show(html)
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert "<script>window.ran = 1</script>" in page.locator("ul").first.inner_text()
        assert page.locator("script, img").count() == 0
        assert page.evaluate("window.ran") is None
        assert not page.evaluate(SIDEWAYS)


@pytest.mark.parametrize("width", [360, 1_200])
def test_a_quiz_shows_answers_against_cost_and_each_miss_as_text(show, width):
    model = scripted(reader=lambda seen, n: code(n) if n or len(seen) > 10_000 else HOSTILE * 9)
    budgets, questions = [2_000, 20_000], about(0, 1)
    result = quiz(lockers(), budgets, model=model, questions=questions, progress=False)
    for html in (result.to_html(), in_notebook(result)):
        page = show(html, width)
        small, large = (point.bounding_box() for point in page.locator("circle").all())
        assert large["y"] < small["y"]
        assert (small["x"] < large["x"]) == (result.scores[0].cost < result.scores[1].cost)
        miss = page.inner_text(".cb-miss")
        for text in ("What opens locker 0?", "<script>window.ran = 1</script>", "Turn 1"):
            assert text in miss
        assert page.evaluate("window.ran") is None
        assert not page.evaluate(SIDEWAYS)


def test_a_reading_is_a_bar_drawn_to_scale(show):
    llm = BudgetedChatModel(ScriptedChatModel(window=4_000, max_tokens=500))
    reading = llm.measure(chat(20), tools=TOOLS)
    page = show(in_notebook(reading))
    bar = page.locator(".cb-bar").bounding_box()

    def span(selector):
        box = page.locator(selector).bounding_box()
        return [pixels / bar["width"] * 4_000 for pixels in (box["x"] - bar["x"], box["width"])]

    for part in ("tools", "protected", "history"):
        assert span(f".cb-bar .cb-{part}")[1] == pytest.approx(reading.parts[part], abs=5)
    assert span(".cb-bar .cb-reserve") == pytest.approx([3_500, 500], abs=5)
    assert span(".cb-above")[0] == pytest.approx(reading.trigger, abs=5)
    assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"
