"""Find the chat model inside the bindings and wrappers that people put around it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables.base import RunnableBindingBase

from langchain_context_budget import internals
from langchain_context_budget.budget import Budget


@dataclass(frozen=True)
class Unwrapped:
    """A chat model, the keywords bound around it, and its budget if it was in our wrapper."""

    llm: BaseChatModel
    kwargs: Mapping[str, Any]
    budget: Budget | None


def unwrap(runnable: object) -> Unwrapped | None:
    """The chat model inside any bindings, retries and wrappers of ours, if there is one."""
    kwargs: dict[str, Any] = {}
    budget = None
    while True:
        if isinstance(runnable, RunnableBindingBase):
            kwargs, runnable = {**runnable.kwargs, **kwargs}, runnable.bound
        elif not isinstance(runnable, BaseChatModel):
            return None
        elif isinstance(own := vars(runnable).get("budget"), Budget):
            budget, runnable = budget or own, vars(runnable)["llm"]
        else:
            return Unwrapped(runnable, kwargs, budget)


def renamed(llm: BaseChatModel, name: str) -> BaseChatModel:
    """A copy of a client that stands for another of its provider's models."""
    fields = dict.fromkeys(type(llm).model_fields.keys() & {"model_name", "model"}, name)
    if all(getattr(llm, field) == name for field in fields):
        return llm
    other = llm.model_copy(update=fields)
    other.profile = internals.default_profile(other)
    return other
