"""Write tool and response schemas as each provider shows them to its model."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_context_budget.messages.history import MAX_DEPTH

MAX_NODES = 1_000_000
_MAX_INLINED = 500_000
_UNSHOWN = (
    "required",
    "additionalProperties",
    "$schema",
    "default",
    "strict",
    "format",
    "minimum",
    "maximum",
)
_KEYWORDS = (
    "name",
    "description",
    "parameters",
    "type",
    "properties",
    "required",
    "items",
    "enum",
    "title",
)
_NAMED_CHILDREN = ("properties", "$defs", "definitions")

Schema = Mapping[str, Any]


def check_size(schema: object) -> None:
    """Refuse what could not be written out as JSON in reasonable time.

    Raises:
        ValueError: If the schema is too deep or too large, or contains itself.
    """
    level, nodes = [schema], 0
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        nodes += sum(map(len, containers))
        if nodes > MAX_NODES:
            raise ValueError(f"A schema has more than {MAX_NODES:,} values, or holds itself.")
        level = [
            v for item in containers for v in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return
    raise ValueError(f"A schema is nested more than {MAX_DEPTH} levels deep, or holds itself.")


def check_references(schema: Schema) -> None:
    """Refuse a schema that LangChain would never finish inlining.

    Raises:
        ValueError: If its references multiply beyond reason.
    """
    _TypeScript(schema).type_of(schema)


def compact(value: object) -> str:
    """JSON with no spaces."""
    return _COMPACT.encode(value)


def spaced(value: object) -> str:
    """JSON with a space after each colon and comma."""
    return _SPACED.encode(value)


_COMPACT = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str, separators=(",", ":"))
_SPACED = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str)


def compact_tool(function: Schema) -> str:
    """A tool as it goes over an OpenAI-compatible wire."""
    return compact({"type": "function", "function": function})


def templated_tool(function: Schema) -> str:
    """A tool as the `tojson` of a chat template writes it."""
    return spaced({"type": "function", "function": function})


def claude_tool(function: Schema) -> str:
    """A tool as Claude sees it."""
    return spaced({key: function.get(key, "") for key in ("description", "name", "parameters")})


def bare_strings(value: object) -> str:
    """The keys and values alone. Gemini charges for these and not for JSON's punctuation."""
    return " ".join(_leaves(value))


def vertex_tool(function: Schema) -> str:
    """A declaration as Vertex AI and early Gemini models count it: names and prose alone."""
    return " ".join(word for word in _leaves(function) if word not in _KEYWORDS)


def openai_format(schema: Schema) -> str:
    """A response schema as OpenAI shows it: without the rules that decoding enforces anyway."""
    return compact(_shown(schema))


def typescript_tool(function: Schema) -> str:
    """A function as the TypeScript type that OpenAI's models are shown."""
    parameters = function.get("parameters")
    writer = _TypeScript(parameters if isinstance(parameters, Mapping) else {})
    argument = ""
    if writer.resolve(writer.root).get("properties"):
        try:
            argument = f"_: {_heading(writer.root)}{writer.type_of(writer.root)}"
        except ValueError:  # The provider cannot inline these references either.
            return compact(function)
    signature = f"type {function.get('name')} = ({argument}) => any;"
    return f"{_comment(function.get('description'))}{signature}\n\n"


class _TypeScript:
    def __init__(self, root: Schema) -> None:
        self.root = root
        self._inlined = 0
        self._open: list[int] = []

    def resolve(self, schema: object) -> Schema:
        if not isinstance(schema, Mapping):
            return {}
        if not isinstance(reference := schema.get("$ref"), str):
            return schema
        target: Any = self.root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target if isinstance(target, Mapping) else {}

    def type_of(self, node: object) -> str:
        schema = self.resolve(node)
        if schema is not node:
            self._inlined += len(compact(schema))
        if len(self._open) > MAX_DEPTH or self._inlined > _MAX_INLINED:
            raise ValueError(
                f"A schema's references go more than {MAX_DEPTH} levels deep, or expand to more "
                f"than {_MAX_INLINED:,} characters."
            )
        if id(schema) in self._open:
            return "any"
        self._open.append(id(schema))
        text = self._written(schema)
        self._open.pop()
        return text

    def _written(self, schema: Schema) -> str:
        kind = schema.get("type")
        if isinstance(values := schema.get("enum"), list):
            return " | ".join(map(compact, values))
        if "const" in schema:
            return compact(schema["const"])
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if isinstance(options, list):
            return " | ".join(map(self.type_of, options))
        if isinstance(kind, list):
            return " | ".join(
                self._written({**schema, "type": str(one)})
                for one in dict.fromkeys(map(str, kind[:7]))
            )
        if kind == "array":
            return self.type_of(schema.get("items")) + "[]"
        properties = schema.get("properties")
        if kind in ("object", None) and isinstance(properties, Mapping) and properties:
            listed = schema.get("required")
            required = set(map(str, listed)) if isinstance(listed, list) else set()
            fields = (
                self._field(name, node, name in required) for name, node in properties.items()
            )
            return "{\n" + "".join(fields) + "}"
        return "number" if kind == "integer" else str(kind or "any")

    def _field(self, name: str, node: object, required: bool) -> str:
        schema = {**self.resolve(node), **node} if isinstance(node, Mapping) else {}
        default = f" // default: {schema['default']}" if schema.get("default") is not None else ""
        mark = "" if required else "?"
        return f"{_heading(schema)}{name}{mark}: {self.type_of(node)},{default}\n"


def _heading(schema: Schema) -> str:
    return _comment(schema.get("title")) + _comment(schema.get("description"))


def _comment(text: object) -> str:
    lines = map(str.strip, str(text or "").splitlines())
    return "".join(f"// {line}\n" for line in lines if line)


def _shown(value: Any, *, names: bool = False) -> Any:
    if isinstance(value, list):
        return [_shown(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: _shown(item, names=not names and key in _NAMED_CHILDREN)
        for key, item in value.items()
        if names or key not in _UNSHOWN
    }


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield str(key)
            yield from _leaves(item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield str(value)
