"""Find where a text can be cut without splitting a value, such as an amount or an address.

No value is recognized as such. Instead, a cut falls at the largest kind of boundary nearby.
"""

import re
from collections.abc import Iterable, Iterator

_LEAST_REACH, _MOST_REACH = 400, 4_000
_LONGEST_VALUE = 200
_CONTEXT = 40

_LOWER = r"[^\W\d_A-ZÀ-ÞΑ-ΩЀ-Я]"
_WORD = rf"(?<!\S){_LOWER}+"
_UNSPACED = r"(?:(?![一二三四五六七八九十百千万萬億亿兆零〇两])[ก-ฮぁ-ゖ一-鿿])"
_NOT_ABBREVIATED = r"(?<!\b\w)(?<!\b\w\w)(?<![A-Z][a-z])(?<![A-Z][a-z]{2})(?<![A-Z][a-z]{3})"

_SAFE = (
    r"\n[ \t\r]*\n",
    r"(?<![\d$€£¥])\n|(?<=\d)\n(?![a-z$€£¥%])",  # A wrapped line may end inside an amount.
    rf"(?:{_NOT_ABBREVIATED}\.|[!?।؟])[\"'”’)]?\s|[。！？][」』”）]?",
    r"\n|\\n|[}\]], ?(?=[{\[\"'])",  # Lines, also within JSON, and JSON's records.
    rf"; |(?<!\d)[，、；،]|, ?(?=[\"'{{\[]|\w+=)|(?<={_LOWER}), (?={_LOWER})|(?<=>)(?=<\w)",
    rf"{_WORD} {_LOWER}+ (?={_LOWER})|(?<={_UNSPACED}{{3}})(?={_UNSPACED})",
)
"""Boundaries that do not occur in a value, largest first. A cut falls where a match ends."""

_LIKELY = (rf"{_WORD}:? (?!{_LOWER})|(?<=[\d€%])[,.] (?=\D)", rf"(?<![\d€%]), |{_WORD} ")
_ROUGH = (r", ", r"\s", r"[,;|](?!\d{3}\b)", r"[,;|]")
"""For a long stretch of data that has nothing better."""

_BOUNDARIES = {pattern: re.compile(pattern) for pattern in (*_SAFE, *_LIKELY, *_ROUGH)}


def cut_before(text: str, at: int) -> int:
    """The best place at or before `at` to end the start of a text."""
    if at >= len(text):
        return len(text)
    start = max(at - _reach(at), 0)
    return max(_best(text, start, at), default=at if start else 0)


def cut_after(text: str, at: int) -> int:
    """The best place at or after `at` to begin the end of a text."""
    if at <= 0:
        return 0
    stop = min(at + _reach(len(text) - at), len(text))
    return min(_best(text, at, stop), default=at if stop < len(text) else stop)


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
    places = (next(_places([pattern], text, at, at + reach), 0) for pattern in _BOUNDARIES)
    return next(filter(None, places), at)


def sentence_ends(text: str) -> list[int]:
    """Where each sentence or line of a text ends, the last one included."""
    return sorted({*_places(_SAFE[1:3], text, 0, len(text)), len(text)})


def _reach(kept: int) -> int:
    """How many characters to give up for a better boundary."""
    return min(max(kept // 2, _LEAST_REACH), _MOST_REACH)


def _best(text: str, start: int, stop: int) -> list[int]:
    """The places of the largest kind of boundary that this stretch has."""
    patterns = (*_SAFE, *_LIKELY, *(_ROUGH if stop - start > _LONGEST_VALUE else ()))
    return next(filter(None, ([*_places([p], text, start, stop)] for p in patterns)), [])


def _places(patterns: Iterable[str], text: str, start: int, stop: int) -> Iterator[int]:
    for pattern in patterns:
        matches = _BOUNDARIES[pattern].finditer(text, max(start - _CONTEXT, 0), stop + _CONTEXT)
        yield from (m.end() for m in matches if start <= m.end() <= stop and m.end() < len(text))
