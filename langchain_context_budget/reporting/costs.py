"""What calls would cost at a model's list prices, with prompt caching."""

from collections.abc import Iterable
from typing import NamedTuple

lazy from genai_prices import Usage, calc_price

_LEAST_CACHED = 1_024
"""Providers cache no shorter prefix."""


class Bill(NamedTuple):
    """The tokens of one call. `repeated` is the start that it shares with the call before."""

    prompt: int
    repeated: int
    reply: int


def cost(model: str, bills: Iterable[Bill], *, caching: bool = True) -> float | None:
    """US dollars, or `None` if the catalogue has no prices for this model."""
    total = 0.0
    for bill in bills:
        read = bill.repeated if bill.repeated >= _LEAST_CACHED else 0
        written = bill.prompt - read if caching and bill.prompt >= _LEAST_CACHED else 0
        usage = Usage(
            input_tokens=bill.prompt,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=bill.reply,
        )
        try:
            total += float(calc_price(usage, model).total_price)
        except LookupError:
            return None
    return total
