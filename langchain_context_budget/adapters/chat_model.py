"""The drop-in chat model.

It overrides the public methods and forwards each to the inner model's own. Going through
`_generate` instead would show callbacks two runs, and count usage twice.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Self, cast

from langchain_core.callbacks import Callbacks
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langgraph.store.base import BaseStore
from pydantic import Field, SkipValidation

from langchain_context_budget.adapters import streams
from langchain_context_budget.adapters.budgeter import Budgeter
from langchain_context_budget.adapters.call import Call, Send
from langchain_context_budget.adapters.commands import clients_order, forget_and_stop, stop_run
from langchain_context_budget.adapters.listeners import Listener, ReadingListener
from langchain_context_budget.adapters.proxy import ChatProxy, swapped, with_inner_signature
from langchain_context_budget.budget import Budget
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.digest.summarizer import SummarizerLike
from langchain_context_budget.flow import Flow, Io, adrive, drive, io
from langchain_context_budget.messages.marks import annotated
from langchain_context_budget.messages.turns import as_messages
from langchain_context_budget.metering.bindings import BudgetLike, ModelLike, as_budget, as_model
from langchain_context_budget.metering.reading import Reading
lazy from langchain_context_budget.adapters.routing import RoutedChatModel


class BudgetedChatModel(ChatProxy):
    """Any chat model, with every request held to its window.

    Give it the whole history on every call. It sends a request under the trigger as it is, sheds
    context from a larger one, and remembers what it shed. It is safe to share between threads and
    tasks.

    Args:
        llm: The model that answers, or its name. It may have bound tools, fallbacks or
            configurable fields, and each call is budgeted for the model that it goes to.
        budget: The settings, a window alone, or a function from the run's config to either.
        summarizer: A chat model, a model's name, a runnable or function from a prompt to a
            summary, or `"extractive"`. By default `llm` itself.
        store: Where to remember compactions, for other workers and across restarts. By default in
            bounded memory.
        on_compaction: Called with each `Compaction`.
        on_reading: Called with the `Reading` of each request as it is sent.
    """

    budget: SkipValidation[BudgetLike] = Budget()
    summarizer: SkipValidation[SummarizerLike | None] = None
    store: BaseStore | None = Field(default=None, exclude=True)
    on_compaction: Listener | None = Field(default=None, exclude=True)
    on_reading: ReadingListener | None = Field(default=None, exclude=True)

    _budgeter: Budgeter
    _budgeted: BaseChatModel  # Unlike `llm`, the same in the copies that `bind_tools` makes.
    _tools: Sequence[Any] = ()

    def __new__(cls, llm: object = None, **fields: Any) -> Self:
        # The class depends on the model, so one that is given by name is built here.
        model = None if llm is None else as_model(cast(ModelLike, llm))
        routed = not isinstance(model, BaseChatModel | None)
        if routed and not issubclass(RoutedChatModel, cls):
            raise TypeError(f"{cls.__name__} takes a bare chat model. Bind it after wrapping it.")
        made: Any = ChatProxy.__new__(RoutedChatModel if routed else cls, model)
        vars(made)["llm"] = model
        return cast(Self, made)

    def __init__(
        self,
        llm: ModelLike,
        *,
        budget: BudgetLike | None = None,
        summarizer: SummarizerLike | None = None,
        store: BaseStore | None = None,
        on_compaction: Listener | None = None,
        on_reading: ReadingListener | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(
            as_model(self.llm),
            budget=as_budget(budget) or Budget(),
            summarizer=summarizer,
            store=store,
            on_compaction=on_compaction,
            on_reading=on_reading,
            **settings,
        )
        self._reset()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, (as_budget(value) or Budget()) if name == "budget" else value)
        if name in self._own_fields():
            self._reset()

    def _reset(self) -> None:
        self._budgeter = Budgeter(self.budget, self.summarizer, self.on_compaction, self.on_reading)
        self._budgeted = self.llm

    def measure(
        self, messages: LanguageModelInput, config: RunnableConfig | None = None, **call_kwargs: Any
    ) -> Reading:
        """The reading of a request as given, before any shedding. Sends and changes nothing."""
        return self._call(self._messages(messages), config, call_kwargs).measure()

    def compact(
        self,
        messages: LanguageModelInput,
        config: RunnableConfig | None = None,
        *,
        focus: str | None = None,
        **call_kwargs: Any,
    ) -> Compaction | None:
        """Fold the old turns now. Later calls that extend this history send the result.

        Args:
            messages: The history, as the next call will begin.
            config: The config that calls are made with, for its `thread_id`.
            focus: What the summary should keep above all.
            **call_kwargs: The tools and other keywords that calls are made with.

        Returns:
            The record, or `None` if there was nothing to fold.
        """
        return drive(self._compact(messages, config, call_kwargs, focus))

    async def acompact(
        self,
        messages: LanguageModelInput,
        config: RunnableConfig | None = None,
        *,
        focus: str | None = None,
        **call_kwargs: Any,
    ) -> Compaction | None:
        """The async form of `compact`."""
        return await adrive(self._compact(messages, config, call_kwargs, focus))

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        """Admit the request, then call the inner model."""
        return drive(self._invoke(self._messages(input), config, kwargs))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        """The async form of `invoke`."""
        messages = self._messages(input)
        light = self._budgeter.is_light(self._budgeted, kwargs, messages)
        return await adrive(self._invoke(messages, config, kwargs), light=light)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        """Admit the request, then stream from the inner model."""
        (opening, rest), call = drive(self._open(streams.chunks, input, config, kwargs))
        with closing(cast(Generator[AIMessageChunk], rest)):
            yield from (*(_noted(chunk, call) for chunk in opening[:1]), *opening[1:])
            yield from rest
        yield from _closing_notes(call)

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        """The async form of `stream`."""
        (opening, rest), call = await adrive(self._open(streams.chunks, input, config, kwargs))
        async with aclosing(cast(AsyncGenerator[AIMessageChunk], rest)):
            for chunk in (*(_noted(chunk, call) for chunk in opening[:1]), *opening[1:]):
                yield chunk
            async for chunk in rest:
                yield chunk
        for chunk in _closing_notes(call):
            yield chunk

    def _chat_model_stream_v3(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        return _noting(*drive(self._open(streams.events, input, config, kwargs)))

    async def _achat_model_stream_v3(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        return _noting(*await adrive(self._open(streams.events, input, config, kwargs)))

    def generate(
        self,
        messages: list[list[BaseMessage]],
        stop: list[str] | None = None,
        callbacks: Callbacks = None,
        **kwargs: Any,
    ) -> LLMResult:
        """Admit and send each prompt in turn."""
        return self._combined([drive(f) for f in self._each(messages, stop, callbacks, kwargs)])

    async def agenerate(
        self,
        messages: list[list[BaseMessage]],
        stop: list[str] | None = None,
        callbacks: Callbacks = None,
        **kwargs: Any,
    ) -> LLMResult:
        """Admit and send the prompts concurrently."""
        flows = self._each(messages, stop, callbacks, kwargs)
        return self._combined(await asyncio.gather(*map(adrive, flows)))

    # `with_fallbacks` reads these two return annotations at run time, to know to bind its
    # fallbacks as well.
    @with_inner_signature
    def bind_tools(
        self, tools: Sequence[Any], *args: Any, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Bind tools as the inner model does."""
        return self._inside(self.llm.bind_tools(tools, *args, **kwargs), tools)

    @with_inner_signature
    def with_structured_output(
        self, *args: Any, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        """Parse replies as the inner model does."""
        return self._inside(self.llm.with_structured_output(*args, **kwargs), ())

    def _inside(self, chain: Runnable[Any, Any], tools: Sequence[Any]) -> Runnable[Any, Any]:
        def wrap(llm: BaseChatModel) -> BaseChatModel:
            twin = self.__copy__()
            vars(twin)["llm"], twin._tools = llm, tuple(tools)
            return twin

        return swapped(chain, wrap)

    def _messages(self, input: LanguageModelInput) -> list[BaseMessage]:
        if isinstance(input, list):
            return as_messages(input)
        return self._convert_input(input).to_messages()

    def _call(
        self, messages: list[BaseMessage], config: RunnableConfig | None, kwargs: dict[str, Any]
    ) -> Call:
        return self._budgeter.open(
            self._budgeted, messages, kwargs, ensure_config(config), self.store, tools=self._tools
        )

    def _compact(
        self,
        input: LanguageModelInput,
        config: RunnableConfig | None,
        kwargs: dict[str, Any],
        focus: str | None,
    ) -> Flow[Compaction | None]:
        return (yield from self._call(self._messages(input), config, kwargs).compact(focus))

    def _send(
        self,
        messages: list[BaseMessage],
        config: RunnableConfig | None,
        kwargs: dict[str, Any],
        send: Send,
        *,
        streams: bool = False,
    ) -> Flow[tuple[Any, Call]]:
        call = self._call(messages, config, kwargs)
        if order := clients_order(call.request.config):  # A chat model can only answer, or stop.
            if order.action == "forget":
                yield from forget_and_stop(call.request.config, self.store)
            stop_run(call.request.config, {"compaction": (yield from call.compact(order.focus))})
        return (yield from call.send(send, streams=streams)), call

    def _invoke(
        self, history: list[BaseMessage], config: RunnableConfig | None, kwargs: dict[str, Any]
    ) -> Flow[AIMessage]:
        def send(messages: list[BaseMessage], config: RunnableConfig) -> Io:
            return io(self.llm.invoke, self.llm.ainvoke, messages, config, **kwargs)

        reply, call = yield from self._send(history, config, kwargs, send)
        return _noted(cast(AIMessage, reply), call)

    def _open(
        self,
        opener: streams.Opener,
        input: LanguageModelInput,
        config: RunnableConfig | None,
        kwargs: dict[str, Any],
    ) -> Flow[tuple[Any, Call]]:
        send = partial(opener, self.llm, kwargs)
        return self._send(self._messages(input), config, kwargs, send, streams=True)

    def _each(
        self,
        prompts: list[list[BaseMessage]],
        stop: list[str] | None,
        callbacks: Callbacks,
        kwargs: dict[str, Any],
    ) -> Iterator[Flow[LLMResult]]:
        names = ("callbacks", "tags", "metadata", "run_name", "run_id")
        given = {name: kwargs.pop(name, None) for name in names} | {"callbacks": callbacks}

        def send(messages: list[BaseMessage], config: RunnableConfig) -> Io:
            run = {name: config.get(name) for name in names}
            return io(self.llm.generate, self.llm.agenerate, [messages], stop, **run, **kwargs)

        def one(prompt: list[BaseMessage], config: Any) -> Flow[LLMResult]:
            result, call = yield from self._send(prompt, config, kwargs, send)
            result.generations[0] = [
                cast(ChatGeneration, g).model_copy(update={"message": _noted(g.message, call)})
                for g in result.generations[0]
            ]
            return cast(LLMResult, result)

        for at, prompt in enumerate(prompts):
            yield one(prompt, given | {"run_id": None} if at else given)

    def _combined(self, results: Sequence[LLMResult]) -> LLMResult:
        if len(results) == 1:
            return results[0]
        return LLMResult(
            generations=[result.generations[0] for result in results],
            llm_output=self.llm._combine_llm_outputs([result.llm_output for result in results]),
            run=[run for result in results for run in result.run or ()] or None,
        )


def _noted[M: BaseMessage](reply: M, call: Call) -> M:
    """A copy carries the notes, since the reply itself may be in the model's cache."""
    return annotated(reply, call.metadata) if call.metadata else reply


def _closing_notes(call: Call) -> list[AIMessageChunk]:
    """Truncation shows in the usage, which comes with a stream's last chunk."""
    note = AIMessageChunk(content="", response_metadata={"input_truncated": True})
    return [note] if call.truncated else []


def _noting(stream: Any, call: Call) -> Any:
    """An event stream builds its message when it ends, which may be before now or after."""
    call.on_end = lambda reply: reply.response_metadata.update(call.metadata)
    if stream.output_message:
        call.on_end(stream.output_message)
    return stream
