"""Who speaks in a message, and which of the words are the user's own."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Literal

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)

from langchain_context_budget.messages.blocks import blocks_of
from langchain_context_budget.messages.documents import (
    documents_in,
    words_around,
)
from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.text import content_text

Role = Literal["system", "user", "assistant", "tool"]

type Voice = Literal["user", "greeting", "example", "summary", "notice"]
"""What a message in the user's role is: their own words, or something that passes for them."""

BRIDGE = "[This line is not a reply.]"
"""What the assistant is made to say where a provider wants it to speak. It agrees to nothing."""

_FOREIGN_SUMMARY = re.compile(
    r"Here is a summary of the conversation to date:\s*"
    r"|You are in the middle of a conversation that has been summarized\.\s*"
    r"|This session is being continued from a previous conversation[^.]{0,60}\.\s*"
    r"|Summary of (?:the )?conversation (?:so far|earlier):\s*"
)
_NOTICE = re.compile(
    r"(?i)\s*(?:[<\[(](?:system|reminder|environment|task-notification)|(?:system )?reminder:)"
)
_GREETING = re.compile(
    r"""(?ix) (?: \W*+ (?:
          hi+ | he+y+ | hello+ | hiya | howdy | yo | greetings | there | again | all | everyone
        | (?:good\ )?(?:morning|afternoon|evening|day) | how\ are\ you(?:\ doing)?(?:\ today)?
        | what.?s\ up | are\ you | anyone | claude | chatgpt | assistant | bot | ping | start
        | hallo | moin | servus | guten\ (?:morgen|tag|abend) | bonjour | bonsoir | salut | ciao
        | hola | buen[oa]s(?:\ (?:d[ií]as|tardes|noches))? | buongiorno | ol[aá] | oi | hej | hoi
        | cze[sś][cć] | merhaba | привет | здравствуйте | добрый\ день | مرحبا | שלום | नमस्ते
        | [你您]好[吗呀啊]? | 嗨 | 在吗 | 早上好 | こんにちは | おはよう(?:ございます)?
        | 안녕(?:하세요)?
    ) )*+ \W*+"""
)
_LONGEST_GREETING = 60
_NUDGE = re.compile(
    r"""(?ix) (?: \W*+ (?:
        (?: continue | resume | proceed | (?:go|carry)\ on | keep\ (?:going|working|at\ it)
          | go(?:\ ahead|\ for\ it)? | do\ (?:it|that|so) | finish(?:\ it|\ up)? | next | more
          | try\ again | retry | don.?t\ stop | (?:from\ )?where\ you\ (?:left\ off|stopped)
          | with\ the\ (?:rest|task|work|next\ (?:one|step)) | (?:can|could)\ you
          | (?:sounds|looks)\ good | y(?:es|eah|ep)? | ok(?:ay)? | sure | good | great
          | please | pls | and | now | just | weiter(?:machen)? | mach | fahre?\ fort | bitte | ja
          | continu(?:ez|a|ar) | continúa | vas-y | allez-y | oui | s.il\ [tv]\w+\ pla[iî]t
          | sigue | adelante | s[iíì]m? | por\ favor | prossiga | vai\ avanti | ga\ door
          | devam(?:\ et)? | продолж(?:ай|и)(?:те)? | дальше | да | пожалуйста | تابع | استمر ) \b
        | 请?[继繼][续續]吧? | 好的? | 続けて(?:ください)? | 続きを?(?:お願いします)? | はい
        | 계속(?:\ ?해\ ?(?:줘|주세요)?|하세요)?
    ) )++ \W*+"""
)

_SPEAKERS: dict[str, Role] = {"ai": "assistant", "tool": "tool", "human": "user"}
_ROLES: dict[str | None, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "tool": "tool",
}


