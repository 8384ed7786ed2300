"""Read the arguments that `replay` and `quiz` share."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot
lazy from langchain_openai import ChatOpenAI

from langchain_context_budget.budget import Budget
from langchain_context_budget.metering.bindings import unwrap
from langchain_context_budget.reporting.display import needing
from langchain_context_budget.reporting.threads import Thread
from langchain_context_budget.reporting.transcripts import (
    Transcript,
    TranscriptError,
    read_transcripts,
    transcripts_in,
)

type Budgets = int | Budget | Sequence[int | Budget] | None


def budgets_in(budget: Budgets, model: object) -> list[Budget]:
    """Each budget that is asked for. A bare window takes its other settings from the model's."""
    base = ((unwrapped := unwrap(model)) and unwrapped.budget) or Budget()
    given = budget if isinstance(budget, Sequence) and not isinstance(budget, str) else [budget]
    if not given:
        raise ValueError("Give a window or a Budget. The list of budgets is empty.")
    return [
        one if isinstance(one, Budget) else base if one is None else replace(base, window=one)
        for one in given
    ]


def label_of(budget: Budget, window: int) -> str:
    """The window, and whatever else differs from the defaults."""
    usual = Budget(window=budget.window, tokenizer=budget.tokenizer)
    values = {field.name: getattr(budget, field.name) for field in fields(Budget)}
    changes = [f"{k}={_short(value)}" for k, value in values.items() if value != getattr(usual, k)]
    return ", ".join([f"window {window:,}", *changes])


def conversations_in(
    source: Any, config: RunnableConfig | None, tools: Sequence[Any] | None, model: object
) -> list[Transcript]:
    """The conversations in a source, with these tools or else the model's, if there are any."""
    if tools is None and (unwrapped := unwrap(model)):
        tools = unwrapped.kwargs.get("tools")
    return [
        replace(one, messages=_with_ids(one.messages), tools=one.tools if tools is None else tools)
        for one in _transcripts(source, config)
    ]


def is_openai(name: str) -> bool:
    """Whether a model's name is one of OpenAI's."""
    return name.startswith(("openai:", "gpt-", "o1", "o3", "o4", "ft:"))


def model_named(name: str, **settings: Any) -> BaseChatModel:
    """A client for a model. Only OpenAI's need no other package."""
    if is_openai(name):
        return ChatOpenAI(model=name.removeprefix("openai:"), **settings)
    models = needing("langchain.chat_models", "langchain")
    llm: BaseChatModel = models.init_chat_model(name, **settings)
    return llm


def _short(value: Any) -> str:
    """A setting, with each function under its name."""
    if isinstance(value, tuple) and any(map(callable, value)):
        return f"({', '.join(map(_short, value))})"
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def _transcripts(source: Any, config: RunnableConfig | None) -> list[Transcript]:
    if isinstance(source, Transcript):
        return [source]
    if isinstance(source, str | os.PathLike):
        return read_transcripts(source)
    if isinstance(source, StateSnapshot):
        return transcripts_in(source.values)
    if isinstance(source, Pregel):
        if config is None:
            raise ValueError("Name the thread: config={'configurable': {'thread_id': ...}}.")
        name = str(config.get("configurable", {}).get("thread_id"))
        if not (messages := Thread.of(source, config).messages):
            raise TranscriptError(f"The thread {name!r} has no messages.")
        return [Transcript(name, messages)]
    several = isinstance(source, list) and source
    if several and all(isinstance(item, str | os.PathLike | Transcript) for item in source):
        return [one for item in source for one in _transcripts(item, config)]
    return transcripts_in(source)


def _with_ids(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Records name messages by id, so each needs one of its own."""
    taken: set[Any] = {None, ""}
    named = []
    for number, message in enumerate(messages, 1):
        name = message.id
        while name in taken:
            name = f"{name or 'message'}-{number}"
        taken.add(name)
        named.append(message if name == message.id else message.model_copy(update={"id": name}))
    return named
