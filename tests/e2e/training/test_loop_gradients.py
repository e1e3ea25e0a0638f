"""Gradients pass through Loop and the ops on sequences, in trainers and in eager code."""

import contextlib
import io
import itertools
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tensord
from tensord import Graph
from tests.support.arrays import normal
from tests.support.variables import get

torch.set_num_threads(1)

SGD = {"kind": "sgd", "lr": 1}
NAMES = (f"value{number}" for number in itertools.count())


class InPyTorch:
    """Control flow, indexing and lists, so that one function serves both sides."""

    def loop(self, trips, state, step, goes_on=lambda state: True):
        for trip in range(trips):
            state = step(trip, state)
            if not goes_on(state):
                break
        return state

    def branch(self, condition, yes, no):
        return yes() if condition else no()

    def pick(self, x, axis, index):
        return x.select(axis, index)

    def cut(self, x, axis, start, end):
        return x.movedim(axis, 0)[start:end].movedim(0, axis)

    def unbind(self, x, axis):
        return list(x.unbind(axis))

    def append(self, items, item):
        return [*items, item]

    def item(self, items, index):
        return items[index]

    def join(self, items, axis, stacks):
        return (torch.stack if stacks else torch.cat)(items, axis)


class InGraph:
    def __init__(self):
        self.graph = Graph()

    @contextlib.contextmanager
    def subgraph(self):
        outer, self.graph = self.graph, self.graph.subgraph()
        yield self.graph
        self.graph = outer

    def loop(self, trips, state, step, goes_on=None):
        with self.subgraph() as body:
            trip, more = body.input(next(NAMES), "int64", []), body.input(next(NAMES), "bool", [])
            after = step(trip, body.input(next(NAMES), "float32", [2, 3]))
            body.output(**{next(NAMES): goes_on(after) if goes_on else more, next(NAMES): after})
        return self.graph.op("Loop", trips, np.True_, state, body=body)

    def branch(self, condition, yes, no):
        branches = {}
        for name, compute in {"then_branch": yes, "else_branch": no}.items():
            with self.subgraph() as branches[name]:
                self.graph.output(**{next(NAMES): compute()})
        return self.graph.op("If", condition, **branches)

    def pick(self, x, axis, index):
        return self.graph.op("Gather", x, index, axis=axis)

    def cut(self, x, axis, start, end):
        bounds = (self.graph.op("Reshape", each, [1]) for each in (start, end))
        return self.graph.op("Slice", x, *bounds, [axis])

    def unbind(self, x, axis):
        return self.graph.op("SplitToSequence", x, axis=axis, keepdims=0)

    def append(self, items, item):
        return self.graph.op("SequenceInsert", items, item)

    def item(self, items, index):
        return self.graph.op("SequenceAt", items, index)

    def join(self, items, axis, stacks):
        return self.graph.op("ConcatFromSequence", items, axis=axis, new_axis=int(stacks))


def recurrence(do, x, w, trips):
    return do.loop(trips, x.sum(1), lambda t, h: (h @ w + do.pick(x, 1, t)).tanh())


def early_exit(do, x, w, trips):
    return do.loop(
        trips * 9, x.sum(1), lambda _, h: h * 2 + (h @ w).tanh(), lambda h: (h * h).sum() < 2000
    )


def nested(do, x, w, trips):
    """The value z is read in parts along each axis."""
    z = x @ w

    def inner(i, j, h):
        parts = do.cut(z, 1, j, i).sum(1) + do.cut(z, 2, j, j + 2).sum() + do.pick(z, 1, i)
        return h.tanh() * parts + do.pick(z, 0, -1).sum(0)

    return do.loop(trips, z.sum(1), lambda i, h: do.loop(i, h, lambda j, h: inner(i, j, h)))


def branching(do, x, w, trips):
    """The last trip's slice is empty."""
    z = x @ w

    def step(t, h):
        is_positive = do.pick(z, 1, t).sum() > 0
        return do.branch(is_positive, lambda: h * do.cut(z, 1, t, 3).sum(1), lambda: h @ w) + 1

    return do.loop(trips, x.sum(1), step)


def appending(do, x, w, trips):
    steps = do.unbind(x @ w, 1)

    def step(t, states):
        state = do.item(states, -1) * do.item(steps, t) + do.item(steps, 1)
        return do.append(states, state.tanh())

    states = do.loop(trips, do.unbind(do.cut(x, 1, 0, 2), 1), step)
    return do.join(states, 1, stacks=True).tanh().sum(1) + do.join(states, 0, stacks=False).sum(0)


