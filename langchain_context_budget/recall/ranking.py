"""Find the texts that hold a query's words, in any language, with SQLite's FTS5."""

import re
import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Sequence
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
_PUNCTUATION = re.compile(
    r"[\0-/:-@\[-`{-\xbf\u060c\u061f\u0964\u2000-\u2bff\u3000-\u303f\U0001f000-\U0001faff]+"
)
_SMALL_WORDS = frozenset(
    """a about after again all also am an and any are as at be been before being both but by can
    could d did do does doing don for from get got had has have he her here hers him his how i if in
    into is it its just kind ll m many me more most much my no not now of off oh ok okay on one or
    other our out over please re s she should so some t tell than thank thanks that the their them
    then there these they this those to too type up us ve very was we were what when where which
    while who whom whose why will with would yeah yes you your
    aber als auch auf aus bei bitte das dass dem den der des die du ein eine einem einen einer er es
    für habe haben hat hatte hatten ich ihr im ist mal mein meine meinem meinen meiner mich mir mit
    nicht noch sie sind und uns von wann war welche welchem welchen welcher wer wie wir wo zu zum
    al como cómo con cual cuál cuando cuándo de del donde dónde el en la las lo los mi para por que
    qué se su un una y au avec ce dans est et il je le les ma mon ou où pas pour quand quel quelle
    qui sur une vous""".split()  # noqa: SIM905
)
"""Words that say how something is asked, not what. In other languages, rarity must do."""

_PARTICLES = re.compile(
    "什么|怎么|哪[个里儿些]?|多少|[的了吗呢吧啊是我你他她它们请帮把给在和那这就也都]|ですか|ください|[はがをにのでと]"
)
_MOST_TERMS = 64
_LONGEST_TERM = 200
_STEM = 5
_COMMON = 1_500
"""A word that this many texts hold says too little to be worth listing them."""


class Index:
    """Texts by their words, numbered as they are added. Safe to share between threads."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(_TABLE)
        self._lock = threading.Lock()
        weakref.finalize(self, self._db.close)

    def add(self, texts: Iterable[tuple[int, str]]) -> None:
        """Add texts, each with its number."""
        with self._lock, self._db:
            rows = ((number, _spaced(text)) for number, text in texts)
            self._db.executemany("INSERT INTO t(rowid, text) VALUES (?, ?)", rows)

    def holders(self, term: str) -> list[int]:
        """The texts that hold one of `terms_of` a query. Of very many, only the newest."""
        sql = "SELECT rowid FROM t WHERE t MATCH ? ORDER BY rowid DESC LIMIT ?"
        with self._lock:
            return [row for (row,) in self._db.execute(sql, (term, _COMMON))]


def terms_of(query: str) -> list[str]:
    """What to look for: each telling word, and a path or an id both whole and by its parts.

    No quotation mark survives this, so nothing in a query is read as FTS5's syntax.
    """
    terms: list[str] = []
    text = query if query.isascii() else _PARTICLES.sub(" ", query)
    for chunk in _spaced(text, singles=False).lower().split():
        words = _PUNCTUATION.sub(" ", chunk[:_LONGEST_TERM]).split()
        telling = [word for word in words if word not in _SMALL_WORDS]
        terms += [f'"{" ".join(words)}"'] * (len(telling) > 1) + [*map(_term, telling)]
    return [*dict.fromkeys(terms)][:_MOST_TERMS]


def rarity(holders: int, texts: int) -> float:
    """How much it says that a text holds a word, which so many of them do."""
    return 0.1 if holders >= _COMMON else log(1 + (texts - holders + 0.5) / (holders + 0.5))


def brevity(length: int, usual: float) -> float:
    """BM25's factor for a text of this length: a word counts for more in a short one."""
    return 2.2 / (1.9 + 0.3 * length / usual)


def scores(query: str, texts: Sequence[str]) -> list[float]:
    """How well each text matches a query: higher is better, and zero is no match."""
    index, result = Index(), [0.0] * len(texts)
    index.add(enumerate(texts))
    usual = sum(map(len, texts)) / max(len(texts), 1) or 1
    for holders in map(index.holders, terms_of(query)):
        weight = rarity(len(holders), len(texts))
        for at in holders:
            result[at] += weight * brevity(len(texts[at]), usual)
    return result


def _term(word: str) -> str:
    """FTS5 stems only English. The start of a word stands in for its stem in other languages."""
    if len(word) <= _STEM or any(map(str.isdigit, word)):
        return f'"{word}"'
    return f'"{word}" OR "{word[: min(max(len(word) - 2, _STEM), _STEM + 1)]}"*'


def _spaced(text: str, *, singles: bool = True) -> str:
    """Scripts that put no spaces between words are indexed by character and by pair."""
    if text.isascii():
        return text

    def grams(run: re.Match[str]) -> str:
        characters = run[0] if singles or len(run[0]) == 1 else ""
        return f" {' '.join([*characters, *map(str.__add__, run[0], run[0][1:])])} "

    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())
    return _UNSPACED.sub(grams, text)
