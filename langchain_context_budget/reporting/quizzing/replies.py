"""Keep a model's replies in a file, so that a run that was stopped pays for nothing twice."""

import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from hashlib import sha256
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, message_to_dict, messages_from_dict
from langchain_core.outputs import ChatGeneration, Generation

from langchain_context_budget.metering.limits import model_name

_START = b'{"request": "'
_private = partial(os.open, mode=0o600)


class SavedReplies(BaseCache):
    """A LangChain cache, in a JSON Lines file if one is named. Of a request it keeps only a hash.

    Raises:
        ValueError: If the file holds something else.
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.model = ""
        self._path = path
        self._lock = threading.Lock()
        self._replies: dict[str, Any] = {}
        if path is None:
            return
        with open(path, "a+b", opener=_private) as file:
            file.seek(0)
            lines = file.read().splitlines()
        if not all(_START.startswith(line[: len(_START)]) for line in lines):
            raise ValueError(f"{path} holds something other than saved replies. Name a new file.")
        for line in lines:
            with suppress(ValueError):  # A run that is killed may leave half a line.
                saved = json.loads(line)
                self._replies[saved["request"]] = saved["replies"]

    def keeping(self, llm: BaseChatModel) -> BaseChatModel:
        """A copy of a model that uses this file. Some clients leave their name out of the key."""
        own = copy(self)
        own.model = model_name(llm)
        return llm.model_copy(update={"cache": own})

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        """The saved reply to this request of this model, if there is one."""
        replies = messages_from_dict(self._replies.get(_key(prompt, self.model + llm_string), ()))
        for reply in replies:
            # LangChain turns a cached reply's missing usage into one without its required keys.
            if isinstance(reply, AIMessage) and not reply.usage_metadata:
                reply.usage_metadata = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
        return [ChatGeneration(message=reply) for reply in replies] or None

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        """Save a reply."""
        replies = [message_to_dict(g.message) for g in return_val if isinstance(g, ChatGeneration)]
        key = _key(prompt, self.model + llm_string)
        line = json.dumps({"request": key, "replies": replies}, default=str)
        self._replies[key] = replies
        self._write("a", f"\n{line}")

    def clear(self, **kwargs: Any) -> None:
        """Delete every reply."""
        self._replies.clear()
        self._write("w", "")

    def _write(self, mode: str, text: str) -> None:
        if self._path is not None:
            with self._lock, open(self._path, mode, encoding="ascii", opener=_private) as file:
                file.write(text)


def _key(prompt: str, llm_string: str) -> str:
    return sha256(json.dumps([llm_string, prompt]).encode()).hexdigest()
