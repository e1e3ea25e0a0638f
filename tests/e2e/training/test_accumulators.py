"""Accumulators and their hooks."""

import numpy as np
import pytest

import tensord
from tensord import Graph, RowSparse
from tests.support.variables import get


def dense(value, dtype="float32"):
    return np.full((1, 1), value, dtype)


def sparse(value, dtype="float32"):
    return RowSparse(dense(value, dtype), [0], 1)


def described(value):
    if isinstance(value, RowSparse):
        return list(value.rows), value.height, value.data.dtype, value.data.tolist()
    return value.dtype, value.tolist()


def leaf(client, value, name="x"):
    client.call("var.put", name=name, value=value, requires_grad=True)


def give(client, gradient, name="x"):
    return client.call("grad.accumulate", name=name, value=gradient)["value"]


def hook(client, graph, when, name="x", **options):
    graph = client.load(graph).name
    return client.call("grad.hook", name=name, graph=graph, when=when, **options)["hook"]


def mapping(function, shape=(1, 1)):
    graph = Graph()
    graph.output(result=function(graph.input("gradient", "float32", shape)))
    return graph


def assigning(name, function, *others, shape=(1, 1)):
    graph = Graph()
    inputs = [graph.input(each, "float32", shape) for each in (name, *others)]
    graph.update(inputs[0], function(*inputs))
    return graph


def failing():
    graph = Graph()
    x = graph.input("x", "float32", [1, 1])
    graph.update(x, graph.op("Gather", x, graph.input("index", "int64", [1])))
    return graph


@pytest.mark.parametrize(
    ("before", "given", "after"),
    [
        (sparse(0), [sparse(10), dense(20)], dense(30)),
        (sparse(0), [sparse(10), sparse(20)], sparse(30)),
        (dense(0), [sparse(10), sparse(20)], dense(30)),
        (dense(0, "f2"), [dense(10, "f2"), dense(20, "f2")], dense(30, "f2")),
        (sparse(0, "f2"), [sparse(10, "f2"), sparse(20, "f2")], sparse(30, "f2")),
        (None, [dense(10), dense(20)], dense(30)),
    ],
)
def test_a_total_stays_sparse_until_it_meets_a_dense_gradient(client, before, given, after):
    leaf(client, dense(1, described(after)[-2]))
    if before is not None:
        give(client, before)
    client.call("var.put", name="first", value=given[0])
    returned = [give(client, "first"), give(client, given[1])]
    assert list(map(described, returned)) == list(map(described, given))
    assert described(get(client, "x@GRAD")) == described(after)
    assert described(get(client, "first")) == described(given[0])


def test_a_sparse_total_has_ascending_unique_ids(client):
    leaf(client, np.zeros((4, 1), "f4"))
    give(client, RowSparse(np.float32([[1], [2]]), [3, 1], 4))
    second = RowSparse(np.float32([[10], [20], [5]]), [1, 1, 0], 4)
    assert described(give(client, second)) == described(second)
    expected = RowSparse(np.float32([[5], [32], [1]]), [0, 1, 3], 4)
    assert described(get(client, "x@GRAD")) == described(expected)


@pytest.mark.parametrize("start_dense", [False, True])
def test_thousands_of_small_sparse_gradients_add_up(client, start_dense):
    random, expected = np.random.default_rng(0), np.zeros((3000, 2), "f4")
    leaf(client, expected)
    if start_dense:
        give(client, expected)
    for _ in range(20):
        ids, rows = random.integers(0, 3000, (100, 3)), random.integers(-9, 9, (100, 3, 2))
        np.add.at(expected, ids, rows)
        pieces = [RowSparse(r.astype("f4"), i.tolist(), 3000) for i, r in zip(ids, rows)]
        for reply in [client.submit("grad.accumulate", name="x", value=p) for p in pieces]:
            reply.result()
    total = get(client, "x@GRAD")
    np.testing.assert_array_equal(total if start_dense else total.dense(), expected)


@pytest.mark.parametrize("kind", [dense, sparse])
def test_halves_sum_in_float32_even_when_read_in_between(client, kind):
    leaf(client, dense(0, "f2"))
    give(client, kind(2048, "f2"))  # where adding 1 in float16 changes nothing
    for _ in range(4):
        give(client, kind(1, "f2"))
        total = get(client, "x@GRAD")
    assert described(total) == described(kind(2052, "f2"))


def test_a_zeroed_total_reads_as_zero_and_can_be_sparse_again(client):
    leaf(client, dense(0))
    give(client, dense(5))
    client.call("grad.zero", names=["x"])
    assert described(get(client, "x@GRAD")) == described(dense(0))
    give(client, sparse(7))
    assert described(get(client, "x@GRAD")) == described(sparse(7))
    client.call("grad.zero")
    assert len(get(client, "x@GRAD").rows) == 0


def test_every_way_of_reading_a_total_sees_all_of_it(client):
    leaf(client, dense(0))
    by_name = Graph()
    by_name.output(y=by_name.input("x@GRAD", "float32", [1, 1]).exp().log())
    by_name, fed = client.load(by_name), client.load(mapping(lambda g: g.exp().log()))
    readers = [
        lambda: client.call("op.run", op="Abs", inputs=["x@GRAD"])["outputs"][0],
        lambda: by_name()["y"],
        lambda: fed(client.variable("x@GRAD"))["result"],
        lambda: client.call("var.get", name="x@GRAD", rows=[0])["value"],
    ]
    for number, read in enumerate(readers, 1):
        give(client, dense(1))
        give(client, sparse(1))
        assert read().item() == pytest.approx(2 * number)


