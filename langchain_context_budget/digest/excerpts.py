"""Quote a conversation without a model: whole messages or their openings, in order, by speaker.

Code cannot tell what a sentence means, so it only chooses among quotations, and alters none. The
patterns here decide what is quoted first, and never what it is taken to be. A user's statement is
quoted only together with their later ones that may change it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.cuts import characters, sentence_ends
from langchain_context_budget.messages.outcomes import is_persons_answer, outcome_of
from langchain_context_budget.messages.quoting import quoted
from langchain_context_budget.messages.results import results_in
from langchain_context_budget.messages.text import (
    Count,
    calls_of,
    content_text,
    short_call_text,
)
from langchain_context_budget.messages.turns import role_of, speaker_of, user_words
from langchain_context_budget.messages.wording import CHANGE, RULE, WARNING, YES_OR_NO, date_stamp

_WHOLE = 280
_SCANNED = 4_000
_MOST_CANDIDATES = 4_000
_MOST_MISSES = 60
_RARE = 3
_GAP = "[…]"
_CALL = "assistant's call"
_DATE = "date"

_PASTE = re.compile(r"[:：?？]\s|\n|\bDear |(?<!\w)[\"'“„«「>]")
_LEADS_IN = re.compile(r"[:：][*\s]*\Z")
_ASKS = re.compile(r"[?？][*\s]*\Z")
_ACTION = re.compile(r"(?i)write|edit|creat|updat|modif|delet|cancel|send|book|replace|insert|pay")
_WORD = re.compile(r"(?=([\u0e00-\u0e7f\u3040-\u9fff]{2}))|\b([^\W\d_\u3040-\u9fff]{3,})")
_HEADING = re.compile(r"^\[turn (\d+), ([^\]\n]*)\] ", re.MULTILINE)

PERSON = "tool call"
"""The speaker of a call that a person answered or rejected."""


class Quote(NamedTuple):
    """Words as they were said, already escaped. Turn 0 is a turn that is not known."""

    turn: int
    speaker: str
    text: str

    def __str__(self) -> str:
        return f"[turn {self.turn}, {self.speaker}] {self.text}"


def quotes_in(text: str) -> list[Quote]:
    """The quotes whose lines make up a text."""
    parts = _HEADING.split(text)[1:]
    return [
        Quote(int(turn), who, said.rstrip("\n"))
        for turn, who, said in zip(*[iter(parts)] * 3, strict=True)
    ]


def candidates(turns: Sequence[tuple[int, BaseMessage]], *, tools: bool = True) -> list[Quote]:
    """What could be quoted of these messages, which are given with their turns' numbers.

    Without `tools`, a call is quoted only if a person answered it.
    """
    if len(turns) > _MOST_CANDIDATES:
        turns = [*turns[: _MOST_CANDIDATES // 2], *turns[-_MOST_CANDIDATES // 2 :]]
    return [*_candidates(turns, tools)]


def is_users(quote: Quote) -> bool:
    """Whether a quote is a person's words, or their answer to a call."""
    return quote.speaker == PERSON or _is_persons(quote)


def warnings(said: Sequence[Quote], quotes: Sequence[Quote]) -> list[Quote]:
    """The replies among `quotes` that warn of what was `said`, which may have been pasted."""
    turns = {quote.turn + 1 for quote in said if _is_persons(quote)}
    replies = (q for q in quotes if q.turn in turns and q.speaker.partition(" ")[0] == "assistant")
    return [reply for reply in replies if WARNING.search(reply.text)]


def choose(quotes: Sequence[Quote], tokens: int, count: Count) -> list[Quote]:
    """The quotes that say most for their size, in order, within `tokens`."""
    # Of repeated words the last are kept. Calls that look alike may differ in what is not shown.
    last = {q if q.speaker in (_CALL, _DATE) else q[1:]: n for n, q in enumerate(quotes)}
    quotes = sorted((quotes[n] for n in sorted(last.values())), key=lambda quote: quote.turn)
    words = [{a or b for a, b in _WORD.findall(quote.text.lower())} for quote in quotes]
    holders = Counter(word for found in words for word in found)
    needs = _needs(quotes, words)
    cost = cache(lambda at: count(str(quotes[at])) + 1)

    def worth(at: int) -> float:
        novelty = sum(1 / holders[word] for word in words[at]) + 0.1
        return float(_weight(quotes[at]) * novelty / (len(quotes[at].text.encode()) + 40) ** 0.75)

    dates = [at for at, quote in enumerate(quotes) if quote.speaker == _DATE]
    ranked = sorted({*range(len(quotes))} - {*dates}, key=lambda at: (worth(at), at), reverse=True)
    chosen: set[int] = set()
    misses = 0
    for at in (*dates[-1:], *ranked):  # The turns that fold next will need the last date.
        group, waiting, size = set(), [at], 0
        while waiting and size <= tokens:
            if (one := waiting.pop()) not in chosen and one not in group:
                group.add(one)
                size += cost(one)
                waiting += needs[one]
        if size <= tokens:
            chosen |= group
            tokens -= size
        elif (misses := misses + 1) > _MOST_MISSES:
            break
    return [quotes[at] for at in sorted(chosen)]


