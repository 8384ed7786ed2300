"""Gemini's generateContent API, with thought signatures."""

import base64
import hashlib
import json

from langchain_google_genai import ChatGoogleGenerativeAI

from tests.support.providers.rules import Message, require
from tests.support.providers.server import Provider


class Gemini(Provider):
    name = "gemini-3.5-flash"
    ratio = 1.05
    image_tokens = 1_120

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._signed = set()

    def model(self, **settings):
        defaults = {"model": self.name, "api_key": "unused", "max_retries": 1}  # One attempt.
        return ChatGoogleGenerativeAI(base_url=self.url, **defaults | settings)

    def read(self, request):
        system = request.body.get("systemInstruction")
        messages = [_message("system", system["parts"])] if system else []
        for content in request.body["contents"]:
            parts = content.get("parts", [])
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            for result in results:
                text = "".join(map(_as_text, result["response"].values()))
                messages.append(Message("tool", text, answers=result["name"]))
            if len(results) < len(parts) or not parts:
                role = "assistant" if content["role"] == "model" else "user"
                messages.append(_message(role, parts))
            self._check_signature(parts)
        return messages

    def _check_signature(self, parts):
        """Refuse the placeholder that LangChain sends in place of a signature that was lost."""
        first = next((part for part in parts if "functionCall" in part), None)
        if first and (signature := _sign(first["functionCall"])) in self._signed:
            require(first.get("thoughtSignature") == signature, "A call lacks its signature.")

    def reply_cap(self, body):
        return None  # Gemini limits input and output apart.

    def error(self, message):
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}

    def overflow(self, prompt, cap):
        return self.error(
            f"The input token count ({prompt}) exceeds the maximum number of tokens allowed "
            f"({self.window})."
        )

    def whole(self, request, reply):
        parts = [{"functionCall": {"name": name, "args": args}} for name, args in reply.calls]
        if parts and reply.thinking:
            parts[0]["thoughtSignature"] = _sign(parts[0]["functionCall"])
            self._signed.add(parts[0]["thoughtSignature"])
        if reply.text:
            parts.insert(0, {"text": reply.text})
        if reply.thinking:
            parts.insert(0, {"text": reply.thinking, "thought": True})
        prompt = request.tokens if reply.input_tokens is None else reply.input_tokens
        return self._chunk(parts, finishReason=reply.stop or "STOP") | {
            "usageMetadata": {
                "promptTokenCount": prompt,
                "candidatesTokenCount": reply.output_tokens,
                "totalTokenCount": prompt + reply.output_tokens,
            }
        }

    def events(self, request, reply):
        whole = self.whole(request, reply)
        for part in whole["candidates"][0]["content"]["parts"]:
            pieces = (
                [{"text": piece} for piece in reply.pieces] if set(part) == {"text"} else [part]
            )
            yield from (self._chunk([piece]) for piece in pieces)
        yield whole | self._chunk([{"text": ""}], finishReason=reply.stop or "STOP")

    def _chunk(self, parts, **fields):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **fields}
        return {"candidates": [candidate], "modelVersion": self.name}


def _message(role, parts):
    calls = [part["functionCall"] for part in parts if "functionCall" in part]
    return Message(
        role,
        "".join(part.get("text", "") for part in parts if not part.get("thought")),
        # Gemini pairs a result with its call by name.
        [(call["name"], call["name"], json.dumps(call.get("args", {}))) for call in calls],
        images=sum("inlineData" in part or "fileData" in part for part in parts),
    )


def _as_text(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _sign(call):
    digest = hashlib.sha256(json.dumps([call["name"], call.get("args", {})]).encode())
    return base64.b64encode(digest.hexdigest()[:24].encode()).decode()
