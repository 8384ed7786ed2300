from contextlib import ExitStack

import pytest

from tests.support.providers import PROVIDERS


@pytest.fixture
def serve():
    """Start servers that stop with the test, as in `serve(Anthropic, window=4_000)`."""
    with ExitStack() as servers:
        yield lambda kind, *args, **settings: servers.enter_context(kind(*args, **settings))


@pytest.fixture(params=PROVIDERS)
def kind(request):
    """Run a test once for each provider's API."""
    return request.param
