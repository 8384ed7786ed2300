"""Plain text that is safe to print."""

import re
import unicodedata
from collections.abc import Sequence

_UNUSUAL = re.compile(r"[^\n -~\u200c\u200d]")  # Persian and emoji need the two joiners.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def printable(text: str) -> str:
    """The text, with control characters, bidi overrides and lone surrogates spelt out."""
    return _UNUSUAL.sub(_spelt, text.replace("\r\n", "\n").replace("\t", " "))


def inline(text: str) -> str:
    """The same on one line, so that a name cannot pass for more of our output."""
    return printable(text).replace("\n", "\\n")


def counted(number: int, noun: str) -> str:
    """A number and its noun, as in `1,200 turns`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def excerpt(text: str, start: int, end: int) -> str:
    """A stretch of a text on one line, with an ellipsis wherever the text goes on."""
    before, after = "…" if start else "", "…" if end < len(text) else ""
    return before + " ".join(text[start:end].split()) + after


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    cells = [[inline(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells
    )


def _spelt(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1] if unicodedata.category(match[0]) in _UNSAFE else match[0]
