"""Price one message as a family of models reads it."""

import base64
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from cachetools import RRCache
from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.attachments import attachment_in, content_of
from langchain_context_budget.messages.blocks import (
    CALLS,
    DOCUMENTS,
    REASONING,
    REPLAYED,
    TEXTS,
    unwrapped,
)
from langchain_context_budget.messages.history import MAX_DEPTH
from langchain_context_budget.metering.counters import Counter
from langchain_context_budget.metering.families import Family
from langchain_context_budget.metering.kinds import NOTHING, Kinds
from langchain_context_budget.metering.media import media_cost
from langchain_context_budget.metering.schemas import compact, spaced

_PAYLOADS = ("encrypted_content", "signature", "thought_signature", "data")
_UNREAD = frozenset(
    ("type", "id", "index", "call_id", "tool_use_id", "status", "cache_control", "cachePoint")
) | {"citations", "annotations", "media_type", "mime_type", "signature", "is_error"}
_GEMINI_SIGNATURES = "__gemini_function_call_thought_signatures__"
_CHARACTERS_A_TOKEN = 4
_ENVELOPE_BYTES = 60
_REMEMBERED = 100_000


class Price(NamedTuple):
    """What one message adds to a request.

    Attributes:
        kinds: Its make-up.
        size: Approximate bytes on the wire.
        images: The number of images.
        pages: The number of pages in its PDFs.
        documents: The number of PDFs and other document files.
        recordings: The number of sounds and videos.
        thinks: Whether it replays reasoning that the provider reads.
        cites: Whether it asks for citations.
        restarts: Whether it holds a provider's compaction block, which replaces all before it.
        loads: The names of the deferred tools whose definitions it brings into the prompt.
    """

    kinds: Kinds
    size: int
    images: int = 0
    pages: int = 0
    documents: int = 0
    recordings: int = 0
    thinks: bool = False
    cites: bool = False
    restarts: bool = False
    loads: tuple[str, ...] = ()


@dataclass(slots=True)
class _Tally:
    texts: list[str] = field(default_factory=list)
    tool_names: list[str] = field(default_factory=list)
    framing: float = 0
    calls: int = 0
    media: int = 0
    reasoning: float = 0
    size: int = _ENVELOPE_BYTES
    images: list[int] = field(default_factory=list)
    pages: int = 0
    documents: int = 0
    recordings: int = 0
    thinks: bool = False
    cites: bool = False
    restarts: bool = False
    loads: tuple[str, ...] = ()


