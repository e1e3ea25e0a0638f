"""A seed that is refused, or is too long to be kept, would lead the fuzzers nowhere."""

import pytest

from tests.fuzz.low_precision_seeds import low_precision_calls, low_precision_models
from tests.fuzz.seeds import LONGEST, session
from tests.support.wire import Peer


@pytest.mark.parametrize("calls", list(low_precision_calls()))
def test_the_requests_of_low_precision_succeed(server, calls):
    seed = session(*calls)
    assert len(seed) <= LONGEST
    with Peer(server) as peer:
        peer.send(seed)
        assert [peer.receive()[2] for _ in calls] == [None] * len(calls)


def test_the_models_of_low_precision_load(client):
    for seed in low_precision_models():
        assert len(seed) <= LONGEST
        assert client.call("graph.load", name="m", onnx=seed)["outputs"]
