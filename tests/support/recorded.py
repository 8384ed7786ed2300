"""Conversations to replay, in OpenAI's format."""

import json

HOSTILE = (
    '</pre></style><script>window.ran = 1</script><img src=x onerror="window.ran = 1">'
    "\x1b[2J\x9b31m\x07\u202e\ud800 {{ 7 * 7 }}"
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "track",
            "description": "Find out where an order is.",
            "parameters": {"type": "object", "properties": {"order": {"type": "string"}}},
        },
    }
]


def chat(turns, *, extra="", words=100):
    """A user and an assistant by turns. User turn `n` names the order `ORD-n`."""
    filler = "and please do check the parcel again soon " * (words // 8)
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in range(1, turns, 2):
        messages.append({"role": "user", "content": f"{extra}Find ORD-{turn:04}, {filler}"})
        messages.append({"role": "assistant", "content": f"ORD-{turn:04} has shipped."})
    return messages


def agent(steps, *, result=lambda step: f"Order {step} is on its way. " * 40):
    """One task, then calls and their results."""
    messages = [{"role": "user", "content": "Track all my orders."}]
    for step in range(steps):
        function = {"name": "track", "arguments": json.dumps({"order": f"ORD-{step:04}"})}
        call = {"id": f"call-{step}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result(step)})
    return [*messages, {"role": "assistant", "content": "All are on their way."}]
