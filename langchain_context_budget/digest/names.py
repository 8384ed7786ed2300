"""List the names that the assistant used in its own calls: ids, paths and symbols.

Notes leave some out, and an agent needs them again letter for letter. Nothing is taken from a
tool's result, which may hold what should not be copied.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.outcomes import outcome_of
from langchain_context_budget.messages.results import results_in
from langchain_context_budget.messages.text import Count, calls_of, greedy

_SCANNED = 20_000
_MOST_IN_A_CALL = 40
_MOST_MESSAGES = 2_000

_ESCAPE = re.compile(r"\b[A-Z]:\\\S*|\\(?:[nrt]|[\w+*]*)")
"""What would leave a fragment: an escape, a piece of a pattern, or a Windows path."""

_RUN = re.compile(r"[\w@#~./+-]+(?::(?=//|\d)[\w@#~./+-]+)*")
_NAME = re.compile(r"(?=.*[^\W\d_])[^\d+-].*?(?:\d|_|\w[./@]\w|[a-z][A-Z]).*|[A-Z]{5,}")
_ONE_VALUE = re.compile(r"[^\s<>\[\]]{4,120}")
_SECRET = re.compile(r"(?i)pass(?:word|wd|phrase)|secret|token|api.?key|credential")


def names_in(messages: Sequence[BaseMessage]) -> list[str]:
    """The names in these messages' calls, newest first, but those of several calls ahead of all.

    A whole argument comes with its key, and not if the call failed: it may be what was wrong.
    """
    messages = messages[-_MOST_MESSAGES:]
    results = {one.tool_call_id: one for message in messages for one in results_in(message)}

    def names_of(call: Mapping[str, Any]) -> Iterator[str]:
        result = results.get(str(call.get("id")))
        failed = result and outcome_of(call, result).startswith(("failed", "reported an error"))
        return (name for name in _names(call.get("args"), "") if not (failed and "=" in name))

    calls = [call for message in messages for call in calls_of(message)]
    found = (islice(dict.fromkeys(names_of(call)), _MOST_IN_A_CALL) for call in reversed(calls))
    uses = Counter(name for names in found for name in names)
    return sorted(uses, key=lambda name: uses[name] == 1)


def lacking(names: Sequence[str], text: str, tokens: int, count: Count) -> list[str]:
    """The first of these names that are not in `text`, or in one another, within `tokens`."""
    chosen: list[str] = []

    def is_new(name: str) -> bool:
        value = name.partition("=")[2] or name
        return not any(_holds(other, value) for other in (text, *chosen))

    for name in greedy(filter(is_new, names), lambda name: count(f" {name}"), tokens):
        chosen.append(name)
    return chosen


def _holds(text: str, name: str) -> bool:
    """Whether a name stands in a text, and not only as a part of a longer word."""
    return name in text and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.ASCII))


def _names(value: Any, key: str) -> Iterator[str]:
    if _SECRET.search(key):
        return
    if isinstance(value, dict):
        yield from (name for inner, item in value.items() for name in _names(item, str(inner)))
    elif isinstance(value, list):
        yield from (name for item in value for name in _names(item, key))
    elif _ONE_VALUE.fullmatch(text := str(value)) and key.isidentifier():
        yield from [f"{key}={text}"] if re.search(r"[\d_./@]|[A-Z]{2}", text) else ()
    else:
        lines = (
            line
            for line in _ESCAPE.sub("\n", text[:_SCANNED]).split("\n")
            if not _SECRET.search(line)
        )
        runs = (run.rstrip("./-") for line in lines for run in _RUN.findall(line))
        yield from (
            run for run in runs if 4 <= len(run) <= 120 and run.isascii() and _NAME.fullmatch(run)
        )
