"""Anthropic's Messages API, with its rules for thinking, server tools, citations and compaction."""

import hashlib
import json
import re

from langchain_anthropic import ChatAnthropic

from tests.support.providers.rules import Message, require
from tests.support.providers.server import Provider


class Anthropic(Provider):
    name = "claude-sonnet-5-5"
    ratio = 1.3
    named_events = True

    def model(self, **settings):
        defaults = {"model": self.name, "api_key": "unused", "max_retries": 0, "max_tokens": 256}
        return ChatAnthropic(base_url=self.url, **defaults | settings)

    def read(self, request):
        body = request.body
        _check_blocks(body)
        _check_citations(body)
        _check_thinking_is_passed_back(body)
        system = [_message("system", _blocks(body["system"]))] if body.get("system") else []
        messages, last_thought = list(system), None
        for position, sent in enumerate(body["messages"]):
            blocks = _blocks(sent["content"])
            for index, block in enumerate(blocks):
                if block["type"] == "text":
                    require(block["text"].strip(), "Text blocks must not be blank.")
                elif block["type"] == "compaction":
                    is_first = position == index == 0
                    require(is_first or not block.get("signature"), "compaction_block_misplaced")
                    messages = [*system, Message("user", block["content"])]
                    last_thought = None
                elif block["type"] == "thinking" and _binds_thinking(body["model"]):
                    _check_thinking(block, _prefix(body, messages), last_thought)
                    last_thought = block["signature"].partition(".")[0]
                elif block["type"] == "tool_result":
                    messages.append(_message("tool", _blocks(block.get("content", ""))))
                    messages[-1].answers = block["tool_use_id"]
            rest = [block for block in blocks if block["type"] not in ("tool_result", "compaction")]
            if rest or not blocks:
                messages.append(_message(sent["role"], rest))
            elif blocks[-1]["type"] == "compaction":
                messages.append(Message("assistant", "(compacted)"))
        return messages

    def reply_cap(self, body):
        return body["max_tokens"]

    def error(self, message):
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}

    def overflow(self, prompt, cap):
        if prompt > self.window:
            return self.error(f"prompt is too long: {prompt} tokens > {self.window} maximum")
        return self.error(
            f"input length and `max_tokens` exceed context limit: {prompt} + {cap} > {self.window}"
        )

    def whole(self, request, reply):
        content = []
        if reply.compaction:
            content.append({"type": "compaction", "content": reply.compaction})
        if reply.thinking:
            signature = _sign(request, reply.thinking)
            content.append({"type": "thinking", "thinking": reply.thinking, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        for index, (name, arguments) in enumerate(reply.calls):
            call_id = f"toolu_{request.number}_{index}"
            content.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
        prompt = request.tokens if reply.input_tokens is None else reply.input_tokens
        return {
            "id": f"msg_{request.number}",
            "type": "message",
            "role": "assistant",
            "model": request.body["model"],
            "content": content,
            "stop_reason": reply.stop or ("tool_use" if reply.calls else "end_turn"),
            "stop_sequence": None,
            "usage": {"input_tokens": prompt, "output_tokens": reply.output_tokens},
        }

    def events(self, request, reply):
        whole = self.whole(request, reply)
        yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
        unsaid = {"text": "", "thinking": "", "signature": "", "input": {}, "content": None}
        for index, block in enumerate(whole["content"]):
            opened = {key: unsaid.get(key, value) for key, value in block.items()}
            yield {"type": "content_block_start", "index": index, "content_block": opened}
            for delta in _deltas(block, reply):
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": stop, "usage": whole["usage"]}
        yield {"type": "message_stop"}


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _message(role, blocks):
    return Message(
        role,
        "".join(map(_text, blocks)),
        [(b["id"], b["name"], json.dumps(b["input"])) for b in blocks if b["type"] == "tool_use"],
        images=sum(block["type"] == "image" for block in blocks),
    )


def _text(block):
    if block["type"] == "search_result":
        return "".join(map(_text, block["content"]))
    if block["type"] == "document" and block["source"]["type"] == "text":
        return block["source"]["data"]
    return block.get("text", "")


def _all_blocks(body):
    """Every block of the conversation in order, those inside tool results too."""
    for sent in body["messages"]:
        for block in _blocks(sent["content"]):
            yield block
            if block["type"] == "tool_result":
                yield from _blocks(block.get("content", ""))


def _check_blocks(body):
    leading = {block["type"] for block in _blocks(body.get("system") or [])}
    require(leading <= {"text"}, "The top-level `system` takes only text.")
    server_calls = set()
    for block in _all_blocks(body):
        kind, caller = block["type"], block.get("caller") or {}
        if kind in ("server_tool_use", "mcp_tool_use"):
            server_calls.add(block["id"])
        elif kind.endswith("_tool_result"):
            require(block["tool_use_id"] in server_calls, f"A {kind} follows no such call.")
        elif kind == "tool_result":
            kinds = {inner["type"] for inner in _blocks(block.get("content", ""))}
            alone = len(kinds) == 1 or kinds.isdisjoint({"search_result", "tool_reference"})
            require(alone, f"A tool result cannot mix {sorted(kinds)}.")
        if "tool_id" in caller:
            require(caller["tool_id"] in server_calls, "A call's caller is not in the request.")


def _check_citations(body):
    """A citation counts through the request's documents, or through its search results."""
    sources = {"document": [], "search_result": []}
    for block in _all_blocks(body):
        if block["type"] in sources:
            sources[block["type"]].append(block)
        for citation in block.get("citations") or () if block["type"] == "text" else ():
            for kind, blocks in sources.items():
                if (index := citation.get(f"{kind}_index")) is not None:
                    require(index < len(blocks), f"Invalid {kind} index in a citation.")
                    text = _text(blocks[index])
                    require(not text or citation["cited_text"] in text, "A citation is stale.")


def _binds_thinking(model):
    version = re.match(r"claude-[a-z]+-(\d)(?:-(\d))?\b", model)
    return bool(version) and (version[1], version[2] or "0") >= ("5", "1")


def _check_thinking_is_passed_back(body):
    """With a thinking budget, a tool round must open with thinking. DeepSeek wants all of it."""
    thinking = body.get("thinking") or {}
    if thinking.get("type") != "enabled":
        return
    require(thinking.get("budget_tokens", 0) < body["max_tokens"], "`budget_tokens` is too large.")
    openings = []
    for sent in body["messages"]:
        kinds = [block["type"] for block in _blocks(sent["content"])]
        if sent["role"] == "assistant":
            openings += kinds[:1]
        elif "tool_result" not in kinds:
            openings = []
    checked = openings if body["model"].startswith("deepseek") else openings[:1]
    require(set(checked) <= {"thinking"}, "The last assistant turn must start with thinking.")


def _prefix(body, messages):
    """Give all that a signature covers. Moving a cache breakpoint is not an edit."""
    tools = [tool | {"cache_control": None} for tool in body.get("tools", ())]
    return json.dumps(tools, sort_keys=True) + repr(messages)


def _seal(prefix, thinking):
    return hashlib.sha256(ascii((prefix, thinking)).encode()).hexdigest()[:24]


def _sign(request, thinking):
    """Bind thinking to its prefix and, after the dot, to the thinking block before it."""
    earlier = [
        block["signature"].partition(".")[0]
        for sent in request.body["messages"]
        for block in _blocks(sent["content"])
        if block["type"] == "thinking"
    ]
    return f"{_seal(_prefix(request.body, request.messages), thinking)}.{''.join(earlier[-1:])}"


def _check_thinking(block, prefix, last_thought):
    seal, _, follows = block.get("signature", "").partition(".")
    # The oldest thinking may be left out, but none from between two blocks that stay.
    require(
        seal == _seal(prefix, block["thinking"]) and last_thought in (None, follows),
        "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
    )


def _deltas(block, reply):
    if block["type"] == "text":
        return [{"type": "text_delta", "text": piece} for piece in reply.pieces]
    if block["type"] == "thinking":
        return [
            {"type": "thinking_delta", "thinking": block["thinking"]},
            {"type": "signature_delta", "signature": block["signature"]},
        ]
    if block["type"] == "compaction":
        return [{"type": "compaction_delta", "content": block["content"]}]
    return [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
