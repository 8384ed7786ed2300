"""What we note on a message. Marks are kept in `response_metadata`, and never sent."""

from collections.abc import Mapping
from typing import Any, overload

from langchain_core.messages import BaseMessage, MessageLikeRepresentation, convert_to_messages

from langchain_context_budget.messages.history import MARKS, key_of

REF_LENGTH = 10
_UNMARKED: Mapping[str, Any] = frozendict()


@overload
def pin[M: BaseMessage](message: M) -> M: ...
@overload
def pin(message: MessageLikeRepresentation) -> BaseMessage: ...
def pin(message: MessageLikeRepresentation) -> BaseMessage:
    """A copy of `message` that is never edited or dropped, and keeps the rest of its turn."""
    return marked(convert_to_messages([message])[0], pinned=True)


def marks_of(message: BaseMessage) -> Mapping[str, Any]:
    """The marks on a message."""
    marks = message.response_metadata.get(MARKS)
    return marks if isinstance(marks, dict) else _UNMARKED


def marked[M: BaseMessage](message: M, **marks: Any) -> M:
    """A copy of `message` with these marks added.

    Its `type` is set too, which tells it from a message that was made from a client's dict.
    """
    metadata = message.response_metadata | {MARKS: {**marks_of(message), **marks}}
    return message.model_copy(update={"response_metadata": metadata, "type": message.type})


def annotated[M: BaseMessage](message: M, metadata: Mapping[str, Any]) -> M:
    """A copy of `message` with more `response_metadata`."""
    return message.model_copy(
        update={"response_metadata": message.response_metadata | {**metadata}}
    )


def ref_of(message: BaseMessage, key: str | None = None) -> str:
    """What `recall` knows a message by. An edited copy answers with the ref of its original."""
    return marks_of(message).get("ref") or (key or key_of(message))[:REF_LENGTH]


def id_of(message: BaseMessage) -> str:
    """What a record knows a message by: its id, or failing that its ref."""
    return message.id or ref_of(message)
