"""Every private name of LangChain's and LangGraph's that this package reads.

One that has moved raises an error here, and is never taken for an answer. (The chat model also
overrides protected methods, as any subclass of `BaseChatModel` does.)
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.language_models import BaseChatModel, LangSmithParams, ModelProfile
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tracers._streaming import _StreamingCallbackHandler
from langgraph.channels import BaseChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START, TAG_NOSTREAM
from langgraph.store.base import BaseStore
lazy from langgraph.graph.message import REMOVE_ALL_MESSAGES
lazy from langgraph.pregel import Pregel
lazy from langgraph.pregel._messages import StreamMessagesHandler
lazy from langgraph.runtime import Runtime

type Channels = Mapping[str, BaseChannel[Any, Any, Any]]

_TRIGGERS = ("branch:to:", "join:")
_SENDS = "__pregel_tasks"
_CHECKPOINTER = "__pregel_checkpointer"


def llm_type(llm: BaseChatModel) -> str:
    """The name of a model's integration, such as `chat-ollama`."""
    return llm._llm_type


def traced_as(llm: BaseChatModel) -> LangSmithParams:
    """The provider and the model's name, as callbacks are told them."""
    return llm._get_ls_params()


def default_profile(llm: BaseChatModel) -> ModelProfile | None:
    """The profile that a client would look up for the name that it now has."""
    return llm._resolve_model_profile()


def uses_responses_api(llm: BaseChatModel, kwargs: Mapping[str, Any]) -> bool:
    """Whether `ChatOpenAI` would send a call with these keywords to the Responses API."""
    choose = getattr(type(llm), "_use_responses_api", None)
    if choose is None:
        if any(base.__name__ == "BaseChatOpenAI" for base in type(llm).__mro__):
            raise _moved("ChatOpenAI._use_responses_api")
        return False
    tools = [tool if isinstance(tool, dict) else {} for tool in kwargs.get("tools") or ()]
    return bool(choose(llm, {**kwargs, "tools": tools}))


def sdk_client(llm: BaseChatModel) -> Any:
    """The OpenAI or Anthropic SDK's client inside a model, if it has one."""
    for attribute in ("root_client", "_client"):
        client = getattr(llm, attribute, None)
        if hasattr(client, "with_options") and hasattr(client, "base_url"):
            return client
    return None


def ollama_http_client(llm: Any) -> Any:
    """The HTTP client inside `ChatOllama`. The SDK's own methods take no timeout."""
    return llm._client._client


def is_configurable_model(model: object) -> bool:
    """Whether this is what `init_chat_model(configurable_fields=...)` returns."""
    return type(model).__name__ == "_ConfigurableModel"


def configuration_of(
    model: Any, config: RunnableConfig
) -> tuple[dict[str, Any], Sequence[tuple[str, Sequence[Any], Mapping[str, Any]]]]:
    """What such a model would pass to `init_chat_model`, and the methods it would then call."""
    return model._default_config | model._model_params(config), model._queued_declarative_operations


def hidden(config: RunnableConfig) -> RunnableConfig:
    """The config for a summarizer's run: traced and billed, but in none of the user's streams.

    The `nostream` tag alone would leave it in `astream_events`, so streaming handlers go too.
    """
    callbacks = config.get("callbacks")
    if isinstance(callbacks, BaseCallbackManager):
        callbacks = callbacks.copy()
        for handler in [*callbacks.handlers, *callbacks.inheritable_handlers]:
            if isinstance(handler, _StreamingCallbackHandler):
                callbacks.remove_handler(handler)
    else:
        callbacks = [h for h in callbacks or () if not isinstance(h, _StreamingCallbackHandler)]
    return RunnableConfig(
        callbacks=callbacks,
        tags=[*config.get("tags", ()), TAG_NOSTREAM],
        metadata={**config.get("metadata", {}), "lc_source": "summarization"},
        run_name="summarize",
    )


def channels_of(config: RunnableConfig) -> Channels:
    """The channels of the `StateGraph` that is running this node, if one is."""
    arguments = getattr(config.get("configurable", {}).get("__pregel_read"), "args", ())
    channels = next((argument for argument in arguments if isinstance(argument, Mapping)), {})
    if any(name.startswith(_TRIGGERS) for name in channels) or not in_graph(config):
        return channels
    # An `@entrypoint` and a bare `Pregel` have channels, but no state and no edges.
    if channels and ("__previous__" in channels or START not in channels):
        return {}
    raise _moved("LangGraph's channels")


