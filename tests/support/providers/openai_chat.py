"""OpenAI's chat completions API, which most self-hosted servers speak too."""

import json

from langchain_openai import ChatOpenAI

from tests.support.providers.rules import Message
from tests.support.providers.server import Provider


def read_content(role, content):
    role = "system" if role == "developer" else role
    if not isinstance(content, list):
        return Message(role, content or "")
    text = "".join(part.get("text", "") for part in content)
    return Message(role, text, images=sum("image" in part["type"] for part in content))


class OpenAIChat(Provider):
    name = "gpt-4.1"

    def model(self, **settings):
        defaults = {"model": self.name, "api_key": "unused", "max_retries": 0, "stream_usage": True}
        return ChatOpenAI(base_url=f"{self.url}/v1", **defaults | settings)

    def read(self, request):
        messages = []
        for sent in request.body["messages"]:
            message = read_content(sent["role"], sent.get("content"))
            message.answers = sent.get("tool_call_id")
            message.calls = [
                (call["id"], call["function"]["name"], call["function"]["arguments"])
                for call in sent.get("tool_calls") or ()
            ]
            if legacy := sent.get("function_call"):
                message.calls = [(legacy["name"], legacy["name"], legacy["arguments"])]
            elif message.role == "function":
                message.role, message.answers = "tool", sent["name"]
            messages.append(message)
        return messages

    def reply_cap(self, body):
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def error(self, message, code=None):
        return {"error": {"message": message, "type": "invalid_request_error", "code": code}}

    def overflow(self, prompt, cap):
        return self.error(
            f"This model's maximum context length is {self.window} tokens. However, you requested "
            f"{prompt + cap} tokens ({prompt} in the messages, {cap} in the completion).",
            "context_length_exceeded",
        )

    def whole(self, request, reply):
        message = {"role": "assistant", "content": reply.text or None}
        if reply.calls:
            message["tool_calls"] = [
                {
                    "id": f"call_{request.number}_{index}",
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for index, (name, arguments) in enumerate(reply.calls)
            ]
        stop = reply.stop or ("tool_calls" if reply.calls else "stop")
        prompt = request.tokens if reply.input_tokens is None else reply.input_tokens
        return {
            "id": f"chatcmpl-{request.number}",
            "object": "chat.completion",
            "created": 0,
            "model": request.body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": stop}],
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": reply.output_tokens,
                "total_tokens": prompt + reply.output_tokens,
            },
        }

    def events(self, request, reply):
        whole = self.whole(request, reply)
        [choice] = whole["choices"]
        envelope = whole | {"object": "chat.completion.chunk", "choices": [], "usage": None}

        def chunk(stop=None, **delta):
            return envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": stop}]}

        yield chunk(role="assistant", content="")
        for piece in reply.pieces:
            yield chunk(content=piece)
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            yield chunk(tool_calls=[call | {"index": index}])
        yield chunk(choice["finish_reason"])
        if request.body.get("stream_options", {}).get("include_usage"):
            yield envelope | {"usage": whole["usage"]}
        yield "[DONE]"