@pytest.mark.parametrize("function", [recurrence, early_exit, nested, branching, appending])
def test_a_loop_has_pytorchs_gradients(client, function):
    x, w, do = normal(1, 2, 5, 3), normal(0, 3, 3), InGraph()
    graph = do.graph
    inputs = graph.input("x", "float32", [2, 5, 3]), graph.variable("w", w)
    graph.output(y=function(do, *inputs, graph.input("trips", "int64", [])))
    model = client.load(graph)
    for trips in (4, 1, 0):
        theirs = [torch.tensor(each, requires_grad=True) for each in (x, w)]
        loss = function(InPyTorch(), *theirs, trips).square().mean()
        of_x, of_w = torch.autograd.grad(loss, theirs, materialize_grads=True)

        trainer = model.trainer("mse", SGD)
        trainer.step({"x": x, "trips": trips, "target": np.zeros((2, 3))})
        np.testing.assert_allclose(w - trainer["w"], of_w, 1e-4, 1e-4)

        leaf = client.tensor(x, requires_grad=True)
        y = model.remote({"x": leaf, "trips": trips}, grad=True)["y"]
        (y * y).mean().backward()
        np.testing.assert_allclose(get(client, f"{leaf.name}@GRAD"), of_x, 1e-4, 1e-4)


def loop_body(graph, dtype="float32"):
    body = graph.subgraph()
    trip = body.input("trip", "int64", [])
    return body, trip, body.input("more", "bool", []), body.input("carried", dtype, [3])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float16", 1e-2)])
def test_an_eager_loop_has_gradients_for_its_carried_values_and_scan_outputs(
    client, dtype, tolerance
):
    body, _, more, carried = loop_body(Graph(), dtype)
    body.output(still=more, next=carried.tanh() * 2, seen=carried * carried)
    start, seed = normal(0, 3).astype(dtype), normal(1, 4, 3).astype(dtype)
    leaf = client.tensor(start, requires_grad=True, name="x")
    last, seen = client.op_outputs("Loop", 2, np.int64(4), np.True_, leaf, body=body)
    (last.sum() + (seen * seed).sum()).backward()

    states = [torch.tensor(start, dtype=torch.float64, requires_grad=True)]
    for _ in range(4):
        states.append(states[-1].tanh() * 2)
    (states[-1].sum() + (torch.stack(states[:-1]) ** 2 * torch.tensor(seed)).sum()).backward()
    np.testing.assert_allclose(get(client, "x@GRAD"), states[0].grad, tolerance, tolerance)


def test_the_gradient_sees_the_random_numbers_that_each_trip_drew(client):
    graph = Graph()
    w = graph.variable("w", np.ones(64, "f4"))
    body, _, more, carried = loop_body(graph)
    body.output(still=more, next=carried, kept=body.op("Dropout", w, np.float32(0.5), np.True_))
    _, rows = graph.op_outputs("Loop", 2, np.int64(5), np.True_, np.zeros(3, "f4"), body=body)
    graph.output(rows=rows, loss=rows.sum())
    model = client.load(graph)

    trainer = model.trainer("loss", SGD)
    drawn = trainer.run({}, mode="train", fetch=["rows"])["rows"]
    assert len({row.tobytes() for row in drawn}) == 5
    np.testing.assert_array_equal(1 - trainer["w"], drawn.sum(0))

    outputs = model.remote(
        {"w": client.tensor(np.ones(64, "f4"), requires_grad=True, name="leaf")}, grad=True
    )
    outputs["loss"].backward()
    np.testing.assert_array_equal(get(client, "leaf@GRAD"), outputs["rows"].numpy().sum(0))


def test_gradients_follow_items_that_are_inserted_and_erased(client):
    a, b, c = (client.tensor(np.ones(n, "f4"), requires_grad=True, name=f"x{n}") for n in (1, 2, 3))
    pair = client.op("SequenceConstruct", a, b)
    inserted = client.op("SequenceInsert", pair, c, np.int64(-1))
    erased = client.op("SequenceErase", inserted, np.int64(0))  # c, b
    longer = client.op("SequenceInsert", pair, c), client.op("SequenceInsert", pair, a)
    joined = [client.op("ConcatFromSequence", each, axis=0) for each in (erased, *longer)]
    (joined[0] * np.float32([1, 2, 3, 4, 5])).sum().backward(retain_graph=True)
    (joined[1].sum() * 10 + joined[2].sum() * 100).backward()
    gradients = [get(client, f"x{n}@GRAD").tolist() for n in (1, 2, 3)]
    assert gradients == [[210], [114, 115], [11, 12, 13]]


