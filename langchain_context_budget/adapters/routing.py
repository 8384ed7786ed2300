"""The wrapper around a model that has bound tools, fallbacks or configurable fields."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Self, cast

from langchain_core.callbacks import Callbacks
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from pydantic import SkipValidation

from langchain_context_budget.adapters.call import Call
from langchain_context_budget.adapters.chat_model import BudgetedChatModel
from langchain_context_budget.adapters.proxy import swapped
from langchain_context_budget.metering.bindings import models_in


class RoutedChatModel(BudgetedChatModel):
    """What `BudgetedChatModel(llm)` builds if `llm` is more than a chat model.

    Each call goes to a copy of `llm` in which every chat model has a wrapper of its own, so that
    whichever answers is sent a request that was budgeted for it.
    """

    llm: SkipValidation[Runnable[Any, Any]]  # type: ignore[assignment]

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        """Call the model that answers, after admitting the request for it."""
        return cast(AIMessage, self._route(config).invoke(input, config, **kwargs))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        """The async form of `invoke`."""
        return cast(AIMessage, await (await self._aroute(config)).ainvoke(input, config, **kwargs))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        """Stream from the model that answers."""
        yield from self._route(config).stream(input, config, **kwargs)

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        """The async form of `stream`."""
        async for chunk in (await self._aroute(config)).astream(input, config, **kwargs):
            yield chunk

    def _chat_model_stream_v3(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        return self._route(config).stream_events(input, config, version="v3", **kwargs)

    async def _achat_model_stream_v3(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        route = await self._aroute(config)
        return await route.astream_events(input, config, version="v3", **kwargs)

    def generate(
        self,
        messages: list[list[BaseMessage]],
        stop: list[str] | None = None,
        callbacks: Callbacks = None,
        **kwargs: Any,
    ) -> LLMResult:
        """Send each prompt to the first model. As in LangChain, `generate` does not fall back."""
        first, bound = self._first(None)
        return first.generate(messages, **{"stop": stop} | bound | kwargs, callbacks=callbacks)

    async def agenerate(
        self,
        messages: list[list[BaseMessage]],
        stop: list[str] | None = None,
        callbacks: Callbacks = None,
        **kwargs: Any,
    ) -> LLMResult:
        """The async form of `generate`."""
        first, bound = await asyncio.to_thread(self._first, None)
        keywords = {"stop": stop} | bound | kwargs
        return await first.agenerate(messages, **keywords, callbacks=callbacks)

    def _call(
        self, messages: list[BaseMessage], config: RunnableConfig | None, kwargs: dict[str, Any]
    ) -> Call:
        """`measure` and `compact` are for the model that is tried first."""
        first, bound = self._first(config)
        return first._call(messages, config, bound | kwargs)

    def _inside(self, chain: Runnable[Any, Any], tools: Sequence[Any]) -> Self:
        twin = self.__copy__()
        vars(twin)["llm"], twin._tools = chain, tuple(tools)
        return twin

    def _route(self, config: RunnableConfig | None) -> Runnable[Any, Any]:
        return swapped(self._configured(config), self._wrapped)

    async def _aroute(self, config: RunnableConfig | None) -> Runnable[Any, Any]:
        """Building a client reads certificates from disk, so it is done off the event loop."""
        return await asyncio.to_thread(self._route, config)

    def _first(self, config: RunnableConfig | None) -> tuple[BudgetedChatModel, dict[str, Any]]:
        first = models_in(self._configured(config))[0]
        return self._wrapped(first.llm), {**first.kwargs}

    def _configured(self, config: RunnableConfig | None) -> Runnable[Any, Any]:
        return self._budgeter.clients.configured(self.llm, ensure_config(config))

    def _wrapped(self, llm: BaseChatModel) -> BudgetedChatModel:
        wrapper = BudgetedChatModel(llm, store=self.store)
        wrapper._budgeter, wrapper._tools = self._budgeter, self._tools
        return wrapper