@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [
        (dense(1, "f8"), tensord.InvalidType, "float64"),
        (np.ones((2, 1), "f4"), tensord.InvalidArgument, r"\[2,1\]"),
        (RowSparse(dense(1), [0], 2), tensord.InvalidArgument, r"\[2,1\]"),
        (RowSparse(np.ones((2, 1), "f4"), [0, 1], 1), tensord.InvalidArgument, "1"),
    ],
)
def test_a_gradient_that_does_not_fit_adds_nothing(client, gradient, error, message):
    leaf(client, dense(0))
    give(client, dense(3))
    with pytest.raises(error, match=message):
        give(client, gradient)
    assert get(client, "x@GRAD").item() == 3


def test_a_reduced_hook_runs_after_the_addition_and_can_write_the_leaf(client):
    leaf(client, dense(0))
    give(client, dense(30))
    hook(client, assigning("x", lambda x: x * 0 + 36), "reduced")
    assert give(client, dense(10)).item() == 10
    assert (get(client, "x@GRAD").item(), get(client, "x").item()) == (40, 36)


def test_incoming_hooks_run_in_order_and_a_reduced_hook_sees_the_total(client):
    leaf(client, dense(0))
    client.call("var.put", name="seen", value=dense(0))
    give(client, dense(100))
    doubling = hook(client, mapping(lambda g: g * 2), "incoming")
    hook(client, mapping(lambda g: g + 1), "incoming")
    hook(client, assigning("seen", lambda _, total: total, "x@GRAD"), "reduced")
    assert give(client, dense(10)).item() == 21
    assert (get(client, "x@GRAD").item(), get(client, "seen").item()) == (121, 121)
    client.call("grad.unhook", hook=doubling)
    assert give(client, dense(10)).item() == 11
    with pytest.raises(tensord.NotFound):
        client.call("grad.unhook", hook=doubling)


def test_scaling_in_a_hook_keeps_a_gradient_sparse(client):
    leaf(client, dense(0))
    hook(client, mapping(lambda g: g * 2), "incoming")
    assert described(give(client, sparse(4))) == described(sparse(8))
    assert described(get(client, "x@GRAD")) == described(sparse(8))


def test_what_a_hook_writes_to_the_total_is_added_to(client):
    leaf(client, dense(0))
    hook(client, assigning("x@GRAD", lambda total: total / 2), "reduced")
    give(client, dense(8))
    give(client, dense(8))
    assert get(client, "x@GRAD").item() == 6


def test_hooks_fire_once_for_a_pass_however_often_it_reaches_the_leaf(client):
    x = client.tensor(dense(3), requires_grad=True, name="x")
    client.call("var.put", name="calls", value=dense(0))
    hook(client, assigning("calls", lambda calls: calls + 1), "reduced")
    hook(client, mapping(lambda g: g + 100), "incoming")
    (x * x + x).backward()
    assert (get(client, "x@GRAD").item(), get(client, "calls").item()) == (107, 1)


def test_a_failing_hook_takes_back_totals_and_what_earlier_hooks_wrote(client):
    x = client.tensor(dense(3), requires_grad=True, name="x")
    y = client.tensor(dense(5), requires_grad=True, name="y")
    client.call("var.put", name="index", value=np.int64([7]))
    give(client, dense(1))
    hook(client, assigning("x", lambda x, total: x - total, "x@GRAD"), "reduced", clear=True)
    hook(client, failing(), "reduced")
    loss = x * y
    with pytest.raises(tensord.InvalidArgument, match="hook 2 of 'x'"):
        client.call("grad.backward", loss=loss.name)
    assert (get(client, "x").item(), get(client, "x@GRAD").item()) == (3, 1)
    with pytest.raises(tensord.NotFound):
        get(client, "y@GRAD")
    client.call("var.put", name="index", value=np.int64([0]))
    client.call("grad.backward", loss=loss.name)
    assert [get(client, name).item() for name in ("x", "x@GRAD", "y@GRAD")] == [-3, 0, 3]


@pytest.mark.cpu_only
def test_a_sparse_update_in_a_hook_needs_no_room_for_a_second_table(start_server):
    client = start_server("--session-memory", "48M").connect()
    shape = (1_000_000, 8)
    leaf(client, np.zeros(shape, "f4"))
    descend = assigning("x", lambda x, total: x - total * 0.5, "x@GRAD", shape=shape)
    hook(client, descend, "reduced", clear=True)
    for _ in range(3):
        give(client, RowSparse(np.ones((2, 8), "f4"), [999_999, 5], shape[0]))
    rows = client.call("var.get", name="x", rows=[4, 5, 999_999])["value"]
    assert rows[:, 0].tolist() == [0, -1.5, -1.5]


def test_only_trainable_variables_take_gradients_and_hooks(client):
    client.call("var.put", name="plain", value=dense(0))
    with pytest.raises(tensord.FailedPrecondition, match="'plain' is not trainable"):
        give(client, dense(1), "plain")
    with pytest.raises(tensord.NotFound, match="x"):
        give(client, dense(1))
    with pytest.raises(tensord.InvalidType, match="int64"):
        leaf(client, np.int64([1]))
    leaf(client, dense(0))
    with pytest.raises(tensord.InvalidArgument, match="one input and one output"):
        hook(client, failing(), "incoming")
    with pytest.raises(tensord.InvalidArgument, match="'sometimes'"):
        hook(client, failing(), "sometimes")
    hook(client, mapping(lambda g: g.reshape(1)), "incoming")
    with pytest.raises(tensord.InvalidArgument, match=r"hook 1 of 'x'.*\[1\]"):
        give(client, dense(1))
