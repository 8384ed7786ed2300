"""A conversation in no provider's dialect: what it costs, and the shape that all of them accept."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

import tiktoken


class Rejected(Exception):
    """The request breaks one of the provider's rules."""


@dataclass
class Message:
    """One message; a tool result is a message of its own."""

    role: str  # "system", "user", "assistant" or "tool"
    text: str = ""
    calls: list = field(default_factory=list)  # (id, name, arguments as JSON)
    answers: str | None = None  # The id of the call that a tool result answers.
    images: int = 0


def require(condition, complaint):
    if not condition:
        raise Rejected(complaint)


@lru_cache(maxsize=4096)
def tokens_in(text):
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


def tokens_of_message(message):
    calls = sum(tokens_in(name) + tokens_in(arguments) + 4 for _, name, arguments in message.calls)
    return 4 + tokens_in(message.text) + calls


def tokens_of_schema(schema):
    """Count a schema's words and not its punctuation, as providers rewrite it more briefly."""
    if isinstance(schema, dict):
        names = schema.get("properties") or ()
        return sum(map(tokens_in, names)) + sum(map(tokens_of_schema, schema.values()))
    if isinstance(schema, list):
        return sum(map(tokens_of_schema, schema))
    return tokens_in(schema) + 1 if isinstance(schema, str) else 0


def check_calls_are_answered(messages):
    waiting = []
    for message in messages:
        if message.role == "tool":
            require(message.answers in waiting, f"Result {message.answers} follows no such call.")
            waiting.remove(message.answers)
        else:
            require(not waiting, f"Calls {waiting} have no result.")
            waiting = [call_id for call_id, _, _ in message.calls]
    require(not waiting, f"Calls {waiting} have no result.")


def check_shape(messages):
    """Apply the rules of the strictest chat templates."""
    if messages and messages[0].role == "system":
        messages = messages[1:]
    roles = [message.role for message in messages]
    require("system" not in roles, "A system message may only come first.")
    require(roles[:1] == ["user"], "The conversation must open with a user message.")
    require(roles[-1] != "assistant", "The conversation must not end on an assistant message.")
    for pair in pairwise(roles):
        clash = pair in {("user", "user"), ("assistant", "assistant"), ("tool", "user")}
        require(not clash, "Roles must alternate, but {} is followed by {}.".format(*pair))
    for message in messages:
        has_content = message.text.strip() or message.calls or message.images
        require(has_content or message.role == "tool", f"An empty {message.role} message.")
