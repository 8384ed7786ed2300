"""Express "replace the transcript with these messages" as an update that a graph can take.

The right form depends on the reducer, and on whether another node writes in the same step.
LangGraph tells a node neither, so both are read from its channels.
"""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel, LastValue
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from langchain_context_budget.internals import Channels, runs_alone, writes_first

_OVER_PARENTS = (
    "CompactionNode runs in a subgraph, in the same step as a node whose update is applied before "
    "its own, so its digest would overwrite a message of the parent graph. Give it a step of its "
    "own or a name that sorts first, or use keep_transcript=True."
)


class ClashError(ValueError):
    """Another node writes messages in the same step, and a rewrite could lose them."""


def replacing(channel: BaseChannel[Any, Any, Any] | None, value: list[Any]) -> Any:
    """The update that sets a channel to `value`, whatever its reducer."""
    return value if channel is None or isinstance(channel, LastValue) else Overwrite(value)


def rewriting(
    config: RunnableConfig,
    channels: Channels,
    key: str,
    old: Sequence[BaseMessage],
    new: list[BaseMessage],
) -> Any:
    """The update for the state's messages, which are under `key`."""
    channel = channels.get(key)
    if channel is None or _merges_by_id(channel):
        if not writes_first(config, channels):
            return _in_place(old, new)
        if channel is None or not _share_ids(new) or _keeps_shared_ids(channel):
            return [_remove_all(), *new]
    if not runs_alone(channels):
        raise _clash(f"its `{key}` reducer cannot replace the messages")
    return replacing(channel, new)


def _remove_all() -> RemoveMessage:
    return RemoveMessage(id=REMOVE_ALL_MESSAGES)


def _merges_by_id(channel: BaseChannel[Any, Any, Any]) -> bool:
    trial = channel.from_checkpoint([HumanMessage("", id="trial")])
    trial.update([[_remove_all()]])
    return not trial.get()


def _keeps_shared_ids(channel: BaseChannel[Any, Any, Any]) -> bool:
    """`add_messages` takes a new list as it is. The reducer for a `DeltaChannel` does not."""
    trial = channel.from_checkpoint([])
    trial.update([[_remove_all(), HumanMessage("", id="trial"), HumanMessage("", id="trial")]])
    return len(trial.get()) == 2


def _share_ids(messages: Sequence[BaseMessage]) -> bool:
    """They do as `subgraphs.for_parent` leaves them."""
    return len({message.id for message in messages}) < len(messages)


def _in_place(old: Sequence[BaseMessage], new: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Replace and remove by id, which leaves alone whatever a parallel node appends.

    `add_messages` cannot insert, so the digest and its bridges take the ids of folded messages.
    """
    if _share_ids(new):
        raise ClashError(_OVER_PARENTS)
    place = {message.id: at for at, message in enumerate(old)}
    if len(place) < len(old):
        raise _clash("some of its messages share an id")
    slots: dict[int, BaseMessage] = {}
    at = len(old)
    for index, message in reversed([*enumerate(new)]):
        own = place.get(message.id, at)
        at = own if index <= own < at else at - 1
        slots[at] = message
    if at < 0:
        raise _clash("too few messages were folded to make room for the digest")
    return [
        slots[at].model_copy(update={"id": message.id})
        if at in slots
        else RemoveMessage(id=message.id or "")
        for at, message in enumerate(old)
        if slots.get(at) is not message
    ]


def _clash(cause: str) -> ClashError:
    return ClashError(
        f"CompactionNode runs in the same step as another node, and {cause}, so a rewrite could "
        "lose that node's messages. Give it a step of its own, or use keep_transcript=True."
    )