def role_of(message: BaseMessage) -> Role:
    """Who speaks. Anthropic's tool results, which come in a user message, count as a tool's."""
    if isinstance(message.content, str) and message.type in _SPEAKERS:
        return _SPEAKERS[message.type]
    if isinstance(message, AIMessage):
        return "assistant"
    if isinstance(message, ToolMessage | FunctionMessage):
        return "tool"
    if isinstance(message, SystemMessage):
        return "system"
    if any(block.get("type") == "tool_result" for block in blocks_of(message)):
        return "tool"
    return _ROLES.get(vars(message).get("role"), "user")


def user_words(message: BaseMessage) -> str:
    """What the user wrote in a message: nothing of a tool's, a document's or ours."""
    if marks_of(message).get("role"):
        return ""
    if role_of(message) == "user":
        return words_around(message)
    if message.type == "human":
        return content_text([b for b in blocks_of(message) if b.get("type") == "text"])
    return ""


def voice_of(message: BaseMessage) -> Voice | None:
    """What a message in the user's role is. `None` for other roles, ours or mere documents."""
    if message.type in ("ai", "tool") or marks_of(message).get("role"):
        return None
    words, extras = user_words(message), message.additional_kwargs
    if not words:
        return "user" if role_of(message) == "user" and not documents_in(message) else None
    if extras.get("lc_source") == "summarization" or _FOREIGN_SUMMARY.match(words):
        return "summary"
    if (
        extras.get("example")
        or vars(message).get("example")
        or (message.name or "").startswith("example")
    ):
        return "example"
    if extras.get("lc_source") or _is_notice(words):
        return "notice"
    short = len(words) <= _LONGEST_GREETING and isinstance(message.content, str)
    return "greeting" if short and _GREETING.fullmatch(words) else "user"


def is_nudge(message: BaseMessage) -> bool:
    """Whether the user only tells the assistant to go on, as "continue" or "yes, please" does."""
    words = user_words(message)
    is_all = len(words) <= _LONGEST_GREETING and words == content_text(message.content)
    return is_all and bool(_NUDGE.fullmatch(words))


def _is_notice(words: str) -> bool:
    """A harness may also put its reminder in front of the user's words, in the same message."""
    tagged = words.lstrip().startswith("<")
    return bool(_NOTICE.match(words)) and (not tagged or words.rstrip().endswith(">"))


def foreign_summary(message: BaseMessage) -> str:
    """The summary that LangChain's or deepagents' middleware left, without its preamble."""
    return _FOREIGN_SUMMARY.sub("", user_words(message), count=1)


def speaker_of(message: BaseMessage) -> str:
    """Who a message's words are credited to, in what we write about it.

    A named message in the user's role may be another agent's or one of several people's, so it
    goes by its name.
    """
    role, name = role_of(message), re.sub(r"[^\w .@-]", "", message.name or "")[:40]
    if role == "user" and (voice := voice_of(message)) in ("example", "summary", "notice"):
        return str(voice)
    if not name or role in ("tool", "system"):
        return role
    return f"{'participant' if role == 'user' else role} {name}"


def bridged_question(messages: Sequence[BaseMessage], question: str) -> list[BaseMessage]:
    """These messages and one more from the user, in a shape that every provider takes."""
    bridge = [] if role_of(messages[-1]) == "assistant" else [AIMessage(BRIDGE)]
    return [*messages, *bridge, HumanMessage(question)]


def as_messages(items: Sequence[Any]) -> list[BaseMessage]:
    """`convert_to_messages`, which costs more than all of metering, only where it is needed."""
    plain = all(issubclass(kind, BaseMessage) for kind in set(map(type, items)))
    return list(items) if plain else convert_to_messages(items)


def leading_system(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The system messages at the front. They may change on every call, so they are not history.

    One that a fold moved there from later in the conversation still is.
    """
    return [*takewhile(lambda m: role_of(m) == "system" and "moved" not in marks_of(m), messages)]


def split_system(messages: Sequence[BaseMessage]) -> tuple[list[BaseMessage], History]:
    """The leading system messages, and the history after them."""
    system = leading_system(messages)
    return system, History.of(messages[len(system) :])
