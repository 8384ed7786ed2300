"""The graph node."""

import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from cachetools import LRUCache
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langgraph.channels import BaseChannel, LastValue
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.types import StateSnapshot

from langchain_context_budget.adapters import subgraphs
from langchain_context_budget.adapters.between_runs import require_whole_step, write_state
from langchain_context_budget.adapters.budgeter import Budgeter, next_reading
from langchain_context_budget.adapters.call import Call
from langchain_context_budget.adapters.commands import clients_order, forget_and_stop
from langchain_context_budget.adapters.forgeries import drop_forged_marks
from langchain_context_budget.adapters.listeners import Listener, ReadingListener, current_runtime
from langchain_context_budget.adapters.repeats import without_repeats
from langchain_context_budget.adapters.rewrite import ClashError, replacing, rewriting
from langchain_context_budget.compaction.draft import Draft
from langchain_context_budget.compaction.plan import Plan
from langchain_context_budget.compaction.records import Compaction, Reason
from langchain_context_budget.compaction.view import read
from langchain_context_budget.digest.summarizer import SummarizerLike
from langchain_context_budget.flow import Flow, adrive, drive, io
from langchain_context_budget.internals import (
    Channels,
    as_inside,
    channels_of,
    in_subgraph,
    keep_out_of_stream,
)
from langchain_context_budget.messages.documents import documents, documents_in
from langchain_context_budget.messages.marks import marked, marks_of
from langchain_context_budget.messages.turns import as_messages
from langchain_context_budget.metering.bindings import BudgetLike, ModelLike, as_model, models_in
from langchain_context_budget.metering.meter import Estimate
from langchain_context_budget.metering.reading import Reading
from langchain_context_budget.storage import originals
from langchain_context_budget.storage.entries import ThreadStorage
lazy from langchain_context_budget.compaction.earlier import since_cleared

_AWAITED = 40_000
"""Messages, over all threads, in the requests whose replies are awaited."""

_NO_LOG = (
    "This graph's state has no `compactions` key, so LangGraph would discard CompactionNode's "
    "records. Derive the state from BudgetState."
)


