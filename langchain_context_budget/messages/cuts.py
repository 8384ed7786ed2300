"""Find where a text can be cut without splitting a value, such as an amount or an address.

No value is recognized as such. Instead, a cut falls at the largest kind of boundary nearby, and
among those, inside as few brackets as may be, so that a record of JSON keeps its fields together.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

_LEAST_REACH, _MOST_REACH = 400, 4_000
_LONGEST_VALUE = 200
_CONTEXT = 40

_LOWER = r"[^\W\d_A-ZÀ-ÞΑ-ΩЀ-Я]"
_WORD = rf"(?<!\S){_LOWER}+"
_UNSPACED = r"(?:(?![一二三四五六七八九十百千万萬億亿兆零〇两])[ก-ฮぁ-ゖ一-鿿])"
_SHORT_FORMS = "approx env excl incl inkl max min resp zzgl млн млрд руб тыс"
_NOT_ABBREVIATED = r"(?<!\b\w)(?<!\b\w\w)(?<![A-Z][a-z])(?<![A-Z][a-z]{2})(?<![A-Z][a-z]{3})"
_NOT_LISTED = "".join(rf"(?<!\b{form})" for form in _SHORT_FORMS.split())
_FULL_STOP = rf"(?=\.){_NOT_ABBREVIATED}{_NOT_LISTED}\.(?! [\d$€£¥])"
"""Before a figure, a dot may close any short form: `ext. 12`, `Hauptstr. 45`."""

_SAFE = (
    r"\n[ \t\r]*\n",
    r"(?<![\d$€£¥])\n|(?<=\d)\n(?![a-z$€£¥%])",  # A wrapped line may end inside an amount.
    rf"(?:{_FULL_STOP}|[!?।؟])[\"'”’)]?\s|[。！？][」』”）]?",
    r"\n|\\n|[}\]], ?(?=[{\[\"'])",  # Lines, also within JSON, and JSON's records.
    rf"; |(?<!\d)[，、；،]|, ?(?=[\"'{{\[]|\w+=)|(?<={_LOWER}), (?={_LOWER})|(?<=>)(?=<\w)",
    rf"{_WORD} {_LOWER}+ (?={_LOWER})|(?<={_UNSPACED}{{3}})(?={_UNSPACED})",
)
"""Boundaries that do not occur in a value, largest first. A cut falls where a match ends."""

_LIKELY = (rf"{_WORD}:? (?!{_LOWER})|(?<=[\d€%])[,.] (?=\D)", rf"(?<![\d€%]), |{_WORD} ")
_ROUGH = (r", ", r"\s", r"[,;|](?!\d{3}\b)", r"[,;|]")
"""For a long stretch of data that has nothing better."""

_BOUNDARIES = {pattern: re.compile(pattern) for pattern in (*_SAFE, *_LIKELY, *_ROUGH)}
_BRACKET = re.compile(r"[][{}]")


def cut_before(text: str, at: int) -> int:
    """The best place at or before `at` to end the start of a text."""
    if at >= len(text):
        return len(text)
    start = max(at - _reach(at), 0)
    return max(_best(_kinds(at - start), text, start, at), default=at if start else 0)


def cut_after(text: str, at: int) -> int:
    """The best place at or after `at` to begin the end of a text."""
    if at <= 0:
        return 0
    stop = min(at + _reach(len(text) - at), len(text))
    return min(_best(_kinds(stop - at), text, at, stop), default=at if stop < len(text) else stop)


def last_cut(text: str, at: int) -> int:
    """The last place up to `at` that is inside no value. It keeps more than `cut_before`."""
    start = max(at - _LEAST_REACH, 0)
    return max(_places(_SAFE, text, start, at), default=0) or cut_before(text, at)


def cut_near(text: str, at: int, reach: int) -> int:
    """The best place within `reach` characters after `at`, or the text's end if that is so near."""
    if at <= 0:
        return 0
    if at + reach >= len(text):
        return len(text)
    return min(_best(_BOUNDARIES, text, at, at + reach), default=at)


def sentence_ends(text: str) -> list[int]:
    """Where each sentence or line of a text ends, the last one included."""
    return sorted({*_places(_SAFE[1:3], text, 0, len(text)), len(text)})


def characters(text: str, size: int) -> int:
    """How many of a text's characters make `size` bytes, which track tokens in every script."""
    if text.isascii():
        return size
    sample = text[:: len(text) // 100 + 1]
    return size * len(sample) // len(sample.encode(errors="replace"))


def _reach(kept: int) -> int:
    """How many characters to give up for a better boundary."""
    return min(max(kept // 2, _LEAST_REACH), _MOST_REACH)


def _kinds(length: int) -> tuple[str, ...]:
    """The boundaries at which a stretch of this length may be cut."""
    return (*_SAFE, *_LIKELY, *(_ROUGH if length > _LONGEST_VALUE else ()))


def _best(patterns: Iterable[str], text: str, start: int, stop: int) -> list[int]:
    """The outermost places of the first kind of boundary that this stretch has."""
    places = next(filter(None, ([*_places([p], text, start, stop)] for p in patterns)), [])
    if len(places) < 2 or text.find("}", start, stop) < 0:
        return places
    brackets = [found.start() for found in _BRACKET.finditer(text, start, stop)]
    depths = [*accumulate((1 if text[at] in "[{" else -1 for at in brackets), initial=0)]
    depth = {place: depths[bisect_left(brackets, place)] for place in places}
    least = min(depth.values())
    return [place for place in places if depth[place] == least]


def _places(patterns: Iterable[str], text: str, start: int, stop: int) -> Iterator[int]:
    for pattern in patterns:
        matches = _BOUNDARIES[pattern].finditer(text, max(start - _CONTEXT, 0), stop + _CONTEXT)
        yield from (m.end() for m in matches if start <= m.end() <= stop and m.end() < len(text))
