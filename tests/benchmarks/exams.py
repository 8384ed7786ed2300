"""The conversations of the answers benchmark, and the questions that are asked about each."""

import gzip
import json
import random
from dataclasses import dataclass, replace

from langchain_context_budget.reporting.events import turns_of
from langchain_context_budget.reporting.quizzing.asking import pause_before
from langchain_context_budget.reporting.quizzing.questions import (
    EARLIER,
    Question,
    excerpts,
    objects_in,
    share_of,
)
from tests.benchmarks.provider import tokens
from tests.benchmarks.transcripts import HALVES, Conversation, load

JOINED, JOINED_WINDOW = "joined", 5_000
CHOSEN = {
    "tune": [
        "mini-qwen/row4",
        "tau2-retail/sim9",
        "finance-v2/row4",
        "locomo/conv-30",
        JOINED,
    ],
    "report": [
        "hermes-terminal/row4",
        "r2e-glm/fetzerch__kasserver-6",
        "mini-deepseek/deepseek_chat_test_1-100-django__django-12747",
        "tau-retail/task20-trial20",
        "tau2-airline/sim48",
        "finance-v2-mini/row2",
        "finance-sec/row4",
        "locomo/conv-43",
        "locomo/conv-48",
        JOINED,
    ],
}

_REWORD = """\
Each line below is a question about a long chat, with its answer. Reword each as someone in that \
chat would put it months later, from hazy memory. Keep people's names, and what is being asked \
for, so that the answer stays the only right one. Replace the other telling words with vaguer or \
different ones, and give nothing of the answer away. Where "as" is "request", write no question \
but a request that cannot be met without the answer, such as "Draft a note to Ann that names the \
place she liked so much."

{lines}

Reply with one JSON object a line, and nothing else: {{"number": 1, "text": "..."}}"""


@dataclass(frozen=True)
class Exam:
    """One conversation in one window. `authored` has (question, last position of its evidence)."""

    name: str
    conversation: Conversation
    window: int
    half: str
    authored: list

    @property
    def joined(self):
        return self.conversation.id == JOINED

    @property
    def messages(self):
        return [*self.conversation.system, *self.conversation.messages]

    @property
    def points(self):
        """The length of the conversation at each point where questions are asked."""
        end = pause_before(self.messages, len(self.messages))
        middle = pause_before(self.messages, share_of(self.messages, 0.5))
        return {"end": end} if self.joined or not middle else {"middle": middle, "end": end}


def exams_in(data, half, names, sample):
    """The named conversations, or a seeded sample of the traces, or those chosen for this half."""
    traces = {c.id: c for c in load(data / "traces")}
    lines = gzip.decompress((data / "long_chats.jsonl.gz").read_bytes()).splitlines()
    chats = {row["id"]: row for row in map(json.loads, lines)}
    chats[JOINED] = _joined([*chats.values()])
    if sample:
        suitable = [c.id for c in traces.values() if _suits(c)]
        own = _shuffled(suitable)[HALVES.index(half) :: 2]
        names = [*names, *own[:sample]]
    exams = []
    for name in names or CHOSEN[half]:
        if name not in traces and name not in chats:
            raise SystemExit(f"There is no conversation {name!r} in {data}.")
        conversation = traces.get(name) or Conversation.of(chats[name])
        window = JOINED_WINDOW if name == JOINED else conversation.window("quarter")
        authored = _authored(conversation, chats[name]["qa"], half) if name in chats else []
        exams.append(Exam(f"{half}-{name.replace('/', '-')}", conversation, window, half, authored))
    return exams


def _suits(conversation):
    size = conversation.size(conversation.messages)
    fits = conversation.protected_fits(conversation.window("quarter"))
    return fits and conversation.size() + 10_000 < size < 45_000


def _joined(chats):
    """The chats end to end, with the questions about all but the last."""
    messages, qa = [], []
    for chat in chats:
        for one in chat["qa"] if chat is not chats[-1] else ():
            qa.append(one | {"evidence": [len(messages) + at for at in one["evidence"]]})
        messages += chat["messages"]
    return chats[0] | {"id": JOINED, "messages": messages, "qa": qa}


def _authored(conversation, qa, half):
    """This half's share of the authors' answerable questions, in a seeded order."""
    turns = turns_of([*conversation.system, *conversation.messages])
    usable = {
        one["question"]: one
        for one in qa
        if one.get("answer") and one["evidence"] and max(one["evidence"]) < len(turns)
    }
    return [
        (Question(text, str(one["answer"]), turns[min(one["evidence"])]), max(one["evidence"]))
        for text, one in _shuffled(usable.items())
        # By the question alone, so that it is in the same half in its own chat and the joined one.
        if random.Random(text).choice(HALVES) == half
    ]


def _shuffled(items):
    items = [*items]
    random.Random(0).shuffle(items)
    return items


def questions_for(exam, point, writer, options):
    """The sets of questions for one point, by name."""
    messages = exam.messages[: exam.points[point]]
    if exam.joined:
        chosen = [question for question, _ in exam.authored[: options.joined_questions]]
        return {"as written": chosen, "reworded": _reworded(chosen, writer)}
    if exam.authored:
        earlier = share_of(messages, EARLIER)
        own = exam.authored[[*exam.points].index(point) :: len(exam.points)]
        return {point: [question for question, last in own if last < earlier][: options.questions]}
    parts = excerpts(messages, options.questions, options.model_window * 3 // 4, tokens)
    return {
        point: [q for part in parts for q in part.questions_in(writer.invoke(part.prompt).text)]
    }


def _reworded(questions, writer):
    lines = [
        {"number": n, "question": q.question, "answer": q.answer, "as": form}
        for n, q in enumerate(questions, 1)
        for form in ["question" if n % 3 else "request"]
    ]
    prompt = _REWORD.format(lines="\n".join(json.dumps(line, ensure_ascii=False) for line in lines))
    texts = {one.get("number"): one.get("text") for one in objects_in(writer.invoke(prompt).text)}
    return [replace(q, question=texts[n]) for n, q in enumerate(questions, 1) if texts.get(n)]
