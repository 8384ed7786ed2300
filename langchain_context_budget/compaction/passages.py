"""Answer a query with the passages of a conversation that match it best."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from langchain_context_budget.compaction.search import scores
from langchain_context_budget.compaction.text import Count

_PASSAGE = 500


@dataclass(frozen=True)
class Source:
    """One message, as text."""

    ref: str
    role: str
    text: str


def answer(query: str, sources: Sequence[Source], tokens: int, count: Count) -> str:
    """The best passages that fit `tokens`, in the conversation's order."""
    passages = [
        (source, source.text[start : start + _PASSAGE + 100])
        for source in sources
        for start in range(0, len(source.text), _PASSAGE)
    ]
    ranks = scores(query, [text for _, text in passages])
    chosen = {}
    for at in sorted(range(len(passages)), key=lambda n: (query not in passages[n][1], -ranks[n])):
        source, text = passages[at]
        line = f"[{source.role}, ref={source.ref}] {text}"
        if not (ranks[at] or query in text) or (tokens := tokens - count(line) - 1) < 0:
            break
        chosen[at] = line
    return "\n".join(chosen[at] for at in sorted(chosen))
