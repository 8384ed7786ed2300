"""Cut a message that cannot fit down to its start, its end and what matches the question."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import Path, greedy, strings_in
from langchain_context_budget.messages.turns import user_words
from langchain_context_budget.recall.gate import query_of
from langchain_context_budget.recall.ranking import scores
from langchain_context_budget.recall.search import cuts_of

_MARKER_TOKENS = 22
_ENDS_SHARE = 0.3


class _Passage(NamedTuple):
    """A passage of the string at `path`, which may be all of it."""

    path: Path
    start: int
    text: str


def excerpt(draft: Draft, at: int, tokens: int) -> Shed | None:
    """Bring the user's message at this position down to about `tokens`."""
    content, count = draft.messages[at].content, draft.metered.meter.count
    texts = [*strings_in(content, ["content"])]
    passages = [
        _Passage(path, start, text[start:end])
        for path, text in texts
        for start, end in pairwise(cuts_of(text))
    ]
    tokens -= draft.cost([at]) - sum(count(text) for _, text in texts)
    match = scores(_question(draft, at), [passage.text for passage in passages])

    def cost(n: int) -> int:
        return count(passages[n].text) + _MARKER_TOKENS

    from_the_ends = sorted(range(len(passages)), key=lambda n: min(n, len(passages) - 1 - n))
    kept = {*from_the_ends[:2], *greedy(from_the_ends[:40], cost, int(tokens * _ENDS_SHARE))}
    best = sorted({*range(len(passages))} - kept, key=lambda n: (-match[n], n))
    kept.update(greedy(best, cost, tokens - sum(map(cost, kept))))
    ref, splices = ref_of(draft.original(at)), list[Splice]()
    for stays, gap in groupby(range(len(passages)), key=kept.__contains__):
        if not stays:
            splices += _leaving_out([passages[n] for n in gap], content, ref)
    return Shed.by(draft, {at: splices[::-1]}) if splices else None


def _question(draft: Draft, at: int) -> str:
    asked = {at, *filter(draft.outline.is_users, range(draft.outline.unseen, len(draft.messages)))}
    # Later messages first, and a message's end before its start: that is where the question is.
    words = " ".join(query_of(user_words(draft.messages[n])) for n in sorted(asked)).split()
    return " ".join(reversed(words))


def _leaving_out(gap: Sequence[_Passage], content: Any, ref: str) -> Iterator[Splice]:
    """A marker for each string's part of a gap. Text blocks that go whole, in a row, share one."""

    def marker(characters: int) -> str:
        return f"\n[{characters:,} characters left out, ref={ref}]\n"

    blocks: Splice | None = None
    in_blocks = 0
    for path, passages in groupby(gap, key=lambda passage: passage.path):
        first, *rest = passages
        size = sum(len(passage.text) for passage in (first, *rest))
        place = _whole_block(content, path, size)
        if blocks and place != blocks.end:
            yield blocks
            blocks, in_blocks = None, 0
        if place is None:
            yield Splice(path, first.start, first.start + size, marker(size))
        else:
            in_blocks += size
            start = blocks.start if blocks else place
            blocks = Splice(["content"], start, place + 1, marker(in_blocks))
    if blocks:
        yield blocks


def _whole_block(content: Any, path: Path, size: int) -> int | None:
    """The place of the plain text block at `path`, if it has just so many characters."""
    if len(path) < 2 or not isinstance(place := path[1], int):
        return None
    block = content[place]
    text = block.get("text") if isinstance(block, dict) and block.get("type") == "text" else block
    return place if isinstance(text, str) and len(text) == size else None
