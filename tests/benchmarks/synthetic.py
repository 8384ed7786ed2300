"""Generated conversations and a model that takes no time, for timing everything else."""

import random
from collections.abc import Callable
from itertools import chain, count, cycle, islice

import tiktoken
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from tests.benchmarks.contenders import Setting
from tests.benchmarks.provider import REPLY, Strict

_WORDS = "the a of to in is was for order file test item cost date user line code value".split()  # noqa: SIM905
LOOKUP = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "Look an order up.",
        "parameters": {"type": "object", "properties": {"order": {"type": "string"}}},
    },
}
_serial = count()


def prose(tokens):
    """Text of about this many tokens, with an id in every 40. No cache has seen it before."""
    rng = random.Random(next(_serial))
    lines = (
        f"{' '.join(rng.choices(_WORDS, k=34))} ORD-{rng.randrange(10**6):06}."
        for _ in range(max(tokens // 40, 1))
    )
    return "\n".join(lines)


def excerpts(conversations):
    """A `prose` that quotes real transcripts, since a tokenizer's speed depends on the text."""
    encoding = tiktoken.get_encoding("o200k_base")
    texts = [m.text for c in conversations for m in c.messages]
    random.Random(0).shuffle(texts)
    ids = cycle(chain.from_iterable(map(encoding.encode_ordinary, texts)))
    return lambda tokens: f"{next(_serial)} {encoding.decode([*islice(ids, tokens)])}"


def calling():
    n = next(_serial)
    call = {"name": "lookup", "args": {"order": f"ORD-{n:06}"}, "id": f"call_{n}"}
    return AIMessage("", tool_calls=[call], id=f"ai_{n}")


def turn(tokens=80, write=prose):
    """A tool call, and a result of about this many tokens."""
    call = calling()
    return [
        call,
        ToolMessage(write(tokens), tool_call_id=call.tool_calls[0]["id"], id=f"{call.id}r"),
    ]


def history(messages, tokens=80, write=prose):
    """A task, then turns up to about this many messages."""
    task = HumanMessage(f"Check every order. {prose(40)}", id=f"task_{next(_serial)}")
    return [task, *(message for _ in range(messages // 2) for message in turn(tokens, write))]


class Instant(BaseChatModel):
    """Checks nothing, and reports usage from the length of the request's text."""

    answer: Callable = lambda: AIMessage(prose(240))
    window: int
    max_tokens: int = REPLY

    _llm_type = Strict._llm_type
    _resolve_model_profile = Strict._resolve_model_profile
    bind_tools = Strict.bind_tools

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        reply = self.answer()
        prompt = 50 + sum(len(m.content) // 4 + 10 for m in messages)
        reply.usage_metadata = {
            "input_tokens": prompt,
            "output_tokens": 15,
            "total_tokens": prompt + 15,
        }
        reply.response_metadata = {"model_provider": "instant"}
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        return self._generate(messages)


def setting(window, steps=0, **changes):
    """A setting whose model makes this many tool calls, and then answers."""
    made = count(1)
    model = Instant(
        window=window, answer=lambda: calling() if next(made) <= steps else AIMessage("OK.")
    )
    usual = {
        "summarizer": Instant(window=window),
        "tools": [LOOKUP],
        "result": lambda **_: prose(80),
    }
    return Setting(model=model, window=window, **usual | changes)
