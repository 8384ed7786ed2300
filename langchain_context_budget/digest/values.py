"""The index of exact values: ids, paths, symbols, amounts, dates and URLs.

Summarizers are worst at these, so code finds them. A value weighs more the more often and the more
lately it came up, and most if the agent used it in a call. The index takes those with the most
weight for their tokens.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import exp, log

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.text import (
    Count,
    calls_of,
    content_text,
    ends,
    greedy,
    to_json,
)
from langchain_context_budget.messages.turns import role_of

LASTING = 1_000.0
"""The weight of a conversation's opening values, which never fade."""

# Chosen on the tuning half of the benchmark's conversations.
_WEIGHTS = {"call": 6.0, "user": 4.0, "assistant": 3.0, "tool": 1.0, "system": 0.0}
_FADE = 0.88  # What a weight keeps from one compaction to the next.
_REPEATS = 0.6  # The power by which repeats in one text count.
_BY_SIZE = 0.7  # The power by which length counts against a value.
_CROWD = 20  # From this many values in one text, each counts for less.
_OPENING_SHARE = 0.1

_SCANNED = 200_000
_STEPS = 8  # Stored weights to each factor of e, which is fine enough to hold one fading.

_TOKEN = re.compile(
    r"https?://[^\s\"'<>|)\]]{4,200}|[$€£¥#/~]?\w(?:[\w@/.-]|(?<=\d)[,:](?=\d))*", re.A
)
_JOINT = re.compile(r"[/. ]")
_MARKUP = re.compile(r"</\w+>|^@@ [^@\n]*@@", re.MULTILINE)
_KEY = re.compile(r'"[\w -]{1,40}":')
_EXACT = re.compile(r"\d|_|\w[./@]\w\w|[a-z][A-Z]|[A-Z]{3}|^/", re.A)
_PHRASE = re.compile(
    r"\"[\w -]{1,40}\": ?\"(\w[\w .,'@+/-]{1,59})\""
    r"|`([^`\"<>\s]{3,60})`"
    r"|\b(?:class|def|func|function|fn|struct|interface) (\w{3,60})(?=[(:<]| \{)"
    r"|\b((?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
    r" \d\d?(?:\w\w)?(?:, \d{4})?)\b"
    r"|(\d{1,4}[年月](?:\d\d?[月日号]){1,2})"
)
_NAME = re.compile(r"(?<=[a-z,] )(?:\d{1,5} )?[A-Z][a-z]{1,20}(?: [A-Z][a-z]{1,20}){1,3}")
_PATH_OR_SYMBOL = re.compile(r"\S*[a-z][/@]\S*|[A-Za-z]*[_.][A-Za-z_.]*|[a-z]+[A-Z][A-Za-z]*")
_ID = re.compile(r"\b[A-Za-z][\w-]*\d\b", re.ASCII)
_WORDY = re.compile(r"[a-z]{4}|^[A-Za-z]*$")
_LABEL = re.compile(r"\b([^\W\d][\w-]*(?: [\w-]+){0,2})[\"'`*\s:：=\[(]{0,6}$")


@dataclass(frozen=True)
class Value:
    """An exact value, and the words that say what it is, unless it says so itself."""

    text: str
    label: str
    weight: float


def index(
    messages: Sequence[BaseMessage],
    earlier: Sequence[Value] | None,
    visible: Iterable[BaseMessage],
    tokens: int,
    count: Count,
) -> list[Value]:
    """The values most worth keeping.

    Args:
        messages: What is leaving the view, oldest first.
        earlier: The index so far, or `None` if these are a conversation's first messages.
        visible: What stays in view, whose values need no place here.
        tokens: The room for the rendered index.
        count: Counts tokens.
    """
    weights: dict[str, float] = defaultdict(float)
    labels = {value.text: value.label for value in earlier or ()}
    sources: dict[str, str] = {}
    for value in earlier or ():
        weights[value.text] = value.weight if value.weight >= LASTING else value.weight * _FADE
    gained: dict[str, float] = defaultdict(float)
    messages = ends(messages)
    for age, message in enumerate(messages, 1):
        recency = _FADE ** (1 - age / len(messages))
        for text, found, weight in _mentions(message):
            for name in found:
                gained[name] += weight * recency * found[name] ** _REPEATS
                sources.setdefault(name, text)
    for name, gain in gained.items():
        weights[name] = max(weights[name], min(weights[name] + gain, LASTING / 2))
    shown = {name for message in visible for _, found, _ in _mentions(message) for name in found}
    shown.update(*map(_pieces, shown.copy()))
    if earlier is None:
        opening = int(tokens * _OPENING_SHARE)
        for name in (name for name in sources if name not in shown):
            if (opening := opening - count(name) - 3) < 0:
                break
            weights[name] = LASTING
    candidates = (
        Value(name, labels[name] if name in labels else _label(name, sources[name]), weights[name])
        for name in _ranked(weights)
        if name not in shown or weights[name] >= LASTING
    )
    return _fill(candidates, tokens, count)


