"""The record of a compaction. It is made of JSON types, so that any checkpointer keeps it."""

from collections.abc import Iterable
from typing import Any, Literal, NotRequired, TypedDict

from langchain_context_budget.digest.answers import SummarizerRun

Reason = Literal["trigger", "limit", "overflow", "requested", "recall", "restored"]


class Step(TypedDict):
    """What one shedding step did.

    Attributes:
        step: One of `Budget.steps`; `excerpt` for an oversized message; `digest` for a digest that
            had to shrink; `reasoning` for state that the other steps made stale; `recall` for
            passages that were added; or `restore` for going back to the whole history.
        ids: The messages that it touched: each one's id, or its ref if it has none.
        freed: The tokens that it saved, or if negative, added.
        refs: The refs of those messages as the model was given them, where the transcript is kept.
        documents: The ref and the name of each document that went.
        edited: For a step of the user's own, those of `ids` that it changed and did not leave out.
    """

    step: str
    ids: list[str]
    freed: int
    refs: NotRequired[list[str]]
    documents: NotRequired[dict[str, str]]
    edited: NotRequired[list[str]]


class Compaction(TypedDict):
    """One compaction.

    Attributes:
        type: Tells it from other events on the `custom` stream.
        format: The version of this layout.
        id: The same for the same compaction of the same thread, whichever worker makes it.
        time: ISO 8601, in UTC.
        reason: The prompt passed the `trigger` or the `limit`, the provider reported an
            `overflow`, or it was `requested`. Or nothing was shed: a message needed a `recall`, or
            the whole history fits again and was `restored`.
        model: The model that it was made for.
        window: That model's window.
        limit: The room that the prompt had.
        tokens_before: The prompt without this compaction.
        tokens_after: The prompt with it.
        steps: What was shed, in order.
        digest: The text of the digest that it made or carried on.
        summarizer: How the summary was made, if turns were folded.
        view: How to rebuild the model's input from the transcript. `None` where the transcript
            was rewritten.
        notes: The notes that it took out of the digest, by their keys.
        saved: Beside a transcript that is kept, it saved messages that the transcript lacks.
        earlier: On a record that came from storage: what the records before it shed and saved.
        first: It is the first since the thread's messages were cleared.
        originals: What was shed, when the store would not take it.
        thread_id: The config's `thread_id` or `session_id`, as text. Format 1 lacks this and the
            next two.
        agent: The name that was given to `create_agent`, or else the node that a subgraph runs as.
        waited: The seconds that the call was held up. What the notes cost is in `summarizer`.
    """

    type: Literal["compaction"]
    format: int
    id: str
    time: str
    reason: Reason
    model: str
    window: int
    limit: int
    tokens_before: int
    tokens_after: int
    steps: list[Step]
    digest: str | None
    summarizer: SummarizerRun | None
    view: dict[str, Any] | None
    notes: NotRequired[dict[str, str]]
    saved: NotRequired[bool]
    earlier: NotRequired[dict[str, Any]]
    first: NotRequired[bool]
    originals: NotRequired[str]
    thread_id: NotRequired[str | None]
    agent: NotRequired[str | None]
    waited: NotRequired[float]


def merge_records(log: Iterable[Compaction], new: Iterable[Compaction]) -> list[Compaction]:
    """Append by id, because a subgraph hands its parent's records back along with its own."""
    return [*{record["id"]: record for part in (log, new) for record in part or ()}.values()]


def describe(record: Compaction) -> str:
    """One line that says what happened, and holds no conversation text."""
    steps = ", ".join(f"{s['step']} {len(s['ids'])} ({-s['freed']:+,})" for s in record["steps"])
    run = record["summarizer"]
    failure = f"; summarizer failed: {run['failure']}" if run and run["failure"] else ""
    return (
        f"compaction {record['id']} ({record['reason']}): {record['tokens_before']:,} -> "
        f"{record['tokens_after']:,} of {record['limit']:,} tokens; {steps}{failure}"
    )
