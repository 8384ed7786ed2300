"""Put each tool result after the call that it answers, as providers require."""

from collections.abc import Iterable
from typing import NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from langchain_context_budget.messages.text import calls_of

_MADE = "call_without_id_"


class _Call(NamedTuple):
    """A call that has no result yet. Its `turn` is its reply, and that reply's results."""

    name: str | None
    turn: list[BaseMessage]


def paired(messages: Iterable[BaseMessage]) -> list[BaseMessage]:
    """The messages, with an id for each call and result, and each result after its call.

    Logs are in order of time, so a notice may stand between a call and its result. A result
    that has no call's id answers the first of the latest calls with its name, or else the first.
    """
    turns: list[list[BaseMessage]] = []
    waiting: dict[str, _Call] = {}
    latest: list[str] = []
    previous = None
    for number, message in enumerate(messages, 1):
        if isinstance(message, AIMessage):
            turns.append([reply := _with_ids(message, number)])
            calls = {call["id"]: _Call(call["name"], turns[-1]) for call in calls_of(reply)}
            if previous != "ai":  # A streamed reply may be saved as several.
                latest = []
            latest += filter(None, calls)
            waiting |= calls
        elif isinstance(message, ToolMessage) and (key := _answered(message, waiting, latest)):
            waiting.pop(key).turn.append(message.model_copy(update={"tool_call_id": key}))
        else:
            turns.append([message])
        previous = message.type
    return [message for turn in turns for message in turn]


def _with_ids(reply: AIMessage, number: int) -> AIMessage:
    if all(call["id"] for call in reply.tool_calls):
        return reply
    calls = [
        {**call, "id": call["id"] or f"{_MADE}{number}_{at}"}
        for at, call in enumerate(reply.tool_calls, 1)
    ]
    return reply.model_copy(update={"tool_calls": calls})


def _answered(result: ToolMessage, waiting: dict[str, _Call], latest: list[str]) -> str | None:
    if result.tool_call_id in waiting:
        return result.tool_call_id
    keys = [key for key in latest if key in waiting]
    if result.tool_call_id:  # It can only answer a call that was saved without its id.
        keys = [key for key in keys if key.startswith(_MADE)]
    named = [key for key in keys if waiting[key].name == result.name]
    return next(iter(named or keys), None)
