"""Read from a thread's records what `recall` may return.

A caller that does not keep records is handed only the newest, from storage. So that one is stored
with an account of all that came before it, under `earlier`:

    refs    the refs of the messages that they shed, joined by spaces
    saved   the ids of those that saved messages which the transcript lacks
"""

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import ref_of
lazy from langchain_context_budget.compaction.earlier import saved_beside


def refs_shed(record: Mapping[str, Any], history: History) -> Iterator[str]:
    """The refs of what a record and those before it shed, as the model had been given it."""
    yield from record.get("earlier", {}).get("refs", "").split()
    steps = [step for step in record["steps"] if step["step"] != "reasoning"]
    for step in steps:
        yield from step.get("refs", step["ids"])
    if record["format"] == 1:
        yield from _refs_by_id({id for step in steps for id in step["ids"]}, record, history)


def account_of(record: Mapping[str, Any], history: History) -> dict[str, Any]:
    """The `earlier` of the record that follows this one."""
    refs = dict.fromkeys(refs_shed(record, history))
    return {"refs": " ".join(refs), "saved": saved_beside(record)}


def _refs_by_id(ids: set[str], record: Mapping[str, Any], history: History) -> Iterator[str]:
    """Format 1 has only ids, which a client could guess for a message that is hidden from it.

    So they count only in the part of the history whose hash the record has.
    """
    chains = (record["view"][name] for name in ("basis", "tip")) if record["view"] else ()
    end = max((history.position(chain) + 1 for chain in chains if chain in history), default=0)
    return (ref_of(message) for message in history.messages[:end] if message.id in ids)