class CompactionNode(Runnable[Any, dict[str, Any]]):
    """A node that makes the state's messages fit, ahead of the node that calls the model.

    Args:
        llm: The model that will answer, or its name, which supplies the window and the tokenizer.
            Tools that are bound to it are counted. With fallbacks, the messages fit them all.
        budget: The settings, a window alone, or a function from the run's config to either.
        summarizer: As for `BudgetedChatModel`.
        tools: The tools that the model node binds.
        system_prompt: A system prompt that the model node adds, and that is not in the state.
        keep_transcript: Leave `messages` whole. The model node then sends `view(state)`.
        messages_key: The state key that holds the messages.
        documents_key: A state key holding the `Document`s that the model node adds to the prompt.
            They are counted, and those that are shed are taken out of it.
        on_compaction: Called with each `Compaction`.
        on_reading: Called with the `Reading` of each request that it lets through.
    """

    def __init__(
        self,
        llm: ModelLike,
        *,
        budget: BudgetLike | None = None,
        summarizer: SummarizerLike | None = None,
        tools: Sequence[Any] = (),
        system_prompt: str | SystemMessage | None = None,
        keep_transcript: bool = False,
        messages_key: str = "messages",
        documents_key: str | None = None,
        on_compaction: Listener | None = None,
        on_reading: ReadingListener | None = None,
    ) -> None:
        if not isinstance(messages_key, str) or messages_key in ("", "compactions", documents_key):
            raise ValueError(
                f"messages_key must name a state key of its own, not {messages_key!r}."
            )
        if isinstance(system_prompt, str):
            system_prompt = SystemMessage(system_prompt)
        self.name = "compact"
        self._llm = as_model(llm)
        self._budgeter = Budgeter(budget, summarizer, on_compaction, on_reading)
        self._has_fallbacks = len(models_in(self._llm)) > 1
        self._tools = tuple(tools or ())
        self._preamble = [system_prompt] if system_prompt else []
        self._keep_transcript = keep_transcript
        self._messages_key, self._documents_key = messages_key, documents_key
        self._sent: LRUCache[tuple[str, str], Estimate] = LRUCache(
            _AWAITED, lambda estimate: min(len(estimate.rows) + 10, _AWAITED)
        )
        self._lock = threading.Lock()

    def invoke(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """The state update: empty, unless the state needed a compaction."""
        return drive(self._step(input, ensure_config(config)))

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """The async form of `invoke`."""
        light = not self._documents_key and self._budgeter.is_light(
            self._llm, {}, self._messages(input)
        )
        return await adrive(self._step(input, ensure_config(config)), light=light)

    def measure(self, source: Any, config: RunnableConfig | None = None) -> Reading:
        """The reading of what the model would be sent now. Sheds, sends and changes nothing.

        Args:
            source: A state, or the compiled graph that this node is in.
            config: Names the graph's thread, and may pick the model and the budget.
        """
        return drive(self._measure(source, config or {}))

    async def ameasure(self, source: Any, config: RunnableConfig | None = None) -> Reading:
        """The async form of `measure`."""
        return await adrive(self._measure(source, config or {}))

    def compact(
        self, graph: Pregel[Any, Any, Any, Any], config: RunnableConfig, *, focus: str | None = None
    ) -> Compaction | None:
        """Fold a checkpointed thread's old turns now.

        Args:
            graph: The compiled graph that this node is in.
            config: Names the thread.
            focus: What the summary should keep above all.

        Returns:
            The record, or `None` if there was nothing to fold.

        Raises:
            ValueError: The thread is waiting at an interrupt, or has a step half done.
        """
        return drive(self._compact(graph, config, focus))

    async def acompact(
        self, graph: Pregel[Any, Any, Any, Any], config: RunnableConfig, *, focus: str | None = None
    ) -> Compaction | None:
        """The async form of `compact`."""
        return await adrive(self._compact(graph, config, focus))

    def _step(self, state: Any, config: RunnableConfig) -> Flow[dict[str, Any]]:
        runtime = current_runtime()
        store = runtime.store if runtime else None
        channels = channels_of(config)
        _require_messages(state, self._messages_key, channels)
        if not (order := clients_order(config)):
            return (yield from self._update(state, config, store, channels))
        if order.action == "forget":
            yield from forget_and_stop(config)
        return (yield from self._update(state, config, store, channels, "requested", order.focus))

    def _measure(self, source: Any, config: RunnableConfig) -> Flow[Reading]:
        if isinstance(source, Pregel):
            snapshot, _ = yield from self._checkpointed(source, config)
            state = snapshot.values
        else:
            _require_messages(state := source, self._messages_key, {})
        docs = self._documents(state)
        messages = [*_carriers(docs), *self._messages(state)]
        return next_reading(self._open(state, messages, ensure_config(config), None), any_size=True)

    def _checkpointed(
        self, graph: Pregel[Any, Any, Any, Any], config: RunnableConfig
    ) -> Flow[tuple[StateSnapshot, Channels]]:
        snapshot = yield io(graph.get_state, graph.aget_state, config)
        channels = {name: c for name, c in graph.channels.items() if isinstance(c, BaseChannel)}
        _require_messages(snapshot.values, self._messages_key, channels)
        return snapshot, channels

    def _messages(self, state: Any) -> list[BaseMessage]:
        return as_messages(read(state, self._messages_key) or [])

    def _documents(self, state: Any) -> Sequence[Document | str]:
        return (read(state, self._documents_key) or []) if self._documents_key else []

    def _open(
        self,
        state: Any,
        messages: list[BaseMessage],
        config: RunnableConfig,
        store: BaseStore | None,
    ) -> Call:
        return self._budgeter.open(
            self._llm, messages, {}, config, store, read(state, "compactions") or (),
            tools=self._tools, preamble=self._preamble,
        )  # fmt: skip

    def _compact(
        self, graph: Pregel[Any, Any, Any, Any], config: RunnableConfig, focus: str | None
    ) -> Flow[Compaction | None]:
        snapshot, channels = yield from self._checkpointed(graph, config)
        require_whole_step(snapshot)
        state, inside = snapshot.values, as_inside(graph, config)
        update = yield from self._update(state, inside, graph.store, channels, "requested", focus)
        if "compactions" not in update:
            return None
        yield from write_state(graph, config, update)
        record: Compaction = update["compactions"][-1]
        return record

    def _update(
        self,
        state: Any,
        config: RunnableConfig,
        store: BaseStore | None,
        channels: Channels,
        reason: Reason | None = None,
        focus: str | None = None,
    ) -> Flow[dict[str, Any]]:
        given, records = self._messages(state), read(state, "compactions") or ()
        rewrites = not self._keep_transcript
        messages = _as_last_left(given, records, config, store) if rewrites else given
        carriers = _carriers(docs := self._documents(state))
        call = self._open(state, [*carriers, *messages], config, store)
        draft = yield from call.draft(any_size=True, rewrites=rewrites)
        self._commit(draft)
        plan = yield from call.admit(draft, reason, focus)

        update: dict[str, Any] = {}
        new = _rewritten(plan, messages, len(carriers)) if rewrites and plan.record else messages
        if new is not given:
            key = self._messages_key
            try:
                update[key] = rewriting(config, channels, key, given, new)
                keep_out_of_stream(config, new)
            except ClashError:
                only_recalls = plan.record and plan.record["reason"] == "recall"
                if not (only_recalls and draft.fits and messages is given):
                    raise
                plan = Plan(draft)  # Recalled passages are a help, and not worth a failure.
        self._expect_reply(plan.draft)
        if reason is None:
            yield from call.hand_on(plan.draft)
        if self._documents_key and carriers and plan.draft.system[0] is not carriers[0]:
            kept = _surviving(docs, plan.draft.system[0])
            update[self._documents_key] = replacing(channels.get(self._documents_key), kept)
        if plan.record:
            if records and not since_cleared(records, messages):
                plan.record["first"] = True
            lost = [m for m in plan.touched if rewrites or m in carriers]
            yield from self._publish(call, plan.record, lost, channels)
        if added := call.for_state:
            whole = isinstance(channels.get("compactions"), LastValue)
            update["compactions"] = [*records, *added] if whole else added
        return update

    def _publish(
        self, call: Call, record: Compaction, lost: Sequence[BaseMessage], channels: Channels
    ) -> Flow[None]:
        """Save what the state is about to lose, and then announce the record."""
        if lost or not self._keep_transcript:
            whole = (message for message in lost if "ref" not in marks_of(message))
            yield from originals.save(call.request.storage, record, whole)
        if channels and "compactions" not in channels:
            if self._keep_transcript or "originals" in record:
                raise ValueError(_NO_LOG)
            warnings.warn(_NO_LOG, stacklevel=2)
        if not self._keep_transcript:
            record["view"] = None
        yield from call.publish(record)

    def _expect_reply(self, draft: Draft) -> None:
        if draft.shown and not self._has_fallbacks:  # With them, any model may have replied.
            with self._lock:
                self._sent[draft.request.storage.thread, draft.shown.chains[-1]] = draft.estimate

    def _commit(self, draft: Draft) -> None:
        """Learn from the newest reply, if it answered a request that this node let through.

        Any other reply's usage measured something else, such as a history since compacted.
        """
        messages = draft.messages
        at = next((n for n in range(len(messages) - 1, 0, -1) if messages[n].type == "ai"), 0)
        if at and isinstance(reply := messages[at], AIMessage):
            key = draft.request.storage.thread, draft.shown.chains[at - 1]
            with self._lock:
                sent = self._sent.pop(key, None)
            if sent:
                draft.metered.commit(sent, reply)


def _require_messages(state: Any, key: str, channels: Channels) -> None:
    """A key that nothing has written to yet is absent from the state, and is no mistake."""
    if key in state if isinstance(state, Mapping) else hasattr(state, key):
        return
    if key not in channels or (state and channels[key].is_available()):
        found = [*state] if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"CompactionNode reads the state's `{key}` key, and was given {found}. Derive the "
            "state from BudgetState, or set messages_key."
        )


