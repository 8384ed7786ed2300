"""Price what a call's keywords add to the prompt: tools, a response schema, instructions."""

import marshal
import threading
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import filterfalse
from typing import Any

from cachetools import LRUCache
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import (
    convert_to_json_schema,
    convert_to_openai_tool,
)
from pydantic import BaseModel
from xxhash import xxh3_128_intdigest

from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.metering.counters import Counter
from langchain_context_budget.metering.families import Family
from langchain_context_budget.metering.kinds import NOTHING, Kinds
from langchain_context_budget.metering.schemas import check_references, check_size, compact

_FORMATS = (
    *("response_format", "text_format", "text", "output_config", "output_format", "format"),
    *("response_json_schema", "response_schema"),  # Gemini's
)
_PROMPTS = ("system", "instructions", "system_instruction", "documents")
_NESTS = ("toolConfig", "tool_config", "generation_config", "extra_body")
_SCHEMA_KEYS = ("properties", "items", "enum", "anyOf", "oneOf", "allOf", "$ref")
_WRAPPERS = ("format", "textFormat", "structure", "json_schema", "jsonSchema")

# A provider's own tools carry definitions that we never see. Anthropic publishes these sizes.
_BUILT_IN = {"bash": 245, "text_editor": 700, "computer": 1_230}
_OTHER_BUILT_IN = 1_000


@dataclass(frozen=True, slots=True, eq=False)
class Preamble:
    """Something that the model reads ahead of the messages.

    Attributes:
        key: A hash of what it reads.
        size: Approximate bytes on the wire.
        hosted: Whether the provider may run a tool itself, and bill several prompts as one.
    """

    key: str
    kinds: Kinds
    size: int
    hosted: bool = False


_FREE = Preamble("", NOTHING, 0)
# OpenAI's pro mode adds hidden work of its own, whose size is as unsure as reasoning's.
_PRO_MODE = Preamble("pro", Kinds(reasoning=1_600), 0, hosted=True)


class Keywords:
    """Prices the keywords of calls to one family of models, and remembers each schema's price."""

    def __init__(self, family: Family, counter: Counter) -> None:
        self._family, self._counter = family, counter
        self._parts: LRUCache[Hashable, Preamble] = LRUCache(2_048)
        self._lock = threading.Lock()

    def price(self, kwargs: Mapping[str, Any], defers: bool) -> Preamble:
        """Everything in `kwargs` that takes up room in the window.

        Args:
            kwargs: The call's keywords.
            defers: Whether the model's client sends `defer_loading` from a tool's `extras`.

        Raises:
            ValueError: If a schema is too deep or too large, or a tool is not a tool.
        """
        for name in _NESTS:
            if name in kwargs and isinstance(nested := kwargs[name], Mapping):
                kwargs = {**kwargs, **nested}
        tools = [*(kwargs.get("tools") or ()), *(kwargs.get("functions") or ())]
        price = self._tool if defers else self._tool_without_extras
        parts = [self._cached(price, tool) for tool in tools]
        parts += [self._cached(self._format, v) for v in filter(None, map(kwargs.get, _FORMATS))]
        parts += [self._cached(self._prompt, v) for v in filter(None, map(kwargs.get, _PROMPTS))]
        if entry(kwargs, "reasoning", "mode") == "pro":
            parts.append(_PRO_MODE)
        framing = self._family.thinking if entry(kwargs, "thinking", "type") == "enabled" else 0
        if tools:
            framing += self._tool_prompt(kwargs.get("tool_choice") or kwargs.get("toolChoice"))
        return _total(framing, *parts)

    def loaded(self, kwargs: Mapping[str, Any], names: Container[str]) -> Kinds:
        """The definitions of the deferred tools with these names, which the model now reads."""
        kinds = NOTHING
        for tool in filter(_is_deferred, kwargs.get("tools") or ()):
            if (tool.name if isinstance(tool, BaseTool) else _name_of(tool)) in names:
                kinds = kinds.plus(self._cached(self._definition, tool).kinds)
        return kinds

    def _tool_prompt(self, choice: object) -> int:
        family = self._family
        if choice and isinstance(choice, Mapping):
            choice = choice.get("type", next(iter(choice), None))
        if not choice or choice in ("auto", "none", "allowed_tools"):
            return family.tools
        if choice in ("any", "required", True):
            return family.tools + family.forced
        return family.tools + family.forced + family.named

    def _cached(self, price: Callable[[Any], Preamble], value: Any) -> Preamble:
        fingerprint = _fingerprint(value)
        if fingerprint is None:
            return price(value)
        key = price.__name__, fingerprint
        with self._lock:
            part = self._parts.get(key)
        if part is None:
            part = price(value)
            with self._lock:
                self._parts[key] = part
        return part

    def _tool(self, tool: Any) -> Preamble:
        return _FREE if _is_deferred(tool) else self._definition(tool)

    def _tool_without_extras(self, tool: Any) -> Preamble:
        return self._definition(tool) if isinstance(tool, BaseTool) else self._tool(tool)

    def _definition(self, tool: Any) -> Preamble:
        if isinstance(tool, BaseModel) and not isinstance(tool, BaseTool):
            tool = tool.model_dump(mode="json", exclude_none=True)  # Google's `Tool`
        check_size(tool.args_schema if isinstance(tool, BaseTool) else tool)
        if isinstance(tool, BaseTool) and isinstance(tool.args_schema, dict):
            check_references(tool.args_schema)
        if not isinstance(tool, Mapping):
            tool = convert_to_openai_tool(tool)
        if "cachePoint" in tool:
            return _FREE
        if functions := list(_functions_in(tool)):
            text = "".join(map(self._family.write_tool, functions))
            return self._schema(text, self._family.tool * len(functions), len(compact(tool)))
        if tool.get("type") == "namespace":  # All of its functions are deferred.
            tool = {**tool, "tools": []}
        kind, text = str(tool.get("type")), compact(tool)
        known = next((size for name, size in _BUILT_IN.items() if kind.startswith(name)), None)
        kinds = self._counter.measure(text)._replace(framing=known or _OTHER_BUILT_IN)
        return Preamble(hash_of(text), kinds, len(text), hosted=known is None)

    def _format(self, value: Any) -> Preamble:
        check_size(value)
        if isinstance(value, BaseModel):
            value = value.model_dump(mode="json", exclude_none=True)  # Google's `Schema`
        elif isinstance(value, type):
            value = {"name": value.__name__, "schema": convert_to_json_schema(value)}
        for name in _WRAPPERS:
            if isinstance(value, Mapping) and isinstance(value.get(name), Mapping):
                value = value[name]
        if not isinstance(value, Mapping) or self._family.write_format is None:
            return _FREE
        schema = value.get("schema", value)
        if isinstance(schema, Mapping) and schema.keys().isdisjoint(_SCHEMA_KEYS):
            return _FREE  # A mode, such as `json_object`, and no schema.
        text = self._family.write_format(schema)
        if schema is not value:
            text = f"{value.get('name', '')}{value.get('description') or ''}\n\n{text}"
        return self._schema(text, self._family.response_format, len(compact(value)))

    def _prompt(self, value: Any) -> Preamble:
        check_size(value)
        text = value if isinstance(value, str) else compact(value)
        kinds = self._counter.measure(text)._replace(framing=self._family.message)
        return Preamble(hash_of(text), kinds, len(text))

    def _schema(self, text: str, framing: float, size: int) -> Preamble:
        kinds = self._counter.measure(text)
        return Preamble(hash_of(text), kinds._replace(schema=kinds.tokens, framing=framing), size)


