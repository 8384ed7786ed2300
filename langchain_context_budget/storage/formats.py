"""The version of what is stored: records in checkpoints, and entries in a store."""

from typing import Any

FORMAT = 2


def check_format(stored: Any) -> None:
    """Refuse a record or a store entry that a later release wrote."""
    if stored["format"] > FORMAT:
        raise ValueError(
            f"A stored compaction has format {stored['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade langchain-context-budget."
        )
