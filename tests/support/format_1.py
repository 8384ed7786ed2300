"""One small thread as format 1 stores it, through each entry point.

`python -m tests.support.format_1` wrote the fixture. Once a release has shipped the format, a test
that fails on the fixture calls for a migration, and never for writing it again.
"""

import json
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage, messages_from_dict
from langgraph.store.memory import InMemoryStore

from langchain_context_budget import Budget
from langchain_context_budget.messages.marks import ref_of
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.agents import agent_on, stored, thread
from tests.support.conversation import prose

PATH = Path(__file__).with_suffix(".json")
ENTRIES = ("wrapper", "node", "middleware")
THREAD = thread("format-1")


def history():
    """Turns to fold, then a result to clip."""
    call = {"name": "read", "args": {"file": "log"}, "id": "call_1"}
    return [
        HumanMessage("Fire the pots."),
        AIMessage(f"Alas, kiln_7 cracked. {prose(50)}"),
        HumanMessage(f"Go on. {prose(400, 1)}"),
        AIMessage("Shall I?"),
        HumanMessage("Read the log."),
        AIMessage("", tool_calls=[call]),
        {"role": "tool", "content": "1," * 600, "tool_call_id": "call_1"},
    ]


def summarize(prompt):
    return "The pots are not fired yet."


def agent(entry, store):
    model = ScriptedChatModel(window=1_200, max_tokens=50)
    return agent_on(entry, model, store=store, summarizer=summarize, budget=Budget()), model


def opened(kept):
    """The state and the store that one part of the fixture describes."""
    store = InMemoryStore()
    for namespace, key, value in kept["store"]:
        store.put(tuple(namespace), key, value)
    messages = messages_from_dict([{"type": m["type"], "data": m} for m in kept["messages"]])
    return {"messages": messages, "compactions": kept["compactions"]}, store


def _written(entry):
    graph, model = agent(entry, store := InMemoryStore())
    state = graph.invoke({"messages": history()}, THREAD)
    return {
        "messages": [
            m.model_dump(exclude_defaults=True) | {"type": m.type} for m in state["messages"]
        ],
        "compactions": state["compactions"],
        "store": [[item.namespace, item.key, item.value] for item in stored(store)],
        "sent": [message.text for message in model.requests[-1]],
        "ref": ref_of(history()[1]),
    }


if __name__ == "__main__":
    PATH.write_text(json.dumps({entry: _written(entry) for entry in ENTRIES}) + "\n")
