"""Generating step by step: a cache that stays in the session and grows, and the plans for it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensord

WIDTH, POSITIONS = 4, 10
TABLE = np.arange(POSITIONS * WIDTH, dtype=np.float32).reshape(POSITIONS, WIDTH)


def decoder():
    """Appends a row to a cache, and sums the cache and as many rows of a table of positions."""
    graph = tensord.Graph()
    past = graph.input("past", "float32", ["seen", WIDTH])
    present = graph.op("Concat", past, graph.input("row", "float32", [1, WIDTH]), axis=0)
    length = graph.op("Shape", present, end=1)
    positions = graph.op("Slice", graph.variable("table", TABLE), np.array([0]), length)
    graph.output(y=(present + positions).sum(0), present=present)
    return graph


def decode(client, steps):
    model, rows = client.load(decoder()), np.random.default_rng(0).random((steps, 1, WIDTH))
    cache = client.tensor(np.zeros((0, WIDTH), np.float32))
    for count, row in enumerate(rows, 1):
        outputs = model.run({"past": cache, "row": row}, store={"present": cache})
        assert list(outputs) == ["y"]
        assert_allclose(outputs["y"], (rows[:count, 0] + TABLE[:count]).sum(0), rtol=1e-6)
    return model, cache


def hits(client):
    return client.stats()["plan_cache"]["hits_total"]


def test_a_tensor_that_a_run_stores_into_has_its_new_shape(client):
    _, cache = decode(client, 3)
    assert cache.shape == cache.numpy().shape == (3, WIDTH)


def test_a_run_cannot_store_into_a_tensor_of_another_session(server):
    model, cache = decode(server.connect(), 1)
    foreign = server.connect().tensor(0.0)
    with pytest.raises(tensord.InvalidArgument, match="another session"):
        model.run({"past": cache, "row": TABLE[:1]}, store={"present": foreign})


@pytest.mark.threaded
@pytest.mark.parametrize(("threads", "planned_ahead"), [(1, 0), (2, 5)])
def test_a_spare_thread_plans_ahead_from_the_third_step_on(start_server, threads, planned_ahead):
    client = start_server("--threads", threads).connect(device="cpu")
    decode(client, 8)
    assert hits(client) == planned_ahead


@pytest.mark.threaded
def test_a_length_that_cannot_be_planned_fails_only_when_it_is_asked_for(start_server):
    model, cache = decode(start_server("--threads", 2).connect(), POSITIONS)
    before = cache.numpy()
    with pytest.raises(tensord.InvalidArgument, match="Add"):
        model.run({"past": cache, "row": TABLE[:1]}, store={"present": cache})
    assert_array_equal(cache.numpy(), before)


def test_lengths_in_no_order_are_not_planned_ahead(start_server):
    client = start_server("--threads", 2).connect()
    model, lengths = client.load(decoder()), [0, 1, 3, 2, 5, 9, 4]
    for length in lengths:
        model(TABLE[:length], TABLE[:1])
    assert client.stats()["plan_cache"]["misses_total"] == len(lengths)
