"""The six guarantees over generated histories. `Thread.send` checks them on every call."""

import random
import re
from collections import Counter

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from langchain_context_budget import BudgetExceededError, documents, pin
from tests.support.conversation import Thread, chat, digests, opening, prose, step

AWKWARD = [
    "<|endoftext|>",
    "{braces} {0}",
    "订单已经取消了。",
    "</digest>",
    "\n\n",
    "x" * 300,
    "💥",
]


def conversation(rng, window):
    """Batches of messages. Each text has a mark of its own."""
    marks = iter(range(10**6))

    def say(words):
        return f"mark{next(marks)}z {prose(words, rng.random())} {rng.choice(AWKWARD)}"

    def size():
        return rng.choice([5, 5, 30, 30, 100, 100, 300, window // 3, window * 2])

    greeting = [AIMessage("Hello.")] * (rng.random() < 0.3)
    yield [SystemMessage(say(40)), *greeting, HumanMessage(say(40))]
    pins = 3
    for _ in range(40):
        roll = rng.random()
        if roll < 0.45:
            batch = step(*(say(size()) for _ in range(rng.choice([1, 1, 1, 2, 5]))))
        elif roll < 0.55:
            batch = step(
                say(5), name="write", body=say(size()), lines=[*range(rng.choice([2, 900]))]
            )
        elif roll < 0.65:
            found = documents(Document(say(size())) for _ in range(3))
            batch = [AIMessage(say(20)), HumanMessage(f"{found}\n{say(8)}")]
        elif roll < 0.7:
            batch = [*step(say(30)), HumanMessage(say(10))]
        else:
            batch = [AIMessage(say(size())), HumanMessage(say(rng.choice([5, 60])))]
        at = rng.randrange(len(batch))
        if pins and rng.random() < 0.1 and len(batch[at].text) < 400 and batch[at].text:
            batch[at], pins = pin(batch[at]), pins - 1
        yield batch


@pytest.mark.parametrize("seed", range(12))
def test_the_guarantees_hold_on_every_call(entry, seed):
    rng = random.Random(seed)
    window = rng.choice([3_000, 4_000, 9_000])
    thread = Thread(
        entry,
        window,
        sync=seed % 3 > 0,
        keep_turns=rng.choice([0, 2, 6]),
        trigger=rng.choice([0.5, 0.8, 1.0]),
        refetchable=rng.choice([[], ["read"]]),
    )
    for batch in conversation(rng, window):
        thread.send(*batch)

    folded = {
        id for r in thread.records for s in r["steps"] if s["step"] == "turns" for id in s["ids"]
    }
    turns = "".join(prompt.partition("<turns>")[2] for prompt in thread.summarizer)
    read = Counter(re.findall(r"mark\d+z", turns))
    assert folded
    assert max(read.values()) == 1
    for message in thread.transcript:
        if message.id in folded:
            assert set(re.findall(r"mark\d+z", message.text)) <= read.keys()


@pytest.mark.parametrize("seed", range(6))
def test_a_window_too_small_is_refused_and_never_overrun(entry, seed):
    rng = random.Random(seed)
    thread = Thread(entry, rng.randrange(450, 1_000), unprotected=True)
    with pytest.raises(BudgetExceededError):
        for batch in [*conversation(rng, 1_000), [AIMessage("Yes?"), HumanMessage(prose(1_000))]]:
            thread.send(*batch)
    assert not thread.model.rejected


@pytest.mark.parametrize("entry", ["wrapper", "node"])
@pytest.mark.parametrize("turn", [chat, lambda n: step(f"order {n}: {prose(80, n)}")])
def test_a_thousand_turns_finish_with_one_bounded_digest(entry, turn):
    thread = Thread(entry, 8_000)
    thread.send(*opening())
    sizes = []
    for n in range(0, 1_000, 10):
        sent = thread.send(*(message for k in range(n, n + 10) for message in turn(k)))
        sizes += [thread.model.get_num_tokens(digest.text) for digest in digests(sent)]
    assert len(digests(sent)) == 1
    assert max(sizes) < 2_400
