"""One conversation about the tides, in each format. `TOLD` is its right reading."""

import json

PROMPT, ASK, ANSWER = "Advise sailors.", "When is high tide at Oban and Wick?", "At 6 and at 9."
THANKS, BYE = "Good, we sail at 5.", "Fair winds."
PORTS = {"Oban": "06:00", "Wick": "09:00"}
TOLD = [
    f"system: {PROMPT}",
    f"human: {ASK}",
    "ai: tide(Oban) tide(Wick)",
    "tide(Oban): 06:00",
    "tide(Wick): 09:00",
    f"ai: {ANSWER}",
    f"human: {THANKS}",
    f"ai: {BYE}",
]
TOOL = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {}}}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def function(port):
    return {"name": "tide", "arguments": json.dumps({"port": port})}


CHAT = [
    said("system", PROMPT),
    said("user", ASK),
    said("assistant", "", tool_calls=[{"id": p, "function": function(p)} for p in PORTS]),
    *(said("tool", time, tool_call_id=port) for port, time in PORTS.items()),
    said("assistant", ANSWER),
    said("user", THANKS),
    said("assistant", BYE),
]
REPLIES = (7, 2, 5)
"""Where the model was called. Tracers do not keep the order."""


def started(at):
    return f"2026-05-01T08:00:0{at}Z"


def gemini(call="functionCall", result="functionResponse", **nulls):
    def content(role, *parts):
        return {"role": role, "parts": [{**nulls, **part} for part in parts]}

    results = ({"name": "tide", "response": {"result": time}} for time in PORTS.values())
    return [
        content("user", {"text": ASK}),
        content("model", *({call: {"name": "tide", "args": {"port": port}}} for port in PORTS)),
        content("user", *({result: one} for one in results)),
        content("model", {"text": "Both are known.", "thought": True}, {"text": ANSWER}),
        content(None, {"text": THANKS}),
        content("model", {"text": BYE}),
    ]


