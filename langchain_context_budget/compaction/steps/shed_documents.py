"""Shed retrieved documents, keeping those that the current step cites or best matches."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any

from langchain_context_budget.compaction.draft import Draft, Shed, Targets
from langchain_context_budget.messages.documents import Found, documents_in
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import one_line, text_of
from langchain_context_budget.messages.turns import user_words
lazy from langchain_context_budget.compaction.steps.excerpt import excerpt
lazy from langchain_context_budget.recall.ranking import scores

_MOST_MARKERS = 50
"""In a message with more documents than this, neighbours that are shed share one marker."""

_LONGEST_NAME = 120


@dataclass(frozen=True)
class _Placed:
    """A document in the message at position `at`.

    Attributes:
        index: Which of that message's documents it is.
        crowded: Whether that message has too many for each to get a marker.
    """

    at: int
    index: int
    found: Found
    crowded: bool


def shed_documents(draft: Draft, targets: Targets) -> Shed | None:
    """Shed documents, the least relevant first.

    Documents that the model has read go down to the low-water mark, and those that it has not
    only down to the trigger. The cited ones and the best match go only if the request cannot
    fit with them.
    """
    placed = _documents(draft)
    if not placed:
        return None
    step = _current_step(draft)
    relevance = scores(step, [one.found.text for one in placed])
    cited = [_cites(step, one.found) for one in placed]
    order = sorted(range(len(placed)), key=lambda n: (cited[n], relevance[n], placed[n].at, -n))
    gone: list[_Placed] = []
    rest: deque[_Placed] = deque()
    tokens = draft.tokens
    for n in order:
        goal = targets.low if 0 <= placed[n].at < draft.outline.unseen else targets.high
        if tokens > goal and not cited[n] and n != order[-1]:
            gone.append(placed[n])
            tokens -= _saving(draft, placed[n])
        else:
            rest.append(placed[n])
    shed = _without(draft, gone)
    while rest and not shed.draft.fits:
        excess = shed.draft.tokens + shed.draft.estimate.margin - draft.room.limit
        # The last one, alone in a turn that can be clipped, is more use clipped than gone.
        if excess <= 0 or (len(rest) == 1 and _can_clip(draft, rest[0].at)):
            break
        if len(rest) == 1 and (cut := _excerpted(shed, rest[0].at, targets)):
            return cut
        while rest and excess > 0:
            gone.append(rest.popleft())
            excess -= _saving(draft, gone[-1]) + (excess if len(rest) == 1 else 0)
        shed = _without(draft, gone)
    return shed if gone else None


def without_documents(draft: Draft) -> Draft:
    """The draft with every document shed, if the budget lets them go."""
    allowed = "documents" in draft.metered.budget.steps
    return _without(draft, _documents(draft)).draft if allowed else draft


def _documents(draft: Draft) -> list[_Placed]:
    """The documents that take more room than their markers would."""
    outline, placed = draft.outline, []
    holders = [at for at, t in outline.traits.items() if t.documents and at not in outline.ours]
    for at in (*range(-len(draft.system), 0), *holders):
        documents = documents_in(draft.message(at))
        crowded = len(documents) > _MOST_MARKERS
        for index, found in enumerate(documents):
            if crowded or len(found.text.encode(errors="replace")) > 2 * len(_marker([found])):
                placed.append(_Placed(at, index, found, crowded))
    return placed


def _current_step(draft: Draft) -> str:
    """The latest user message, and the assistant's newest message."""
    latest, unseen = draft.outline.latest, draft.outline.unseen
    asked = user_words(draft.messages[latest]) if latest is not None else ""
    return f"{asked}\n{text_of(draft.messages[unseen - 1]) if unseen else ''}"


def _cites(text: str, found: Found) -> bool:
    names = (name for name in (found.ref, *found.names) if len(name) > 1 and name in text)
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.ASCII) for name in names)


def _can_clip(draft: Draft, at: int) -> bool:
    return at >= 0 and at in draft.outline.clippable and "clip" in draft.metered.budget.steps


def _excerpted(shed: Shed, at: int, targets: Targets) -> Shed | None:
    """With `oversized="excerpt"`, keep passages of the last document in the user's new message."""
    draft = shed.draft
    if draft.metered.budget.oversized != "excerpt" or at < draft.outline.unseen:
        return None
    excess = draft.tokens - (targets.low + targets.high) // 2
    cut = excerpt(draft, at, max(draft.cost([at]) - excess, draft.room.trigger // 8))
    if not cut or not cut.draft.fits:
        return None
    return replace(shed, draft=cut.draft, touched=sorted({*shed.touched, at}))


def _saving(draft: Draft, one: _Placed) -> int:
    count, found = draft.metered.meter.count, one.found
    text = found.text if found.block else _holder(draft, one)[found.start : found.end]
    return count(text) - (0 if one.crowded else count(_marker([found])))


def _holder(draft: Draft, one: _Placed) -> str:
    """The string that a document is part of."""
    fields: Any = vars(draft.message(one.at))
    return str(reduce(getitem, one.found.path, fields))


def _name(found: Found) -> str:
    return one_line(found.names[0], _LONGEST_NAME) if found.names else ""


def _marker(run: Sequence[Found]) -> str:
    if len(run) > 1:
        return f"[{len(run):,} documents shed]"
    return " ".join(filter(None, ["[Document", _name(run[0]), f"shed, ref={run[0].ref}]"]))


def _without(draft: Draft, gone: Sequence[_Placed]) -> Shed:
    splices: dict[int, list[Splice]] = defaultdict(list)
    # From the back, so that each splice leaves the offsets of the next as they were.
    for run in reversed(_runs(draft, gone)):
        splices[run[0].at] += _removal([one.found for one in run])
    names = {one.found.ref: _name(one.found) for one in gone}
    return Shed(draft.edited(splices), sorted(splices), documents=names)


def _runs(draft: Draft, gone: Iterable[_Placed]) -> list[list[_Placed]]:
    """The documents in order, grouped by the marker that will stand for them."""
    runs: list[list[_Placed]] = []
    for one in sorted(gone, key=lambda one: (one.at, one.index)):
        if runs and one.crowded and _follows(draft, runs[-1][-1], one):
            runs[-1].append(one)
        else:
            runs.append([one])
    return runs


def _follows(draft: Draft, first: _Placed, second: _Placed) -> bool:
    """Whether nothing but white space is between two documents."""
    end, start = first.found.end, second.found.start
    if (first.at, first.index + 1, first.found.path) != (
        second.at,
        second.index,
        second.found.path,
    ):
        return False
    return end == start if second.found.block else not _holder(draft, second)[end:start].strip()


def _removal(run: Sequence[Found]) -> Iterator[Splice]:
    first, block = run[0], run[0].block or {}
    if block.get("type") != "search_result" or not isinstance(block.get("content"), list):
        yield Splice(first.path, first.start, run[-1].end, _marker(run))
        return
    # Claude takes no text block among a tool's search results, so the marker goes inside one.
    if len(run) > 1:
        yield Splice(first.path, first.end, run[-1].end, "")
    yield Splice([*first.path, first.start, "content"], 0, len(block["content"]), _marker(run))
