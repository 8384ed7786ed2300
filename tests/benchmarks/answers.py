"""Ask a real model about conversations under each contender, and have the answers graded blind.

The stages are `write` (the questions), `ask` (replay, and put the questions), `grade` and `report`.
Each keeps its results in the work folder, where the next finds them. Models are OpenAI-compatible
endpoints, with their key in OPENAI_API_KEY. Tokens are o200k's.
"""

import argparse
import json
import os
import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI

from langchain_context_budget import Budget, BudgetExceededError, CompactionNode
from langchain_context_budget.reporting.quizzing.asking import play, request_for, through
from langchain_context_budget.reporting.quizzing.replies import SavedReplies
from langchain_context_budget.testing import ScriptedChatModel
from tests.benchmarks.contenders import Setting, summarization_tuned
from tests.benchmarks.exams import exams_in, questions_for
from tests.benchmarks.marks import CONTENDERS, grade, report
from tests.benchmarks.needs import holds, needs_of, text_of
from tests.benchmarks.playback import Outcome
from tests.benchmarks.provider import REPLY, Strict, prompt_tokens, tokens, wire
from tests.benchmarks.transcripts import HALVES

STAGES = ("write", "ask", "grade", "report")
ROLES = (
    "writer", "summarizer-ours", "summarizer-own", "summarizer-peer",
    "reader-ours", "reader-own", "reader-extractive", "reader-peer", "judge",
)  # fmt: skip

_MOST_TRIES = 6
_TOGETHER = (
    "Answer each of these by itself, as if it were the only one. Start each answer on a new line, "
    "with its number in square brackets, as in [1].\n\n"
)


class Bench:
    """The options, the models and the work folder."""

    def __init__(self, options):
        self.options = options
        options.work.mkdir(parents=True, exist_ok=True)
        self.slots = threading.Semaphore(options.jobs)
        names = dict(pair.split("=", 1) for pair in options.model)
        cache = SavedReplies(options.work / "replies.jsonl")
        self.models = {
            role: ChatOpenAI(
                model=names.get(role) or names.get(role.partition("-")[0], role),
                base_url=options.url,
                api_key=os.environ.get("OPENAI_API_KEY", "none"),
                timeout=options.timeout,
                max_retries=8,
                profile={"max_input_tokens": options.model_window},
                use_responses_api=False,
                cache=cache,
                callbacks=[Throttle(self.slots)],
            )
            for role in ROLES
        }

    def each(self, function, items):
        with ThreadPoolExecutor(self.options.jobs) as pool:
            return [*pool.map(function, items)]

    def read(self, *path):
        file = self.options.work.joinpath(*path[:-1], f"{path[-1]}.json")
        return json.loads(file.read_text()) if file.exists() else None

    def write(self, value, *path):
        file = self.options.work.joinpath(*path[:-1], f"{path[-1]}.json")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(value, indent=1))


class Throttle(BaseCallbackHandler):
    """Holds the requests in flight, over all models, to `--jobs`."""

    def __init__(self, slots):
        self.slots = slots

    def on_chat_model_start(self, *args, **kwargs):
        self.slots.acquire()

    def on_llm_end(self, *args, **kwargs):
        self.slots.release()

    on_llm_error = on_llm_end


class SummarizerCalls(BaseCallbackHandler):
    """Counts each distinct request to the summarizer, and what it wrote."""

    def __init__(self):
        self.done, self.pending, self.errors = {}, {}, []
        self.changed = threading.Condition()

    def on_chat_model_start(self, serialized, messages, *, run_id, metadata, **kwargs):
        if metadata.get("ls_provider") == "openai":
            kind = "recall" if kwargs.get("name") == "recall" else "summarize"
            with self.changed:
                self.pending[run_id] = kind, messages[0]

    def on_llm_end(self, response, *, run_id, **kwargs):
        with self.changed:
            if run_id in self.pending:
                kind, prompt = self.pending.pop(run_id)
                sizes = {
                    "in": prompt_tokens(prompt),
                    "out": tokens(response.generations[0][0].text),
                }
                self.done[text_of(prompt)] = {"kind": kind, **sizes}
            self.changed.notify_all()

    def on_llm_error(self, error, *, run_id, **kwargs):
        with self.changed:
            self.pending.pop(run_id, None)
            self.errors.append(repr(error))
            self.changed.notify_all()

    def patient(self, prepare):
        """Prepare again until every reply is a saved one, as the product gives up on slow calls."""

        def again(state):
            for _ in range(_MOST_TRIES):
                known = len(self.done)
                prepared = prepare(state.fork())
                with self.changed:
                    self.changed.wait_for(lambda: not self.pending)
                if len(self.done) == known:
                    break
            return prepared

        return again