class MessagePrices:
    """Prices messages for one family of models, and remembers recent prices by content hash."""

    def __init__(self, family: Family, counter: Counter) -> None:
        self._family, self._counter = family, counter
        # Evicting at random, more conversations than it holds still find most of their prices.
        self._known: RRCache[Hashable, Price] = RRCache(_REMEMBERED)
        self._lock = threading.Lock()
        self._measure_name = lru_cache(256)(counter.measure)

    def price(self, message: BaseMessage, key: str, parallel: bool = False) -> Price:
        """The price of a message whose content hash is `key`.

        Args:
            message: The message.
            key: Its content hash.
            parallel: Whether it answers one of several calls that were made together.
        """
        if not message.additional_kwargs:
            price = self._remembered(message, key, parallel)
        elif (content := content_of(message)) is not message.content:
            image = message.model_copy(update={"content": content})
            price = self._remembered(image, f"{key} screenshot", parallel)
        else:  # The hash leaves these fields out, and some of them are sent.
            price = self._with_extras(self._remembered(message, key, parallel), message)
        # Reasoning that is replayed by its id alone has no size but the one that was reported.
        if price.thinks and (reported := _reported_reasoning(message)) > price.kinds.reasoning:
            return price._replace(kinds=price.kinds._replace(reasoning=reported))
        return price

    def _remembered(self, message: BaseMessage, key: str, parallel: bool) -> Price:
        name = (key, parallel) if parallel else key
        with self._lock:
            price = self._known.get(name)
        if price is None:
            price = self._count(message, parallel)
            with self._lock:
                self._known[name] = price
        return price

    def _count(self, message: BaseMessage, parallel: bool) -> Price:
        tally = self._tally(message, parallel)
        kinds = Kinds(
            framing=tally.framing,
            messages=1,
            calls=tally.calls,
            images=sum(tally.images),
            media=tally.media,
            reasoning=tally.reasoning,
        )
        for text in filter(None, tally.texts):
            kinds = kinds.plus(self._counter.measure(text))
        for name in tally.tool_names:
            kinds = kinds.plus(self._measure_name(name))
        # JSON escapes some symbols, and some clients escape all that is not ASCII.
        size = tally.size + kinds.characters + kinds.symbols / 4 + kinds.cjk + kinds.foreign
        files = len(tally.images), tally.pages, tally.documents, tally.recordings
        return Price(
            kinds, int(size), *files, tally.thinks, tally.cites, tally.restarts, tally.loads
        )

    def _tally(self, message: BaseMessage, parallel: bool) -> _Tally:
        """The texts that the model reads in a message, and all that is added to them."""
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
            if calls and any(tally.texts):
                tally.framing += family.preamble
            for call in calls:
                self._call(call.get("name"), call.get("args"), tally)
            if len(calls) > 1:
                tally.framing += family.parallel + family.parallel_call * len(calls)
        elif message.type == "system":
            tally.framing += family.system
        return tally

    def _call(self, name: object, arguments: object, tally: _Tally) -> None:
        family = self._family
        if isinstance(arguments, dict) and list(arguments) == ["__arg1"]:
            arguments = arguments["__arg1"]  # How LangChain holds the raw input of a custom tool.
        written = arguments if isinstance(arguments, str) else family.write_arguments(arguments)
        tally.tool_names += [str(name)] * family.call_names
        tally.texts.append(written)
        tally.framing += family.call
        if isinstance(arguments, dict):
            tally.framing += family.argument * len(arguments)
        tally.calls += 1
        tally.size += 2 * _ENVELOPE_BYTES

    def _block(self, block: Any, made: set[Any], tally: _Tally) -> None:
        if not isinstance(block, Mapping):
            return self._unknown(block, tally)
        kind = block.get("type")
        if kind in TEXTS and isinstance(block.get("text"), str):
            tally.texts.append(block["text"])
            self._encrypted(_payload_of(block), tally)
        elif kind in CALLS:
            id_ = block.get("call_id") or block.get("id")
            if not made or (isinstance(id_, str) and id_ not in made):
                arguments = block.get("input") or block.get("args") or block.get("arguments")
                self._call(block.get("name"), arguments or {}, tally)
        elif kind in REASONING:
            self._reasoning(block, tally)
        elif kind == "non_standard":
            self._block(block.get("value"), made, tally)
        elif kind == "compaction" and self._family.compacts:
            # Claude's holds a summary, or nothing if it failed. OpenAI's is encrypted.
            summary, payload = block.get("content"), block.get("encrypted_content") or ""
            tally.texts.append(str(summary or ""))
            tally.framing += 0 if summary else self._tokens_inside(payload)
            tally.size += len(payload)
            tally.restarts |= bool(summary) or "content" not in block
        else:
            if kind in DOCUMENTS:
                tally.framing += self._family.document
            tally.cites |= block.get("citations") == {"enabled": True}
            self._unknown(block, tally)
        return None

    def _unknown(self, value: Any, tally: _Tally, depth: int = MAX_DEPTH) -> None:
        """Count all the text in a block of any shape, and any media that it wraps."""
        if not depth:
            tally.texts.append(compact(value))
        elif attachment := attachment_in(value):
            tokens, text, pages = media_cost(attachment, self._family)
            tally.texts.append(text)
            tally.size += attachment.size
            if attachment.kind == "image":
                tally.images.append(tokens)
            else:
                tally.media += tokens
                tally.pages += pages
                tally.documents += attachment.kind in ("pdf", "text")
                tally.recordings += attachment.kind in ("audio", "video")
        elif isinstance(value, Mapping):
            if value.get("type") == "tool_reference":
                tally.loads += (str(value.get("tool_name") or value.get("name")),)
            for name, item in value.items():
                if name == "encrypted_content":
                    tally.framing += len(str(item)) * self._family.encrypted
                elif name in ("json", "input", "args"):
                    tally.texts.append(spaced(item))
                elif name not in _UNREAD:
                    tally.framing += 1
                    self._unknown(item, tally, depth - 1)
        elif isinstance(value, list):
            for item in value:
                self._unknown(item, tally, depth - 1)
        elif value is not None:
            tally.texts.append(str(value))

    def _reasoning(self, block: Mapping[str, Any], tally: _Tally) -> None:
        if isinstance(inner := block.get("reasoning_content"), Mapping):  # Bedrock Converse
            block = inner
        shown = next(
            (block[key] for key in ("thinking", "reasoning", "text", "content") if block.get(key)),
            "",
        )
        payload = _payload_of(block)
        if self._family.reasoning == "never":
            return
        text = shown if isinstance(shown, str) else compact(shown)
        if self._family.keeps_thoughts:
            tally.texts.append(text)
        else:
            # What is shown may be only a summary; the encrypted payload then holds the whole.
            tokens = self._counter.measure(text).dot(self._family.weights)
            tally.reasoning += max(tokens - self._tokens_inside(payload), 0)
            tally.size += len(text)
            tally.thinks = True
        self._encrypted(payload, tally)

    def _encrypted(self, payload: str, tally: _Tally) -> None:
        tokens = self._tokens_inside(payload)
        tally.reasoning += tokens
        tally.thinks |= tokens > 0
        tally.size += len(payload)

    def _tokens_inside(self, payload: str) -> float:
        """The tokens of reasoning inside an encrypted payload."""
        family = self._family
        if family.reasoning == "never" or payload.startswith(family.free_payloads):
            return 0
        return max(len(payload) - family.empty_payload, 0) * family.encrypted

    def _with_extras(self, price: Price, message: BaseMessage) -> Price:
        extras, tally = message.additional_kwargs, _Tally(size=price.size)
        if isinstance(signatures := extras.get(_GEMINI_SIGNATURES), Mapping):
            for signature in signatures.values():
                self._encrypted(_as_base64(signature), tally)
        if isinstance(item := extras.get("reasoning"), Mapping):
            self._reasoning(item, tally)
        for name in REPLAYED:
            for block in extras[name] if isinstance(extras.get(name), list) else ():
                self._reasoning(unwrapped(block), tally)
        thought = extras.get("reasoning_content")  # A gateway's copy of the same, in plain text.
        if isinstance(thought, str) and self._family.reasoning != "never":
            tally.reasoning = max(tally.reasoning, len(thought) / _CHARACTERS_A_TOKEN)
        legacy = extras.get("tool_calls") or extras.get("function_call")
        kinds = (
            self._counter.measure(compact(legacy)) if legacy and not price.kinds.calls else NOTHING
        )
        kinds = kinds._replace(reasoning=tally.reasoning)
        thinks = price.thinks or tally.thinks
        return price._replace(kinds=price.kinds.plus(kinds), size=tally.size, thinks=thinks)


def _reported_reasoning(message: BaseMessage) -> int:
    """The tokens of reasoning that a reply's usage says it took."""
    usage = vars(message).get("usage_metadata") or {}
    return (usage.get("output_token_details") or {}).get("reasoning") or 0


def _payload_of(block: Mapping[str, Any]) -> str:
    """The encrypted reasoning that a block carries."""
    extras = block.get("extras")
    fields = {**block, **extras} if isinstance(extras, Mapping) else block
    return next((_as_base64(fields[key]) for key in _PAYLOADS if fields.get(key)), "")


def _as_base64(payload: object) -> str:
    return base64.b64encode(payload).decode() if isinstance(payload, bytes) else str(payload)