CONVERSE = [
    said("user", [{"text": ASK}, {"cachePoint": {"type": "default"}}]),
    said(
        "assistant",
        [{"toolUse": {"toolUseId": p, "name": "tide", "input": {"port": p}}} for p in PORTS],
    ),
    said(
        "user",
        [{"toolResult": {"toolUseId": p, "content": [{"text": t}]}} for p, t in PORTS.items()],
    ),
    said("assistant", [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": ANSWER}]),
    said("user", [{"guardContent": {"text": {"text": THANKS}}}]),
    said("assistant", [{"text": BYE}]),
]


def invocation(at, request=None, response=None):
    request = request or {"system": [{"text": PROMPT}], "messages": CONVERSE[:at]}
    response = response or {"output": {"message": CONVERSE[at]}, "stopReason": "end_turn"}
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": started(0),
        "input": {"inputBodyJson": request},
        "output": {"outputBodyJson": response},
    }


def sharegpt(*middle):
    turns = [("human", ASK), *middle, ("gpt", ANSWER), ("human", THANKS), ("gpt", BYE)]
    return {
        "system": PROMPT,
        "tools": json.dumps([TOOL]),
        "conversations": [{"from": speaker, "value": value} for speaker, value in turns],
    }


def item(payload):
    return {"type": "response_item", "payload": payload}


def spoken(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", **said(role, [{"type": kind, "text": text} for text in texts])}


HEADER = {"type": "session_meta", "payload": {"id": "s", "base_instructions": {"text": PROMPT}}}
ITEMS = [
    spoken("user", ASK),
    {"type": "reasoning", "summary": [], "encrypted_content": "c2VhbGVk"},
    *({"type": "function_call", "call_id": port, **function(port)} for port in PORTS),
    *({"type": "function_call_output", "call_id": p, "output": t} for p, t in PORTS.items()),
    spoken("assistant", ANSWER),
    spoken("user", THANKS),
    spoken("assistant", BYE),
]


def run(at, messages=CHAT, **fields):
    return {
        "run_type": "llm",
        "trace_id": f"trace-{at > 5}",
        "start_time": started(at),
        "inputs": {"messages": messages[:at]},
        "outputs": {"choices": [{"message": messages[at]}]},
        **fields,
    }


def generation(at):
    definition = said("tool", {"type": "function", "function": TOOL})
    return {
        "type": "GENERATION",
        "traceId": "t",
        "startTime": started(at),
        "input": json.dumps(json.dumps([*CHAT[:at], definition])),
        "output": CHAT[at],
    }


def otel_message(message):
    calls = message.get("tool_calls", ())
    parts = [{"type": "tool_call", "id": call["id"], **call["function"]} for call in calls]
    if message["role"] == "tool":
        answer = {"id": message["tool_call_id"], "response": message["content"]}
        parts = [{"type": "tool_call_response", **answer}]
    return {"role": message["role"], "parts": parts or [{"type": "text", **message}]}


def gen_ai(at):
    return {
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": PROMPT}]),
        "gen_ai.input.messages": json.dumps([*map(otel_message, CHAT[1:at])]),
        "gen_ai.output.messages": json.dumps([otel_message(CHAT[at])]),
    }


def flat(name, value):
    if not isinstance(value, dict | list):
        return {name: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, inner in pairs for k, v in flat(f"{name}.{key}", inner).items()}


def openinference(at):
    def wrapped(message):
        calls = [{"tool_call": call} for call in message.get("tool_calls", ())]
        return {"message": {**message, "tool_calls": calls}}

    lists = {"input_messages": CHAT[:at], "output_messages": [CHAT[at]]}
    return flat("llm", {name: [*map(wrapped, messages)] for name, messages in lists.items()})


def openllmetry(at):
    return flat("gen_ai", {"prompt": CHAT[:at], "completion": [CHAT[at]]})


def span(attributes, at=0):
    context = {"trace_id": "0x1", "span_id": f"0x{at}"}
    return {"context": context, "start_time": started(at), "attributes": attributes}


def otlp(attributes):
    def one(at):
        pairs = [{"key": k, "value": {"stringValue": v}} for k, v in attributes(at).items()]
        return {"traceId": "1", "spanId": "2", "startTimeUnixNano": f"{at}000", "attributes": pairs}

    return {"resourceSpans": [{"scopeSpans": [{"spans": [*map(one, REPLIES)]}]}]}


def jaeger(trace, attributes):
    tags = [{"key": key, "value": value} for key, value in attributes.items()]
    return {"traceID": trace, "spans": [{"traceID": trace, "spanID": "1", "tags": tags}]}


def swe_agent(message):
    if "tool_call_id" in message:
        message = said("tool", message["content"], tool_call_ids=[message["tool_call_id"]])
    return {**message, "agent": "main"}


def linked(*lines):
    """Lines of Claude Code, each the child of the one before it unless it says otherwise."""
    return [
        {"parentUuid": str(at - 1) if at else None, "uuid": str(at), "sessionId": "s", **line}
        for at, line in enumerate(lines)
    ]


def user(content, **fields):
    return {"type": "user", "message": said("user", content), **fields}


def reply(name, block, **fields):
    block = {"type": "text", "text": block} if isinstance(block, str) else block
    return {"type": "assistant", "message": said("assistant", [block], id=name), **fields}


def use(port, **fields):
    block = {"type": "tool_use", "id": port, "name": "tide", "input": {"port": port}}
    return reply("calls", block, **fields)


def result(port, **fields):
    return user([{"type": "tool_result", "tool_use_id": port, "content": PORTS[port]}], **fields)


CLAUDE_CODE = [
    {"type": "a-kind-that-is-new", "sessionId": "s"},
    *linked(
        user(PROMPT, isMeta=True),
        user(ASK),
        use("Oban"),
        use("Wick"),
        result("Oban", parentUuid="2"),
        result("Wick", parentUuid="3"),
        user("Check the almanac.", isSidechain=True, parentUuid=None),
        reply("answer", ANSWER, parentUuid="5"),
        {"type": "system", "subtype": "compact_boundary", "parentUuid": None},
        user("They asked about tides.", isCompactSummary=True),
        user(THANKS),
        reply("bye", BYE),
    ),
]


def node(role, content, **fields):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    return {
        "author": {"role": role, "name": fields.pop("name", None)},
        "content": content,
        **fields,
    }


def tree(*messages, title="Tides"):
    """A conversation of ChatGPT's, with one branch."""
    nodes = enumerate([None, *messages])
    mapping = {f"n{at}": {"message": m, "parent": f"n{at - 1}" if at else None} for at, m in nodes}
    return {"title": title, "mapping": mapping, "current_node": f"n{len(messages)}"}


CHATGPT = tree(
    node("system", ""),
    node("user", {"content_type": "user_editable_context", "user_instructions": PROMPT}),
    node("user", ASK),
    node("assistant", {"content_type": "thoughts", "thoughts": [{"content": "Look it up."}]}),
    node("assistant", {"content_type": "reasoning_recap", "content": "Thought for 2s"}),
    node("assistant", {"content_type": "code", "text": "tides()"}, recipient="python"),
    node("tool", {"content_type": "execution_output", "text": "6"}, name="python"),
    node("tool", ", 9", name="python"),
    node("assistant", ANSWER),
)

_CALLS = [function(port) for port in PORTS]
_OBSERVED = [("observation", time) for time in PORTS.values()]
_ROOT = {"run_type": "chain", "id": "r", "inputs": {"question": ASK}, "outputs": {}}
_TRACE = {"id": "t", "timestamp": started(0), "projectId": "p", "input": ASK}
SAMPLES = {
    "claude code": CLAUDE_CODE,
    "codex": [HEADER, {"type": "event_msg", "payload": {"message": ASK}}, *map(item, ITEMS)],
    "early codex": [
        {"id": "s", "timestamp": started(0), "instructions": None},
        {"record_type": "state"},
        spoken("developer", PROMPT),
        *ITEMS,
    ],
    "gemini rest": {"systemInstruction": {"parts": [{"text": PROMPT}]}, "contents": gemini()},
    "gemini client": {
        "config": {"system_instruction": PROMPT},
        "contents": gemini("function_call", "function_response", text=None, inline_data=None),
    },
    "converse": {"system": [{"text": PROMPT}], "messages": CONVERSE},
    "bedrock log": [*map(invocation, (5, 1, 3))],
    "cloudwatch": {"events": [{"message": json.dumps(invocation(at))} for at in (1, 3, 5)]},
    "llama-factory": [sharegpt(("function_call", json.dumps(_CALLS)), *_OBSERVED)],
    "hermes": sharegpt(
        ("gpt", "".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in _CALLS)),
        *_OBSERVED,
    ),
    "swe-agent": {"trajectory": [{"action": "tide"}], "history": [*map(swe_agent, CHAT)]},
    "mini-swe-agent": {
        "trajectory_format": "mini-swe-agent-1.1",
        "messages": [*CHAT, said("exit", "Submitted")],
    },
    "early mini-swe-agent": {
        "info": {"exit_status": "Submitted", "submission": "a diff"},
        "messages": [*CHAT, said("user", "a diff")],
    },
    "mini-swe-agent on responses": {
        "trajectory_format": "mini-swe-agent-1.1",
        "messages": [*CHAT[:2], {"object": "response", "output": ITEMS[1:4]}, *ITEMS[4:]],
    },
    "langsmith runs": [_ROOT | {"trace_id": "trace-False"}, *map(run, REPLIES)],
    "langsmith tree": {**_ROOT, "child_runs": [{**_ROOT, "child_runs": [*map(run, REPLIES)]}]},
    "langsmith states": [
        {**_ROOT, "id": at, "inputs": {"messages": [["user", ""]]}, "outputs": {"messages": state}}
        for at, state in enumerate([CHAT[:6], CHAT], 1)
    ],
    "langfuse download": {"trace": _TRACE, "observations": [*map(generation, REPLIES)]},
    "langfuse api": {"data": [*map(generation, REPLIES)], "meta": {"page": 1}},
    "langfuse session": {"traces": [{**_TRACE, "observations": [generation(7)]}]},
    "otel console": [span({"http.method": "GET"}), *(span(gen_ai(at), at) for at in REPLIES)],
    "otel event": {**span({}), "events": [{"attributes": gen_ai(7)}]},
    "otlp": otlp(gen_ai),
    "openinference": otlp(openinference),
    "openinference under a chain": [
        span({**openinference(2), "openinference.span.kind": "CHAIN"}, 9),
        span(openinference(7)),
    ],
    "openllmetry": otlp(openllmetry),
    "phoenix": {"context.span_id": "1", **flat("attributes", openinference(7))},
    "jaeger": {"data": [jaeger("1", {"http.method": "GET"}), jaeger("2", gen_ai(7))]},
}
