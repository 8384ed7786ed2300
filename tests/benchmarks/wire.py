"""Turn a recorded request body into the model, messages and keywords that a user would hold."""

import json
from functools import cache

from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from pydantic.alias_generators import to_camel

ENDPOINTS = {
    "deepseek": "https://api.deepseek.com",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openai": "https://api.openai.com/v1",
    "xai": "https://api.x.ai/v1",
}
ROLES = {"system": SystemMessage, "developer": SystemMessage, "user": HumanMessage}


@cache
def client(provider, api, model, vertex):
    """A real client, which is never called."""
    if provider == "anthropic":
        return ChatAnthropic(model=model, api_key="unused", base_url="https://api.anthropic.com")
    if provider == "google":
        # A Vertex AI client looks for credentials as it is built, so the flag is set after.
        llm = ChatGoogleGenerativeAI(model=model, api_key="unused", vertexai=False)
        return llm.model_copy(update={"vertexai": vertex})
    return ChatOpenAI(
        model=model,
        api_key="unused",
        base_url=ENDPOINTS[provider],
        use_responses_api=api == "responses",
    )


def call_of(record):
    """The messages and keywords of a recorded call."""
    read = {"chat": chat, "responses": responses, "messages": anthropic, "generateContent": gemini}
    return read[record["api"]](record["request"])


def chat(body):
    messages = []
    for item in body["messages"]:
        content, name = item.get("content") or "", item.get("name")
        if item["role"] == "assistant":
            calls = [
                tool_call(call["id"], **call["function"]) for call in item.get("tool_calls") or ()
            ]
            extras = picked(item, "reasoning_content")
            messages.append(
                AIMessage(content, tool_calls=calls, name=name, additional_kwargs=extras)
            )
        elif item["role"] == "tool":
            messages.append(ToolMessage(content, tool_call_id=item["tool_call_id"]))
        else:
            messages.append(ROLES[item["role"]](content, name=name))
    return messages, picked(body, "tools", "tool_choice", "response_format", "parallel_tool_calls")


def responses(body):
    items = body["input"]
    messages = [SystemMessage(body["instructions"])] if body.get("instructions") else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if item.get("type") == "function_call_output":
            messages.append(ToolMessage(item["output"], tool_call_id=item["call_id"]))
        elif item.get("role") in ROLES:
            messages.append(ROLES[item["role"]](item["content"]))
        else:  # Consecutive output items make one reply.
            if not (messages and isinstance(messages[-1], AIMessage)):
                messages.append(AIMessage([]))
            content = item["content"] if "role" in item else [item]
            messages[-1].content += [content] if isinstance(content, str) else content
            if item.get("type") == "function_call":
                call = tool_call(item["call_id"], item["name"], item["arguments"])
                messages[-1].tool_calls.append(call)
    return messages, picked(
        body, "tools", "tool_choice", "text", "reasoning", "parallel_tool_calls"
    )


def anthropic(body):
    messages = [SystemMessage(body["system"])] if body.get("system") else []
    for item in body["messages"]:
        content = item["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if item["role"] == "assistant":
            uses = [block for block in blocks if block["type"] == "tool_use"]
            calls = [{"id": use["id"], "name": use["name"], "args": use["input"]} for use in uses]
            messages.append(AIMessage(content, tool_calls=calls))
            continue
        results = [block for block in blocks if block["type"] == "tool_result"]
        messages += [ToolMessage(r["content"], tool_call_id=r["tool_use_id"]) for r in results]
        if rest := [block for block in blocks if block["type"] != "tool_result"]:
            messages.append(ROLES[item["role"]](rest))
    return messages, picked(
        body, "tools", "tool_choice", "thinking", "output_config", "output_format"
    )


def gemini(body):
    system = (body.get("systemInstruction") or {}).get("parts")
    messages = [SystemMessage([part["text"] for part in system])] if system else []
    for item in body["contents"]:
        blocks, calls, signatures = [], [], {}
        for part in map(camel, item["parts"]):
            signature = part.get("thoughtSignature")
            if call := part.get("functionCall"):
                calls.append(
                    {"id": str(len(calls)), "name": call["name"], "args": call.get("args") or {}}
                )
                signatures |= {calls[-1]["id"]: signature} if signature else {}
            elif result := part.get("functionResponse"):
                text = json.dumps(result.get("response"), ensure_ascii=False)
                media = [gemini_media(camel(inner)) for inner in result.get("parts") or ()]
                messages.append(ToolMessage([text, *media] if media else text, tool_call_id="0"))
            elif "inlineData" in part:
                blocks.append(gemini_media(part))
            elif part.get("thought"):
                blocks.append(
                    {"type": "thinking", "thinking": part.get("text", ""), "signature": signature}
                )
            else:
                blocks.append(
                    {
                        "type": "text",
                        "text": part.get("text", ""),
                        "extras": {"signature": signature},
                    }
                )
        if item["role"] == "model":
            extras = {"__gemini_function_call_thought_signatures__": signatures}
            messages.append(AIMessage(blocks, tool_calls=calls, additional_kwargs=extras))
        elif blocks:
            messages.append(HumanMessage(blocks))
    config, tools = camel(body.get("generationConfig") or {}), body.get("tools") or []
    return messages, {
        "tools": [tools] if isinstance(tools, dict) else tools,
        "response_json_schema": config.get("responseJsonSchema") or config.get("responseSchema"),
    }


def gemini_media(part):
    blob = camel(part.get("inlineData") or part["fileData"])
    return {"type": "media", "mime_type": blob["mimeType"], "data": blob.get("data")}


def tool_call(id_, name, arguments):
    parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    return {"type": "tool_call", "id": id_, "name": name, "args": parsed or {}}


def picked(body, *names):
    return {name: body[name] for name in names if body.get(name) is not None}


def camel(fields):
    return {to_camel(name) if "_" in name else name: value for name, value in fields.items()}
