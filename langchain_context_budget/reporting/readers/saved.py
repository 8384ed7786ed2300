"""What every reader takes and gives: JSON values with their places, and transcripts."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from pydantic import ValidationError

from langchain_context_budget.messages.text import as_text, one_line

MAX_DEPTH = 64

DECODER = json.JSONDecoder(strict=False)
_MOST_KEYS = 8


@dataclass(frozen=True)
class Transcript:
    """One recorded conversation, and the tools that were bound in it."""

    name: str
    messages: Sequence[BaseMessage]
    tools: Sequence[Any] = ()


class TranscriptError(ValueError):
    """A transcript cannot be read. The message gives the file, the line and the cause."""


class NoConversationError(TranscriptError):
    """A file is sound JSON, but nothing in it is a conversation."""


class Saved(NamedTuple):
    """A JSON value, and where it stands in its file, such as "line 3, message 2"."""

    place: str
    value: Any


def numbered(place: str, kind: str, items: Iterable[Any]) -> list[Saved]:
    """The items of a list that stands at `place`."""
    return [Saved(f"{place}, {kind} {number}", item) for number, item in enumerate(items, 1)]


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Report a value of the wrong shape as a `TranscriptError` that gives its place.

    So a reader indexes what its format promises, and raises `ValueError` with a bare cause.
    """
    try:
        yield
    except TranscriptError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0] if first["loc"] else "it"
        raise TranscriptError(f"{place}: {field}: {first['msg']}") from None
    except (ValueError, OverflowError) as error:
        raise TranscriptError(f"{place}: {error}") from None
    except KeyError as error:
        raise TranscriptError(f"{place}: a part of it has no {error}") from None
    except (AttributeError, IndexError, TypeError) as error:
        raise TranscriptError(f"{place}: a part of it has the wrong type: {error}") from None


def described(value: Any) -> str:
    """A few words on what a value is, for an error."""
    if not isinstance(value, Mapping) or not value:
        return repr(one_line(as_text(value), 20))
    keys = [repr(one_line(str(key), 30)) for key in [*value][:_MOST_KEYS]]
    return f"an object with the keys {', '.join(keys)}{', …' if len(value) > _MOST_KEYS else ''}"


def first_of(fields: Mapping[str, Any], *keys: str) -> Any:
    """The first of these fields that is not empty, for what goes by several names."""
    return next(filter(None, map(fields.get, keys)), None)


def parsed(value: Any) -> Any:
    """What a string of JSON holds, even if it was encoded twice. Other values stay as they are."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[", '"')):
        return value
    try:
        inner = DECODER.decode(value)
    except ValueError, RecursionError:
        return value
    return value if too_deep(inner) else parsed(inner)


def too_deep(value: Any) -> bool:
    """Whether a JSON value is nested more than `MAX_DEPTH` levels."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [item for nest in nests for item in nest]):
            return False
    return True
