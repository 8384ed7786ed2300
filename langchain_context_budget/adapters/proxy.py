"""Stand in for another chat model, as far as LangChain and its middleware can tell."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, Self, cast

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LangSmithParams
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable, RunnableSerializable
from pydantic import ConfigDict

from langchain_context_budget.metering.bindings import models_in

_SHARED = frozenset(BaseChatModel.model_fields)
_CHECKED_BY_CLASS = ("ChatAnthropic", "BaseChatOpenAI")


class ChatProxy(BaseChatModel):
    """A chat model that opens no run of its own, and whose attributes are those of `llm`.

    Settings that every chat model has, such as `callbacks`, `cache` and `rate_limiter`, are passed
    to a copy of `llm`, since that is the model which runs.
    """

    model_config = ConfigDict(extra="forbid")

    llm: BaseChatModel

    # The base class writes defaults as it initializes, which must not reach the inner model.
    _ready: bool = False

    def __new__(cls, llm: object = None, **fields: Any) -> Self:
        inner = next((c for c in type(llm).__mro__ if c.__name__ in _CHECKED_BY_CLASS), None)
        return super().__new__(_also(cls, inner) if inner and not issubclass(cls, inner) else cls)

    def __init__(self, llm: Runnable[Any, Any], **fields: Any) -> None:
        shared = {name: fields.pop(name) for name in _SHARED & fields.keys()}
        if shared and not models_in(llm):
            raise TypeError(f"Give {', '.join(sorted(shared))} to the configurable model itself.")
        fields["llm"] = _with_settings(llm, shared)
        super().__init__(**fields)
        self._mirror()
        self._ready = True

    def model_post_init(self, context: Any, /) -> None:
        """Skip the base classes' own, which describe a model that runs."""

    def _mirror(self) -> None:
        for first in models_in(self.llm)[:1]:
            vars(self).update({name: getattr(first.llm, name) for name in _SHARED})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "llm":
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(self.llm, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in self._own_fields() or not self._ready:
            super().__setattr__(name, value)
        else:
            setattr(self.llm, name, value)
            self._mirror()

    @classmethod
    def _own_fields(cls) -> set[str]:
        return cls.model_fields.keys() - _SHARED

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy. Settings that are not the wrapper's own go to a copy of the inner model."""
        fields = {name: getattr(self, name) for name in self._own_fields()}
        inner = {name: value for name, value in (update or {}).items() if name not in fields}
        fields |= {name: value for name, value in (update or {}).items() if name in fields}
        if inner or deep:
            fields["llm"] = fields["llm"].model_copy(update=inner, deep=deep)
        return self._declared()(**fields) if update or deep else self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """What the wrapper has learned and remembered stays behind."""
        fields = {name: getattr(self, name) for name in self._own_fields()}
        return _rebuild, (self._declared(), fields)

    @classmethod
    def _declared(cls) -> type[Self]:
        return next(c for c in cls.__mro__ if not vars(c).get("_made_at_run_time"))

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self.model_copy(deep=True)

    @classmethod
    def is_lc_serializable(cls) -> bool:
        """The inner model is what traces and caches record."""
        return False

    @property
    def _llm_type(self) -> str:
        return self.llm._llm_type

    @property
    def _identifying_params(self) -> Mapping[str, Any]:
        return self.llm._identifying_params

    def _resolve_model_profile(self) -> None:
        return None

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return self.llm._get_ls_params(stop=stop, **kwargs)

    def get_token_ids(self, text: str) -> list[int]:
        """As the inner model counts."""
        return self.llm.get_token_ids(text)

    def get_num_tokens(self, text: str) -> int:
        """As the inner model counts."""
        return self.llm.get_num_tokens(text)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None, **kwargs: Any
    ) -> int:
        """As the inner model counts."""
        return self.llm.get_num_tokens_from_messages(messages, tools, **kwargs)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        reply = self.invoke(messages, stop=stop, **kwargs)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def with_inner_signature[F: Callable[..., Any]](method: F) -> F:
    """Have a proxy's method show the signature of the inner model's method of the same name.

    langgraph-supervisor reads that of `bind_tools`, to learn if it can pass `parallel_tool_calls`.
    """

    class Method(property):  # Pydantic would take any other descriptor for a field.
        def __get__(self, proxy: Any, owner: type | None = None) -> Any:
            if proxy is None:
                return method

            @wraps(method)
            def bound(*args: Any, **kwargs: Any) -> Any:
                return method(proxy, *args, **kwargs)

            bound.__wrapped__ = getattr(proxy.llm, method.__name__)
            return bound

    return cast(F, Method())


def swapped(
    chain: Runnable[Any, Any], swap: Callable[[BaseChatModel], BaseChatModel]
) -> Runnable[Any, Any]:
    """A copy of a chain that a model built around itself, with `swap(model)` in its place."""

    def visit(node: Any) -> Any:
        if isinstance(node, BaseChatModel):
            return swap(node)
        if isinstance(node, RunnableSerializable):
            parts = {name: new for name, old in node if (new := visit(old)) is not old}
            return node.model_copy(update=parts) if parts else node
        if not isinstance(node, list | tuple | dict):
            return node
        old = node if isinstance(node, dict) else dict(enumerate(node))
        new = {name: visit(v) if isinstance(v, Runnable) else v for name, v in old.items()}
        if all(new[name] is old[name] for name in old):
            return node
        return new if isinstance(node, dict) else [*new.values()]

    result: Runnable[Any, Any] = visit(chain)
    if result is chain:
        raise NotImplementedError(
            f"The model built a {type(chain).__name__} in which it cannot be found, so calls to "
            "that would not be budgeted."
        )
    return result


def _with_settings(llm: Any, settings: dict[str, Any]) -> Any:
    """Lists and mappings add to the model's own; anything else replaces it."""
    if settings and not isinstance(llm, BaseChatModel):
        return swapped(llm, lambda inner: _with_settings(inner, settings).model_copy())
    update = {}
    for name, value in settings.items():
        own = getattr(llm, name)
        if isinstance(own, list) and isinstance(value, list):
            value = [*own, *(item for item in value if item not in own)]
        elif isinstance(own, dict) and isinstance(value, dict):
            value = own | value
        if value != own:
            update[name] = value
    return llm.model_copy(update=update) if update else llm


@cache
def _also[P: "ChatProxy"](cls: type[P], inner: type) -> type[P]:
    """A subclass of `cls` whose instances are instances of `inner` too.

    Anthropic's prompt-caching middleware and `create_agent` look at a model's class, and Pydantic
    ignores `register`. The second base is added afterwards, so that its fields, validators and
    clients are not.
    """
    namespace = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    both: Any = type(cls)(cls.__name__, (cls,), namespace)  # type: ignore[misc]
    both.__bases__ = (cls, inner)
    both._made_at_run_time = True
    return both  # type: ignore[no-any-return]


def _rebuild[P: "ChatProxy"](cls: type[P], fields: dict[str, Any]) -> P:
    return cls(**fields)
