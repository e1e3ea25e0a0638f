"""A seed that is refused, or is too long to be kept, would lead the fuzzer nowhere."""

import pytest

from tests.fuzz.generation_seeds import generation_calls
from tests.fuzz.seeds import LONGEST, session
from tests.support.wire import Peer


@pytest.mark.parametrize("calls", list(generation_calls()))
def test_the_requests_that_generate_succeed_on_the_way_that_they_are_for(server, calls):
    seed = session(*calls)
    assert len(seed) <= LONGEST
    with Peer(server) as peer:
        peer.send(seed)
        replies = [peer.receive() for _ in calls]
    assert [reply[2] for reply in replies] == [None] * len(calls)
    (_, load), explanation = calls[0], replies[1][3]
    assert ("steps" in explanation) == load["optimize"], explanation
