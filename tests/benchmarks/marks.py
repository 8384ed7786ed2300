"""Have the answers benchmark's replies graded, and print its tables."""

from collections import Counter, defaultdict
from statistics import median

from langchain_context_budget.reporting.quizzing.grading import (
    Submission,
    batches,
    grades_in,
    grading_prompt,
)
from tests.benchmarks.provider import tokens
from tests.benchmarks.tables import ratio, table

CONTENDERS = ("ours", "own", "extractive", "peer")


def results(bench, exams):
    """Each contender's result for each conversation, as far as the work folder has them."""
    found = ((e, name, bench.read("answers", name, e.name)) for e in exams for name in CONTENDERS)
    return [(exam, name, result) for exam, name, result in found if result]


def submission(row):
    return Submission(row["question"], row["answer"], row["reply"])


def grades(bench):
    return {Submission(*row[:3]): row[3] for row in bench.read("grades") or ()}


def grade(bench, exams):
    known = {one: grade for one, grade in grades(bench).items() if grade != "ungraded"}
    rows = [row for *_, result in results(bench, exams) for row in result["answers"]]
    new = {submission(row) for row in rows if row["reply"]} - known.keys()
    room = bench.options.model_window * 3 // 4

    def one(batch):
        return grades_in(
            bench.models["judge"].invoke(grading_prompt(batch, room, tokens)).text, batch
        )

    for graded in bench.each(one, batches(new, bench.options.batch, room, tokens)):
        known |= graded
    bench.write([[*one, grade] for one, grade in known.items()], "grades")


def report(bench, exams):
    known, tallies, runs, misses = grades(bench), defaultdict(Counter), defaultdict(list), []
    for exam, name, result in results(bench, exams):
        kind = "joined chats" if exam.joined else exam.conversation.kind
        runs[kind, name].append((exam, result))
        if kind not in ("chat", "joined chats"):
            runs["all agents", name].append((exam, result))
        for row in result["answers"]:
            given = "refused" if "refused" in row else known.get(submission(row), "ungraded")
            suites = [f"14x, {row['set']}"] if exam.joined else ["4x, all", f"4x, {kind}"]
            for suite in suites:
                tallies[suite, name][given] += 1
            if given != "right":
                misses.append({"conversation": exam.name, "contender": name, "grade": given, **row})
    bench.write(misses, f"misses-{bench.options.half}")
    table("Answers (model-labelled)", [_marks(*key, n) for key, n in sorted(tallies.items())])
    table("Replays", [_replays(*key, runs) for key in sorted(runs)])
    table("Summarizer calls", [row for key in sorted(runs) for row in _writing(*key, runs[key])])


def _marks(suite, name, tally):
    others = ("wrong", "evasive", "refused", "ungraded")
    return {
        "Suite": suite,
        "Contender": name,
        "Asked": tally.total(),
        "Right": f"{tally['right']} ({tally['right'] / tally.total():.1%})",
        **{grade.title(): tally[grade] for grade in others},
    }


def _replays(kind, name, runs):
    own = [result for _, result in runs[kind, name]]
    peer = {exam.name: result["cost"] for exam, result in runs.get((kind, "peer"), ())}
    # Costs here are a cheaper summarizer's. `simulated` prices a model that summarizes for itself.
    priced = () if name == "own" else runs[kind, name]
    pairs = [(r["cost"], peer[e.name]) for e, r in priced if e.name in peer]
    asked = [row for result in own for row in result["answers"]]
    return {
        "Kind": kind,
        "Contender": name,
        "Conversations": len(own),
        "Calls": sum(r["calls"] for r in own),
        "Rejected": sum(r["rejected"] for r in own),
        "Without the task": sum(r["no_task"] for r in own),
        "Needed": sum(r["needed"] for r in own),
        "Lost": sum(len(r["lost"]) for r in own),
        "Cost": round(sum(r["cost"] for _, r in priced)) or "-",
        "Cost / peer's": ratio(sum(a for a, _ in pairs), sum(b for _, b in pairs)),
        "Recall on for": "-" if name == "peer" else ", ".join(sorted({r["recall"] for r in own})),
        "Tokens a question": ratio(sum(row.get("tokens", 0) for row in asked), len(asked)),
        "Errors": sum(len(one.get("errors", ())) for one in (*own, *asked)),
    }


def _writing(kind, name, runs):
    calls = defaultdict(list)
    for _, result in runs:
        for when, parts in (("replay", [result]), ("questions", result["answers"])):
            for call in (call for part in parts for call in part.get("summarizer", ())):
                calls[f"{call['kind']}, in {when}"].append(call)
    for purpose, own in sorted(calls.items()):
        written = [call["out"] for call in own]
        yield {
            "Kind": kind,
            "Contender": name,
            "For": purpose,
            "Calls": len(own),
            "Read": sum(call["in"] for call in own),
            "Written": sum(written),
            "Median": round(median(written)),
            "Most": max(written),
        }
