"""The summarizer's request suits the model, wherever its client keeps a setting."""

import pytest

from langchain_context_budget import Budget, BudgetedChatModel
from tests.support.providers import Anthropic, Gemini, OpenAIChat
from tests.support.threads import history

THINKING = {"thinking": {"type": "enabled", "budget_tokens": 30_000}}
SCHEMA = {"type": "json_schema", "schema": {"type": "object", "properties": {}}}


def summary_request(server, **settings):
    budget = Budget(window=200_000, max_prompt=4_000)
    BudgetedChatModel(server.model(**settings), budget=budget).invoke(history(20))
    assert not server.rejections
    return server.bodies[0]


@pytest.mark.parametrize(
    ("kind", "settings", "least"),
    [
        (
            Anthropic,
            {"model": "claude-haiku-4-5", "model_kwargs": {"extra_body": THINKING}},
            30_000,
        ),
        (OpenAIChat, {"model": "claude-sonnet-4-5", "extra_body": THINKING}, 30_000),
        (OpenAIChat, {"model": "x/y", "extra_body": {"reasoning": {"max_tokens": 30_000}}}, 30_000),
        (Gemini, {"thinking_budget": 30_000}, 30_000),
        (OpenAIChat, {"model": "deepseek-reasoner"}, 16_000),
    ],
)
def test_a_summarizer_has_room_to_think(serve, kind, settings, least):
    body = summary_request(serve(kind, window=200_000), max_tokens=40_000, **settings)
    cap = body.get("max_tokens") or body.get("max_completion_tokens")
    assert (cap or body["generationConfig"]["maxOutputTokens"]) > least


def test_claudes_output_format_does_not_shape_the_notes(serve):
    body = summary_request(serve(Anthropic), output_config={"format": SCHEMA, "effort": "low"})
    assert body["output_config"] == {"effort": "low"}


def test_a_servers_guided_decoding_does_not_shape_the_notes(serve):
    guided = {"structured_outputs": {"choice": ["yes", "no"]}}
    body = summary_request(serve(OpenAIChat), n=3, extra_body=guided)
    assert body["n"] == 1
    assert "structured_outputs" not in body
