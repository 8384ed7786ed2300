import pytest

from tests.support.conversation import ENTRIES


@pytest.fixture(params=ENTRIES)
def entry(request):
    """Run a test once through each entry point."""
    return request.param
