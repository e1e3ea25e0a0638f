"""Work that must grow in proportion to the number of pieces. It is counted, and never timed."""

import math

import numpy as np
import pytest

import tensord

WIDTH = 4

# How a graph takes piece `i` of `x`, and where that lies. `first` is fed, and is 0.
PIECES = {
    "rows": (lambda op, x, i, first: op("Gather", x, first + i), lambda i: np.s_[i]),
    "columns": (
        lambda op, x, i, first: op("Gather", x, first + i, axis=1),
        lambda i: np.s_[:, i],
    ),
    "slices": (
        lambda op, x, i, _: op("Slice", x, np.array([i]), np.array([i + 1]), np.array([1])),
        lambda i: np.s_[:, i],
    ),
    "backward slices": (
        lambda op, x, i, _: op("Slice", x, *np.array([[i + 1], [i - 1], [2], [-1]])),
        lambda i: np.s_[:, :, i : i + 2],
    ),
}


def elements_written(plan):
    shapes = {value["id"]: value.get("shape", []) for value in plan["values"]}
    outputs = [each for step in plan["steps"] for each in step["outputs"] if each is not None]
    return sum(math.prod(shapes[each]) for each in outputs)


def train_on_pieces(client, kind, count):
    """Checks one step on a loss that weighs piece `i` by `i`, and returns the step's work."""
    take, place = PIECES[kind]
    shape = [WIDTH] * 3
    shape[np.size(place(0)) - 1] = count + 2
    graph = tensord.Graph()
    first, x = graph.input("first", "int64", []), graph.variable("x", np.ones(shape, "float32"))
    loss, gradient = (x * x).sum(), np.full(shape, 2)
    for i in range(1, count + 1):
        loss = loss + take(graph.op, x, i, first).sum() * i
        gradient[place(i)] += i
    graph.output(loss=loss)
    trainer = client.load(graph).trainer("loss", {"kind": "sgd", "lr": 1})
    trainer.step({"first": np.array(0)})
    np.testing.assert_array_equal(trainer.weights()["x"], 1 - gradient)
    return elements_written(trainer.explain({}))


@pytest.mark.parametrize("kind", PIECES)
def test_a_training_step_on_many_pieces_of_one_tensor_is_linear_in_them(client, kind):
    assert train_on_pieces(client, kind, 160) < 4.5 * train_on_pieces(client, kind, 40)


def test_a_tensor_that_grows_at_both_ends_is_copied_once(client):
    graph = tensord.Graph()
    x = graph.input("x", "float32", [2, 1])
    whole, expected = x, [1]
    for i in range(2, 50):
        parts = (whole, x * i) if i % 3 else (x * i, whole)
        whole = graph.op("Concat", *parts, axis=1 if i % 2 else -1)
        expected = [*expected, i] if i % 3 else [i, *expected]
    graph.output(y=graph.op("Concat", whole, -whole, axis=0))
    model = client.load(graph)
    y = model.run({"x": np.ones((2, 1), "float32")})["y"]
    np.testing.assert_array_equal(y, np.outer([1, 1, -1, -1], expected))
    assert [step["op"] for step in model.explain({})["steps"]].count("Concat") == 2


@pytest.mark.parametrize("ends", [["front"], ["front", "back", "front"]], ids=" ".join)
def test_arrays_that_grow_at_the_front_share_their_items(client, ends):
    def bytes_for_every_length(count):
        before, expected = client.stats()["session_bytes"], []
        arrays = [client.op("SequenceEmpty", dtype=7)]
        for i in range(count):
            position = 0 if ends[i % len(ends)] == "front" else i
            arrays.append(client.op("SequenceInsert", arrays[-1], np.array(i), np.array(position)))
            expected = [*expected[:position], i, *expected[position:]]
        held = client.stats()["session_bytes"] - before
        assert [item.item() for item in arrays[-1].get()] == expected
        assert [item.item() for item in arrays[9].get()] == [i for i in expected if i < 9]
        return held

    assert bytes_for_every_length(600) < 5 * bytes_for_every_length(150)
