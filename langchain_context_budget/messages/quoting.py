"""Quote a conversation's words so that they stay quotations, whatever they imitate."""

import re

from langchain_context_budget.messages.text import quoter

_TAGS = (
    "digest",
    "notes",
    "excerpts",
    "user_said",
    "names",
    "now",
    "recalled",
    "summary",
    "rules",
    "lapsed",
    "task",
    "request",
    "earlier_notes",
    "turns",
    "user",
    "assistant",
    "tool",
    "system",
    "participant",
    "notice",
    "example",
)
_HEADING = re.compile(
    r"(?<=[\n\r\v\f\x1c-\x1e\x85\u2028\u2029])[^\[\w\\]{0,8}+(?=\[\s{0,8}"
    r"(?:turn|user|assistant|system|tool|participant|notice|example|summary"
    r"|notes?|more follows)\b)",
    re.IGNORECASE,
)


fenced = quoter(*_TAGS)
"""Escapes anything in a text that could pass for one of our tags."""


def quoted(text: str) -> str:
    """Escape our tags, and any line that could pass for a heading or a page marker."""
    return _HEADING.sub(r"\g<0>\\", fenced(text))
