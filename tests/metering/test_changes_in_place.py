"""What is remembered between calls never outlives a change to what it was worked out from."""

from langchain_core.messages import HumanMessage, SystemMessage

from langchain_context_budget import BudgetedChatModel
from langchain_context_budget.testing import ScriptedChatModel

MORE = " order" * 300


def test_an_edit_to_any_part_of_a_request_shows_in_its_reading():
    system, *history = SystemMessage("Be brief."), *(HumanMessage(f"Hi {n}") for n in range(5))
    tool = {"name": "look", "description": "Look.", "parameters": {"type": "object"}}
    llm = BudgetedChatModel(ScriptedChatModel(), budget=100_000)

    def tokens():
        return llm.measure([system, *history], tools=[tool]).prompt_tokens

    for fields, name in (
        (vars(system), "content"),
        (tool, "description"),
        (vars(history[1]), "content"),
    ):
        before = tokens()
        fields[name] += MORE
        assert tokens() >= before + 300
        fields[name] = fields[name].removesuffix(MORE)
        assert tokens() == before
