"""Say how a tool call ended, without copying the data that it returned."""

import re
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.text import content_text

_ASKS_A_PERSON = re.compile(r"(?i)(?:^|_)(?:ask|human|confirm|approv|clarif)")
_VERDICT = re.compile(r"(?i)\b(?:\d+ (?:passed|failed|errors?)|exit code:? -?\d+)\b")


def is_persons_answer(call: Mapping[str, Any], result: BaseMessage) -> bool:
    """Whether a person wrote this result: in answer to a question, or to reject the call."""
    return bool(_ASKS_A_PERSON.search(str(call.get("name"))))


def outcome_of(call: Mapping[str, Any], result: BaseMessage) -> str:
    """One short line, or nothing if the result does not say. A person's answer is quoted."""
    text = content_text(result.content)
    if is_persons_answer(call, result):
        return f'answered "{" ".join(text.split())}"'
    failed = ["failed"] if vars(result).get("status") == "error" else []
    return ", ".join([*failed, *_VERDICT.findall(text[-300:])])
