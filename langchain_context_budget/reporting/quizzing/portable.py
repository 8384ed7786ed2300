"""Write a recorded conversation so that any provider takes it, whichever one it came from.

A log holds things that only its own provider accepts, such as signed reasoning and the ids of
uploaded files, and things that none does, such as a call that was never answered.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolCall,
    ToolMessage,
    merge_message_runs,
)

from langchain_context_budget.messages.text import calls_of, content_text, text_of
from langchain_context_budget.messages.turns import role_of

_NOT_IN_A_NAME = re.compile(r"[^\w-]", re.ASCII)
_LONGEST_NAME = 64


def portable(request: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The request as text and tool calls: one system message, then roles that alternate."""
    system = "\n\n".join(text_of(message) for message in request if role_of(message) == "system")
    spoken = merge_message_runs([*_plain([m for m in request if role_of(m) != "system"])])
    result: list[BaseMessage] = [SystemMessage(system)] if system else []
    previous = None
    for message in spoken:
        if previous is None and message.type == "ai":
            result.append(HumanMessage("(The conversation begins.)"))
        elif previous == "tool" and message.type == "human":
            result.append(AIMessage("(Interrupted by the user.)"))
        result.append(message)
        previous = message.type
    return result


def _plain(messages: Sequence[BaseMessage]) -> Iterator[BaseMessage]:
    """Each message that says something, with one result for each call."""
    ids = (f"c{number:08}" for number in count())  # Mistral takes only nine letters and digits.
    unanswered: dict[str | None, str | None] = {}
    for message in messages:
        if isinstance(message, ToolMessage) and message.tool_call_id in unanswered:
            answers = unanswered.pop(message.tool_call_id)
            yield ToolMessage(text_of(message), tool_call_id=answers, status=message.status)
            continue
        for answers in unanswered.values():
            yield ToolMessage("(No result was recorded.)", tool_call_id=answers)
        unanswered = {}
        if isinstance(message, AIMessage):
            calls = {call["id"]: _call(call, next(ids)) for call in calls_of(message)}
            unanswered = {old: call["id"] for old, call in calls.items()}
            if (text := content_text(message.content).strip()) or calls:
                yield AIMessage(text, tool_calls=[*calls.values()])
        elif (text := text_of(message)).strip():
            speaker = "tool" if role_of(message) == "tool" else message.name
            yield HumanMessage(f"{speaker}: {text}" if speaker else text)


def _call(call: Mapping[str, Any], call_id: str) -> ToolCall:
    name = _NOT_IN_A_NAME.sub("_", call["name"] or "tool")[:_LONGEST_NAME]
    args = call["args"] if isinstance(call["args"], dict) else {"input": call["args"]}
    return ToolCall(name=name, args=args, id=call_id)
