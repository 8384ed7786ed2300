"""Open a model's stream, and read it up to its first output.

An overflow can arrive inside a stream. Until there is output, the caller has seen nothing of the
attempt, and it can be made again.
"""

from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_context_budget.flow import Io

type Opener = Callable[[BaseChatModel, dict[str, Any], list[BaseMessage], RunnableConfig], Io]


def chunks(
    llm: BaseChatModel, kwargs: dict[str, Any], messages: list[BaseMessage], config: RunnableConfig
) -> Io:
    """Gives the chunks that were read, and the iterator of the rest."""

    def run() -> Any:
        opening, rest = [], llm.stream(messages, config, **kwargs)
        for chunk in rest:
            opening.append(chunk)
            if _has_output(chunk):
                break
        return opening, rest

    async def arun() -> Any:
        opening, rest = [], llm.astream(messages, config, **kwargs)
        async for chunk in rest:
            opening.append(chunk)
            if _has_output(chunk):
                break
        return opening, rest

    return Io(run, arun)


def events(
    llm: BaseChatModel, kwargs: dict[str, Any], messages: list[BaseMessage], config: RunnableConfig
) -> Io:
    """Gives the `version="v3"` stream itself, which replays what was read."""

    def run() -> Any:
        stream = llm.stream_events(messages, config, version="v3", **kwargs)
        next(filter(_is_output, stream), None)
        return stream

    async def arun() -> Any:
        stream = await llm.astream_events(messages, config, version="v3", **kwargs)
        try:
            async for event in stream:
                if _is_output(event):
                    break
        except BaseException:
            await stream.aclose()  # Its producer is a task, which would outlive a cancelled call.
            raise
        return stream

    return Io(run, arun)


def _has_output(chunk: AIMessage) -> bool:
    return bool(
        chunk.content or getattr(chunk, "tool_call_chunks", None) or chunk.additional_kwargs
    )


def _is_output(event: Mapping[str, Any]) -> bool:
    return bool(event["event"] != "message-start")
