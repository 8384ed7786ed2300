"""LangChain's standard suites, on the wrapper around real clients.

The media tests are skipped because they download their samples; test_recovery.py sends images.
"""

import json

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from langchain_context_budget import BudgetedChatModel
from tests.support.providers import Anthropic, OpenAIChat, Reply

JOKE = {"setup": "Why did the cat sit on the laptop?", "punchline": "To watch the mouse."}
ARGUMENTS = {
    "magic_function": {"input": 3},
    "magic_function_no_args": {},
    "greeting_generator": {"answer_style": "pirate"},
    "get_weather": {"location": "San Francisco"},
    "my_adder_tool": {"a": 1, "b": 2},
    "unicode_customer": {"customer_name": "你好 こんにちは", "description": "A company."},
    "Joke": JOKE,
    "JokeDict": JOKE,
}


def play_along(request):
    """Answer as the suite expects a capable model to."""
    tools = request.body.get("tools")
    if tools and request.messages[-1].role == "user":
        name = tools[0].get("function", tools[0])["name"]
        return Reply(calls=[(name, ARGUMENTS[name])])
    return Reply(json.dumps(JOKE) if "joke" in request.text else "Hello to you too.")


class Wrapped:
    kind = OpenAIChat
    name = OpenAIChat.name

    @pytest.fixture(autouse=True)
    def start_server(self, serve):
        self.server = serve(self.kind, strict=False)  # The suite sends two user messages in a row.
        self.server.answer = play_along

    @property
    def chat_model_class(self):
        """The suite passes a provider's settings to the class, and those are the inner model's."""

        def build(**settings):
            return BudgetedChatModel(self.server.model(**{"model": self.name} | settings))

        for method in ("bind_tools", "with_structured_output", "is_lc_serializable"):
            setattr(build, method, getattr(BudgetedChatModel, method))
        return build


class TestUnit(Wrapped, ChatModelUnitTests):
    @pytest.fixture
    def benchmark(self, benchmark):
        """Run `test_init_time` once, untimed."""
        benchmark.disabled = True
        return benchmark


class TestOpenAI(Wrapped, ChatModelIntegrationTests):
    has_tool_choice = True
    supports_json_mode = True
    model_override_value = "gpt-4.1-mini"


class TestAnthropic(Wrapped, ChatModelIntegrationTests):
    kind = Anthropic
    name = "claude-haiku-4-5"  # The newest models cannot be forced to call a tool.
    has_tool_choice = True
    model_override_value = "claude-sonnet-4-6"
