"""Replay, notebook and HTML views, and the command line."""
