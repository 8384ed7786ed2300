"""Divide a request's room: the sizes that a compaction aims at, and the turns that fit its tail.

This is the arithmetic. What is done about the figures is decided in `policy.py`.
"""

from collections.abc import Iterable

from langchain_context_budget.compaction.draft import Draft, Targets, folded
from langchain_context_budget.compaction.records import Reason
from langchain_context_budget.compaction.steps.clip import results_beside_words
from langchain_context_budget.compaction.steps.shed_documents import without_documents
from langchain_context_budget.digest.prompts import TOKENS_PER_WORD
from langchain_context_budget.digest.sections import Sizes
from langchain_context_budget.messages.outline import Outline

# Shares of the free room, which is the limit less what cannot be shed; and bounds in tokens.
_NOTES, _MOST_NOTES = 0.32, 32_000
_SAID, _LEAST_SAID, _MOST_SAID = 0.05, 150, 2_000
_NAMES, _MOST_NAMES = 0.04, 2_000
_TAIL, _LEAST_TAIL = 0.12, 600
_LOW_WATER = 0.28
_LEAST_GAIN = 0.2
_WORTH_STARTING = 0.95
_CLIPPED = 50
_USUAL_TRIGGER = 0.8
"""Those shares are for this trigger. A lower one scales them down with it."""


def targets_for(draft: Draft) -> Targets:
    """The targets for a draft that has not been shed yet."""
    budget, outline = draft.metered.budget, draft.outline
    floor, margin = floor_of(draft)
    free = draft.room.limit - floor - margin
    # What stays will have no reported usage behind it, so it will carry a full margin.
    recent = outline.turns[-max(budget.keep_turns, 1) :]
    sample = draft.under(folded(draft, recent[0].start if recent else 0)).estimate
    if free > 0 and (kept := sample.tokens - floor) > 0:
        free = free * kept // (kept + max(sample.margin - margin, 0))
    span = int(max(free, 0) * budget.trigger)
    # One long user message does not shrink the digest for good, unless it must.
    sizes = _sizes(int((span + draft.cost(outline.held)) / _USUAL_TRIGGER), budget.digest_words)
    digest = sizes.within(free * 3 // 5)
    room = int(span / _USUAL_TRIGGER)
    tail = max(int(room * _TAIL), min(span // 4, _LEAST_TAIL))
    deep = max(int(room * _LOW_WATER), digest_cost(draft) + tail + span // 8)
    low = floor + min(deep, span * 3 // 4)
    start, worthwhile = floor + int(span * _WORTH_STARTING), draft.tokens - int(room * _LEAST_GAIN)
    return Targets(floor, free, floor + span, low, tail, start, worthwhile, digest)


def _sizes(room: int, words: int | None) -> Sizes:
    notes = int(words * TOKENS_PER_WORD) if words else min(int(room * _NOTES), _MOST_NOTES)
    said = min(max(int(room * _SAID), _LEAST_SAID), _MOST_SAID)
    return Sizes(notes, said, min(int(room * _NAMES), _MOST_NAMES), words)


def floor_of(draft: Draft) -> tuple[int, int]:
    """The tokens and the margin of what cannot be shed."""
    least = without_documents(draft.under(folded(draft, len(draft.messages))))
    tokens, margin, outline = least.tokens, least.estimate.margin, least.outline
    if least.easy:
        return tokens, margin
    # A pin keeps its whole turn, but the rest of that turn can be clipped.
    clippable = (outline.staying - outline.protected) | results_beside_words(least)
    left = tokens - _clipping_saves(least, clippable)
    return left, margin * left // tokens


def _clipping_saves(draft: Draft, positions: Iterable[int]) -> int:
    """The most tokens that clipping these messages would free, if the budget allows it."""
    if "clip" not in draft.metered.budget.steps:
        return 0
    return sum(max(draft.cost([at]) - _CLIPPED, 0) for at in positions)


def tail_of(draft: Draft, targets: Targets, reason: Reason) -> tuple[int, int]:
    """Where the verbatim tail starts, and the latest that it could start.

    It holds the last `keep_turns` as far as they fit under the mark, and the newest in any case.
    While the request can fit with them, it also holds what the user is plainly working with: the
    reply that they are answering, and a long message of theirs from those turns.
    """
    outline, most = draft.outline, max(draft.metered.budget.keep_turns, 1)
    after = -1 if outline.digest is None else outline.digest
    last = outline.turns[-most - 2 :]
    own = [turn for turn in last if turn.start > after and {*turn} - outline.ours]
    if not own:
        return 0, 0
    room = targets.high - targets.floor
    for_unseen = max(room - targets.digest.total, targets.tail)
    digest = min(targets.digest.total, digest_cost(draft) + targets.free // 8)
    for_work = (targets.free if reason == "trigger" else max(room, targets.free * 9 // 10)) - digest
    answered = _answered(outline)
    kept = 0
    start = latest = next(at for at in own[-1] if at not in outline.ours)
    for back, turn in enumerate(reversed(own)):
        loose = [at for at in turn if at not in outline.staying]
        kept += (cost := draft.cost(loose))
        if outline.roles[turn.start] == "system":  # It would follow the digest.
            continue
        unseen, recent = turn.stop > outline.unseen, back < most
        least = kept - _clipping_saves(draft, outline.unseen_results.intersection(loose))
        is_long = cost > targets.tail and outline.is_users(turn[-1])
        pasted = recent and is_long and reason in ("trigger", "limit")
        if (pasted and reason == "trigger") or ((pasted or answered in turn) and kept <= for_work):
            start = latest = turn.start
        elif recent and least <= (for_unseen if unseen else targets.tail):
            start = turn.start
            latest = start if unseen else latest
    return start, latest


def _answered(outline: Outline) -> int | None:
    """The assistant's reply that the user's new message answers."""
    earlier = (at for at in reversed(range(outline.unseen)) if at not in outline.ours)
    at = next(earlier, None) if (outline.newest or 0) >= outline.unseen else None
    return at if at is not None and outline.roles[at] == "assistant" else None


def digest_cost(draft: Draft) -> int:
    """The tokens of the digest that a draft shows."""
    return 0 if draft.outline.digest is None else draft.cost([draft.outline.digest])
