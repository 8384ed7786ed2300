"""Keep long LangChain and LangGraph conversations inside the context window."""
