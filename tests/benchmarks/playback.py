"""Play one recorded conversation through one contender, and score what reaches the model."""

from collections import Counter
from dataclasses import dataclass, field

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from langchain_context_budget import forget
from tests.benchmarks.contenders import Setting
from tests.benchmarks.needs import holds, text_of
from tests.benchmarks.provider import SUMMARY_ROOM, Strict, prompt_tokens

CACHED, SUMMARIZER, OUTPUT = 0.1, 0.25, 5


@dataclass
class Outcome:
    """One run. `model` and `summarizer` are their bills, and `lost` has (position, value) pairs."""

    calls: int = 0
    no_task: int = 0
    no_latest: int = 0
    needed: int = 0
    lost: list = field(default_factory=list)
    model: Counter = field(default_factory=Counter)
    summarizer: Counter = field(default_factory=Counter)
    error: str | None = None

    @property
    def costs(self):
        """The parts of the cost, in fresh input tokens of the model."""
        return {
            "cached": CACHED * self.model["cached"],
            "fresh": self.model["fresh"],
            "summarizer in": SUMMARIZER * (self.summarizer["cached"] + self.summarizer["fresh"]),
            "summarizer out": SUMMARIZER * OUTPUT * self.summarizer["output"],
        }

    @property
    def cost(self):
        return sum(self.costs.values())


class Playback(AgentMiddleware):
    """Stands in for the model's replies and, in an agent, for its tools."""

    def __init__(self, conversation, needs):
        self.conversation, self.needs, self.outcome = conversation, needs, Outcome()
        self.delivered = set()

    def pending(self):
        """The messages ahead of the next reply that have not been handed over."""
        calls, done = self.conversation.calls, self.outcome.calls
        since = self.conversation.messages[calls[done - 1] + 1 if done else 0 : calls[done]]
        return [m.model_copy() for m in since if m.id not in self.delivered]

    def answer(self, request):
        conversation, outcome = self.conversation, self.outcome
        at = conversation.calls[outcome.calls]
        said = [m.text for m in request if m.type == "human"]
        outcome.calls += 1
        outcome.no_task += not any(conversation.task.text in text for text in said)
        outcome.no_latest += not any(conversation.latest(at).text in text for text in said)
        if values := self.needs[at]:
            sent = text_of(request)
            outcome.needed += len(values)
            outcome.lost += [(at, value) for value in values if not holds(sent, value)]
        last = at == conversation.calls[-1]
        return AIMessage("Done.") if last else conversation.messages[at]

    def wrap_tool_call(self, request, handler):
        calls, done = self.conversation.calls, self.outcome.calls
        reply, *since = self.conversation.messages[calls[done - 1] : calls[done]]
        own = request.tool_call["id"]
        messages = [m for m in since if m.type == "tool" and m.tool_call_id == own]
        if own == reply.tool_calls[-1]["id"]:  # A user may speak before the agent's next call.
            messages += [m for m in since if m.type != "tool"]
        self.delivered.update(m.id for m in messages)
        return Command(update={"messages": [m.model_copy() for m in messages]})


class _Live:
    """A serializer that keeps objects as they are. Checkpoints here only carry state over."""

    def dumps_typed(self, value):
        return "live", value

    def loads_typed(self, data):
        return data[1]


def play(build, conversation, window, needs, summarize):
    playback = Playback(conversation, needs)
    outcome = playback.outcome
    setting = Setting(
        model=Strict(answer=playback.answer, window=window, bill=outcome.model.update),
        summarizer=Strict(
            answer=summarize, window=window, max_tokens=SUMMARY_ROOM, bill=outcome.summarizer.update
        ),
        window=window,
        tools=conversation.tools,
        system=conversation.system,
        fixed=conversation.size(),
        count=prompt_tokens,
        outer=[playback],
        checkpointer=InMemorySaver(serde=_Live()),
    )
    forget("thread")  # What an earlier play paid for outlives it.
    graph = build(setting)
    config = {"configurable": {"thread_id": "thread"}, "recursion_limit": 100_000}
    try:
        while outcome.calls < len(conversation.calls):
            graph.invoke({"messages": playback.pending()}, config, durability="exit")
    except Exception as error:
        outcome.error = f"call {outcome.calls + 1}: {type(error).__name__}: {error}"
    return outcome
