"""Put conversations together from traced model calls, each of which repeats its history."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage

from langchain_context_budget.messages.text import as_text, text_of
from langchain_context_budget.messages.turns import leading_system
from langchain_context_budget.reporting.readers.dialects import has_role, messages_of
from langchain_context_budget.reporting.readers.message_lists import (
    is_message,
    opened,
    tools_in,
    transcript_of,
)
from langchain_context_budget.reporting.readers.saved import (
    NoConversationError,
    Saved,
    Transcript,
    described,
    first_of,
    numbered,
    parsed,
    reading,
)

_MESSAGES_AS_TEXT = re.compile(
    r'\s*(?:\[\s*\{\s*"(?:role|parts|content|lc)"'
    r'|\{\s*(?:"model"[^,]{0,100},\s*)?"(?:role|messages|contents|config)")'
)
_NUMBER = re.compile(r"[\d.]+")


@dataclass(frozen=True)
class TracedCall:
    """One model call, as a tracer saved it.

    Attributes:
        request: Its messages, in any form that a file may have them, or as JSON text.
        started: An ISO date or a number, in one unit for the whole file.
        outer: It is a whole run of a chain or an agent, which is read only if its trace has no
            model call.
    """

    place: str
    request: Any
    response: Any
    started: Any = None
    trace: Any = None
    session: Any = None
    tools: Any = None
    outer: bool = False


class _Turn(NamedTuple):
    """A traced call, read."""

    started: float
    call: TracedCall
    system: Sequence[BaseMessage]
    sent: Sequence[BaseMessage]
    reply: Sequence[BaseMessage]
    tools: Sequence[Any]


@dataclass
class _Stitched:
    """A conversation so far, and the call that ends it."""

    last: _Turn
    messages: list[BaseMessage] = field(default_factory=list)


type _Ends = dict[Hashable, list[tuple[_Stitched, _Turn, int]]]
"""For each way to know a call again: its conversation, the call, and the place that matched."""


def stitched(calls: Iterable[TracedCall], missing: str) -> Iterator[Transcript]:
    """The conversations that some calls belong to. `missing` is the error if there is none."""
    recorded = [call for call in calls if parsed(call.request)]
    traced = {str(call.trace) for call in recorded if not call.outer}
    turns = [
        _read(call)
        for call in recorded
        if not call.outer or (str(call.trace) not in traced and _is_chat(call))
    ]
    if not turns:
        raise NoConversationError(missing)
    found: list[_Stitched] = []
    ends: _Ends = defaultdict(list)
    for turn in sorted(turns, key=lambda turn: (turn.started, len(turn.sent))):
        keys = _keys(turn)
        one, kept, shared = _continued(keys[: len(turn.sent)], ends) or (_Stitched(turn), 0, 0)
        if one.last is turn:
            found.append(one)
        one.last = turn
        one.messages[kept:] = [*turn.sent[shared:], *turn.reply]
        end = len(one.messages) - 1
        if turn.sent:
            ends[keys[len(turn.sent) - 1].request].append((one, turn, end - len(turn.reply)))
        for key in (keys[-1].history, keys[-1].reply) if turn.reply else ():
            ends[key].append((one, turn, end))
    for one in found:
        name = str(one.last.call.session or "")
        yield Transcript(name, [*one.last.system, *one.messages], one.last.tools)


class _Keys(NamedTuple):
    """The ways in which a message shows that its call continues an earlier one.

    Attributes:
        history: All the messages up to it are that call's request and reply.
        request: They are that call's request, in the same trace or session: it was tried again,
            or its reply was edited.
        reply: It is that call's reply, in the same trace or session: the history was trimmed.
    """

    history: Hashable
    request: Hashable
    reply: Hashable


def _keys(turn: _Turn) -> list[_Keys]:
    call = turn.call
    session, scope = str(call.session or ""), str(call.session or call.trace or call.place)
    prompt = hash(tuple(map(_gist, turn.system)))
    gists = [*map(_gist, [*turn.sent, *turn.reply])]
    return [
        _Keys(("history", session, upto), ("request", scope, prompt, upto), ("reply", scope, gist))
        for gist, upto in zip(gists, accumulate(gists, lambda *both: hash(both)), strict=True)
    ]


def _gist(message: BaseMessage) -> int:
    """What stays the same of a reply when it is sent back: its words and its calls."""
    return hash((message.type, "".join(text_of(message).split())))


def _continued(keys: Sequence[_Keys], ends: _Ends) -> tuple[_Stitched, int, int] | None:
    """The conversation that a request continues, and where one message stands in each."""
    for at in reversed(range(len(keys))):
        for key in keys[at]:
            while ends.get(key):
                one, turn, position = ends[key].pop()
                if one.last is turn:
                    return one, position, at
    return None


def _is_chat(call: TracedCall) -> bool:
    """Whether a chain or an agent was given text or messages, or returned messages."""
    request, response = parsed(call.request), parsed(call.response)
    lists = (_unbatched(opened(value)[1] or ()) for value in (request, response))
    return isinstance(request, str) or any(has_role(item) for items in lists for item in items)


def _read(call: TracedCall) -> _Turn:
    with reading(call.place):
        reply = _reply(f"{call.place}, output", call.response)
        if call.outer and any(message.type == "human" for message in reply):
            # A graph returns its whole state, of which its input was only the last message.
            request, reply = Transcript("", reply[:-1]), reply[-1:]
        else:
            request = _request(f"{call.place}, input", call.request)
        system = leading_system(request.messages)
        sent = request.messages[len(system) :]
        tools = request.tools or tools_in(call.tools)
        return _Turn(_instant(call.started), call, system, sent, reply, tools)


def _unbatched(items: Sequence[Any]) -> Sequence[Any]:
    """LangChain traces a request as a batch of one."""
    batched = len(items) == 1 and isinstance(items[0], list) and not is_message(items[0])
    return items[0] if batched else items


def _request(place: str, saved: Any) -> Transcript:
    value = _decoded(saved, "input")
    fields, items = opened(value)
    if items is None:
        prompt = first_of(fields, "input", "contents", "prompt", "prompts") if fields else value
        prompts = prompt if isinstance(prompt, list) else [prompt]
        items = [value] if has_role(value) else [p for p in prompts if isinstance(p, str | dict)]
        if not items:
            raise ValueError(f"its input is {described(value)}, which holds no messages")
    messages = (("user", item) if isinstance(item, str) else item for item in _unbatched(items))
    return transcript_of(Saved(place, fields), numbered(place, "message", messages))


def _reply(place: str, saved: Any) -> list[BaseMessage]:
    value = _decoded(saved, "output")
    match value:
        case None | "" | [] | {"generations": [] | [[]] | None}:
            return []
        case {"generations": [[first, *_], *_] | [first, *_]}:
            return _reply(place, first.get("message") or first.get("text"))
        case _ if has_role(value):
            return messages_of([Saved(place, value)])
        case [first, *_] | {"messages": [first, *_]} if has_role(first):
            return messages_of(numbered(place, "message", opened(value)[1] or ()))
        case [{"toolName": _}, *_]:
            return _reply(place, {"tool_calls": value})
        case {"output": [first, *_] as items} if has_role(first):
            return _reply(place, items)
        case {"content": _} | {"tool_calls": _} if value.keys() <= {"content", "tool_calls"}:
            return messages_of([Saved(place, {"role": "assistant", **value})])
        case {"output": inner} if len(value) == 1 or "usage" in value:
            return _reply(place, inner)
        case {"completion": inner} | {"generation": inner} | {"choices": [{"text": inner}, *_]}:
            return _reply(place, inner)
    return [AIMessage(as_text(value))] if value else []


def _decoded(saved: Any, side: str) -> Any:
    value = parsed(saved)
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        raise ValueError(
            f"its {side} is broken JSON, {len(value):,} characters long; "
            "a limit of the tracer's may have cut it short"
        )
    return value


def _instant(started: Any) -> float:
    if not isinstance(started, str | datetime) or _NUMBER.fullmatch(str(started)):
        return float(started or 0)
    try:
        moment = datetime.fromisoformat(str(started).strip())
    except ValueError:
        raise ValueError(f"its start time is {described(started)}, not an ISO 8601 date") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
