"""Drop folded messages that have been sent again.

Many chat clients send their whole history on each turn, and count on `add_messages` to merge it by
id. A rewritten transcript no longer has the folded ids, so those messages are appended to it.
"""

from collections.abc import Sequence

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.messages.marks import marks_of, ref_of
lazy from langchain_context_budget.compaction.earlier import folded_by, since_cleared


def without_repeats(
    messages: list[BaseMessage], records: Sequence[Compaction]
) -> list[BaseMessage]:
    """The messages, less any that the digest stands for. `messages` itself if there are none."""
    places = (at for at, m in enumerate(messages) if marks_of(m).get("role") == "digest")
    if not records or (digest := next(places, None)) is None:
        return messages
    # A client that sends any old messages sends the latest of them, so most steps end here.
    makers = [r for r in reversed(records) if r["digest"] == messages[digest].content]
    ids = {message.id for message in messages}
    if all(ids.isdisjoint(step["ids"]) for record in makers for step in record["steps"]):
        return messages
    latest = next(filter(None, map(folded_by, makers)), {})
    if not any(m.id in latest and latest[m.id] == ref_of(m) for m in messages):
        return messages
    folded = {id: ref for r in since_cleared(records, messages) for id, ref in folded_by(r).items()}

    def is_repeat(message: BaseMessage) -> bool:
        if message.id not in folded or "role" in marks_of(message):
            return False
        # A user's message may have been edited. A client keeps others in a shape of its own.
        return message.type != "human" or folded[message.id] == ref_of(message)

    kept = [m for at, m in enumerate(messages) if at < digest or not is_repeat(m)]
    return kept if len(kept) < len(messages) else messages