def preparer(bench, contender, exam, calls, **settings):
    """What this contender does ahead of each model call."""
    conversation = exam.conversation
    config = {"configurable": {"thread_id": exam.name}, "callbacks": [calls]}
    summarizer = bench.models.get(f"summarizer-{contender}", "extractive")
    if contender != "peer":
        own = contender == "own"  # The model summarizes for itself, as it does by default.
        node = CompactionNode(
            summarizer if own else strict(exam.window),
            budget=Budget(window=exam.window, reserve=REPLY, tokenizer=tokens, **settings),
            summarizer=None if own else summarizer,
            tools=conversation.tools,
            keep_transcript=True,
        )
        return calls.patient(through(node, config))
    system, fixed = conversation.system, conversation.size()
    # The agent is run only for its middleware, so its model's reply is thrown away.
    idle = ScriptedChatModel(window=10**9, custom_get_token_ids=lambda text: [])
    agent = summarization_tuned(
        Setting(idle, summarizer, exam.window, fixed=fixed, count=prompt_tokens)
    )

    def prepare(state):
        kept = agent.invoke({"messages": state.messages[len(system) :]}, config)["messages"][:-1]
        return replace(state, messages=[*system, *kept]), [*system, *kept]

    return prepare


def strict(window, answer=lambda request: AIMessage("-"), bill=lambda **tokens: None):
    return Strict(answer=answer, window=window, bill=bill)


def write(bench, exams):
    def one(job):
        exam, point = job
        sets = questions_for(exam, point, bench.models["writer"], bench.options)
        rows = [
            {"set": name, "at": exam.points[point], **asdict(question)}
            for name, questions in sets.items()
            for question in questions
        ]
        bench.write(rows, "questions", f"{exam.name}-{point}")
        print(f"{exam.name}, {point}: {len(rows)} questions", flush=True)

    jobs = [(exam, point) for exam in exams for point in exam.points]
    bench.each(one, [(e, p) for e, p in jobs if not bench.read("questions", f"{e.name}-{p}")])


def ask(bench, exams):
    def one(job):
        exam, contender = job
        result = sit(bench, exam, contender)
        bench.write(result, "answers", contender, exam.name)
        print(f"{exam.name}, {contender}: {len(result['answers'])} answers", flush=True)

    bench.each(one, [(exam, name) for exam in exams for name in bench.options.contenders])


def sit(bench, exam, contender):
    """Replay one conversation under one contender, and ask its questions along the way."""
    conversation, messages, outcome = exam.conversation, exam.messages, Outcome()
    sets = defaultdict(list)
    for point in exam.points:
        if (rows := bench.read("questions", f"{exam.name}-{point}")) is None:
            raise SystemExit(f"{exam.name} has no questions yet. Run the stage `write`.")
        for row in rows:
            sets[row["at"], row["set"]].append(row)
    needs = needs_of(conversation) if conversation.tools else defaultdict(list)
    replies = []
    model = strict(exam.window, lambda request: replies[-1], outcome.model.update)
    model = model.bind_tools(conversation.tools)

    def respond(at, request):
        values, sent = needs[at - len(conversation.system)], text_of(request)
        said = [m.text for m in request if m.type == "human"]
        outcome.calls += 1
        outcome.no_task += not any(conversation.task.text in text for text in said)
        outcome.needed += len(values)
        outcome.lost += [(at, value) for value in values if not holds(sent, value)]
        replies.append(messages[at])
        try:
            return model.invoke(request)
        except (
            ValueError,
            ContextOverflowError,
        ):  # It is billed as rejected, and the recording goes on.
            return messages[at]

    calls, asked = SummarizerCalls(), []
    settings = {"auto_recall": False} if bench.options.recall == "questions" else {}
    prepare = preparer(bench, contender, exam, calls, **settings)
    with ThreadPoolExecutor() as pool:
        try:
            for at, state in play(messages, prepare, respond, [*exam.points.values()]):
                asked += [
                    pool.submit(answer, bench, exam, contender, state, rows)
                    for (length, _), rows in sets.items()
                    if length == at
                ]
        except BudgetExceededError as error:
            outcome.error = str(error)
    answers = [row for future in asked for row in future.result()]
    unasked = [row for rows in [*sets.values()][len(asked) :] for row in rows]
    for call in calls.done.values():
        outcome.summarizer.update(fresh=call["in"], output=call["out"])
    return {
        **{name: getattr(outcome, name) for name in ("calls", "no_task", "needed", "lost", "cost")},
        "rejected": outcome.model["rejected"] + bool(outcome.error),
        "errors": [*filter(None, [outcome.error]), *calls.errors],
        "recall": bench.options.recall,
        "summarizer": [*calls.done.values()],
        "answers": answers + [row | {"reply": "", "refused": outcome.error} for row in unasked],
    }


