"""Add shed passages and hidden notes to a user's turn, when it needs them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from langchain_context_budget.compaction.draft import Draft, Shed
from langchain_context_budget.compaction.earlier import Earlier, hidden_notes
from langchain_context_budget.compaction.view import Recalled
from langchain_context_budget.digest.answers import Answer, run_of
from langchain_context_budget.digest.summarizer import Summarizer
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.documents import documents_in
from langchain_context_budget.messages.history import History, hash_of
from langchain_context_budget.messages.marks import REF_LENGTH, marks_of, ref_of
from langchain_context_budget.messages.text import text_of
from langchain_context_budget.messages.turns import user_words
from langchain_context_budget.recall import gate
from langchain_context_budget.recall.context import Context
from langchain_context_budget.recall.passages import Line, fitting
from langchain_context_budget.recall.search import Matches, Span, search
from langchain_context_budget.recall.sources import NOTE, Source

_NOTES_SHARE = 0.35
_WORDS_TOKENS = 40
_TELLING = 20
"""A text of fewer bytes may stand in the digest by chance."""


def add_recalled(draft: Draft, at: int, tokens: int, summarizer: Summarizer) -> Flow[Shed | None]:
    """Add up to `tokens` for the user's message at this position, if it needs any."""
    request = draft.request
    earlier = yield from Earlier.of(request.storage, request.records, request.history)
    notes = yield from hidden_notes(request.storage, request.records, draft.digest.hidden)
    recalled = _recalled_before(draft)
    in_view = _refs_in_view(draft) | {line.ref for line in recalled}
    sources = [*_ahead_of(draft, at, earlier.sources), *notes, *recalled]

    query = gate.query_of(user_words(draft.messages[at]))
    matches, answer = search(request.storage.thread, query, sources, in_view), None
    needed = gate.is_likely(query, matches)
    if notes and not summarizer.free and gate.is_open(query, matches):
        answer = yield from _ask(draft, at, summarizer)
        if words := gate.words_in(answer.text):
            matches = search(request.storage.thread, f"{query} {words}", sources, in_view)
        needed = needed if words is None else bool(words)
    if not needed:
        return None
    lines = yield from _lines(draft, earlier, Context(sources, in_view), matches, tokens)
    if not lines:
        return None

    # Documents that were retrieved for the message stay next to it.
    while at > draft.outline.unseen and documents_in(draft.messages[at - 1]):
        at -= 1
    view = replace(draft.view, recalled={**draft.view.recalled, draft.name(at): lines})
    run = run_of(summarizer.name, [answer]) if answer else None
    return Shed(draft.under(view), [], summarizer=run)


def _ahead_of(draft: Draft, at: int, said: Sequence[Source]) -> Sequence[Source]:
    """What was said before a message. The message itself would match best, and tell nothing."""
    ref = ref_of(draft.messages[at], draft.shown.keys[at])
    return said[: next((n for n in reversed(range(len(said))) if said[n].ref == ref), None)]


def _recalled_before(draft: Draft) -> list[Source]:
    """The lines of earlier recalls that are still in view."""
    ours = sorted(draft.outline.ours - {draft.outline.digest})
    lines = (line for at in ours for line in draft.messages[at].text.split("\n")[2:-1])
    return [Source(hash_of(f"shown {line}"), NOTE, line) for line in lines if line]


def _refs_in_view(draft: Draft) -> set[str]:
    """The messages and documents that the model sees word for word.

    The digest does not count: a note that has a question's words may still lack the answer.
    """
    pairs = zip(draft.messages, draft.shown.keys, strict=True)
    whole = {ref_of(message, key) for message, key in pairs if "ref" not in marks_of(message)}
    holders = [draft.messages[at] for at, found in draft.outline.traits.items() if found.documents]
    return whole | {found.ref for m in (*draft.system, *holders) for found in documents_in(m)}


