"""Turn an error reply into the exceptions that its provider's real client raises."""

import binascii
import json
import struct

from langchain_aws import ChatBedrockConverse
from langchain_ollama import ChatOllama

from tests.support.providers import Anthropic, Failure, Gemini, OpenAIChat, OpenAIResponses

_SERVERS = {
    "anthropic": Anthropic,
    "gemini": Gemini,
    "vertex": Gemini,
    "openai-responses": OpenAIResponses,
}


def raised_by(provider, status, body):
    """Give the exceptions for a plain and a streamed call; status 200 means inside a stream.

    A body that is only a message is put in its provider's envelope. Providers without a client
    here are reached through `ChatOpenAI`, as their users reach them.
    """
    with _SERVERS.get(provider, OpenAIChat)() as server:
        # A body in OpenAI's envelope came from Bedrock's OpenAI-compatible endpoint.
        if provider == "bedrock" and (isinstance(body, str) or "error" not in body):
            llm = _bedrock(server, status, body)
        elif provider == "ollama":
            server.pages["/api/chat"] = Failure(status, {"error": body})
            llm = ChatOllama(model="llama3.2", base_url=server.url)
        else:
            if isinstance(body, str):
                body = server.error(body)
            elif status == 200 and not {"error", "response"} & set(body):
                body = {"error": body}
            server.answer = lambda request: Failure(status, body)
            llm = server.model()
        calls = [lambda: list(llm.stream("Hello.")), lambda: llm.invoke("Hello.")]
        return [_caught(call) for call in calls[: 1 if status == 200 else 2]]


def _caught(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("The client raised nothing.")


def _bedrock(server, status, body):
    body = {"message": body} if isinstance(body, str) else body
    name = "ThrottlingException" if status == 429 else "ValidationException"
    failure = Failure(status, body, headers={"x-amzn-ErrorType": name})
    for operation in ("converse", "converse-stream"):
        server.pages[f"/model/anthropic.claude-sonnet-4-6/{operation}"] = (
            Failure(200, _exception_frame(body)) if status == 200 else failure
        )
    return bedrock_model(server, "anthropic.claude-sonnet-4-6")


def bedrock_model(server, name, **settings):
    """Build a Bedrock client with made-up keys, so that boto3 looks nowhere for real ones."""
    return ChatBedrockConverse(
        model=name,
        endpoint_url=server.url,
        region_name="us-east-1",
        aws_access_key_id="unused",
        aws_secret_access_key="unused",
        max_retries=0,
        **settings,
    )


def _exception_frame(body):
    """Encode one frame of AWS's binary event stream."""
    fields = {b":message-type": b"exception", b":exception-type": b"validationException"}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in fields.items()
    )
    payload = json.dumps(body).encode()
    frame = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    frame += struct.pack(">I", binascii.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", binascii.crc32(frame))
