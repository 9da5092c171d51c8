import pytest

from tests.support import daemons
from tests.support.reader import Reader
from tests.support.world import World


@pytest.fixture(scope="module")
def _one_reader():
    daemons.need("bwrap")
    with World() as world, Reader(world) as reader:
        yield reader


@pytest.fixture
def reader(_one_reader, request):
    """A module's tests share a gateway, and each has a folder and settings of its own."""
    with _one_reader.page(request.node.name) as reader:
        yield reader
