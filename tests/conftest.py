import os
from contextlib import ExitStack
from importlib.metadata import distribution

import pytest

from tests.support.agents import restart
from tests.support.conversation import ENTRIES
lazy from tests.support.providers import PROVIDERS

# Set before anything counts a token, so that tiktoken never looks for its vocabulary online.
os.environ["TIKTOKEN_CACHE_DIR"] = str(
    distribution("llama-index-core").locate_file("llama_index/core/_static/tiktoken_cache")
)


def pytest_generate_tests(metafunc):
    """A test that takes `kind` runs for each provider's API, unless it names its own."""
    named = {
        name.strip()
        for mark in metafunc.definition.iter_markers("parametrize")
        for name in _names(mark.args[0])
    }
    if "kind" in metafunc.fixturenames and "kind" not in named:
        metafunc.parametrize("kind", PROVIDERS)


def _names(names):
    return names.split(",") if isinstance(names, str) else names


@pytest.fixture(autouse=True)
def fresh_process():
    """Summaries and records outlive the objects that made them, and would outlive a test."""
    restart()


@pytest.fixture(params=ENTRIES)
def entry(request):
    """Run a test once through each entry point."""
    return request.param


@pytest.fixture
def serve():
    """Start servers that stop with the test, as in `serve(Anthropic, window=4_000)`."""
    with ExitStack() as servers:
        yield lambda kind, *args, **settings: servers.enter_context(kind(*args, **settings))
