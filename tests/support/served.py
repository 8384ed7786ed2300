"""The graphs that `langgraph dev` serves, against the loopback provider in OPENAI_API_BASE."""

import time

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

from langchain_context_budget import (
    Budget,
    BudgetedChatModel,
    BudgetState,
    CompactionNode,
    ContextBudgetMiddleware,
    view,
)

llm = ChatOpenAI(model="gpt-4o", max_retries=0, stream_usage=True)
budget = Budget(window=3_000, max_cost=100)


def graph(model, node=None):
    async def answer(state):
        return {"messages": [await model.ainvoke(view(state))]}

    steps = [("compact", node)] * bool(node) + [("model", answer)]
    return StateGraph(BudgetState).add_sequence(steps).add_edge(START, steps[0][0]).compile()


async def sleep(state):
    time.sleep(0.01)


blocking = StateGraph(BudgetState).add_node(sleep).add_edge(START, "sleep").compile()
middleware = create_agent(llm, middleware=[ContextBudgetMiddleware(budget=budget)])
node = graph(llm, CompactionNode(llm, budget=budget))
wrapper = graph(BudgetedChatModel(llm, budget=budget))
