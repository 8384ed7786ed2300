"""Benchmarks. Each has its method in docs/benchmarks.md."""

import tests.conftest  # noqa: F401 (it points tiktoken at an installed vocabulary)
