"""Errors are told apart by meaning. These wordings imitate providers' without repeating them."""

import pytest
from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import AIMessage

from langchain_context_budget.metering.overflow import Overflow, overflow_in, overflowed
from tests.support.providers.failures import raised_by

TOO_BULKY = Overflow(too_many_bytes=True)


def too_many(*media, most):
    return Overflow(too_many_bytes=True, media=media, most=most)


def read(body, status=400, provider="openai"):
    [found] = {overflow_in(error) for error in raised_by(provider, status, body)}
    return found


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "The maximum prompt length is 65536 but the request contains 70001 tokens.",
            Overflow(65_536, 70_001, 70_001, input_only=True),
        ),
        (
            "Your request exceeded model token limit: 32768 (requested: 40120)",
            Overflow(32_768, 40_120, 40_120, input_only=True),
        ),
        (
            "You passed 9001 input tokens and requested 1000 output tokens. However, the model's "
            "context length is only 10000 tokens, for a maximum input length of 9000 tokens.",
            Overflow(10_000, 10_001, 9_001),
        ),
        (
            "'max_tokens' is too large: 4000. This model's maximum context length is 8192 tokens "
            "and your request has 5000 input tokens (4000 > 8192 - 5000).",
            Overflow(8_192, 9_000, 5_000),
        ),
        (
            "The conversation (140,250 tokens) does not fit the context window of 128,000 tokens.",
            Overflow(128_000, 140_250, 140_250),
        ),
        (
            "The prompt (length 9100) is longer than the maximum model length of 8192.",
            Overflow(8_192, 9_100, 9_100),
        ),
        (
            "Input length 5200 exceeds the maximum allowed input length of 4096 tokens",
            Overflow(4_096, 5_200, 5_200, input_only=True),
        ),
        (
            "Maximum context length is 900 tokens. However, your request has 2000 input tokens. "
            "(parameter=input_tokens, value=2000)",
            Overflow(900, 2_000, 2_000, input_only=True),
        ),
        ("Range of input length should be [1, 30720]", Overflow(30_720, input_only=True)),
        ("Prompt overran: context length exceeded by 5120 tokens", Overflow()),
        ("Total tokens of image and text exceed max message tokens.", Overflow()),
        ("This plan supports only 256K context.", Overflow()),
        ("输入超过了模型的最大上下文长度", Overflow()),
        ("Request payload size exceeds the limit: 20971520 bytes.", TOO_BULKY),
        ("At most 4 image(s) may be provided in one prompt.", too_many("images", most=4)),
        ("A maximum of 100 PDF pages may be provided.", too_many("pages", most=100)),
        ("You can't include more than 5 documents in a request.", too_many("documents", most=5)),
        (
            "Too much media: 90 document pages + 13 images > 100",
            too_many("images", "pages", most=100),
        ),
    ],
)
def test_an_overflow_is_read_with_its_figures(message, expected):
    assert read(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Prompt is too large for your tier: 6000 tokens per minute, requested 9000.",
        "Input tokens exceed your daily allowance.",
        "max_tokens must be at most 8192 for a model with this context window.",
        "Requested 70000 output tokens, more than the 64000 allowed.",
        "`max_tokens` must be greater than `thinking.budget_tokens`.",
        "Too many stop tokens.",
        "context deadline exceeded",
        "Request exceeded the timeout of 600 seconds.",
        "Invalid 'messages[3].name': string too long. Expected at most 64, got 90.",
        "Invalid 'tools': array too long. Expected a maximum length of 128, but got 140.",
        "The access token in this request has expired.",
        "One image exceeds the 5 MB maximum.",
        "num_ctx must be a number: it sets the context length.",
    ],
)
def test_a_look_alike_is_not_an_overflow(message):
    assert read(message) is None


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini", "bedrock", "ollama"])
@pytest.mark.parametrize("status", [400, 413, 422, 500])
def test_an_overflow_is_recognized_from_any_client_at_any_status(provider, status):
    message = "The input (9000 tokens) is over the context window of 8000 tokens."
    assert read(message, status, provider) == Overflow(8_000, 9_000, 9_000)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini", "bedrock"])
def test_an_overflow_is_recognized_inside_a_stream(provider):
    assert read("The context window is full.", 200, provider) == Overflow()


def test_a_bare_413_is_a_limit_on_bytes():
    assert read("<html>nginx</html>", 413) == TOO_BULKY


def test_a_429_is_an_overflow_only_if_it_names_the_window():
    assert read("Too many tokens.", 429) is None
    assert read("Upstream: maximum context length exceeded.", 429) == Overflow()


def test_an_error_that_repeats_the_conversation_is_not_read_as_the_providers_word():
    said = "My prompt is too long for the context window."
    assert read({"detail": [{"msg": "Field required", "input": said}]}, 422) is None
    assert overflow_in(OutputParserException(f"Invalid JSON: {said}")) is None


def test_an_overflow_is_found_behind_the_error_that_wraps_it():
    wrapper = RuntimeError("The call failed.")
    wrapper.__cause__ = ContextOverflowError("No.")
    assert overflow_in(wrapper) == Overflow()


def test_only_the_windows_stop_reason_is_an_overflow():
    def stopped(**details):
        return overflowed(AIMessage("", response_metadata=details))

    assert stopped(stop_reason="model_context_window_exceeded")
    assert stopped(stopReason="model_context_window_exceeded")
    assert stopped(finish_reason="model_length")
    assert not stopped(stop_reason="max_tokens")
    assert not stopped(finish_reason="length")
