"""Price one message as a family of models reads it."""

import base64
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.attachments import attachment_in
from langchain_context_budget.messages.blocks import CALLS, DOCUMENTS, REASONING, TEXTS
from langchain_context_budget.metering.counters import Counter
from langchain_context_budget.metering.families import Family
from langchain_context_budget.metering.kinds import NOTHING, Kinds
from langchain_context_budget.metering.media import media_cost
from langchain_context_budget.metering.schemas import compact, spaced

_SEALS = ("encrypted_content", "signature", "thought_signature", "data")
_UNREAD = frozenset(
    ("type", "id", "index", "call_id", "tool_use_id", "status", "cache_control", "cachePoint")
) | {"citations", "annotations", "media_type", "mime_type", "signature", "is_error"}
_GEMINI_SIGNATURES = "__gemini_function_call_thought_signatures__"
_CHARACTERS_A_TOKEN = 4
_ENVELOPE_BYTES = 60
_REMEMBERED = 10_000


class Price(NamedTuple):
    """What one message adds to a request.

    Attributes:
        size: Approximate bytes on the wire.
        cites: Whether it asks for citations.
        restarts: Whether it holds a provider's compaction block, which replaces all before it.
    """

    kinds: Kinds
    size: int
    images: int = 0
    cites: bool = False
    restarts: bool = False


@dataclass(slots=True)
class _Tally:
    texts: list[str] = field(default_factory=list)
    framing: float = 0
    calls: int = 0
    media: int = 0
    reasoning: float = 0
    size: int = _ENVELOPE_BYTES
    images: list[int] = field(default_factory=list)
    cites: bool = False
    restarts: bool = False


