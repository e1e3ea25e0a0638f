import pytest

from tests.support.wire import Peer


@pytest.fixture
def peer(server):
    with Peer(server) as peer:
        yield peer