def _candidates(turns: Sequence[tuple[int, BaseMessage]], tools: bool) -> Iterator[Quote]:
    calls, today = {}, ""
    for turn, message in turns:
        role, text = role_of(message), user_words(message)
        if role != "tool" and (date := date_stamp(text or message.text)) not in ("", today):
            yield Quote(turn, _DATE, today := date)
        if role == "assistant":
            text = content_text(message.content).rpartition("</think>")[2]
            calls = {call.get("id"): call for call in calls_of(message)}
        elif role == "tool":
            for result in results_in(message):
                if not (call := calls.get(result.tool_call_id)):
                    continue
                speaker = PERSON if is_persons_answer(call, result) else _CALL
                if tools or speaker == PERSON:
                    outcome = outcome_of(call, result) or "result not shown"
                    yield Quote(turn, speaker, quoted(f"{short_call_text(call, 160)} -> {outcome}"))
        elif role == "user" and not isinstance(message.content, str) and not text:
            text = content_text(message.content)  # The names of its files.
        if text := _opening(text.strip(), own=role == "user"):
            speaker = speaker_of(message) if role != "tool" else "user"
            yield Quote(turn, speaker, quoted(text))


def _opening(text: str, *, own: bool) -> str:
    """A short text whole. Of a long one the first sentences, and a few later ones that matter.

    For a user's `own` text, those are rules and corrections, from ahead of anything that may open
    pasted text. For any other, it is a closing question, which the next message will answer.
    """
    length = characters(text[:_WHOLE], _WHOLE)
    paste = _PASTE.search(text, 10, _SCANNED) if own else None
    # A rule in what was pasted would read as the user's own.
    if len(text) <= (length // 2 if paste and RULE.search(text, paste.end(), length) else length):
        return text
    ends = [end for end in sentence_ends(text[:_SCANNED]) if end < _SCANNED]
    ends = [end for end in ends if not paste or end <= paste.end()]
    # A heading or a lead-in would mislead without what follows it.
    stops = (end for end in ends if end <= length and (own or not _LEADS_IN.search(text, 0, end)))
    first = max(stops, default=0)
    later = [(a, b) for a, b in pairwise([0, *ends]) if a >= first and b - a <= length]
    if own:
        later = [(a, b) for a, b in later if _is_binding(text[a:b].strip())]
    else:
        later = [(a, b) for a, b in later[-2:] if _ASKS.search(text, a, b)]
    shown, end = text[:first], first
    for a, b in later[:3]:
        shown += text[a:b] if a == end else f"{shown and ' '}{_GAP} {text[a:b].strip()}"
        end = b
    # What opens like a rule may be pasted, with the user's own question at the end.
    if own and RULE.search(shown) and (question := _closing_question(text[end:], length)):
        return f"{shown.strip()} {'' if text[end:].strip() == question else f'{_GAP} '}{question}"
    more = f" {_GAP}" if text[end:].strip() else ""
    return shown and f"{shown.strip()}{more}"


def _closing_question(text: str, length: int) -> str:
    """A text's last sentence, if that is a question of at most `length` characters."""
    ending = text[-2 * length :]
    last = ending[max(sentence_ends(ending)[:-1], default=0) :]
    return last.strip() if len(last) <= length and _ASKS.search(last) else ""


def _needs(quotes: Sequence[Quote], words: Sequence[set[str]]) -> list[list[int]]:
    """For each quote, the others without which it could mislead.

    Any quote needs its date, and a yes or no needs what it answers. A person's statement needs the
    reply to it, their next correction, and their next statement with each of its rare words. Each
    of those needs its own in turn.
    """
    spoken = Counter(
        w for quote, found in zip(quotes, words, strict=True) if _is_persons(quote) for w in found
    )
    needs: list[list[int]] = []
    date: list[int] = []
    for at, quote in enumerate(quotes):
        date = [at] if quote.speaker == _DATE else date
        answers = at > 0 and YES_OR_NO.match(quote.text)
        needs.append([*date, at - 1] if answers else [*date])
    later: dict[str, list[int]] = defaultdict(list)
    correction: list[int] = []
    reply: list[int] = []
    for at, quote in reversed([*enumerate(quotes)]):
        if not _is_persons(quote):
            reply = [at] if quote.speaker.partition(" ")[0] == "assistant" else reply
            continue
        rare = [word for word in words[at] if spoken[word] <= _RARE]
        needs[at] += [*reply, *correction, *(n for word in rare for n in later[word])]
        reply = []
        later.update((word, [at]) for word in rare)
        if CHANGE.search(quote.text):
            correction = [at]
    return needs


def _is_binding(text: str) -> bool:
    return bool(RULE.search(text) or CHANGE.search(text))


def _is_persons(quote: Quote) -> bool:
    return quote.speaker == "user" or quote.speaker.startswith("participant")


def _weight(quote: Quote) -> float:
    if quote.speaker == PERSON:
        return 8
    if is_users(quote):
        return 5 if _is_binding(quote.text) else 1.5
    acted = quote.speaker == _CALL and _ACTION.search(quote.text.partition("(")[0])
    return 3 if acted else 1
