"""The test plays rank 1 at the leader's meeting, and gives rank 0 an address to refuse."""

import struct

import pytest

import tensord

pytestmark = pytest.mark.cpu_only

# The layout of server/gloo/main.c's card, with Gloo's address within it.
CARD_BYTES, SIZE_AT, FAMILY_AT, SEQUENCE_AT = 256, 64, 72, 200


def meet(server, card):
    """Rank 0's card for rank 1, and why rank 0 would not connect to `card`."""
    place = {"name": "gloo", "size": 2}
    joining = server.connect().submit("group.join", **place, rank=0, leader=server.address)
    cards = server.connect().call("group.meet", **place, rank=1, cards=bytes(card) * 2)["cards"]
    with pytest.raises(tensord.Error) as refusal:
        joining.result()
    return bytearray(cards.tobytes()[:CARD_BYTES]), refusal.value


@pytest.fixture
def card(server):
    return meet(server, bytes(CARD_BYTES))[0]


def assert_refused_for_its_gloo(server, card):
    error = meet(server, card)[1]
    assert isinstance(error, tensord.FailedPrecondition)
    assert "rank 1 has a release of Gloo" in error.message


def test_a_gloo_that_connects_in_the_other_way_is_refused(server, card):
    (sequence,) = struct.unpack_from("q", card, SEQUENCE_AT)
    struct.pack_into("q", card, SEQUENCE_AT, 0 if sequence == -1 else -1)
    assert_refused_for_its_gloo(server, card)


@pytest.mark.parametrize("size", [0, 128, 2**63])
def test_an_address_of_another_size_is_refused(server, card, size):
    struct.pack_into("Q", card, SIZE_AT, size)
    assert_refused_for_its_gloo(server, card)


def test_peers_is_checked_against_the_address_that_gloo_would_use(server, card):
    struct.pack_into("H", card, FAMILY_AT, 0)  # no family, and so not loopback
    assert isinstance(meet(server, card)[1], tensord.PermissionDenied)
