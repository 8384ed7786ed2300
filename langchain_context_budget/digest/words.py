"""The user's own words, copied by code.

Summaries lose a rule that was given in passing, and sometimes invent consent. When the words do
not all fit, a quarter of the room goes to the newest. The rest goes first to what reads as a
standing rule, then to anything else that is not a near repeat, from both ends of the conversation.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, groupby
from typing import NamedTuple

from langchain_context_budget.messages.text import Count, greedy, sentences

_WHOLE = 240
_SCANNED = 100_000
_FRAME = 6

_RULE = re.compile(
    r"\b(?:never|always|from (?:now|here) on|going forward|henceforth|no longer|at all times"
    r"|under no|whatever (?:happens|you do)|for the rest of|every (?:time|answer|reply|response)"
    r"|rules?|remember|forbidden|allergic|call me|must not|do not(?! know| have| think)"
    r"|nunca|siempre|sempre|jamais|toujours|désormais|niemals|immer|ab jetzt|никогда|всегда)\b"
    r"|(?:^|[.!,:;] |please )(?:don['’]t|stop|avoid|only)\b"
    r"|不要|不准|不许|不得|禁止|永远|始终|一律|务必|必须|记住|从现在|今后|过敏|必ず|絶対|今後|항상|절대",
    re.IGNORECASE,
)
_WISH = re.compile(
    r"\b(?:must|should|only|don['’]t|can['’]?t|cannot|prefer|make sure|instead|actually|important"
    r"|whenever|unless|without|keep|use|my|i['’]m|i am)\b|不能|只|希望|我叫|我的",
    re.IGNORECASE,
)
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\W\d_]+")


class _Part(NamedTuple):
    source: int
    start: int
    end: int
    text: str


def choose(said: Sequence[str], tokens: int, count: Count) -> list[str]:
    """Verbatim passages of what was `said`, in order, that fit `tokens` once they are tagged."""
    parts = [part for source, text in enumerate(said) for part in _parts(source, text)]
    newest = dict(zip((part.text for part in parts), parts, strict=True))
    parts = sorted(newest.values())
    chosen: set[_Part] = set()

    @cache
    def cost(part: _Part) -> int:
        return count(part.text) + _FRAME

    def take(candidates: Iterable[_Part], room: int) -> int:
        before = sum(map(cost, chosen))
        for part in greedy((part for part in candidates if part not in chosen), cost, room):
            chosen.add(part)
        return sum(map(cost, chosen)) - before

    seen: set[str] = set()
    rules = [part for part in parts if _RULE.search(part.text)]
    tokens -= take(_novel(_from_both_ends(rules), seen), tokens * 3 // 4)
    tokens -= take(reversed(parts), tokens // 4)
    wishes = [part for part in parts if _WISH.search(part.text)]
    tokens -= take(_novel(chain(_from_both_ends(wishes), _from_both_ends(parts)), seen), tokens)
    take(chain(reversed(rules), reversed(parts)), tokens)
    return _joined(sorted(chosen), parts, said)


def _parts(source: int, text: str) -> Iterator[_Part]:
    """A short message is kept whole or not at all; a long one, by the sentence."""
    if len(text) <= _WHOLE:
        yield from [_Part(source, 0, len(text), text)] if text.strip() else []
    else:
        yield from (_Part(source, *s.span(), s[0]) for s in sentences(text[:_SCANNED]))


def _from_both_ends(parts: Sequence[_Part]) -> Iterator[_Part]:
    """Two of the oldest for each of the newest, which have a share of their own."""
    order = sorted(range(len(parts)), key=lambda at: min(at, 2 * (len(parts) - at)))
    return (parts[at] for at in order)


def _novel(parts: Iterable[_Part], seen: set[str]) -> Iterator[_Part]:
    for part in parts:
        words = set(_WORD.findall(part.text.lower()))
        if len(words - seen) > len(words) / 4:
            seen |= words
            yield part


def _joined(chosen: Sequence[_Part], parts: Sequence[_Part], said: Sequence[str]) -> list[str]:
    """Sentences that stood together are quoted together, and not again on their own."""
    place = {part: at for at, part in enumerate(parts)}
    runs = groupby(enumerate(chosen), lambda item: (item[1].source, place[item[1]] - item[0]))
    passages = []
    for (source, _), run in runs:
        members = [part for _, part in run]
        whole = said[source][members[0].start : members[-1].end]
        close = len(whole) <= sum(len(part.text) + 4 for part in members)
        passages += [whole] if close else [part.text for part in members]
    return [p for p in passages if not any(p in other and p != other for other in passages)]
