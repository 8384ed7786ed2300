"""How each family of models counts, as a table: a new model is a new row.

Providers publish few of these rules. Most were inferred from recorded calls: see docs/counting.md.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

from langchain_context_budget.metering import images, schemas
from langchain_context_budget.metering.kinds import FACE_VALUE, Kinds

Api = Literal["responses", "vertex"] | None
"""A way to reach a model that counts otherwise than its usual one."""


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
            a call is required, and `named` as well if the tool is named.
        response_format: Added with a response schema; `write_format` is `None` if that is free.
        shared_system: Added when schemas go into a system message that is there anyway.
        thinking: Added when extended thinking is on.
        document: Added to each document block, and `citations` once if any asks for them.
        keeps_thoughts: Whether reasoning in plain text counts as any other text does.
        compacts: Whether a compaction block replaces all that precedes it.
        keeps_reasoning: Whether, on the Responses API, it reads the reasoning of earlier turns.
        write_arguments: Gives a call's arguments as the model reads them; `write_tool`, a tool.
        image: Gives the tokens of an image from its width, height and detail.
        reasoning: How long replayed reasoning counts; a "turn" ends at the next user message.
        encrypted: Tokens for each character of encrypted reasoning, past the first `empty_payload`.
        free_payloads: How the encrypted payloads begin that are not charged for.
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
    named: int = 0
    response_format: int = 0
    shared_system: int = 0
    thinking: int = 0
    document: int = 4
    citations: int = 0
    keeps_thoughts: bool = False
    compacts: bool = False
    keeps_reasoning: bool = False
    write_arguments: Callable[[Any], str] = schemas.compact
    write_tool: Callable[[Any], str] = schemas.compact_tool
    write_format: Callable[[Any], str] | None = schemas.compact
    reasoning: Literal["never", "turn", "always"] = "turn"
    encrypted: float = 0.2
    empty_payload: int = 0
    free_payloads: tuple[str, ...] = ()
    image: Callable[[int, int, str], int] = images.open_model
    page: int = 1_600
    reads_pdf_text: bool = True
    audio_second: float = 32


def _text(tokens: float, **extra: float) -> Kinds:
    return FACE_VALUE._replace(tokens=tokens, **extra)


def _as_on_responses(family: Family, context: str) -> Family:
    always = context == "all_turns" or (family.keeps_reasoning and context != "current_turn")
    reasons = family.assistant > 0
    return replace(
        family,
        tools=16 if reasons else 10,
        forced=0 if reasons else 8,
        named=0,
        response_format=5 if reasons else 6,
        shared_system=0,
        call=family.call + (not reasons),
        parallel=0,
        parallel_call=-1,
        escapes_parallel_results=False,
        reasoning="always" if always else "turn",
        compacts=True,
        page=25,
    )


def _as_on_vertex(family: Family) -> Family:
    return replace(
        family,
        weights=family.weights._replace(schema=0),
        message=0,
        call=0,
        argument=0,
        tools=0,
        tool=0,
        write_tool=schemas.vertex_tool,
        keeps_thoughts=False,
    )


PLAIN = Family()
"""The least that a chat template adds, for a model of which we know only the tokenizer."""

UNKNOWN = Family(
    weights=_text(1, rare=0.15, digits=0.25, cjk=0.05, foreign=0.05),
    message=5,
    call=10,
    result=4,
    tools=80,
    write_arguments=schemas.spaced,
    write_tool=schemas.templated_tool,
)

_GPT4 = Family(
    tokenizer="own",
    call=3,
    result=2,
    call_names=2,
    parallel=3,
    parallel_call=8,
    escapes_parallel_results=True,
    tools=16,
    tool=-1,
    named=7,
    response_format=12,
    shared_system=-4,
    write_tool=schemas.typescript_tool,
    write_format=schemas.openai_format,
    reasoning="never",
    encrypted=0.16,
    empty_payload=900,
    image=partial(images.tiles, 85, 170),
    page=225,
    audio_second=10,
)
_O_SERIES = replace(
    _GPT4,
    request=2,
    assistant=2,
    call=7,
    named=0,
    shared_system=0,
    image=partial(images.tiles, 75, 150),
)
_GPT5 = replace(_O_SERIES, tools=97, image=partial(images.tiles, 70, 140))

_CLAUDE = Family(
    tokenizer="measured",
    weights=_text(1.03, schema=-0.03, rare=0.25, digits=0.12, symbols=0.14, cjk=0.08, foreign=0.06),
    request=4,
    message=3,
    system=-3,
    name=0,
    call=26,
    result=20,
    argument=10,
    tools=496,
    forced=92,
    parallel=20,
    response_format=125,
    thinking=29,
    document=36,
    citations=550,
    compacts=True,
    write_arguments=schemas.bare_strings,
    write_tool=schemas.claude_tool,
    write_format=schemas.spaced,
    encrypted=0.18,
    empty_payload=280,
    image=partial(images.patches, 28, 1_568, 1),
    page=1_570,
)
_CLAUDE_4_7 = replace(
    _CLAUDE,
    weights=_text(1.3, rare=0.3, digits=0.12, symbols=0.16, cjk=0.05, foreign=0.05),
    message=5,
    system=-5,
    tools=675,
    forced=130,
    response_format=170,
    reasoning="always",
    image=partial(images.patches, 28, 4_784, 1),
)

# A signature that was not streamed is one long protobuf field, and is not always charged for.
_UNSTREAMED = tuple(f"C{letter}" for letter in "opqrstuv")
_GEMINI_2 = Family(
    tokenizer="measured",
    weights=_text(0.98, digits=0.55, symbols=0.2, schema=-0.32),
    request=0,
    message=1,
    name=0,
    call=10,
    argument=1,
    call_names=2,
    tool=1,
    keeps_thoughts=True,
    write_arguments=schemas.bare_strings,
    write_tool=schemas.compact,
    write_format=None,
    encrypted=0.16,
    empty_payload=100,
    free_payloads=_UNSTREAMED,
    image=partial(images.flat, 258),
    page=258,
    reads_pdf_text=False,
)
_GEMINI_3 = replace(
    _GEMINI_2,
    weights=_GEMINI_2.weights._replace(schema=0),
    call=17,
    argument=2,
    tools=-4,
    tool=-6,
    encrypted=0.21,
    empty_payload=150,
    image=partial(images.flat, 1_090),
    page=560,
    reads_pdf_text=True,
)
_GEMINI_3_5 = replace(_GEMINI_3, reasoning="always", free_payloads=())
_ON_VERTEX = {
    _GEMINI_2: replace(_as_on_vertex(_GEMINI_2), call=12, free_payloads=()),
} | {
    family: replace(_as_on_vertex(family), write_format=schemas.spaced, response_format=13)
    for family in (_GEMINI_3, _GEMINI_3_5)
}

# The first pattern found in the model's name wins, so a family's newest rules come last.
_TABLE: tuple[tuple[str, Family], ...] = (
    (r"gpt-3\.?5|gpt-4(?![o.\d])", replace(_GPT4, vocabulary="cl100k_base")),
    (r"gpt-4o-mini", replace(_GPT4, image=partial(images.tiles, 2_833, 5_667))),
    (r"gpt-4\.1-mini", replace(_GPT4, image=partial(images.patches, 32, 1_536, 1.62))),
    (r"gpt-4\.1-nano", replace(_GPT4, image=partial(images.patches, 32, 1_536, 2.46))),
    (r"gpt-4|gpt-audio|gpt-5-chat", _GPT4),
    (r"o4-mini", replace(_O_SERIES, image=partial(images.patches, 32, 1_536, 1.72))),
    (r"(?:^|[/:])o[13](?:$|[-:])", _O_SERIES),
    (r"gpt-5-(?:mini|nano)", replace(_GPT5, image=partial(images.patches, 32, 1_536, 1.2))),
    (r"gpt-5(?!\.[2-9])", _GPT5),
    (r"gpt-5\.[2-5]", replace(_GPT5, image=partial(images.patches, 32, 2_500, 1.2))),
    (
        r"gpt-(?:[5-9]|daybreak)",
        replace(_GPT5, keeps_reasoning=True, image=partial(images.patches, 32, 1_000_000, 1.2)),
    ),
    (
        r"claude-3[-.](?:7|5-sonnet)|claude-[a-z]+-4(?![-.][5-9](?!\d))",
        replace(_CLAUDE, tools=313, forced=2),
    ),
    (r"claude-3-opus", replace(_CLAUDE, tools=530, forced=-249)),
    (r"claude-(?:3|v?2|instant)", replace(_CLAUDE, tools=264, forced=76)),
    (r"claude-(?:sonnet|haiku)-4[-.]5", _CLAUDE),
    (r"claude-[a-z]+-4[-.][56]", replace(_CLAUDE, reasoning="always")),
    (r"claude-[a-z]+-4[-.]7", _CLAUDE_4_7),
    (r"claude-[a-z]+-4[-.]8", replace(_CLAUDE_4_7, tools=290, forced=120)),
    (r"claude", replace(_CLAUDE_4_7, tools=354, forced=120)),
    (r"gemini-(?:1|2[.-]0)", replace(_as_on_vertex(_GEMINI_2), image=images.crops)),
    (r"gemini-2", _GEMINI_2),
    (r"gemini-3(?![.-][5-9](?!\d))", _GEMINI_3),
    (r"gemini", _GEMINI_3_5),
    (
        r"[mi]stral",
        replace(UNKNOWN, message=2, call=6, tools=4, image=partial(images.patches, 16, 4_096, 1)),
    ),
    (r"deepseek", replace(UNKNOWN, message=2, call=40, tools=210)),
    (r"grok", replace(UNKNOWN, request=185, message=3, call=25, tools=0)),
)


@lru_cache(64)
def compacting(family: Family) -> Family:
    """The same rules, behind an API whose compaction blocks replace all that precedes them."""
    return family if family.compacts else replace(family, compacts=True)


@lru_cache(256)
def family_of(name: str, api: Api = None, context: str = "") -> Family:
    """The rules for a model, by its name at its maker, a cloud or a gateway.

    `context` is OpenAI's `reasoning.context` setting.
    """
    family = next((row for pattern, row in _TABLE if re.search(pattern, name.lower())), UNKNOWN)
    if api == "responses" and family.tokenizer == "own":
        return _as_on_responses(family, context)
    return _ON_VERTEX.get(family, family) if api == "vertex" else family
