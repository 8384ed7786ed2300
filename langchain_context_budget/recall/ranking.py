"""Rank texts against a query in any language, with SQLite's FTS5."""

import re
import sqlite3
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from heapq import nlargest
from itertools import compress
from math import log

_TABLE = """CREATE VIRTUAL TABLE t USING fts5(
    text, content='', tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* M* Co'"
)"""
_UNSPACED = re.compile(
    "["
    "\u05d0-\u05ea\u0621-\u064a"  # Hebrew and Arabic join articles and prepositions to the word.
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese, Khmer
    "\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003134f"  # Japanese, Chinese, Korean
    "]+"
)
_PUNCTUATION = re.compile(r"[\0-/:-@\[-`{-\xbf\u060c\u061f\u0964\u2000-\u206f\u3000-\u303f]+")
_MOST_TERMS = 128
_LONGEST_TERM = 200
_STEM = 5
_MOST_INDEXED = 1_000_000
"""Characters. Beyond this, only the texts that hold the query's rarest words are ranked."""

_MOST_SCANS = 24


def scores(query: str, texts: Sequence[str]) -> list[float]:
    """Each text's BM25 score: higher is better, and zero is no match."""
    chunks = [*dict.fromkeys(_spaced(query).lower().split())][:_MOST_TERMS]
    phrases = [words for chunk in chunks if (words := _words(chunk[:_LONGEST_TERM]))]
    result = [0.0] * len(texts)
    if not phrases:
        return result
    rows = ((at, _spaced(texts[at])) for at in _shortlist(phrases, texts))
    match = " OR ".join(dict.fromkeys(term for words in phrases for term in _terms(words)))
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(_TABLE)
        db.executemany("INSERT INTO t(rowid, text) VALUES (?, ?)", rows)
        for at, score in db.execute("SELECT rowid, -bm25(t) FROM t WHERE t MATCH ?", [match]):
            result[at] = score
    return result


def _words(chunk: str) -> list[str]:
    """No quotation mark survives this, so nothing in a query is read as FTS5's syntax."""
    return _PUNCTUATION.sub(" ", chunk).split()


def _terms(words: Sequence[str]) -> Iterator[str]:
    """A path or an id matches whole and by its parts, and a word by its start too.

    FTS5 stems only English. The start of a word stands in for its stem in other languages.
    """
    yield f'"{" ".join(words)}"'
    for word in words:
        yield f'"{word}"'
        if len(word) >= _STEM and not any(map(str.isdigit, word)):
            yield f'"{_stem(word)}"*'


def _stem(word: str) -> str:
    return word[: min(max(len(word) - 2, _STEM - 1), _STEM + 1)]


def _shortlist(phrases: Sequence[Sequence[str]], texts: Sequence[str]) -> Sequence[int]:
    """The texts worth indexing. Scanning for a word is some fifty times quicker than indexing."""
    places, size = range(len(texts)), sum(map(len, texts))
    if size <= _MOST_INDEXED:
        return places
    lowered, weights = [text.lower() for text in texts], [0.0] * len(texts)
    needles = dict.fromkeys(_stem(w) if w.isalpha() else w for words in phrases for w in words)
    for needle in nlargest(_MOST_SCANS, needles, key=len):
        holders = [*compress(places, [needle in text for text in lowered])]
        rarity = log((len(texts) + 1) / max(len(holders), 1))
        for at in holders:
            weights[at] += rarity
    # Texts that match nothing make up the number: they are what shows BM25 that a word is rare.
    most = max(len(texts) * _MOST_INDEXED // size, _MOST_TERMS)
    return sorted(nlargest(most, places, key=weights.__getitem__))


def _spaced(text: str) -> str:
    """Scripts that put no spaces between words are indexed by character and by pair."""
    if text.isascii():
        return text

    def grams(run: re.Match[str]) -> str:
        return f" {' '.join([*run[0], *map(str.__add__, run[0], run[0][1:])])} "

    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())
    return _UNSPACED.sub(grams, text)