def answer(bench, exam, contender, state, rows):
    """Put a set of questions, each to the same state."""
    rows = [row.copy() for row in rows]

    def request(row):
        calls = SummarizerCalls()
        try:
            sent = request_for(row["question"], state, preparer(bench, contender, exam, calls))
            strict(exam.window).bind_tools(exam.conversation.tools).invoke(sent)
        except ContextOverflowError as error:
            row.update(reply="", refused=str(error))
            return None
        size = prompt_tokens(sent, exam.conversation.tools)
        row.update(tokens=size, summarizer=[*calls.done.values()], errors=calls.errors)
        return sent

    groups = defaultdict(list)
    for number, (row, sent) in enumerate(zip(rows, bench.each(request, rows), strict=True)):
        if sent:
            shares = bench.options.together and sent[-1].content == row["question"]
            groups[tuple(wire(sent[:-1])) if shares else number].append((row, sent))

    def read(group):
        reader, (_, sent) = bench.models[f"reader-{contender}"], group[0]
        found = {}
        if len(group) > 1:
            lines = "\n".join(f"[{n}] {row['question']}" for n, (row, _) in enumerate(group, 1))
            reply = reader.invoke([*sent[:-1], HumanMessage(_TOGETHER + lines)]).text
            _, *parts = re.split(r"^\W{0,3}?\[(\d+)\]", reply, flags=re.MULTILINE)
            found = dict(zip(map(int, parts[::2]), map(str.strip, parts[1::2]), strict=True))
        for number, (row, own) in enumerate(group, 1):
            row["reply"] = found.get(number) or reader.invoke(own).text

    bench.each(read, groups.values())
    return rows


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.answers", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder that holds traces/ and long_chats.jsonl.gz")
    add("work", type=Path, help="the folder for questions, answers, grades and replies")
    add("stages", nargs="*", choices=STAGES, help="by default all")
    add("--url", default="https://api.openai.com/v1", help="the endpoint")
    add("--model", action="append", default=[], metavar="ROLE=NAME",
        help=f"the model for {', '.join(ROLES)}, or for each summarizer or reader")  # fmt: skip
    add("--model-window", type=int, default=128_000, help="of the writer, summarizers and judge")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="those to ask")
    add("--half", choices=HALVES, default="report")
    add("--conversations", nargs="+", default=[], metavar="ID", help="ids, or `joined`")
    add("--sample", type=int, default=0, metavar="N", help="take N of the traces at random")
    add("--questions", type=int, default=10, metavar="N", help="for each conversation and point")
    add("--joined-questions", type=int, default=60, metavar="N", help="each is also reworded")
    add("--recall", choices=("all", "questions"), default="all", help="the turns that may recall")
    add("--together", action="store_true", help="number questions that share a request")
    add("--batch", type=int, default=50, metavar="N", help="answers in a request to the judge")
    add("--jobs", type=int, default=256, metavar="N", help="requests in flight")
    add("--timeout", type=float, default=7_200, metavar="SECONDS")
    options = parser.parse_args(arguments)
    bench = Bench(options)
    exams = exams_in(options.data, options.half, options.conversations, options.sample)
    for name, stage in zip(STAGES, (write, ask, grade, report), strict=True):
        if name in (options.stages or STAGES):
            stage(bench, exams)


if __name__ == "__main__":
    main()
