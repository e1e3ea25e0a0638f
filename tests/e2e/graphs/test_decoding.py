"""Decoding step by step: a cache that stays in the session and grows."""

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


def test_a_tensor_that_a_run_stores_into_has_its_new_shape(client):
    _, cache = decode(client, 3)
    assert cache.shape == cache.numpy().shape == (3, WIDTH)


def test_a_run_cannot_store_into_a_tensor_of_another_session(server):
    model, cache = decode(server.connect(), 1)
    foreign = server.connect().tensor(0.0)
    with pytest.raises(tensord.InvalidArgument, match="another session"):
        model.run({"past": cache, "row": TABLE[:1]}, store={"present": foreign})


def test_a_run_that_fails_leaves_the_cache_as_it_was(client):
    model, cache = decode(client, POSITIONS)
    before = cache.numpy()
    with pytest.raises(tensord.InvalidArgument, match="Add"):
        model.run({"past": cache, "row": TABLE[:1]}, store={"present": cache})
    assert_array_equal(cache.numpy(), before)
