"""Loopback servers that are as strict as the providers whose APIs they speak.

    with OpenAIChat(window=4_000) as server:
        server.script(Reply(calls=[("lookup", {"order": 7})]), Reply("It has shipped."))
        llm = server.model(max_tokens=100)  # A real ChatOpenAI.
        ...
        assert not server.rejections

Once the script runs out, `server.answer(request)` replies. Each server counts for itself, shares
no code with the package, and keeps every request in `server.requests`.
"""

from tests.support.providers.anthropic import Anthropic
from tests.support.providers.gemini import Gemini
from tests.support.providers.openai_chat import OpenAIChat
from tests.support.providers.openai_responses import OpenAIResponses
from tests.support.providers.server import Failure, Provider, Reply, Request

PROVIDERS = (OpenAIChat, OpenAIResponses, Anthropic, Gemini)

__all__ = [
    "PROVIDERS",
    "Anthropic",
    "Failure",
    "Gemini",
    "OpenAIChat",
    "OpenAIResponses",
    "Provider",
    "Reply",
    "Request",
]
