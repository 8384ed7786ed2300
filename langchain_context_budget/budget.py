"""The settings."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, Protocol, get_args, runtime_checkable

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage

type Tokenizer = Callable[[str], int | Sequence[int]] | Any
"""A function from text to its token count or ids, or a Hugging Face or tiktoken tokenizer."""

StepName = Literal["media", "tool_results", "turns", "documents", "clip"]
STEPS: tuple[StepName, ...] = get_args(StepName)


@runtime_checkable
class SheddingStep(Protocol):
    """A shedding step of your own, for `Budget(steps=...)`. A plain function will do."""

    def __call__(
        self, messages: list[BaseMessage], protected: frozenset[str], /
    ) -> Sequence[BaseMessage] | None:
        """Give the messages to send, or `None` to change nothing.

        Args:
            messages: Copies of the conversation's messages as they would now be sent, after the
                leading system messages. Change a message's `content`, or leave whole turns out.
            protected: The ids of those that must stay as they are.
        """


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How large a request may be, and what gives way when it is larger.

    Attributes:
        window: The model's context window, prompt and reply together. By default it is asked of
            a self-hosted server, or looked up.
        max_prompt: A limit on the prompt below what the window allows, to hold down cost.
        reserve: Tokens kept free for the reply. A larger `max_tokens` on the call or the model
            wins, because the provider counts it. With neither, an eighth of the window, up to
            4,096.
        trigger: The share of the room for the prompt at which shedding starts.
        keep_turns: How many recent turns stay verbatim when older ones fold into the digest.
        digest_words: The most words of notes in the digest. By default it follows the window.
        refetchable: Names of tools that are safe to call again, so that their results can go first.
        keep: Tool names, or functions of a call and its result. The latest result of each such
            call is never shed. A todo list and a loaded skill are kept in any case.
        task: The message that is protected for the whole conversation. By default the first in
            which the user asks for something; `None` for none; or a function that is given the
            messages and returns one of them.
        steps: The shedding order: names, and steps of your own. Empty means refuse.
        summary_prompt: Your own instructions for the summarizer, as plain text.
        auto_recall: Add shed passages to a user's turn when it needs them.
        oversized: What to do with a new user message that cannot fit: `"refuse"`, or send an
            `"excerpt"` of its start, its end and the passages that match the question.
        max_total_tokens: A cap on the tokens that a whole thread uses, summaries included.
        max_cost: The same, in US dollars.
        tokenizer: The model's tokenizer: a function from text to a count or to token ids, or an
            object with `encode`.
        background: Write notes while the conversation goes on, and wait for them only when the
            request would not fit.
    """

    window: int | None = None
    max_prompt: int | None = None
    reserve: int | None = None
    trigger: float = 0.8
    keep_turns: int = 6
    digest_words: int | None = None
    refetchable: Collection[str] = ()
    keep: Collection[str | Callable[[ToolCall, ToolMessage], bool]] = ()
    task: Literal["first"] | Callable[[list[BaseMessage]], BaseMessage | None] | None = "first"
    steps: Sequence[StepName | SheddingStep] = STEPS
    summary_prompt: str | None = None
    auto_recall: bool = True
    oversized: Literal["refuse", "excerpt"] = "refuse"
    max_total_tokens: int | None = None
    max_cost: float | None = None
    tokenizer: Tokenizer | None = None
    background: bool = False

    def __post_init__(self) -> None:
        for name in (
            "window",
            "max_prompt",
            "digest_words",
            "max_total_tokens",
            "reserve",
            "keep_turns",
        ):
            value, least = getattr(self, name), 0 if name in ("reserve", "keep_turns") else 1
            if value is not None or name == "keep_turns":
                self._require(
                    name, type(value) is int and value >= least, f"a whole number, {least} or more"
                )
        share = _is_number(self.trigger) and 0 < self.trigger <= 1
        self._require("trigger", share, "a share of the room, above 0 and at most 1")
        dollars = self.max_cost is None or (_is_number(self.max_cost) and 0 < self.max_cost < inf)
        self._require("max_cost", dollars, "a number of US dollars, above 0")
        self._require("reserve", (self.reserve or 0) < (self.window or inf), "under the window")
        self._require_list("refetchable", lambda item: isinstance(item, str), "a list of names")
        self._require_list(
            "keep",
            lambda item: isinstance(item, str) or _takes(item, 2),
            "a list of tool names, or of functions of a call and its result",
        )
        self._require_list(
            "steps",
            lambda item: item in STEPS or _takes(item, 2),
            f"a list of names chosen from {STEPS}, or of functions of (messages, protected)",
        )
        self._require(
            "task",
            self.task in ("first", None) or _takes(self.task, 1),
            "None, or a function of the messages",
        )
        self._require("summary_prompt", isinstance(self.summary_prompt, str | None), "plain text")
        self._require("oversized", self.oversized in ("refuse", "excerpt"), '"refuse" or "excerpt"')
        for name in ("auto_recall", "background"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        tokenizer = self.tokenizer
        # Version 1 of Hugging Face's `tokenizers` encodes with what `compile` returns.
        methods = ("__call__", "encode", "compile")
        counts = tokenizer is None or any(hasattr(tokenizer, name) for name in methods)
        counts &= not isinstance(tokenizer, str)
        self._require("tokenizer", counts, "a function, or an object with `encode`")

    def _require_list(self, name: str, suits: Callable[[Any], bool], wanted: str) -> None:
        value = getattr(self, name)
        listed = isinstance(value, Collection) and not isinstance(value, str)
        self._require(name, listed and all(map(suits, value)), wanted)
        object.__setattr__(self, name, tuple(value))

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"Budget({name}={getattr(self, name)!r}): {name} must be {wanted}.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _takes(function: Any, arguments: int) -> bool:
    """Whether this is a plain function that can be called with so many arguments."""
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind(*range(arguments))
    except TypeError, ValueError:
        return False
    return not inspect.iscoroutinefunction(function)
