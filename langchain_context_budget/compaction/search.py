"""Rank texts against a query in any language, with SQLite's FTS5."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing

_UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af]+")
_MOST_TERMS = 128


def scores(query: str, texts: Sequence[str]) -> list[float]:
    """Each text's BM25 score: higher is better, and zero is no match."""
    terms = [*dict.fromkeys(re.findall(r'[^\s"\0]+', _spaced(query)))][:_MOST_TERMS]
    result = [0.0] * len(texts)
    if not terms:
        return result
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE t USING fts5(text, content='', tokenize='porter')")
        db.executemany("INSERT INTO t(rowid, text) VALUES (?, ?)", enumerate(map(_spaced, texts)))
        match = " OR ".join(f'"{term}"' for term in terms)
        for at, score in db.execute("SELECT rowid, -bm25(t) FROM t WHERE t MATCH ?", [match]):
            result[at] = score
    return result


def _spaced(text: str) -> str:
    """Scripts that put no spaces between words are indexed by character and by pair."""

    def grams(run: re.Match[str]) -> str:
        return f" {' '.join([*run[0], *map(str.__add__, run[0], run[0][1:])])} "

    return text if text.isascii() else _UNSPACED.sub(grams, text).encode(errors="replace").decode()
