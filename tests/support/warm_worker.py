"""Imported by the workers' fork server, to do once what each would do on its first turns.

Loading the vocabulary and the prices takes longer than most workers live.
"""

import gc

from langchain_context_budget import forget
from langchain_context_budget.testing import ScriptedChatModel
from tests.support import workers  # noqa: F401 (for its imports)
from tests.support.agents import agent_on
from tests.support.conversation import Prompts, history, step

for entry in ("node", "middleware"):
    model = ScriptedChatModel(window=1_500, replies=[step("", name="recall", query="7")[0], "OK."])
    agent_on(entry, model, summarizer=Prompts()).invoke({"messages": history()})
forget(None)
gc.freeze()  # Or each worker's first collection would copy every page of the server's memory.
