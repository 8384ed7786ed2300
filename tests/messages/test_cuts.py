import re

import pytest

from langchain_context_budget.messages.cuts import cut_after, cut_before
from langchain_context_budget.messages.text import one_line, short_call_text

VALUES = [
    "$2.5 million",
    "-18 degrees",
    "12万5000円",
    "jürgen.schröder@praxis.de",
    "(415) 555-0132",
    "85 €",
    "1 250 000,50 €",
    "12 Baker Street, London NW1 6XE",
    "March 5, 2027",
    "Dr. Ada St. Clair",
]
LAYOUTS = {
    "lines": "item: {}\n",
    "sentences": "They wrote down {} yesterday. ",
    "no punctuation": "and then they wrote down {} ",
    "json": '{{"id":7,"value":"{}"}},',
    "json in a string": "item: {}\\n",
    "japanese": "家賃は{}です。",
    "japanese without punctuation": "これはとても高い家賃は{}ですが",
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_cut_falls_inside_no_value_and_gives_up_little(layout):
    text = "".join(map(layout.format, VALUES * 4))
    spans = [m.span() for value in VALUES for m in re.finditer(re.escape(value), text)]
    inside = {at for start, end in spans for at in range(start + 1, end)}
    for at in range(0, len(text), 5):
        before, after = cut_before(text, at), cut_after(text, at)
        assert inside.isdisjoint({before, after}), (text[:before][-30:], text[after:][:30])
        assert at - 200 < before <= at <= after < at + 200


@pytest.mark.parametrize("value", VALUES)
def test_one_line_shows_a_value_whole_or_not_at_all(value):
    start = "then she said"
    text = f"{start} {value} and went on to say more"
    for length in range(1, len(text) + 1):
        line = one_line(text, length)
        assert len(line) <= length
        assert value in line or start.startswith(line.removesuffix("…"))


def test_an_unbroken_run_is_cut_where_it_must_be():
    assert cut_before("x" * 9_000, 5_000) == cut_after("x" * 9_000, 5_000) == 5_000


def test_a_short_call_shows_each_argument_whole_or_not_at_all():
    call = {"name": "pay", "args": {"memo": "rent " * 30, "amount": "$2.5 million"}}
    assert short_call_text(call, 60) == "pay(memo=…, amount=$2.5 million)"
