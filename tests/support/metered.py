"""Models and texts for the tests of counting."""

import json
import random

import tiktoken
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI

from langchain_context_budget import Budget, BudgetedChatModel

SENTENCE = "the order was sent on time but a customer asked us to change its address again"
CHINESE = "请把这份订单改到新的地址并且告诉客户预计到达时间我们会尽快处理"


def prose(size, seed=0):
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=size))


def numbers(size, seed=0):
    return " ".join(map(str, random.Random(seed).choices(range(10**7), k=size // 4)))


def records(size, seed=0):
    ids = random.Random(seed).choices(range(10**5), k=size // 16)
    rows = [{"id": id_, "sku": f"A{id_ % 97}-x", "ok": True} for id_ in ids]
    return json.dumps(rows, separators=(",", ":"))


def chinese(size, seed=0):
    starts = random.Random(seed).choices(range(len(CHINESE) - 8), k=size // 6)
    return "，".join(CHINESE[start : start + 8] for start in starts)


TEXTS = (prose, numbers, records, chinese)


def o200k(text):
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


def client(name, **settings):
    """A real client of the vendor that the name belongs to. It is only measured, never called."""
    if name.startswith("claude"):
        return ChatAnthropic(model=name, api_key="unused", **settings)
    if name.startswith("gemini"):
        return ChatGoogleGenerativeAI(model=name, api_key="unused", **settings)
    return ChatOpenAI(
        model=name, api_key="unused", base_url="https://api.openai.com/v1", **settings
    )


def measure(llm, messages, tokenizer=None, **kwargs):
    llm = client(llm) if isinstance(llm, str) else llm
    budget = Budget(window=1_000_000, tokenizer=tokenizer)
    return BudgetedChatModel(llm, budget=budget).measure(messages, **kwargs)


def tokens(llm, messages, **kwargs):
    return measure(llm, messages, **kwargs).prompt_tokens
