import pytest
from langchain_anthropic import convert_to_anthropic_tool
from langchain_core.tools import StructuredTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, Field

from tests.support.metered import client, measure, o200k, prose, tokens


def lookup(order: int, fields: list[str] | None = None) -> str:
    """Find an order."""
    return f"{order} {fields}"


class Answer(BaseModel):
    verdict: str = Field(description=prose(300))


def function(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def branching(levels):
    def node(target):
        child = {"$ref": f"#/$defs/n{target}"}
        return {"type": "object", "properties": {"left": child, "right": child}}

    return {**node(0), "$defs": {f"n{at}": node(at + 1) for at in range(levels)}}


def test_openai_tools_cost_what_they_would_as_typescript():
    fields = "order: number,\nfields?: string[] | null,\n"
    shown = "// Find an order.\ntype lookup = (_: {\n" + fields + "}) => any;\n\n"
    assert tokens("gpt-4o", "Hi", tools=[lookup]) - tokens("gpt-4o", "Hi") == o200k(shown) + 15


@pytest.mark.parametrize("model", ["gpt-4o", "claude-sonnet-4-5", "gemini-2.5-flash"])
def test_a_tool_costs_the_same_in_every_dialect(model):
    spec = convert_to_openai_tool(lookup)["function"]
    bedrock = {"name": "lookup", "description": spec["description"]}
    dialects = [
        lookup,
        tool(lookup),
        {"type": "function", "function": spec},
        {"type": "function", **spec},
        convert_to_anthropic_tool(lookup),
        {"function_declarations": [spec]},
        {"toolSpec": {**bedrock, "inputSchema": {"json": spec["parameters"]}}},
    ]
    costs = {measure(model, "Hi", tools=[dialect]).tools for dialect in dialects}
    assert len(costs) == 1
    assert costs.pop() > 30


def test_claudes_hidden_prompt_is_added_once_and_grows_when_a_call_is_forced():
    def cost(count, **kwargs):
        return measure("claude-sonnet-4-5", "Hi", tools=[lookup] * count, **kwargs).tools

    assert 2 * cost(1) - cost(2) == pytest.approx(496, abs=5)
    assert cost(1, tool_choice={"type": "any"}) - cost(1, tool_choice={"type": "auto"}) == 92


def test_a_tool_changed_in_place_is_counted_again():
    raw, built = convert_to_openai_tool(lookup), tool(lookup)
    before = tokens("gpt-4o", "Hi", tools=[raw, built])
    raw["function"]["parameters"]["properties"]["order"]["description"] = prose(100)
    built.description += " " + prose(100)
    assert tokens("gpt-4o", "Hi", tools=[raw, built]) == pytest.approx(before + 200, abs=5)


SCHEMA = Answer.model_json_schema()


@pytest.mark.parametrize(
    ("model", "kwargs"),
    [
        ("gpt-4o", {"response_format": Answer}),
        ("gpt-4o", {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
        ("gpt-5", {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}),
        ("gpt-5", {"instructions": prose(300)}),
        ("claude-sonnet-4-5", {"output_config": {"format": {"schema": SCHEMA}}}),
        ("claude-sonnet-4-5", {"system": prose(300)}),
    ],
)
def test_keywords_that_reach_the_prompt_are_counted(model, kwargs):
    assert 300 < measure(model, "Hi", **kwargs).tools < 520


def test_the_models_own_keywords_are_counted_and_modes_are_free():
    assert measure(client("gpt-4o", model_kwargs={"response_format": Answer}), "Hi").tools > 300
    assert measure("gpt-4o", "Hi", response_format={"type": "json_object"}).tools == 0
    assert measure("claude-opus-4-6", "Hi", output_config={"effort": "high"}).tools == 0


@pytest.mark.parametrize("model", ["gpt-4o", "claude-sonnet-4-5"])
def test_references_that_recur_or_multiply_are_counted(model):
    tree = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}
    assert 20 < measure(model, "Hi", tools=[function(tree)]).tools < 600
    assert 1_000 < measure(model, "Hi", tools=[function(branching(60))]).tools < 5_000


def test_schemas_that_could_never_be_sent_are_refused():
    deep, cyclic, shared = {}, {}, {}
    cyclic["properties"] = {"again": cyclic}
    for _ in range(3_000):
        deep = {"items": deep}
    for _ in range(40):
        shared = {"anyOf": [shared, shared]}
    inlined = StructuredTool(name="f", args_schema=branching(60), func=lookup)
    for bad in (function(deep), function(cyclic), function(shared), inlined):
        with pytest.raises(ValueError, match="A schema"):
            measure("gpt-4o", "Hi", tools=[bad])
