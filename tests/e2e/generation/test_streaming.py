"""Reading tokens as they come, without holding anything else up."""

import numpy as np
import pytest

import tensord
from tests.e2e.generation.calls import (
    ALL,
    ENDLESS,
    await_counts,
    counts,
    finish,
    generate,
    job,
    pairs,
    prompt,
    publish,
    read,
    start,
    start_all,
)
from tests.support.graphs import linear
from tests.support.waiting import await_running, eventually
from tests.support.wire import Peer, request

pytestmark = pytest.mark.cpu_only

PROMPT = prompt(7)


@pytest.fixture
def client(server):
    """A session whose tenant has published a model without a last position."""
    client = server.connect()
    publish(client, positions=None)
    return client


def read_to_the_end_later(client, generation, **options):
    return client.submit("generate.read", generation=generation, at_least=ALL, **options)


def assert_lone_bits(client, *readings):
    got = pairs(*readings)
    assert got == pairs(generate(client, PROMPT, len(got)))


def test_a_long_generation_compiles_no_new_plans(client):
    generate(client, PROMPT, 2)
    before = client.stats()["plan_cache"]["misses_total"]
    assert len(generate(client, prompt(7, seed=1), 1100)["tokens"]) == 1100
    assert client.stats()["plan_cache"]["misses_total"] == before


def test_a_read_waits_for_as_many_tokens_as_it_asks_for(client):
    generation = start(client, PROMPT, ENDLESS)
    readings = [read(client, generation, 50), client.call("generate.read", generation=generation)]
    client.call("generate.stop", generation=generation)
    assert len(readings[0]["tokens"]) >= 50
    assert len(readings[1]["tokens"]) >= 1
    assert not any("finished" in each for each in readings)
    assert_lone_bits(client, *readings)


def test_the_read_that_reports_the_end_frees_the_generation(client):
    generation = start(client, PROMPT, 3)
    assert len(finish(client, generation)["tokens"]) == 3
    with pytest.raises(tensord.NotFound):
        read(client, generation, 0)
    assert client.call("generate.stop", generation=generation) == {}


def test_a_generation_belongs_to_its_session(server, client):
    session = client.call("session.open")["session"]
    generation = start(client, PROMPT, 20)
    stranger = server.connect()
    for method in ("generate.read", "generate.stop"):
        with pytest.raises(tensord.NotFound):
            stranger.call(method, generation=generation)
    assert finish(server.connect(session=session), generation) == generate(client, PROMPT, 20)


@pytest.mark.threaded
def test_a_long_prompt_does_not_stall_the_tokens_of_others(server, client):
    earlier = start(client, PROMPT, ENDLESS)
    read(client, earlier)
    other = server.connect()
    long = start(other, prompt(200_000), 1)  # This would take many minutes.
    await_counts(client, running=2)

    read(client, earlier, 0)
    assert len(read(client, earlier, 20)["tokens"]) >= 20
    assert len(generate(client, prompt(100), 5)["tokens"]) == 5
    assert read(other, long, 0) == {"tokens": [], "logprobs": []}


@pytest.mark.threaded
def test_generations_that_nobody_reads_finish_and_keep_their_tokens(server, client):
    expected = generate(client, PROMPT, 100)
    before = counts(client)["generated_tokens_total"]
    stalled = server.connect()
    generations = [start(stalled, PROMPT, 100) for _ in range(3)]
    assert generate(client, PROMPT, 100) == expected
    await_counts(client, generated_tokens_total=before + 400, running=0, cache_bytes=0)
    assert [finish(stalled, each) for each in generations] == [expected] * 3


@pytest.mark.threaded
def test_a_client_that_leaves_its_socket_unread_holds_up_only_itself(start_server):
    server = start_server("--max-unread", "64K")
    client = server.connect()
    publish(client, positions=None)
    expected = generate(client, PROMPT, 50)
    with Peer(server) as stalled:
        stalled.call("var.put", name="large", value=np.zeros(16 << 20, "uint8"))
        generation = stalled.call("generate.start", **job(PROMPT, ENDLESS))["generation"]
        stalled.send(
            request(1, "var.get", name="large"), request(2, "generate.read", generation=generation)
        )
        eventually(lambda: client.stats()["unread_bytes"] > 64 << 10)
        assert generate(client, PROMPT, 50) == expected
        assert stalled.outcomes(2) == [(1, None), (2, None)]


@pytest.mark.threaded
def test_unordered_reads_block_no_other_request(client):
    """There are more of them than a session may have unordered runs."""
    client.call("graph.load", name="source", graph=linear([[2]]))
    client.call("graph.publish", graph="source", name="double")
    count = client.call("server.hello")["threads"] + 10
    generations = start_all(client, [job([1], ENDLESS)] * count)
    waiting = [read_to_the_end_later(client, each, ordered=False) for each in generations]
    await_running(client, count)

    for ordered in (True, False):
        feeds = {"x": np.float32([[3]])}
        result = client.call("graph.run", graph="double", feeds=feeds, ordered=ordered)
        assert result["outputs"]["y"] == 6
    assert len(generate(client, PROMPT, 3)["tokens"]) == 3
    assert not any(reply.done for reply in waiting)


@pytest.mark.threaded
def test_an_ordered_read_keeps_its_place_and_an_unordered_stop_ends_it(server, client):
    with Peer(server) as peer:
        generation = peer.call("generate.start", **job(PROMPT, ENDLESS))["generation"]
        peer.send(request(1, "generate.read", generation=generation, at_least=ALL))
        await_running(client)
        peer.send(
            request(2, "var.list"),
            request(3, "generate.stop", generation=generation, ordered=False),
        )
        outcomes = dict(peer.outcomes(3))
    assert [each for each in outcomes if each != 3] == [1, 2]
    # It gives the tokens so far, if there are any. A read that a worker had yet to take finds none.
    assert outcomes[1] in (None, "cancelled", "not_found")
    assert (outcomes[2], outcomes[3]) == (None, None)


@pytest.mark.threaded
def test_a_generation_has_one_reader_at_a_time(client):
    generation = start(client, PROMPT, ENDLESS)
    first = read_to_the_end_later(client, generation, ordered=False)

    def is_refused():
        second = client.submit("generate.read", generation=generation, at_least=0)
        second.wait()
        return any(isinstance(each.error, tensord.FailedPrecondition) for each in (first, second))

    eventually(is_refused)
    first.cancel()
    first.wait()
    assert read(client, generation)["tokens"]


@pytest.mark.threaded
@pytest.mark.parametrize("ordered", [True, False])
def test_a_read_that_is_cancelled_or_late_loses_no_token(client, ordered):
    generation = start(client, PROMPT, ENDLESS)
    readings = [read(client, generation)]
    waiting = read_to_the_end_later(client, generation, ordered=ordered)
    await_running(client)
    waiting.cancel()
    with pytest.raises(tensord.Cancelled):
        waiting.result()
    with pytest.raises(tensord.DeadlineExceeded):
        read(client, generation, ALL, ordered=ordered, deadline_ms=5)

    # Here the cancellation races with the answer.
    for at_least in range(40):
        reply = client.submit(
            "generate.read", generation=generation, at_least=at_least % 4, ordered=ordered
        )
        reply.cancel()
        reply.wait()
        if not isinstance(reply.error, tensord.Cancelled):
            readings.append(reply.result())
    readings.append(read(client, generation))
    client.call("generate.stop", generation=generation)
    assert_lone_bits(client, *readings)