def _carriers(docs: Sequence[Document | str]) -> list[BaseMessage]:
    """The state's documents ride in a system message of their own, which is never written back."""
    return [SystemMessage(documents(docs))] if docs else []


def _as_last_left(
    messages: list[BaseMessage],
    records: Sequence[Compaction],
    config: RunnableConfig,
    store: BaseStore | None,
) -> list[BaseMessage]:
    """The rewritten transcript and what is new, though a parent or a client resent it all."""
    if in_subgraph(config):
        drop_forged_marks(messages, records, ThreadStorage.of(config, store))
        messages = subgraphs.from_parent(messages)
    return without_repeats(messages, records)


def _rewritten(plan: Plan, old: Sequence[BaseMessage], skip: int) -> list[BaseMessage]:
    """The new transcript, in which the digest and each stub say where their originals are."""
    assert plan.record
    saved_in = plan.record["id"]

    def kept(message: BaseMessage) -> BaseMessage:
        marks = marks_of(message)
        if marks.get("role") == "digest" and plan.touched:
            return marked(message, saves=[*originals.saved_in(old), saved_in])
        if "ref" in marks and "saved_in" not in marks:
            return marked(message, saved_in=saved_in)
        # `marked` vouches for the messages that the view has made.
        return marked(message) if marks and "type" not in message.model_fields_set else message

    new = [*map(kept, (*plan.draft.system[skip:], *plan.draft.messages))]
    return (
        subgraphs.for_parent(old, new, saved_in) if in_subgraph(plan.draft.request.config) else new
    )


def _surviving(docs: Sequence[Document | str], carrier: BaseMessage) -> list[Document | str]:
    texts = {found.text for found in documents_in(carrier)}
    return [doc for doc in docs if (doc if isinstance(doc, str) else doc.page_content) in texts]
