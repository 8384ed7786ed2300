"""How far a compaction goes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from langchain_context_budget.compaction.digest import Digest, Sizes
from langchain_context_budget.compaction.draft import Draft
from langchain_context_budget.compaction.steps.documents import without_documents
from langchain_context_budget.compaction.view import View

_LOW_WATER = 0.35
_CLIPPED = 50
_LEAST_TAIL = 600
_LEAST_GAIN = 0.35
_WORTH_STARTING = 0.95


@dataclass(frozen=True)
class Goals:
    """Prompt sizes, in tokens, for one compaction.

    Attributes:
        floor: What cannot be shed: tools, protected messages and an empty digest.
        free: The room above the floor, less margins. Negative if the floor does not fit.
        high: The trigger, taken as a share of the free room. What is new is cut no further.
        low: The low-water mark. Shedding deeply makes compactions, and cache misses, rare.
        tail: The room for the turns that stay verbatim. A small window still keeps short ones.
        start: A request that fits and is under this is left alone, even if a large floor has put
            it over the trigger.
        worthwhile: A request that fits is compacted only if that brings it down to this.
        digest: The sizes of the digest's parts.
    """

    floor: int
    free: int
    high: int
    low: int
    tail: int
    start: int
    worthwhile: int
    digest: Sizes

    @classmethod
    def of(cls, draft: Draft) -> Goals:
        """The goals for a draft that has not been shed yet."""
        budget, turns = draft.gauge.budget, draft.outline.turns
        floor, margin = _floor(draft)
        free = draft.room.limit - floor - margin
        # What stays will have no reported usage behind it, so it will carry a full margin.
        recent = turns[-max(budget.keep_turns, 1) :]
        sample = draft.under(folded(draft, recent[0].start if recent else 0)).estimate
        if free > 0 and (kept := sample.tokens - floor) > 0:
            free = free * kept // (kept + max(sample.margin - margin, 0))
        span = int(max(free, 0) * budget.trigger)
        # One long user message does not shrink the digest for good, unless it must.
        latest = draft.outline.latest
        passing = draft.cost([latest]) if latest and latest != draft.outline.task else 0
        digest = Sizes.of(span + passing, budget.digest_words).within(free * 3 // 5)
        high, low = floor + span, floor + int(span * _LOW_WATER)
        tail = max(low - floor - digest.total, min(span // 4, _LEAST_TAIL))
        start = floor + int(span * _WORTH_STARTING)
        worthwhile = draft.tokens - int(span * _LEAST_GAIN)
        return cls(floor, free, high, low, tail, start, worthwhile, digest)


def _floor(draft: Draft) -> tuple[int, int]:
    """The tokens and the margin of what cannot be shed."""
    least = without_documents(draft.under(folded(draft, len(draft.messages))))
    tokens, margin, outline = least.tokens, least.estimate.margin, least.outline
    if least.easy:
        return tokens, margin
    # A pin keeps its whole turn, but the rest of that turn can be clipped.
    left = tokens - clipping_saves(least, outline.staying - outline.protected)
    return left, margin * left // tokens


def clipping_saves(draft: Draft, positions: Iterable[int]) -> int:
    """The most tokens that clipping these messages would free, if the budget allows it."""
    if "clip" not in draft.gauge.budget.steps:
        return 0
    return sum(max(draft.cost([at]) - _CLIPPED, 0) for at in positions)


def folded(draft: Draft, start: int, text: str | None = None, weights: str = "") -> View:
    """The view in which a digest, by default an empty one, stands for all before `start`."""
    outline, history = draft.outline, draft.request.history
    kept = sorted(at for at in outline.staying if at < start)
    gone = [at for at in range(start) if at not in outline.ours]
    replaces_digest = outline.ours and (text or start == len(draft.messages))
    if len(gone) == len(kept) and not replaces_digest:
        return draft.view
    held = () if outline.latest in outline.fixed else outline.asking
    # A system message goes ahead of the rest, because few providers take one anywhere else.
    kept.sort(key=lambda at: outline.roles[at] != "system")
    origins = [origin for origin in draft.origins[start:] if origin is not None]
    names = {draft.name(at) for at in (*kept, *range(-len(draft.system), 0))}
    names.update(history.chains[origin] for origin in origins)
    return replace(
        draft.view,
        cut=history.chains[(origins[0] if origins else len(history)) - 1],
        head=[draft.name(at) for at in kept if at not in held],
        held=[draft.name(at) for at in kept if at in held],
        digest=text or Digest().render(recall=draft.request.toolset.recall)[0],
        weights=weights,
        edits={name: splices for name, splices in draft.view.edits.items() if name in names},
    )
