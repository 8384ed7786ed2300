"""Keep something for each conversation, and find it again from the conversation's messages.

Callers need not name their threads, and two users may open with the same words. So a conversation
is known by the newest of these that it holds: a reply that was seen to arrive, or a whole request
that was seen to leave. Failing both, it is known by its thread's name.
"""

import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from cachetools import LRUCache
from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.history import MARKS, History

_REMEMBERED = 20_000
_LOOK_BACK = 500
_ANYONES_WORDS = 200
"""A request of fewer tokens, system messages aside, may well be another user's too."""


class Place(NamedTuple):
    """Where a conversation stands as a request leaves. It holds no text.

    Attributes:
        thread: The thread's name, or nothing.
        chains: The hashes of its messages, as the caller gave them and as they are sent.
        tokens: The size of those messages.
    """

    thread: str
    chains: set[str]
    tokens: float


class Conversations[T]:
    """A value for each of the most recent conversations. Safe to share between threads."""

    def __init__(self) -> None:
        self._values: LRUCache[Hashable, T] = LRUCache(_REMEMBERED)
        self._lock = threading.Lock()

    def get(self, history: History, thread: str) -> T | None:
        """The value that was put last for the conversation that these messages belong to."""
        with self._lock:
            for key in _keys_of(history, thread) if self._values else ():
                if key in self._values:
                    return self._values[key]
            return self._values.get(thread)

    def put(self, place: Place, reply: BaseMessage | None, value: T) -> None:
        """Keep a value for the conversation that sent a request, and got this reply."""
        thread = place.thread
        short = ("short",) if place.tokens < _ANYONES_WORDS else ()
        keys: list[Hashable] = [thread, *[(thread, chain, *short) for chain in place.chains]]
        if reply and reply.id:
            keys.append(_key_of(reply, thread))
        with self._lock:
            for key in filter(None, keys):
                self._values[key] = value


def _keys_of(history: History, thread: str) -> Iterator[Hashable]:
    """All that a conversation may be known by, newest first."""
    rebuilt = False
    for at in range(len(history))[: -_LOOK_BACK - 1 : -1]:
        message, chain = history.messages[at], history.chains[at]
        yield _key_of(message, thread)
        yield thread, chain
        if rebuilt:  # The caller kept only the reply's text, so the request is all that we have.
            yield thread, chain, "short"
        usage = vars(message).get("usage_metadata")
        rebuilt = message.type == "ai" and not usage and MARKS not in message.response_metadata


def _key_of(message: BaseMessage, thread: str) -> Hashable:
    """What a reply is known by. Some servers' ids repeat, so its usage is part of that."""
    usage = vars(message).get("usage_metadata") or {}
    return thread, message.id, usage.get("total_tokens")