def checkpointer_of(config: RunnableConfig) -> BaseCheckpointSaver[Any] | None:
    """The checkpointer of the graph that is running this node or tool, if it has one."""
    settings = config.get("configurable", {})
    if in_graph(config) and _CHECKPOINTER not in settings:
        raise _moved("LangGraph's checkpointer")
    saver = settings.get(_CHECKPOINTER)
    return saver if isinstance(saver, BaseCheckpointSaver) else None


def as_inside(
    graph: Pregel[Any, Any, Any, Any], config: RunnableConfig, context: Any = None
) -> RunnableConfig:
    """A config that leads to a graph's checkpointer, store and context, as its nodes' does."""
    runtime = Runtime(context=context, store=graph.store)
    given = {_CHECKPOINTER: graph.checkpointer, "__pregel_runtime": runtime}
    return {**config, "configurable": {**config.get("configurable", {}), **given}}


def model_node(agent: Pregel[Any, Any, Any, Any]) -> Runnable[Any, Any]:
    """The node in which `create_agent` runs `wrap_model_call` and the model."""
    if "model" not in agent.nodes:
        raise ValueError("Pass the agent that create_agent returned, and not a graph around it.")
    return agent.nodes["model"].bound


def in_subgraph(config: RunnableConfig) -> bool:
    """Whether the graph that is running this node is itself run by another graph."""
    return "|" in config.get("configurable", {}).get("checkpoint_ns", "")


def run_of(config: RunnableConfig) -> int | None:
    """A number that the steps of one run of a graph share, and the thread's next run does not."""
    return config["configurable"]["__pregel_scratchpad"].stop if in_graph(config) else None


def runs_alone(channels: Channels) -> bool:
    """Whether no other node runs in this step."""
    sends = channels[_SENDS].get() if _SENDS in channels and channels[_SENDS].is_available() else ()
    return len(_triggered(channels)) + len(sends) <= 1


def writes_first(config: RunnableConfig, channels: Channels) -> bool:
    """Whether this node's update is the first of its step to be applied.

    LangGraph applies them in the order of the nodes' names, and then those of each `Send`.
    """
    path = config.get("metadata", {}).get("langgraph_path", ())
    first = "__pregel_pull", min(_triggered(channels), default="")
    return runs_alone(channels) or tuple(path) == first


def _triggered(channels: Channels) -> set[str]:
    """The nodes that edges have led to in this step. LangGraph allows no colon in a name."""
    return {
        name.rpartition(":")[2]
        for name, channel in channels.items()
        if name.startswith(_TRIGGERS) and channel.is_available()
    }


def hands_to_executor(store: BaseStore) -> bool:
    """Whether a store's `abatch` is only its `batch`, run in the event loop's default executor."""
    methods = (vars(base).get("abatch") for base in type(store).__mro__)
    names = (name for m in methods if inspect.isfunction(m) for name in m.__code__.co_names)
    return not {"run_in_executor", "to_thread"}.isdisjoint(names)


def keep_out_of_stream(config: RunnableConfig, messages: Iterable[BaseMessage]) -> None:
    """LangGraph streams each message that a node returns, unless its handler has seen the id.

    The handler is the parent's too, which would stream a subgraph's digest as its output.
    """
    ids = {REMOVE_ALL_MESSAGES, *(message.id for message in messages if message.id)}
    for handler in getattr(config.get("callbacks"), "handlers", ()):
        if isinstance(handler, StreamMessagesHandler):
            handler.seen.update(ids)


def in_graph(config: RunnableConfig) -> bool:
    """Whether this config is that of a graph's node, or of something that one calls."""
    settings, metadata = config.get("configurable", {}), config.get("metadata", {})
    return "checkpoint_ns" in settings and "langgraph_node" in metadata


def _moved(name: str) -> RuntimeError:
    return RuntimeError(
        f"langchain-context-budget cannot find {name} in this release of LangChain or LangGraph. "
        "Upgrade it, or go back to the release of theirs that you had."
    )
