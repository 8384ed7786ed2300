"""Read what a summarizer replied, and account for its calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from langchain_core.messages import BaseMessage

from langchain_context_budget.metering.spending import total

LATE = "it did not answer in time"
_CUT_OFF = frozenset({"length", "max_tokens", "incomplete", "model_context_window_exceeded"})
_WITHHELD = frozenset({"refusal", "content_filter", "safety"})
_STOP_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_THINKING_ALOUD = re.compile(
    r"\A\s*<think>.*?(?:</think>|\Z)|\A(?:(?!<notes>|<think>).)*?^</think>$",
    re.DOTALL | re.MULTILINE,
)
"""Local reasoning models think in tags ahead of the reply. Some templates open the tag for them."""


class SummarizerRun(TypedDict):
    """How a compaction's notes were written.

    Attributes:
        name: The summarizer's model or function, or `extractive`.
        calls: The requests that were made of it.
        input_tokens: What it reported, summed.
        output_tokens: What it reported, summed.
        cost: What the calls cost in US dollars, if every price is known. Format 1 lacks it.
        reused: Some or all of them were written, and paid for, before this compaction.
        trimmed: It wrote too much, and was cut to size.
        failure: Why excerpts stand in for notes, if they do.
        unread: The folded messages that it did not read whole.
    """

    name: str
    calls: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    reused: bool
    trimmed: bool
    failure: str | None
    unread: list[str]


@dataclass(frozen=True)
class Answer:
    """What came of a request: text, or else a failure, which names a cause and quotes nothing.

    Attributes:
        too_long: The provider found the request too large, so parts of it may do.
    """

    text: str = ""
    failure: str | None = None
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    too_long: bool = False
    cost: float | None = 0.0

    @property
    def is_down(self) -> bool:
        """Whether the summarizer raised or hung, whatever it was asked."""
        return not self.too_long and str(self.failure).startswith(("it raised", LATE))

    def after(self, earlier: Answer) -> Answer:
        """This answer, charged with the attempts that came before it."""
        return replace(
            self,
            calls=self.calls + earlier.calls,
            input_tokens=self.input_tokens + earlier.input_tokens,
            output_tokens=self.output_tokens + earlier.output_tokens,
            cost=total([self.cost, earlier.cost]),
        )


def run_of(
    name: str,
    answers: Sequence[Answer],
    *,
    reused: bool = False,
    trimmed: bool = False,
    unread: Sequence[str] = (),
) -> SummarizerRun:
    """The account of these answers, for a record."""
    return SummarizerRun(
        name=name,
        calls=sum(answer.calls for answer in answers),
        input_tokens=sum(answer.input_tokens for answer in answers),
        output_tokens=sum(answer.output_tokens for answer in answers),
        cost=total(answer.cost for answer in answers),
        reused=reused,
        trimmed=trimmed,
        failure=next((answer.failure for answer in answers if answer.failure), None),
        unread=[*unread],
    )


def answer_in(reply: Any) -> Answer:
    """The text of a reply, or why it cannot serve as notes."""
    failure = None
    if isinstance(reply, BaseMessage):
        stops = {str(reply.response_metadata.get(name)).lower() for name in _STOP_FIELDS}
        if stops & _CUT_OFF:
            failure = "its reply was cut off"
        elif stops & _WITHHELD or reply.additional_kwargs.get("refusal"):
            failure = "it declined"
        elif getattr(reply, "tool_calls", None):
            failure = "it called a tool"
        reply = reply.text
    if not isinstance(reply, str):
        failure = f"it returned {type(reply).__name__}, not text"
    elif not (reply := _THINKING_ALOUD.sub("", reply, count=1).strip()):
        failure = failure or "its reply was blank"
    return Answer("" if failure else reply, failure, calls=1)
