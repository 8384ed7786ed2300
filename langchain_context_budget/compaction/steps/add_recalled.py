"""Add shed passages and hidden notes to a user's turn, when it needs them."""

from collections.abc import Sequence
from dataclasses import replace

from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.compaction.earlier import Earlier, hidden_notes
from langchain_context_budget.compaction.view import Recalled
from langchain_context_budget.digest.answers import Answer, run_of
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.documents import documents_in
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.messages.marks import REF_LENGTH, marks_of, ref_of
from langchain_context_budget.messages.text import text_of
from langchain_context_budget.messages.turns import user_words
from langchain_context_budget.recall import gate
from langchain_context_budget.recall.passages import Line, fitting
from langchain_context_budget.recall.search import Matches, Span, search
from langchain_context_budget.recall.sources import NOTE, Source

_NOTES_SHARE = 0.35
_WORDS_TOKENS = 40


def add_recalled(draft: Draft, at: int, tokens: int, summarizer: Summarizer) -> Flow[Shed | None]:
    """Add up to `tokens` for the user's message at this position, if it needs any."""
    request = draft.request
    earlier = yield from Earlier.of(request.storage, request.records, request.history)
    notes = yield from hidden_notes(request.storage, request.records, draft.digest.hidden)
    ours, in_view = _in_view(draft)
    # The message itself would match best, and say nothing.
    asking = ref_of(draft.messages[at], draft.shown.keys[at])
    said = earlier.sources
    end = next((n for n in reversed(range(len(said))) if said[n].ref == asking), len(said))
    sources = [*said[:end], *notes, *ours]
    query = gate.query_of(user_words(draft.messages[at]))
    matches, answer = search(request.storage.thread, query, sources, in_view), None
    needed = gate.is_likely(query, matches)
    if (
        notes
        and not summarizer.free
        and not (needed and gate.is_plain(matches))
        and gate.may_need(matches)
    ):
        answer = yield from _ask(draft, at, summarizer)
        if words := gate.words_in(answer.text):
            matches = search(request.storage.thread, f"{query} {words}", sources, in_view)
        needed = needed if words is None else bool(words)
    if not needed:
        return None
    lines = yield from _lines(draft, earlier, sources, matches, tokens)
    if not lines:
        return None
    start = next(
        n
        for n in range(at, -1, -1)
        if n - 1 < draft.outline.unseen or not documents_in(draft.messages[n - 1])
    )
    view = replace(draft.view, recalled={**draft.view.recalled, draft.name(start): lines})
    return Shed(
        draft.under(view), [], summarizer=run_of(summarizer.name, [answer]) if answer else None
    )


def _in_view(draft: Draft) -> tuple[list[Source], set[str]]:
    """The lines of earlier recalls, and the refs of all that the model sees word for word.

    The digest does not count: a note that has a question's words may still lack the answer.
    """
    texts = (draft.messages[at].text for at in sorted(draft.outline.ours - {draft.outline.digest}))
    ours = [
        Source(hash_of(f"shown {line}"), NOTE, line)
        for text in texts
        for line in text.split("\n")[2:-1]
        if line
    ]
    pairs = zip(draft.messages, draft.shown.keys, strict=True)
    refs = {ref_of(message, key) for message, key in pairs if "ref" not in marks_of(message)}
    holders = [
        *draft.system,
        *(draft.messages[at] for at, t in draft.outline.traits.items() if t.documents),
    ]
    return ours, refs | {found.ref for m in holders for found in documents_in(m)} | {
        line.ref for line in ours
    }


def _ask(draft: Draft, at: int, summarizer: Summarizer) -> Flow[Answer]:
    replied = [n for n in range(max(at - 1, 0), at) if n not in draft.outline.ours]
    *reply, message = yield from draft.request.given([draft.messages[n] for n in (*replied, at)])
    prompt = gate.question(gate.query_of(user_words(message)), "".join(m.text for m in reply))
    if not summarizer.fits(prompt, summarizer.room(_WORDS_TOKENS, draft.metered)):
        return Answer()
    return (yield from summarizer.ask_quickly(prompt, _WORDS_TOKENS, draft.request.config))


def _lines(
    draft: Draft,
    earlier: Earlier,
    sources: Sequence[Source],
    matches: Matches,
    tokens: int,
) -> Flow[list[Recalled]]:
    """The best notes and passages that fit, less those that the model can see already."""
    count, refs = draft.metered.meter.count, bool(draft.request.toolset.recall)
    shown = " ".join(word for at in draft.outline.ours for word in draft.messages[at].text.split())

    def unseen(spans: Sequence[Span]) -> list[Span]:
        texts = (" ".join(sources[at].text[start:end].split()) for at, start, end in spans)
        return [
            span
            for span, text in zip(spans, texts, strict=True)
            if len(text) < 20 or text not in shown
        ]

    notes = fitting(unseen(matches.notes), sources, int(tokens * _NOTES_SHARE), count, refs=False)
    lines: list[Recalled] = [line.text(source.text) for source, line in notes]
    left = tokens - sum(count(str(line)) + 1 for line in lines)
    passages = fitting(unseen(matches.passages), sources, left, count, refs=refs)
    passages = yield from _as_given(draft, earlier, passages)
    history = draft.request.history
    results = {s.ref for s, _ in passages if s.speaker == "tool" and s.ref not in earlier.saved}
    # The first place of an equal message is sure to come before the user's.
    places = reversed(range(len(history) if results else 0))
    names = {
        ref: history.chains[at]
        for at in places
        if (ref := history.keys[at][:REF_LENGTH]) in results
    }
    return [
        *lines,
        *(
            (names[source.ref], *line) if source.ref in names else line.text(source.text)
            for source, line in passages
        ),
    ]


def _as_given(
    draft: Draft, earlier: Earlier, passages: Sequence[tuple[Source, Line]]
) -> Flow[list[tuple[Source, Line]]]:
    """Only those passages that the model would be given as they stand, had they not been shed."""
    if not draft.request.as_given:
        return [*passages]
    wanted = {source.origin for source, _ in passages}
    messages = {one.ref: one.message for one in earlier.said if one.ref in wanted}
    given = yield from draft.request.given([*messages.values()])
    texts = dict(zip(messages, map(text_of, given), strict=True))
    return [
        (s, line)
        for s, line in passages
        if all(part in texts[s.origin] for part in s.text[line.start : line.end].split("\n"))
    ]
