"""Keep a model's replies in a file, so that a run that was stopped pays for nothing twice."""

import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.messages import AIMessage, message_to_dict, messages_from_dict
from langchain_core.outputs import ChatGeneration, Generation


class SavedReplies(BaseCache):
    """A LangChain cache in a JSON Lines file. Of each request it keeps only a hash."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._lock = threading.Lock()
        self._replies: dict[str, Any] = {}
        self._path.touch(0o600)
        for line in self._path.read_bytes().splitlines():
            with suppress(ValueError):  # A run that is killed may leave half a line.
                saved = json.loads(line)
                self._replies[saved["request"]] = saved["replies"]

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        """The saved reply to this request of this model, if there is one."""
        replies = messages_from_dict(self._replies.get(_key(prompt, llm_string), ()))
        for reply in replies:
            # LangChain turns a cached reply's missing usage into one without its required keys.
            if isinstance(reply, AIMessage) and not reply.usage_metadata:
                reply.usage_metadata = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
        return [ChatGeneration(message=reply) for reply in replies] or None

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        """Save a reply."""
        replies = [message_to_dict(g.message) for g in return_val if isinstance(g, ChatGeneration)]
        key = _key(prompt, llm_string)
        line = json.dumps({"request": key, "replies": replies}, default=str)
        with self._lock, self._path.open("a") as file:
            file.write(f"\n{line}")
            self._replies[key] = replies

    def clear(self, **kwargs: Any) -> None:
        """Delete every reply."""
        with self._lock:
            self._path.write_text("")
            self._replies.clear()


def _key(prompt: str, llm_string: str) -> str:
    return sha256(json.dumps([llm_string, prompt]).encode()).hexdigest()
