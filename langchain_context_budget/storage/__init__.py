"""Entries in a LangGraph store or in memory."""
