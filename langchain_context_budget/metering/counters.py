"""Count text: with tiktoken, with the user's tokenizer, or by estimate where there is neither."""

import logging
import string
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tiktoken

from langchain_context_budget.budget import Tokenizer
from langchain_context_budget.metering.kinds import NOTHING, Kinds

logger = logging.getLogger(__name__)


MAX_COUNTED = 8_000_000
"""Characters of one text that are counted in full. A longer text is sampled."""

LOAD_SECONDS = 5.0
_PIECE = 16_000
_SAMPLES = 500
_SAMPLE_LENGTH = 2_000
_SAMPLING_ALLOWANCE = 1.03
_COMMON_IDS = 30_000  # Ids follow frequency, and small vocabularies hold about this many of ours.


def _alphabet(classes: dict[bytes, Sequence[int]]) -> bytes:
    table = {byte: mark[0] for mark, members in classes.items() for byte in members}
    return bytes(table.get(byte, ord(".")) for byte in range(256))


# Text is classified by translating its UTF-8 and counting marks, all of which runs in C.
_CLASSES = _alphabet(
    {
        b"a": string.ascii_lowercase.encode(),
        b"U": string.ascii_uppercase.encode(),
        b"d": string.digits.encode(),
        b" ": b" \t",
        b"n": b"\r\n",
        b"-": range(0x80, 0xC0),  # Continuation bytes; the lead byte names the script.
        b"L": range(0xC0, 0xCD),  # Accented Latin
        b"G": range(0xCD, 0xE0),  # Greek, Cyrillic, Hebrew, Arabic
        b"I": range(0xE0, 0xE2),  # Indic, Thai, Georgian
        b"S": (0xE2, 0xEE, 0xEF),  # Symbols
        b"C": range(0xE3, 0xEE),  # Chinese, Japanese, Korean
        b"E": range(0xF0, 0x100),  # Emoji
    }
)
# Tokens of o200k_base for each occurrence, by least squares on agent transcripts, twenty
# languages and generated data. The scripts are rounded up.
_ESTIMATES = {
    b"aa": 0.22, b"a ": 0.53, b"a.": 0.27, b"an": 1.32, b"ad": 1.28, b"aU": 0.39, b"aUU": 1.55,
    b"U": 0.06, b"U ": 1.14, b"U.": 0.81, b"Un": 0.92, b"Ud": 2.65,
    b"d": 0.23, b"da": 0.51, b"dU": 0.34, b" d": 1.75, b".d": 0.95, b"nd": 0.98,
    b".": 0.49, b". ": 0.23, b" .": 0.36, b"nn": 0.1,
    b"  a": 1.31, b"  U": 0.2, b"  d": 1.58, b"  .": 0.73, b" " * 16: 0.15,
    b"L": 0.72, b"G": 0.38, b"I": 0.4, b"S": 1.5, b"C": 0.8, b"E": 1.9,
}  # fmt: skip
_ODD_LETTERS, _PER_ODD_LETTER = b"jkqxz", 1.32
_USUAL_RARE_SHARE = 0.13


