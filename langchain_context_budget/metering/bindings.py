"""Find the chat models inside the bindings, fallbacks and wrappers that people put around them."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.base import RunnableBindingBase
lazy from langchain.chat_models import init_chat_model
lazy from langchain_core.runnables import RunnableWithFallbacks
lazy from langchain_core.runnables.configurable import DynamicRunnable

from langchain_context_budget import internals
from langchain_context_budget.budget import Budget

type BudgetFunction = Callable[[RunnableConfig], Budget | int]
type BudgetLike = Budget | int | BudgetFunction
type ModelLike = Runnable[Any, Any] | str


@dataclass(frozen=True)
class Unwrapped:
    """A chat model, the keywords bound around it, and the `budget=` of any wrapper of ours."""

    llm: BaseChatModel
    kwargs: Mapping[str, Any]
    setting: Budget | BudgetFunction | None

    @property
    def budget(self) -> Budget | None:
        """The wrapper's budget, if it is the same for every run."""
        return self.setting if isinstance(self.setting, Budget) else None


def as_budget(given: BudgetLike | None) -> Budget | BudgetFunction | None:
    """Check a `budget=` argument, and turn a window into a `Budget`."""
    if isinstance(given, Budget | None):
        return given
    if isinstance(given, int):
        return Budget(window=given)
    try:
        inspect.signature(given, annotation_format=Format.FORWARDREF).bind(RunnableConfig())
        if not inspect.iscoroutinefunction(given):
            return given
    except TypeError, ValueError:
        pass
    raise TypeError(
        "budget must be a Budget, a window as in budget=8_000, or a plain function of the run's "
        f"config that returns either, not {given!r}."
    )


def as_model(given: ModelLike) -> Runnable[Any, Any]:
    """Check a model that a user has passed, and build one that is given by name."""
    if not isinstance(given, str):
        models_in(given)
        return given
    try:
        build = init_chat_model
    except ImportError as error:
        raise ImportError(
            f"A model that is given by name, as {given!r} is, needs the `langchain` package: "
            "pip install langchain"
        ) from error
    if not given:
        raise ValueError("A model's name cannot be empty. Give one such as 'openai:gpt-4.1'.")
    return build(given)


def unwrap(runnable: object) -> Unwrapped | None:
    """The chat model inside any bindings, retries and wrappers of ours, if there is just one."""
    inner, kwargs, setting = _peel(runnable)
    return Unwrapped(inner, kwargs, setting) if isinstance(inner, BaseChatModel) else None


def models_in(runnable: object) -> list[Unwrapped]:
    """Each model that may answer, in the order that they are tried, but for configurable ones."""
    inner, kwargs, setting = _peel(runnable)
    if isinstance(inner, BaseChatModel):
        return [Unwrapped(inner, kwargs, setting)]
    if isinstance(inner, RunnableWithFallbacks):
        return [
            replace(model, kwargs={**model.kwargs, **kwargs}, setting=setting or model.setting)
            for part in inner.runnables
            for model in models_in(part)
        ]
    if isinstance(inner, DynamicRunnable):
        models_in(inner.default)
    elif not internals.is_configurable_model(inner):
        raise TypeError(
            "Expected a chat model or its name, with any tools, fallbacks or configurable fields, "
            f"not {type(inner).__name__}. Add prompts and parsers outside the budgeted model."
        )
    return []


def is_wrapper(runnable: object) -> bool:
    """Whether this is a `BudgetedChatModel`, whose model is its `llm`."""
    return isinstance(runnable, BaseChatModel) and {"budget", "llm"} <= vars(runnable).keys()


def _peel(runnable: object) -> tuple[object, dict[str, Any], Budget | BudgetFunction | None]:
    kwargs: dict[str, Any] = {}
    setting = None
    while True:
        if isinstance(runnable, RunnableBindingBase):
            kwargs, runnable = {**runnable.kwargs, **kwargs}, runnable.bound
        elif is_wrapper(runnable):
            setting, runnable = setting or vars(runnable)["budget"], vars(runnable)["llm"]
        else:
            return runnable, kwargs, setting


def renamed(llm: BaseChatModel, name: str) -> BaseChatModel:
    """A copy of a client that stands for another of its provider's models."""
    fields = dict.fromkeys(type(llm).model_fields.keys() & {"model_name", "model"}, name)
    if all(getattr(llm, field) == name for field in fields):
        return llm
    other = llm.model_copy(update=fields)
    other.profile = internals.default_profile(other)
    return other
