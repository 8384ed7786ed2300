"""Cut a message that cannot fit down to its start, its end and what matches the question."""

from itertools import pairwise

from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.messages.text import greedy, strings_in
from langchain_context_budget.messages.turns import user_words
from langchain_context_budget.recall.gate import query_of
from langchain_context_budget.recall.ranking import scores
from langchain_context_budget.recall.search import cuts_of

_MARKER_TOKENS = 22
_ENDS_SHARE = 0.3


def excerpt(draft: Draft, at: int, tokens: int) -> Shed | None:
    """Bring the user's message at this position down to about `tokens`."""
    texts = [*strings_in(draft.messages[at].content, ["content"])]
    if not texts:
        return None
    path, text = max(texts, key=lambda found: len(found[1]))
    count = draft.metered.meter.count
    tokens -= draft.cost([at]) - count(text)
    passages = [*pairwise(cuts_of(text))]
    asked = {at, *filter(draft.outline.is_users, range(draft.outline.unseen, len(draft.messages)))}
    # Later messages first, and a message's end before its start: that is where the question is.
    queries = [query_of(user_words(draft.messages[n])) for n in sorted(asked, reverse=True)]
    query = " ".join(reversed(" ".join(queries[::-1]).split()))
    match = scores(query, [text[start:end] for start, end in passages])

    def cost(n: int) -> int:
        return count(text[slice(*passages[n])]) + _MARKER_TOKENS

    from_the_ends = sorted(range(len(passages)), key=lambda n: min(n, len(passages) - 1 - n))
    kept = {*from_the_ends[:2], *greedy(from_the_ends[:40], cost, int(tokens * _ENDS_SHARE))}
    best = sorted({*range(len(passages))} - kept, key=lambda n: (-match[n], n))
    kept.update(greedy(best, cost, tokens - sum(map(cost, kept))))
    ref, splices = ref_of(draft.original(at)), []
    for before, after in reversed([*pairwise(sorted(kept))]):
        start, end = passages[before][1], passages[after][0]
        if start < end:
            splices.append(
                Splice(path, start, end, f"\n[{end - start:,} characters left out, ref={ref}]\n")
            )
    return Shed.by(draft, {at: splices}) if splices else None