@dataclass(frozen=True)
class Counter:
    """A way to count text. Equal counters give equal counts, so they can share a cache.

    Attributes:
        name: What a reading says that it was counted with.
        encode: Gives the ids of a text, or their number. `None` estimates.
        detailed: Whether to measure the kinds by which another tokenizer would differ.
        source: The id of the user's tokenizer, if it is one.
        tokenizer: That tokenizer, held so that no other can take its id.
    """

    name: str
    encode: Callable[[str], Any] | None = field(default=None, compare=False)
    detailed: bool = True
    source: int = 0
    tokenizer: Tokenizer = field(default=None, compare=False)

    def measure(self, text: str) -> Kinds:
        """The make-up of any string, in time that grows no faster than its length."""
        if len(text) <= _PIECE:
            return self._measure(text)
        if len(text) > MAX_COUNTED:
            starts = range(0, len(text), len(text) // _SAMPLES)
            pieces = [text[start : start + _SAMPLE_LENGTH] for start in starts]
            scale = _SAMPLING_ALLOWANCE * len(text) / sum(map(len, pieces))
        else:
            pieces, scale = _split(text), 1
        measured = map(self._measure, pieces)
        return Kinds._make(map(sum, zip(*measured, strict=True))).times(scale)

    def _measure(self, text: str) -> Kinds:
        if not text:
            return NOTHING
        if self.encode and not self.detailed:
            return Kinds(_length(self.encode(text)), len(text))
        data = text.encode("utf-8", "surrogatepass")
        marks = data.translate(_CLASSES)
        if self.encode:
            ids = self.encode(text)
            tokens: float = len(ids)
            rare: float = len([id_ for id_ in ids if id_ > _COMMON_IDS])
        else:
            tokens = _estimate(data, marks)
            rare = tokens * _USUAL_RARE_SHARE
        cjk = foreign = 0
        if len(data) > len(text):
            cjk = 3 * marks.count(b"C")
            foreign = len(data) - len(text.encode("ascii", "ignore")) - cjk
        symbols = marks.count(b".") + marks.count(b"n")
        return Kinds(tokens, len(text), rare, marks.count(b"d"), symbols, cjk, foreign)


ESTIMATE = Counter("estimate (vocabulary unavailable)")


def counter_from(tokenizer: Tokenizer) -> Counter:
    """Wrap the user's own tokenizer.

    Raises:
        TypeError: If it is neither a function nor an object with `encode`.
        ValueError: If it truncates or pads, and so would miscount.
    """
    if getattr(tokenizer, "truncation", None) or getattr(tokenizer, "padding", None):
        raise ValueError(
            "This tokenizer truncates or pads its input. Turn both off to count with it."
        )
    encode = _encoder_of(tokenizer)

    def encode_any(text: str) -> Any:
        # Tokenizers written in Rust refuse lone surrogates.
        return encode(text if text.isascii() else text.encode("utf-8", "replace").decode())

    return Counter(
        "your tokenizer", encode_any, detailed=False, source=id(tokenizer), tokenizer=tokenizer
    )


def counter_named(vocabulary: str, *, detailed: bool) -> Counter:
    """Count with one of tiktoken's vocabularies, or by estimate while it cannot be had.

    tiktoken downloads with no timeout, so a daemon thread does the loading, once in a process,
    and callers wait for it only until a shared deadline.
    """
    with _lock:
        if vocabulary not in _loads:
            # tiktoken loads under one lock, so nothing gets past a download that hangs.
            pending = [deadline for load, deadline in _loads.values() if not load.done()]
            _loads[vocabulary] = Future(), min(pending, default=time.monotonic() + LOAD_SECONDS)
            arguments = vocabulary, _loads[vocabulary][0]
            threading.Thread(target=_load, args=arguments, daemon=True).start()
        load, deadline = _loads[vocabulary]
    if not load.done():
        wait([load], max(deadline - time.monotonic(), 0))
    encoding = load.result() if load.done() else None
    return Counter(vocabulary, encoding.encode_ordinary, detailed) if encoding else ESTIMATE


_loads: dict[str, tuple[Future[tiktoken.Encoding | None], float]] = {}
_lock = threading.Lock()


def _load(vocabulary: str, load: Future[tiktoken.Encoding | None]) -> None:
    try:
        load.set_result(tiktoken.get_encoding(vocabulary))
    except Exception as error:  # Whatever the network or the disk raises, we can still estimate.
        logger.warning(
            "tiktoken could not load %s (%s), so token counts are estimates. "
            "Point TIKTOKEN_CACHE_DIR at a copy to count exactly.",
            vocabulary,
            type(error).__name__,
        )
        load.set_result(None)


def _encoder_of(tokenizer: Tokenizer) -> Callable[[str], Any]:
    if isinstance(tokenizer, tiktoken.Encoding):
        return tokenizer.encode_ordinary
    library = type(tokenizer).__module__.partition(".")[0]
    if library in ("tokenizers", "transformers"):
        # From tokenizers 1.0, only a compiled tokenizer encodes.
        compiled = tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()  # type: ignore[union-attr]
        return partial(compiled.encode, add_special_tokens=False)
    encode = getattr(tokenizer, "encode", tokenizer)
    if isinstance(tokenizer, str) or not callable(encode):
        raise TypeError(
            "tokenizer must be a function from text to its token count or ids, or an object "
            f"with an encode method, not {type(tokenizer).__name__}."
        )
    return encode


def _length(encoded: Any) -> int:
    return len(encoded) if hasattr(encoded, "__len__") else int(encoded)


def _estimate(data: bytes, marks: bytes) -> float:
    odd = len(data) - len(data.translate(None, _ODD_LETTERS))
    marked = sum(marks.count(mark) * tokens for mark, tokens in _ESTIMATES.items())
    return max(marked + odd * _PER_ODD_LETTER, 1)


def _split(text: str) -> list[str]:
    """Cut before spaces where possible. Huge unbroken runs slow tokenizers down, or crash them."""
    pieces, start = [], 0
    while len(text) - start > _PIECE:
        space = text.rfind(" ", start + _PIECE // 2, start + _PIECE)
        end = space if space > 0 else start + _PIECE
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]
