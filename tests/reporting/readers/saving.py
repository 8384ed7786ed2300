"""Read samples as a file holds them, and sum up what was read."""

import json

from langchain_context_budget.reporting.transcripts import transcripts_in


def read(value):
    return transcripts_in(json.loads(json.dumps(value)))


def told(transcript):
    """Each message as a line, with its calls, and with the call that a result answers."""
    calls, lines = {}, []
    for message in transcript.messages:
        speaker = message.type
        if speaker == "tool":
            speaker = calls[message.tool_call_id] + (" failed" if message.status == "error" else "")
        made = {
            call["id"]: f"{call['name']}({', '.join(map(str, call['args'].values()))})"
            for call in getattr(message, "tool_calls", ())
        }
        calls |= made
        lines.append(" ".join(filter(None, [f"{speaker}:", message.text, *made.values()])))
    return lines


def only(value):
    [transcript] = read(value)
    return told(transcript)
