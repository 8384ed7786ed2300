"""The settings."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

type Tokenizer = Callable[[str], int | Sequence[int]] | Any
"""A function from text to its token count or ids, or a Hugging Face or tiktoken tokenizer."""

StepName = Literal["media", "tool_results", "turns", "documents", "clip"]
STEPS: tuple[StepName, ...] = get_args(StepName)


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
        digest_words: The length of the digest's summary. By default it follows the window.
        refetchable: Names of tools that are safe to call again, so that their results can go first.
        steps: The shedding order. Empty means refuse, and never shed.
        tokenizer: The model's tokenizer: a function from text to a count or to token ids, or an
            object with `encode`.
        background: Prepare summaries while the conversation goes on, and wait for one only when
            the request would not fit.
    """

    window: int | None = None
    max_prompt: int | None = None
    reserve: int | None = None
    trigger: float = 0.8
    keep_turns: int = 6
    digest_words: int | None = None
    refetchable: Collection[str] = ()
    steps: Sequence[StepName] = STEPS
    tokenizer: Tokenizer | None = None
    background: bool = False

    def __post_init__(self) -> None:
        for name in ("window", "max_prompt", "digest_words", "reserve", "keep_turns"):
            value, least = getattr(self, name), 0 if name in ("reserve", "keep_turns") else 1
            if value is not None or name == "keep_turns":
                whole = isinstance(value, int) and not isinstance(value, bool)
                self._require(name, whole and value >= least, f"a whole number, {least} or more")
        share = isinstance(self.trigger, int | float) and 0 < self.trigger <= 1
        self._require("trigger", share, "a share of the room, above 0 and at most 1")
        self._require("reserve", (self.reserve or 0) < (self.window or 2**63), "under the window")
        for name in ("refetchable", "steps"):
            value = getattr(self, name)
            listed = isinstance(value, Collection) and not isinstance(value, str)
            self._require(
                name, listed and all(isinstance(n, str) for n in value), "a list of names"
            )
            object.__setattr__(self, name, tuple(value))
        self._require("steps", set(self.steps) <= set(STEPS), f"chosen from {STEPS}")
        tokenizer = self.tokenizer
        # Version 1 of Hugging Face's `tokenizers` encodes with what `compile` returns.
        methods = ("__call__", "encode", "compile")
        counts = tokenizer is None or any(hasattr(tokenizer, name) for name in methods)
        counts &= not isinstance(tokenizer, str)
        self._require("tokenizer", counts, "a function, or an object with `encode`")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"Budget({name}={getattr(self, name)!r}): {name} must be {wanted}.")
