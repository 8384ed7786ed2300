"""OpenAI's Responses API, with stored responses and reasoning items."""

import json
import re

from tests.support.providers.openai_chat import OpenAIChat, read_content
from tests.support.providers.rules import Message, require

_IMAGE_URL = re.compile(r"https?:\S*|data:image/\w+;base64,[\w+/=]+")
_CALLS = {"function_call": "arguments", "custom_tool_call": "input", "computer_call": None}
"""The kinds of call, and the field that holds the arguments of each."""


class OpenAIResponses(OpenAIChat):
    name = "gpt-5.4"
    named_events = True

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._stored = {}  # A response's id: every item up to its end.
        self._follower = {}  # A reasoning item's id: the id of the item that it led to.

    def model(self, **settings):
        return super().model(use_responses_api=True, **settings)

    def read(self, request):
        items = self._items(request.body)
        self._check_reasoning(items)
        _check_outputs(items)
        instructions = request.body.get("instructions")
        messages = [Message("system", instructions)] if instructions else []
        for item in items:
            kind = item.get("type", "message")
            if kind == "compaction":
                messages = [m for m in messages if m.role == "system"]
                messages.append(Message("user", item["encrypted_content"]))
            elif kind.removesuffix("_output") in _CALLS and kind not in _CALLS:
                output = item["output"]
                messages.append(
                    read_content("tool", [output] if isinstance(output, dict) else output)
                )
                messages[-1].answers = item["call_id"]
            elif kind in _CALLS:
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message("assistant"))
                arguments = item.get(_CALLS[kind], "")
                require(isinstance(arguments, str), f"The arguments of a {kind} are a string.")
                messages[-1].calls.append((item["call_id"], item.get("name", kind), arguments))
            elif kind == "message":
                messages.append(read_content(item["role"], item["content"]))
        return messages

    def _items(self, body):
        previous = body.get("previous_response_id")
        require(previous is None or previous in self._stored, f"No response has id {previous}.")
        items = [*self._stored.get(previous, ()), *body["input"]]
        ids = [item["id"] for item in items if "id" in item]
        require(len(ids) == len(set(ids)), "An item was sent twice.")
        return items

    def _check_reasoning(self, items):
        ids = [item.get("id") for item in items]
        after = dict(zip(ids, [*ids[1:], None], strict=False))
        for reasoning, follower in self._follower.items():
            if reasoning in after:
                require(after[reasoning] == follower, f"{reasoning} lacks the item after it.")
            else:
                require(follower not in after, f"{follower} lacks its reasoning item.")

    def reply_cap(self, body):
        return body.get("max_output_tokens")

    def overflow(self, prompt, cap):
        message = "Your input exceeds the context window of this model."  # It gives no figures.
        return self.error(message, "context_length_exceeded")

    def _output(self, number, reply):
        items = [
            {
                "type": "function_call",
                "id": f"fc_{number}_{index}",
                "call_id": f"call_{number}_{index}",
                "name": name,
                "arguments": json.dumps(arguments),
                "status": "completed",
            }
            for index, (name, arguments) in enumerate(reply.calls)
        ]
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{number}", "role": "assistant"}
            items.insert(0, message | {"status": "completed", "content": content})
        if reply.thinking:
            self._follower = self._follower | {f"rs_{number}": items[0]["id"]}
            summary = [{"type": "summary_text", "text": reply.thinking}]
            items.insert(0, {"type": "reasoning", "id": f"rs_{number}", "summary": summary})
        if reply.compaction:
            compaction = {"type": "compaction", "id": f"cmp_{number}"}
            items.insert(0, compaction | {"encrypted_content": reply.compaction})
        return items

    def whole(self, request, reply):
        output = self._output(request.number, reply)
        self._stored[f"resp_{request.number}"] = [*self._items(request.body), *output]
        prompt = request.tokens if reply.input_tokens is None else reply.input_tokens
        return {
            "id": f"resp_{request.number}",
            "object": "response",
            "created_at": 0,
            "model": request.body["model"],
            "status": "incomplete" if reply.stop else "completed",
            "incomplete_details": reply.stop and {"reason": reply.stop},
            "output": output,
            "text": request.body.get("text", {"format": {"type": "text"}}),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": reply.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + reply.output_tokens,
            },
        }

    def events(self, request, reply):
        for number, (kind, fields) in enumerate(_steps(self.whole(request, reply), reply)):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _check_outputs(items):
    """An output follows its call, and is of the type that answers it."""
    calls = {}
    for item in items:
        kind, call_id = item.get("type", "message"), item.get("call_id")
        if call_id and kind.endswith("_call_output"):
            require(f"{calls.get(call_id)}_output" == kind, f"No call is answered by this {kind}.")
        elif call_id:
            calls[call_id] = kind
        if kind == "computer_call_output":
            url = item["output"].get("image_url", "https:")
            require(_IMAGE_URL.fullmatch(url), "A computer_call_output must be an image.")


def _steps(whole, reply):
    yield "created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(whole["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        unsaid = {"content": [], "summary": [], "arguments": ""}
        opened = {key: unsaid.get(key, value) for key, value in item.items()}
        yield "output_item.added", {"output_index": index, "item": opened}
        if item["type"] == "message":
            at |= {"content_index": 0}
            yield "content_part.added", at | {"part": item["content"][0] | {"text": ""}}
            for piece in reply.pieces:
                yield "output_text.delta", at | {"delta": piece, "logprobs": []}
            yield "output_text.done", at | {"text": reply.text, "logprobs": []}
        elif item["type"] == "reasoning":
            at |= {"summary_index": 0}
            yield "reasoning_summary_part.added", at | {"part": item["summary"][0] | {"text": ""}}
            yield "reasoning_summary_text.delta", at | {"delta": reply.thinking}
        elif item["type"] == "function_call":
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}