@lru_cache(256)
def _total(framing: int, *parts: Preamble) -> Preamble:
    return Preamble(
        key=hash_of(f"{framing}{''.join(part.key for part in parts)}"),
        kinds=reduce(Kinds.plus, (part.kinds for part in parts), Kinds(framing=framing)),
        size=sum(part.size for part in parts),
        hosted=any(part.hosted for part in parts),
    )


def _is_deferred(tool: Any) -> bool:
    """Whether the provider shows a tool to its model only once a search has found it."""
    fields = tool.extras if isinstance(tool, BaseTool) else tool
    return isinstance(fields, Mapping) and bool(fields.get("defer_loading"))


def _name_of(tool: Mapping[str, Any]) -> str:
    return str(tool.get("name") or entry(tool, "function", "name"))


def _functions_in(tool: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The functions that a tool declares, in OpenAI's shape. A built-in tool declares none."""
    listed = tool.get("function_declarations") or tool.get("functionDeclarations")
    if listed or tool.get("type") == "namespace":
        for declaration in filterfalse(_is_deferred, listed or tool.get("tools") or ()):
            yield from _functions_in(declaration)
    elif isinstance(inner := tool.get("function") or tool.get("toolSpec"), Mapping):
        yield from _functions_in(inner)
    elif "name" in tool and tool.get("type") in (None, "function", "custom"):
        function = {key: tool[key] for key in ("name", "description") if tool.get(key) is not None}
        for key, schema in tool.items():
            if key.startswith(("parameters", "input_schema", "inputSchema", "format")) and schema:
                function["parameters"] = (
                    schema.get("json", schema) if key == "inputSchema" else schema
                )
        yield function
    elif "title" in tool or "properties" in tool:
        yield {"name": tool.get("title"), "parameters": tool}


def entry(settings: Mapping[str, Any], group: str, name: str) -> object:
    """`settings[group][name]`, or `None` if there is no such thing."""
    inner = settings.get(group)
    return inner.get(name) if inner and isinstance(inner, Mapping) else None


def _fingerprint(value: Any) -> Hashable:
    """A key that changes whenever the schema does, in microseconds. `None` if there is none."""
    if isinstance(value, BaseTool):
        arguments = _fingerprint(value.args_schema or getattr(value, "func", None) or type(value))
        return arguments and (
            type(value),
            value.name,
            value.description,
            arguments,
            _is_deferred(value),
        )
    if isinstance(value, type):
        # Pydantic makes a new validator whenever a model is rebuilt.
        return value, getattr(value, "__pydantic_validator__", None)
    if callable(value):
        return (value, value.__doc__) if isinstance(value, Hashable) else None
    try:
        return xxh3_128_intdigest(marshal.dumps(value))
    except ValueError:
        return None
