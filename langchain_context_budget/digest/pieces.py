"""Turn messages into text for the summarizer, and divide it among requests."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from langchain_context_budget.digest.backlog import Numbered
from langchain_context_budget.digest.prompts import tagged
from langchain_context_budget.messages.cuts import cut_near
from langchain_context_budget.messages.text import text_of
from langchain_context_budget.messages.turns import speaker_of, voice_of

type Piece = tuple[str, str]
"""A speaker, and all or some of what they said."""

_MOST_CHARACTERS = 8_000_000


def pieces_of(messages: Numbered) -> list[Piece]:
    """What each message says. A document in a user's message is marked as one, by its own tags."""
    pieces = [(speaker_of(m), "" if voice_of(m) == "summary" else text_of(m)) for _, m in messages]
    return [
        (who, text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…")
        for who, text in pieces
    ]


def tagged_pieces(pieces: Sequence[Piece]) -> str:
    """Each piece between its speaker's tags."""
    return "".join(tagged(speaker, text) for speaker, text in pieces)


def even_cuts(turns: Sequence[int], costs: Sequence[int], count: int) -> list[int]:
    """The bounds of up to `count` parts of like cost, none of which splits a turn."""
    sums = [*accumulate(costs, initial=0)]
    starts = [at for at in range(1, len(turns)) if turns[at] != turns[at - 1]]
    goals = (sums[-1] * n / count for n in range(1, count))
    near = (bisect_left(starts, goal, key=sums.__getitem__) for goal in goals)
    return sorted({0, *(starts[at] for at in near if at < len(starts)), len(turns)})


def batches_of(
    pieces: Sequence[Piece], costs: Sequence[int], room: int
) -> Iterator[tuple[int, list[Piece]]]:
    """Whole messages while they fit a request, each lot with the position of its first.

    A message that could never fit is split.
    """
    first, batch = 0, list[Piece]()
    left = room = max(room, 50) * 11 // 10
    for at, ((speaker, text), cost) in enumerate(zip(pieces, costs, strict=True)):
        step = max(len(text) * room * 9 // 10 // cost, 20)
        inner = range(step, len(text), step) if cost > room else ()
        cuts = [0, *(cut_near(text, n, step // 12) for n in inner), len(text)]
        for start, end in pairwise(cuts):
            size = cost * (end - start) // (len(text) or 1)
            if batch and size > left:
                yield first, batch
                first, batch, left = at, [], room
            batch.append((speaker, text[start:end]))
            left -= size
    yield first, batch


def halves(pieces: Sequence[Piece]) -> tuple[list[Piece], list[Piece]]:
    """These pieces, cut in two near the middle of their text."""
    sums = [*accumulate((len(text) for _, text in pieces), initial=0)]
    at = max(bisect_left(sums, sums[-1] / 2) - 1, 0)
    speaker, text = pieces[at]
    cut = cut_near(text, sums[-1] // 2 - sums[at], sums[-1] // 8)
    return [*pieces[:at], (speaker, text[:cut])], [(speaker, text[cut:]), *pieces[at + 1 :]]
