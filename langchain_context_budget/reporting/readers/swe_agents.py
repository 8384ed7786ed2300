"""Read the trajectories of SWE-agent and mini-swe-agent.

Where the agent wrote its commands as text, their output was sent as user messages, and stays so.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from langchain_context_budget.messages.text import content_text, text_of
from langchain_context_budget.reporting.readers.dialects import messages_of
from langchain_context_budget.reporting.readers.message_lists import transcript_of
from langchain_context_budget.reporting.readers.saved import Saved, Transcript, numbered, reading


def is_swe_agent(value: dict[str, Any]) -> bool:
    """Whether an object is a `.traj` file of SWE-agent."""
    return "trajectory" in value and isinstance(value.get("history"), list)


def read_swe_agent(saved: Saved) -> Iterator[Transcript]:
    """The `history` of each agent, with its demonstrations as system messages."""
    agents = defaultdict[str, list[Saved]](list)
    for place, message in numbered(saved.place, "message", saved.value["history"]):
        with reading(place):
            agent = message.get("agent") or next(iter(agents), "")
            if message.get("is_demo"):
                shown = messages_of([Saved(place, message)])
                message = {"role": "system", "content": "\n".join(map(text_of, shown))}
            agents[agent].append(Saved(place, message))
    return (transcript_of(saved, messages) for messages in agents.values())


def is_mini(value: dict[str, Any]) -> bool:
    """Whether an object is a `.traj.json` file of mini-swe-agent."""
    match value:
        case {"messages": list(), "trajectory_format": str(name)}:
            return name.startswith("mini-swe-agent")
        case {"messages": list(), "info": {"exit_status": _}}:
            return True
    return False


def read_mini(saved: Saved) -> Iterator[Transcript]:
    """The `messages`, without the one that records how the run ended. No model saw that."""
    messages = numbered(saved.place, "message", saved.value["messages"])
    submission = (saved.value.get("info") or {}).get("submission")
    match saved.value["messages"]:
        case [*_, {"role": "exit"} | {"role": "user", "extra": {"exit_status": _}}]:
            messages.pop()
        case [_, *_, {"role": "user", "content": last}] if content_text(last) == submission:
            messages.pop()
    yield transcript_of(saved, messages)