def _ask(draft: Draft, at: int, summarizer: Summarizer) -> Flow[Answer]:
    replied = [n for n in range(max(at - 1, 0), at) if n not in draft.outline.ours]
    *reply, message = yield from draft.request.given([draft.messages[n] for n in (*replied, at)])
    prompt = gate.question(gate.query_of(user_words(message)), "".join(m.text for m in reply))
    if not summarizer.fits(prompt, summarizer.room(_WORDS_TOKENS, draft.metered)):
        return Answer()
    request = draft.request
    conversation = request.storage.thread, *draft.digest.hidden[:1]
    return (yield from summarizer.ask_quickly(prompt, _WORDS_TOKENS, request.config, conversation))


def _lines(
    draft: Draft, earlier: Earlier, context: Context, matches: Matches, tokens: int
) -> Flow[list[Recalled]]:
    """The best notes and passages that fit, less those that the model can see already."""
    count, refs = draft.metered.meter.count, bool(draft.request.toolset.recall)
    shown = " ".join(word for at in draft.outline.ours for word in draft.messages[at].text.split())

    def is_shown(text: str) -> bool:
        text = " ".join(text.split())
        return len(text.encode(errors="replace")) >= _TELLING and text in shown

    def is_new(span: Span) -> bool:
        """A short reply is shown if it stands there with the message that it answers."""
        text = context.text(span)
        if is_shown(text):
            return False
        answered = context.sources[span.source - 1].text if span.source else ""
        return not (text.strip() in shown and is_shown(answered))

    for_notes = int(tokens * _NOTES_SHARE)
    notes = fitting(filter(is_new, matches.notes), context, for_notes, count, refs=False)
    lines = [line.text(context.sources[at].text) for at, line in notes]
    left = tokens - sum(count(line) + 1 for line in lines)
    passages = fitting(filter(is_new, matches.passages), context, left, count, refs=refs)
    if draft.request.as_given:
        passages = yield from _as_given(draft, earlier, context, passages)
    return [*lines, *_for_record(draft.request.history, earlier, context, passages)]


def _for_record(
    history: History, earlier: Earlier, context: Context, passages: Sequence[tuple[int, Line]]
) -> Iterator[Recalled]:
    """Each line as a record holds it. For a tool's result in the transcript, that is a pointer."""
    # The first place of an equal message is sure to come before the user's.
    first = cache(lambda: {k[:REF_LENGTH]: n for n, k in reversed([*enumerate(history.keys)])})
    for at, line in passages:
        source = context.sources[at]
        if source.speaker == "tool" and source.ref not in earlier.saved and source.ref in first():
            yield history.chains[first()[source.ref]], *line
        else:
            yield line.text(source.text)


def _as_given(
    draft: Draft, earlier: Earlier, context: Context, passages: Sequence[tuple[int, Line]]
) -> Flow[list[tuple[int, Line]]]:
    """Only those lines whose every word the model would be given, had it not been shed."""
    quoted = [[*_quoted_in(context, at, line)] for at, line in passages]
    wanted = {origin for parts in quoted for origin, _ in parts}
    messages = {one.ref: one.message for one in earlier.said if one.ref in wanted}
    given = yield from draft.request.given([*messages.values()])
    texts = dict(zip(messages, map(text_of, given), strict=True))
    return [
        passage
        for passage, parts in zip(passages, quoted, strict=True)
        if all(part in texts[origin] for origin, part in parts)
    ]


def _quoted_in(context: Context, at: int, line: Line) -> Iterator[tuple[str, str]]:
    """The texts that a line and its heading quote, each after the ref of its message."""
    source = context.sources[at]
    yield from ((source.origin, part) for part in source.text[line.start : line.end].split("\n"))
    if dated := context.dated_by(at):
        yield dated.origin, dated.date
    if caller := context.called_by(at):
        yield from ((caller.origin, part.strip(", )")) for part in source.call.split("…"))