class MessagePrices:
    """Prices messages for one family of models, and remembers recent prices by content hash."""

    def __init__(self, family: Family, counter: Counter) -> None:
        self._family, self._counter = family, counter
        # Two generations of plain dicts make a bounded cache that is quick and needs no lock.
        self._recent: dict[Hashable, Price] = {}
        self._older: dict[Hashable, Price] = {}

    def price(self, message: BaseMessage, key: str, parallel: bool = False) -> Price:
        """The price of a message whose content hash is `key`.

        Args:
            message: The message.
            key: Its content hash.
            parallel: Whether it answers one of several calls that were made together.
        """
        if message.additional_kwargs:  # The hash leaves these out, and some of them are sent.
            return self._with_extras(self._remembered(message, key, parallel), message)
        return self._remembered(message, key, parallel)

    def _remembered(self, message: BaseMessage, key: str, parallel: bool) -> Price:
        name = key, parallel
        price = self._recent.get(name) or self._older.get(name) or self._count(message, parallel)
        if len(self._recent) >= _REMEMBERED:
            self._recent, self._older = {}, self._recent
        self._recent[name] = price
        return price

    def _count(self, message: BaseMessage, parallel: bool) -> Price:
        family, fields = self._family, vars(message)
        tally = _Tally(framing=family.message)
        calls = [*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())]
        if isinstance(message.content, str):
            tally.texts.append(message.content)
        else:
            made = {call.get("id") for call in calls}
            for block in message.content:
                self._block(block, made, tally)
        if "tool_call_id" in fields:
            tally.restarts = False  # Only the provider writes compaction blocks, never a tool.
            tally.calls += 1
            tally.framing += family.result
            if parallel and family.escapes_parallel_results:
                tally.texts = [compact(text)[1:-1] for text in tally.texts]
        elif message.name and family.name:
            tally.texts.append(message.name)
            tally.framing += family.name
        if "tool_calls" in fields:
            tally.framing += family.assistant
            tally.framing += family.preamble * bool(calls and any(tally.texts))
            for call in calls:
                self._call(call.get("name"), call.get("args"), tally)
            if len(calls) > 1:
                tally.framing += family.parallel + family.parallel_call * len(calls)
        elif message.type == "system":
            tally.framing += family.system
        kinds = Kinds(
            framing=tally.framing,
            messages=1,
            calls=tally.calls,
            images=sum(tally.images),
            media=tally.media,
            reasoning=tally.reasoning,
        )
        for text in tally.texts:
            kinds = kinds.plus(self._counter.measure(text))
        # JSON escapes some symbols, and some clients escape all that is not ASCII.
        size = tally.size + kinds.characters + kinds.symbols / 4 + kinds.cjk + kinds.foreign
        return Price(kinds, int(size), len(tally.images), tally.cites, tally.restarts)

    def _call(self, name: object, arguments: object, tally: _Tally) -> None:
        family = self._family
        written = arguments if isinstance(arguments, str) else family.write_arguments(arguments)
        tally.texts += [*[str(name)] * family.call_names, written]
        tally.framing += family.call
        if isinstance(arguments, Mapping):
            tally.framing += family.argument * len(arguments)
        tally.calls += 1
        tally.size += 2 * _ENVELOPE_BYTES

    def _block(self, block: Any, made: set[Any], tally: _Tally) -> None:
        if not isinstance(block, Mapping):
            return self._unknown(block, tally)
        kind = block.get("type")
        if kind in TEXTS and isinstance(block.get("text"), str):
            tally.texts.append(block["text"])
            self._sealed(_seal_of(block), tally)
        elif kind in CALLS:
            id_ = block.get("call_id") or block.get("id")
            if not made or (isinstance(id_, str) and id_ not in made):
                arguments = block.get("input") or block.get("args") or block.get("arguments")
                self._call(block.get("name"), arguments or {}, tally)
        elif kind in REASONING:
            self._reasoning(block, tally)
        elif kind == "non_standard":
            self._block(block.get("value"), made, tally)
        elif kind == "compaction" and block.get("content") and self._family.compacts:
            tally.texts.append(str(block["content"]))
            tally.restarts = True
        else:
            tally.framing += self._family.document * (kind in DOCUMENTS)
            tally.cites |= block.get("citations") == {"enabled": True}
            self._unknown(block, tally)
        return None

    def _unknown(self, value: Any, tally: _Tally) -> None:
        """Count all the text in a block of any shape, and any media that it wraps."""
        if attachment := attachment_in(value):
            tokens, text = media_cost(attachment, self._family)
            tally.texts.append(text)
            tally.size += attachment.size
            if attachment.kind == "image":
                tally.images.append(tokens)
            else:
                tally.media += tokens
        elif isinstance(value, Mapping):
            for name, item in value.items():
                if name == "encrypted_content":
                    tally.framing += len(str(item)) * self._family.sealed
                elif name in ("json", "input", "args"):
                    tally.texts.append(spaced(item))
                elif name not in _UNREAD:
                    tally.framing += 1
                    self._unknown(item, tally)
        elif isinstance(value, list):
            for item in value:
                self._unknown(item, tally)
        elif value is not None:
            tally.texts.append(str(value))

    def _reasoning(self, block: Mapping[str, Any], tally: _Tally) -> None:
        if isinstance(inner := block.get("reasoning_content"), Mapping):  # Bedrock Converse
            block = inner
        shown = next(
            (block[key] for key in ("thinking", "reasoning", "text", "content") if block.get(key)),
            "",
        )
        seal = _seal_of(block)
        if self._family.reasoning == "never":
            return
        text = shown if isinstance(shown, str) else compact(shown)
        if self._family.keeps_thoughts:
            tally.texts.append(text)
        else:
            # What is shown may be only a summary; the seal then holds the whole.
            tokens = self._counter.measure(text).dot(self._family.weights)
            tally.reasoning += max(tokens - self._unsealed(seal), 0)
            tally.size += len(text)
        self._sealed(seal, tally)

    def _sealed(self, seal: str, tally: _Tally) -> None:
        tally.reasoning += self._unsealed(seal)
        tally.size += len(seal)

    def _unsealed(self, seal: str) -> float:
        """The tokens of reasoning inside an encrypted payload."""
        family = self._family
        if family.reasoning == "never" or seal.startswith(family.free_seals):
            return 0
        return max(len(seal) - family.empty_seal, 0) * family.sealed

    def _with_extras(self, price: Price, message: BaseMessage) -> Price:
        extras, tally = message.additional_kwargs, _Tally(size=price.size)
        if isinstance(signatures := extras.get(_GEMINI_SIGNATURES), Mapping):
            for signature in signatures.values():
                self._sealed(_as_base64(signature), tally)
        if isinstance(item := extras.get("reasoning"), Mapping):
            self._sealed(_seal_of(item), tally)
        if (
            isinstance(thought := extras.get("reasoning_content"), str)
            and self._family.reasoning != "never"
        ):
            tally.reasoning += len(thought) / _CHARACTERS_A_TOKEN
        legacy = extras.get("tool_calls") or extras.get("function_call")
        kinds = (
            self._counter.measure(compact(legacy)) if legacy and not price.kinds.calls else NOTHING
        )
        kinds = kinds._replace(reasoning=tally.reasoning)
        return price._replace(kinds=price.kinds.plus(kinds), size=tally.size)


def _seal_of(block: Mapping[str, Any]) -> str:
    """The encrypted reasoning that a block carries."""
    extras = block.get("extras")
    fields = {**block, **extras} if isinstance(extras, Mapping) else block
    return next((_as_base64(fields[key]) for key in _SEALS if fields.get(key)), "")


def _as_base64(seal: object) -> str:
    return base64.b64encode(seal).decode() if isinstance(seal, bytes) else str(seal)