def glimpse(text: str, tokens: int, count: Count) -> str:
    """The chief values of a text that is being cut, on one line."""
    text = _scanned(text)
    ranked = _ranked(_find(text, "tool"))
    values = _fill((Value(name, _label(name, text), 1) for name in ranked), tokens, count)
    return render(values)[0].replace("\n", "; ")


def render(values: Sequence[Value]) -> tuple[str, str]:
    """The index as text, a line for each label, and its weights as one character a value."""
    groups: dict[str, list[Value]] = defaultdict(list)
    for value in values:
        groups[value.label].append(value)
    lines = [
        f"{label}: " * bool(label) + " ".join(_written(value.text) for value in group)
        for label, group in groups.items()
    ]
    steps = (
        round(_STEPS * log(value.weight / LASTING)) for group in groups.values() for value in group
    )
    return "\n".join(lines), "".join(chr(ord("~") + max(step, -90)) for step in steps)


def parse(text: str, weights: str) -> list[Value]:
    """The inverse of `render`."""
    values: list[Value] = []
    letters = iter(weights)
    for line in filter(None, text.split("\n")):
        label = heading[1] if (heading := re.match(r'([^"]*?): ', line)) else ""
        for name in re.findall(r'"[^"]*"|\S+', line[heading.end() if heading else 0 :]):
            weight = LASTING * exp((ord(next(letters, "F")) - ord("~")) / _STEPS)
            values.append(Value(name.strip('"'), label, weight))
    return values


def _written(name: str) -> str:
    return f'"{name}"' if " " in name or name.endswith(":") else name


def _ranked(weights: Mapping[str, float]) -> list[str]:
    return sorted(weights, key=lambda name: -weights[name] / (len(name) + 6) ** _BY_SIZE)


def _mentions(message: BaseMessage) -> Iterator[tuple[str, dict[str, int], float]]:
    """Each part of a message, with its values and what each gains by being there."""
    role = role_of(message)
    parts: list[tuple[str, str]] = [(role, content_text(message.content))]
    parts += [("call", to_json(call.get("args"))) for call in calls_of(message)]
    for source, text in parts:
        text = _scanned(text)
        found = _find(text, source)
        # One value among hundreds in a listing is less likely to be wanted than one among five.
        yield text, found, _WEIGHTS[source] / (1 + len(found) / _CROWD) ** 0.5


def _scanned(text: str) -> str:
    if len(text) > _SCANNED:
        text = f"{text[: _SCANNED // 2]}\n{text[-_SCANNED // 2 :]}"
    return re.sub(r"\\+[nrt]", "\n", text).replace('\\"', '"') if "\\" in text else text


def _find(text: str, source: str) -> dict[str, int]:
    """The values in a text, in order, with how often each occurs."""
    found: dict[str, int] = defaultdict(int)
    # A key in a tool's JSON serves as a label. One in a program is a value like any other.
    data = source == "tool" and text.startswith(("{", "["))
    for token in _TOKEN.findall((_KEY if data else _MARKUP).sub("", text)):
        if not (token.isalpha() and (token.islower() or token.istitle())):
            found[token.rstrip(".-/,")] += 1
    prose = source in ("user", "assistant")
    least = 2 if prose else 4
    exact = {
        name: times
        for name, times in found.items()
        if (least if name.isdigit() else 3) <= len(name) <= 200 and _EXACT.search(name)
    }
    phrases = ["".join(groups) for groups in _PHRASE.findall(text)]
    phrases = [phrase.removesuffix("()") for phrase in phrases]
    return dict.fromkeys([*phrases, *(_NAME.findall(text) if prose else ())], 1) | exact


def _pieces(name: str) -> Iterator[str]:
    """What can be read off a compound value: its parts, and its beginnings and ends."""
    for joint in _JOINT.finditer(name):
        yield from (name[: joint.start()], name[joint.end() :])
    yield from _JOINT.split(name)


def _label(name: str, source: str) -> str:
    """The key or the words ahead of a value. A path or a symbol needs none."""
    if _PATH_OR_SYMBOL.fullmatch(name):
        return ""
    at = source.find(name)
    line = source[max(at - 100, 0) : at].rpartition("\n")[2]
    ahead = line[-32:]
    keyed = ahead.endswith(('": "', '":"'))
    label = _LABEL.search(ahead) if keyed or not _WORDY.search(name) or " " in name else None
    if label and len(label[1]) <= 3 and ahead.endswith(f" {label[1]} "):
        # A bare "for" or "at" says nothing without the id that the sentence is about.
        return " ".join([*_ID.findall(line.rpartition(". ")[2])[-1:], label[1]])
    return label[1] if label else ""


def _fill(candidates: Iterable[Value], tokens: int, count: Count) -> list[Value]:
    """A label is paid for once, and a value that another spells out not at all."""
    chosen: list[Value] = []
    labels: set[str] = {""}
    within: set[str] = set()

    def cost(value: Value) -> int:
        heading = 0 if value.label in labels else count(value.label) + 1
        return heading + count(f" {_written(value.text)}")

    for value in greedy((v for v in candidates if v.text not in within), cost, tokens):
        chosen.append(value)
        labels.add(value.label)
        within.update(_pieces(value.text))
    return chosen
