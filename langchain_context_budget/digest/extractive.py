"""A summary that needs no model: the most telling lines of the turns, in order."""

import re
from collections.abc import Iterator, Sequence

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.text import (
    Count,
    call_text,
    calls_of,
    content_text,
    ends,
    greedy,
    one_line,
    sentences,
)
from langchain_context_budget.messages.turns import role_of, user_words

_SCANNED = 4_000
_TELLING = re.compile(
    r"\b(?:decid|found|because|cause|fix|fail|error|pass|confirm|agree|cho[so]|instead|done|complet"
    r"|creat|updat|chang|cancel|book|schedul|sent|pending|remain|still|next|need|will|total|due)"
    r"|\d{2}|决定|因为|已经|完成|需要|失败|计划",
    re.IGNORECASE,
)
_CHANGES = re.compile(r"(?i)write|edit|creat|updat|modif|delet|cancel|send|book|replace|insert")


def summarize(previous: str, messages: Sequence[BaseMessage], tokens: int, count: Count) -> str:
    """Add `messages` to the `previous` summary, which keeps half the room or more."""
    messages = ends(messages)
    old = [(_score(line), line) for line in _lines(previous)]
    new = [
        (score * (1 + at / len(messages)), line)
        for at, message in enumerate(messages)
        for score, line in _notes(message, messages[at + 1 : at + 2])
    ]
    used = sum(count(line) + 1 for line in _best(old, tokens // 2, count))
    added = _best(new, tokens - used, count)
    kept = _best(old, tokens - sum(count(line) + 1 for line in added), count)
    return "\n".join(dict.fromkeys([*kept, *added]))


def _lines(summary: str) -> Iterator[str]:
    for line in summary.split("\n"):
        yield from [line] if 0 < len(line) <= 300 else (s[0] for s in sentences(line))


def _notes(message: BaseMessage, after: Sequence[BaseMessage]) -> Iterator[tuple[float, str]]:
    role = role_of(message)
    if role == "tool":
        return
    text = (user_words(message) if role == "user" else content_text(message.content))[:_SCANNED]
    if best := max((sentence[0] for sentence in sentences(text)), key=_score, default=None):
        yield _score(best), f"{role}: {one_line(best, 200)}"
    for at, call in enumerate(calls_of(message)):
        line = f"called {one_line(call_text(call), 120)}"
        if not at and after and vars(after[0]).get("tool_call_id") == call.get("id"):
            line += f' -> tool said "{one_line(content_text(after[0].content), 60)}"'
        yield (5 if _CHANGES.search(line[:60]) else 1.2), line


def _score(line: str) -> float:
    telling = len(set(_TELLING.findall(line)))
    return (1 + min(telling, 3)) * min(len(line) / 40, 1) * (0.6 if line.endswith("?") else 1)


def _best(lines: Sequence[tuple[float, str]], tokens: int, count: Count) -> list[str]:
    """The best lines that fit, in their order. Lines that differ only in digits count as one."""
    chosen: dict[str, int] = {}
    shapes = [re.sub(r"\d+", "", line) for _, line in lines]
    ranked = sorted(range(len(lines)), key=lambda at: -lines[at][0])
    unlike = (at for at in ranked if shapes[at] not in chosen)
    for at in greedy(unlike, lambda at: count(lines[at][1]) + 1, tokens):
        chosen[shapes[at]] = at
    return [lines[at][1] for at in sorted(chosen.values())]
