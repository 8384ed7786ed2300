"""Shed retrieved documents, keeping those that the current step cites or best matches."""

import re
from collections import defaultdict
from collections.abc import Sequence

from langchain_context_budget.compaction.draft import Draft, Shed, Targets
from langchain_context_budget.messages.documents import Found, documents_in
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import one_line, text_of
from langchain_context_budget.messages.turns import user_words
from langchain_context_budget.recall.ranking import scores

Placed = tuple[int, Found]


def shed_documents(draft: Draft, targets: Targets) -> Shed | None:
    """Drop the least relevant first.

    Documents that the model has read go down to the low-water mark, and those that it has not
    only down to the trigger. The cited ones and the best match go only if the request cannot
    fit with them.
    """
    placed = _documents(draft)
    if not placed:
        return None
    step = _current_step(draft)
    relevance = scores(step, [found.text for _, found in placed])
    cited = [any(_mentions(step, name) for name in (f.ref, *f.names)) for _, f in placed]
    order = sorted(range(len(placed)), key=lambda n: (cited[n], relevance[n], placed[n][0], -n))
    spare = [n for n in order[:-1] if not cited[n]]
    gone: list[Placed] = []
    tokens = draft.tokens
    for n in spare:
        at, found = placed[n]
        if tokens > (targets.low if 0 <= at < draft.outline.unseen else targets.high):
            gone.append(placed[n])
            tokens -= _saving(draft, found)
    shed = _without(draft, gone)
    rest = [placed[n] for n in order if placed[n] not in gone]
    while rest and not shed.draft.fits:
        excess = shed.draft.tokens + shed.draft.estimate.margin - draft.room.limit
        # The last one, alone in a turn that can be clipped, is more use clipped than gone.
        if excess <= 0 or (len(rest) == 1 and _can_clip(draft, rest[0][0])):
            break
        while rest and excess > 0:
            gone.append(rest.pop(0))
            excess -= _saving(draft, gone[-1][1]) + (excess if len(rest) == 1 else 0)
        shed = _without(draft, gone)
    return shed if gone else None


def without_documents(draft: Draft) -> Draft:
    """The draft with every document shed, if the budget lets them go."""
    allowed = "documents" in draft.metered.budget.steps
    return _without(draft, _documents(draft)).draft if allowed else draft


def _documents(draft: Draft) -> list[Placed]:
    """Those that take more room than their markers would."""
    holders = [at for at, traits in draft.outline.traits.items() if traits.documents]
    return [
        (at, found)
        for at in (*range(-len(draft.system), 0), *holders)
        for found in documents_in(draft.message(at))
        if len(found.text.encode(errors="replace")) > 2 * len(_marker(found))
    ]


def _current_step(draft: Draft) -> str:
    """The latest user message, and the assistant's newest message."""
    latest, unseen = draft.outline.latest, draft.outline.unseen
    asked = user_words(draft.messages[latest]) if latest is not None else ""
    return f"{asked}\n{text_of(draft.messages[unseen - 1]) if unseen else ''}"


def _mentions(text: str, name: str) -> bool:
    return len(name) > 1 and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.ASCII))


def _can_clip(draft: Draft, at: int) -> bool:
    return at >= 0 and at in draft.outline.clippable and "clip" in draft.metered.budget.steps


def _saving(draft: Draft, found: Found) -> int:
    count = draft.metered.meter.count
    return count(found.text) - count(_marker(found))


def _name(found: Found) -> str:
    return one_line(found.names[0], 60) if found.names else ""


def _marker(found: Found) -> str:
    return " ".join(filter(None, ["[Document", _name(found), f"shed, ref={found.ref}]"]))


def _without(draft: Draft, gone: Sequence[Placed]) -> Shed:
    splices = defaultdict(list)
    # From the back, so that each splice leaves the offsets of the next as they were.
    for at, found in sorted(gone, key=lambda item: -item[1].start):
        splices[at].append(Splice(found.path, found.start, found.end, _marker(found)))
    names = {found.ref: _name(found) for _, found in gone}
    return Shed(draft.edited(splices), sorted(splices), documents=names)
