"""How each family of models counts, as a table: a new model is a new row.

No provider publishes these rules. They were inferred from recorded calls, as docs/counting.md says.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

from langchain_context_budget.metering import images, schemas
from langchain_context_budget.metering.kinds import FACE_VALUE, Kinds


@dataclass(frozen=True, eq=False)
class Family:
    """The counting rules of some models. Plain numbers are tokens.

    Attributes:
        vocabulary: The tiktoken vocabulary that text is counted with.
        tokenizer: Whether that is the model's own, or else whether `weights` were measured on it.
        weights: The model's tokens for one unit of each kind of content.
        request: Added once to a prompt.
        message: Added to each message. `system`, `assistant` and `result` add to that, by role.
        name: Added with a message's name; 0 if names are not sent.
        call: Added to each tool call, with `argument` for each of its arguments.
        call_names: How often a call and its result spell out the tool's name.
        preamble: Added when a message has both text and calls.
        parallel: Added when it has several calls, with `parallel_call` for each.
        tools: The hidden prompt that binding tools adds, with `tool` for each, and `forced` if
            a call is required.
        response_format: Added with a response schema; `write_format` is `None` if that is free.
        shared_system: Added when schemas go into a system message that is there anyway.
        thinking: Added when extended thinking is on.
        reasoning: How long replayed reasoning counts: never, until the next user message, or always.
        sealed: Tokens for each character of encrypted reasoning, past the first `empty_seal`.
        page: One page of a PDF, without its text, which is added if `reads_pdf_text`.
    """

    vocabulary: str = "o200k_base"
    tokenizer: Literal["own", "measured", "unknown"] = "unknown"
    weights: Kinds = FACE_VALUE
    request: int = 3
    message: int = 4
    system: int = 0
    assistant: int = 0
    result: int = 0
    name: int = 1
    call: int = 0
    argument: int = 0
    call_names: int = 1
    preamble: int = 0
    parallel: int = 0
    parallel_call: int = 0
    escapes_parallel_results: bool = False
    tools: int = 0
    tool: int = 0
    forced: int = 0
    response_format: int = 0
    shared_system: int = 0
    thinking: int = 0
    write_arguments: Callable[[Any], str] = schemas.spaced
    write_tool: Callable[[Any], str] = schemas.compact_tool
    write_format: Callable[[Any], str] | None = schemas.compact
    reasoning: Literal["never", "turn", "always"] = "turn"
    sealed: float = 0.2
    empty_seal: int = 0
    image: Callable[[int, int, str], int] = partial(images.patches, 28, 2_500, 1)
    page: int = 1_600
    reads_pdf_text: bool = True
    audio_second: float = 32


def _text(tokens: float, **extra: float) -> Kinds:
    return FACE_VALUE._replace(tokens=tokens, **extra)


PLAIN = Family()
"""The least that a chat template adds, for a model of which we know only the tokenizer."""

UNKNOWN = Family(weights=_text(1, rare=0.2, digits=0.25, cjk=0.05, foreign=0.05), message=5, call=10, result=4, tools=80)

_GPT4 = Family(
    tokenizer="own", call=3, result=2, call_names=2, tools=12, response_format=8, escapes_parallel_results=True,
    write_arguments=schemas.compact, write_tool=schemas.typescript_tool, write_format=schemas.openai_format,
    reasoning="never", empty_seal=1000, image=partial(images.tiles, 85, 170), page=255, audio_second=10,
)
_GPT5 = replace(_GPT4, request=2, assistant=2, tools=90, image=partial(images.tiles, 70, 140))
_CLAUDE = Family(
    tokenizer="measured", weights=_text(1.1), name=0, request=4, message=3, call=25, result=20, argument=10, tools=495, forced=95,
    response_format=130, thinking=29, write_tool=schemas.claude_tool, write_format=schemas.spaced, write_arguments=schemas.bare_strings,
    empty_seal=250, image=partial(images.patches, 28, 1_568, 1),
)
_GEMINI2 = Family(
    tokenizer="measured", weights=_text(1, digits=0.5), name=0, request=0, message=1, call_names=2, write_format=None,
    write_arguments=schemas.bare_strings, write_tool=schemas.bare_strings, image=partial(images.flat, 258), page=258, reads_pdf_text=False,
)
_GEMINI3 = replace(_GEMINI2, write_tool=schemas.gemini_tool, write_format=schemas.spaced, image=partial(images.flat, 1_100), page=560)

# The first pattern found in the model's name wins, so a family's newest rules come last.
_TABLE: tuple[tuple[str, Family], ...] = (
    (r"gpt-3\.?5|gpt-4(?![o.\d])", replace(_GPT4, vocabulary="cl100k_base")),
    (r"gpt-4o-mini", replace(_GPT4, image=partial(images.tiles, 2_833, 5_667))),
    (r"gpt-4\.1-mini", replace(_GPT4, image=partial(images.patches, 32, 1_536, 1.62))),
    (r"gpt-4\.1-nano", replace(_GPT4, image=partial(images.patches, 32, 1_536, 2.46))),
    (r"gpt-4|gpt-audio|gpt-5-chat", _GPT4),
    (r"(?:^|[/:])o[134](?:$|[-:])", replace(_GPT5, tools=10, image=partial(images.tiles, 75, 150))),
    (r"gpt-5-(?:mini|nano)", replace(_GPT5, image=partial(images.patches, 32, 1_536, 1.2))),
    (r"gpt-5(?!\.[2-9])", _GPT5),
    (r"gpt-5\.[2-5]", replace(_GPT5, image=partial(images.patches, 32, 2_500, 1.2))),
    (r"gpt-[5-9]", replace(_GPT5, image=partial(images.patches, 32, 1_000_000, 1.2))),
    (r"claude-3-7|claude-\w+-4(?![-.][5-9](?!\d))", replace(_CLAUDE, tools=320, forced=0)),
    (r"claude-(?:3|v?2|instant)", replace(_CLAUDE, tools=250)),
    (r"claude-(?:sonnet|haiku)-4[-.]5", _CLAUDE),
    (r"claude-\w+-4[-.][56]", replace(_CLAUDE, reasoning="always")),
    (r"claude-\w+-4[-.]7", replace(_CLAUDE, weights=_text(1.4), reasoning="always")),
    (r"claude", replace(_CLAUDE, weights=_text(1.4), reasoning="always")),
    (r"gemini-(?:1|2[.-]0)", replace(_GEMINI2, image=images.crops)),
    (r"gemini-2", _GEMINI2),
    (r"gemini", _GEMINI3),
)


@lru_cache(256)
def family_of(name: str, *, responses: bool = False) -> Family:
    """The rules for a model, by its name at its maker, a cloud or a gateway.

    Args:
        name: The model's name.
        responses: Whether the call goes through OpenAI's Responses API.
    """
    family = next((row for pattern, row in _TABLE if re.search(pattern, name.lower())), UNKNOWN)
    return _through_responses(family) if responses and family.tokenizer == "own" else family


@lru_cache(64)
def _through_responses(family: Family) -> Family:
    return replace(family, reasoning="turn", escapes_parallel_results=False, tools=10)
