"""Each entry point imports only what it needs before its first compaction."""

import subprocess
import sys


def test_the_wrapper_loads_neither_graphs_nor_what_only_a_compaction_needs():
    code = "import sys; from langchain_context_budget import BudgetedChatModel; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    ours = {name.removeprefix("langchain_context_budget.") for name in loaded}
    assert "adapters.chat_model" in ours
    assert not loaded & {"langgraph.pregel", "langgraph.prebuilt", "langchain"}
    assert not ours & {"digest.sections", "digest.writer", "recall.search"}
