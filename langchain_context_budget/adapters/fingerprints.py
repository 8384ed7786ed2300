"""Tell whether two sets of settings are the same, though their objects were built apart.

Servers build a wrapper, a model or a summarizer for each request. What was remembered for the last
one must serve the next, and must never serve one that would have written something else.
"""

import threading
from collections.abc import Iterator
from functools import partial
from itertools import count
from types import CellType, FunctionType, MethodType
from typing import Any

from cachetools import LRUCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.prompts.message import BaseMessagePromptTemplate
from langchain_core.runnables import Runnable, RunnableLambda, RunnableSerializable

from langchain_context_budget.budget import Budget
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.metering.limits import model_name
from langchain_context_budget.metering.servers import endpoint_of

_DEPTH = 16
_TRACING = frozenset({"config", "name", *BaseChatModel.model_fields})

_known: LRUCache[int, tuple[object, str]] = LRUCache(256)
_lock = threading.Lock()
_serials = count()


def fingerprint(
    llm: BaseChatModel, budget: Budget, summarizer: Runnable[Any, Any] | str | None
) -> str:
    """A name, good in this process, for a model under a budget and with a summarizer."""
    parts = type(llm), model_name(llm), endpoint_of(llm), budget, summarizer or llm
    return hash_of(_describe(parts, _DEPTH))


def description(settings: dict[str, Any]) -> str:
    """A text, good in this process, that is the same for the same settings."""
    return _describe(_frozen(settings), _DEPTH)


def _describe(value: Any, depth: int) -> str:
    """Plain values go by what they hold, and an object keeps the name that it was first given."""
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if depth and type(value) is tuple:
        return f"({', '.join(_describe(item, depth - 1) for item in value)})"
    with _lock:
        known = _known.get(id(value))
    if known:
        return known[1]
    if depth and (parts := _parts(value)) is not None:
        name = hash_of(_describe(parts, depth - 1))
    else:
        name = f"object {next(_serials)}"
    with _lock:
        return _known.setdefault(id(value), (value, name))[1]  # Holding it keeps its id from reuse.


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What makes an object do as it does, or `None` for one that is the same only as itself."""
    match value:
        case BaseChatModel():
            return type(value), *_model_settings(value)
        case RunnableLambda():
            return getattr(value, "func", None), getattr(value, "afunc", None)
        case RunnableSerializable():
            return type(value), *((k, _frozen(v)) for k, v in value if k not in _TRACING)
        case FunctionType():
            cells = (cell.cell_contents for cell in value.__closure__ or () if cell != CellType())
            defaults = value.__defaults__, _frozen(value.__kwdefaults__)
            return value.__code__, *defaults, *cells
        case MethodType():
            return value.__func__, value.__self__
        case partial():
            return value.func, value.args, _frozen(value.keywords)
        case Budget():
            return tuple(vars(value).values())
    return None


def _model_settings(llm: BaseChatModel) -> Iterator[tuple[str, Any]]:
    """Its names, addresses and script. Numbers such as `temperature` leave it the same model."""
    for name, field in type(llm).model_fields.items():
        value = getattr(llm, name)
        if name in _TRACING or not field.repr:
            continue
        if isinstance(value, list | tuple):
            said = (item for item in value if isinstance(item, str | BaseMessage | Exception))
            yield name, tuple(map(repr, said))
        elif isinstance(value, str | FunctionType | MethodType | Iterator | Runnable):
            yield name, value


def _frozen(value: Any) -> Any:
    """A runnable's lists and dicts are settings, unlike those in a closure, which may be state."""
    if isinstance(value, dict):
        return tuple((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return repr(value) if isinstance(value, BaseMessage | BaseMessagePromptTemplate) else value
