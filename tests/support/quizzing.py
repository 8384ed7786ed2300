"""A conversation with facts in it, and scripted models to quiz about it."""

import json
import re

from langchain_context_budget.testing import ScriptedChatModel

FILLER = "The weather held, and nothing else of note came up that day. " * 6


def lockers(count=30, extra=""):
    """User turn `2n + 1` gives the code of locker `n`."""
    messages = [{"role": "system", "content": "Be brief."}]
    for n in range(count):
        fact = f"Locker {n} opens with {code(n)}."
        messages.append({"role": "user", "content": f"{extra}{fact} {FILLER}"})
        messages.append({"role": "assistant", "content": "Noted."})
    return messages


def code(n):
    return f"K{7000 + 37 * n}"


def about(*numbers):
    return [{"question": f"What opens locker {n}?", "answer": code(n)} for n in numbers]


def role(prompt):
    """Which of a quiz's requests this is, by its last message."""
    if prompt.startswith("Below are numbered turns"):
        return "writer"
    if prompt.startswith("Grade replies"):
        return "judge"
    return "reader" if re.search(r"What opens locker \d+\?$", prompt) else "summarizer"


def write(prompt):
    facts = re.findall(r'turn="(\d+)">[^\n]*?Locker (\d+) opens', prompt)
    count = int(re.search(r"Write (\d+) questions", prompt)[1])
    return "\n".join(json.dumps(about(int(n))[0] | {"turn": int(t)}) for t, n in facts[:count])


def grade(prompt):
    lines = [json.loads(line) for line in prompt.split("\n") if line.startswith('{"number"')]
    return "\n".join(f"{line['number']}: {_verdict(**line)}" for line in lines)


def _verdict(number, question, reference, reply):
    return "right" if reference in reply else "wrong" if re.search(r"K\d", reply) else "evasive"


def read(seen, number):
    """It knows only what it was sent."""
    found = re.search(rf"Locker {number} opens with (K\d+)", seen)
    return f"It is {found[1]}." if found else "I do not know."


def reply_to(texts, reader=read, writer=write, judge=grade, summarizer=lambda _: "Lockers."):
    kind = role(texts[-1])
    if kind == "reader":
        return reader("\n".join(texts), int(re.findall(r"locker (\d+)", texts[-1])[-1]))
    return {"writer": writer, "judge": judge, "summarizer": summarizer}[kind](texts[-1])


def scripted(window=50_000, name="gpt-4.1-mini", **parts):
    """A model that plays every part, each of which may be replaced."""
    return ScriptedChatModel(
        replies=lambda messages: reply_to([m.text for m in messages], **parts),
        window=window,
        model_name=name,
    )


def requests(model, kind):
    return [request for request in model.requests if role(request[-1].text) == kind]