IDS, OFFSETS = torch.tensor([4, 1, 7, 1, 9, 2, 8, 0]), torch.tensor([0, 3, 4])
SAMPLE_WEIGHTS = torch.tensor(normal(2, 8))
BAGS = {
    "weighted sum": ({"mode": "sum"}, (IDS, OFFSETS, SAMPLE_WEIGHTS)),
    "mean of rows": ({"mode": "mean"}, (IDS.reshape(2, 4),)),
    "max": ({"mode": "max"}, (IDS, OFFSETS)),
}


def check_training(model, module, inputs):
    trainer, optimizer = model.trainer("mse", SGD), torch.optim.SGD(module.parameters(), 1)
    feeds = dict(zip(model.inputs, (each.numpy() for each in inputs), strict=True))
    for _ in range(3):
        y = module(*inputs)
        loss = functional.mse_loss(y, torch.ones_like(y))
        assert trainer.step({**feeds, "target": np.ones(y.shape, "f4")}) == pytest.approx(
            loss.item(), 1e-5
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    np.testing.assert_allclose(trainer["weight"], module.weight.detach(), atol=1e-5)


@pytest.mark.parametrize(("options", "inputs"), BAGS.values(), ids=BAGS)
def test_an_embedding_bag_of_the_older_exporter_trains(client, options, inputs):
    module, file = nn.EmbeddingBag(10, 4, **options), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, inputs, file, dynamo=False)
    check_training(client.load(file.getvalue()), module, inputs)


@pytest.mark.parametrize(("options", "inputs"), BAGS.values(), ids=BAGS)
def test_an_embedding_bag_trains_as_a_module(client, options, inputs):
    module = nn.EmbeddingBag(10, 4, **options)
    module.weight.data.round_()  # so that maxima tie
    check_training(client.load(module, inputs), module, inputs)


def test_trips_that_read_parts_of_a_value_do_not_each_make_its_whole_gradient(start_server):
    """The session has room for the value and one gradient, but not for a sum and its terms."""
    client = start_server("--session-memory", "15M").connect(device=None)
    leaf = client.tensor(np.zeros((2, 1 << 17, 4), "f4"), requires_grad=True, name="x")

    def backward(read):
        do = InGraph()
        x = do.graph.input("x", "float32", [2, "length", 4])
        y = do.loop(np.int64(3), np.float32(0), lambda t, total: total + read(do, x, t).sum())
        do.graph.output(y=y)
        client.load(do.graph).remote({"x": leaf}, grad=True)["y"].backward()
        return get(client, "x@GRAD")

    def in_a_branch(do, x, t):
        return do.branch(t > 0, lambda: do.cut(x, 1, t, t + 2), lambda: do.pick(x, 1, t))

    with pytest.raises(tensord.ResourceExhausted):
        backward(lambda do, x, t: do.graph.op("ReduceSum", x))
    assert backward(in_a_branch)[1, :5, 0].tolist() == [1, 1, 2, 1, 0]


@pytest.mark.parametrize(("own", "other"), [("float32", "float64"), ("float64", "float32")])
def test_a_capture_may_be_read_both_in_parts_and_through_a_cast(client, own, other):
    graph = Graph()
    weight, body = graph.variable("w", np.zeros((3, 4), own)), graph.subgraph()
    trip, going = body.input("trip", "int64", []), body.input("going", "bool", [])
    total = body.input("total", other, []) + body.op("Gather", weight, trip).astype(other).sum()
    body.output(still=going, more=total + body.op("CastLike", weight, total).sum())
    trips = graph.input("n", "int64", [])
    graph.output(loss=graph.op("Loop", trips, np.True_, np.zeros((), other), body=body))
    trainer = client.load(graph).trainer("loss", SGD)
    trainer.step({"n": 2})
    np.testing.assert_array_equal(trainer["w"][:, 0], [-3, -3, -2])
