"""What the op table cannot say about moving elements: passes, sparsity, offsets and scale."""

import itertools

import numpy as np
import pytest

import tensord


def load(client, nodes, feeds):
    """Loads (op, inputs, output, attrs) rows as "g"; its output is "y", and arrays are weights."""
    variables = {}

    def name_of(operand):
        if isinstance(operand, str):
            return operand
        name = f"constant{len(variables)}"
        variables[name] = np.asarray(operand)
        return name

    ports = []
    for name, value in feeds.items():
        ragged = isinstance(value, tensord.Ragged)
        array = value.data if ragged else value
        port = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
        ports.append(port | ({"lod_level": len(value.lod)} if ragged else {}))
    rows = [
        {"op": op, "inputs": [name_of(x) for x in inputs], "outputs": [output], "attrs": attrs}
        for op, inputs, output, attrs in nodes
    ]
    graph = {"inputs": ports, "nodes": rows, "outputs": ["y"], "variables": variables}
    client.call("graph.load", name="g", graph=graph)


def run_and_explain(client, nodes, **feeds):
    load(client, nodes, feeds)
    y = client.call("graph.run", graph="g", feeds=feeds)["outputs"]["y"]
    steps = client.call("graph.explain", graph="g")["steps"]
    client.call("graph.drop", name="g")
    return y, [step["op"] for step in steps if step["op"] != "View"]


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def around_a_view(first, shape, second):
    return [
        ("Transpose", ["x"], "a", {"perm": list(first)}),
        ("Reshape", ["a", shape], "b", {}),
        ("Transpose", ["b"], "y", {"perm": list(second)}),
    ]


@pytest.mark.parametrize("pixels", [15, 16, 37, 3000])
def test_three_planes_interleave(client, pixels):
    x = numbered(2, 3, pixels)
    y, _ = run_and_explain(client, [("Transpose", ["x"], "y", {"perm": [0, 2, 1]})], x=x)
    np.testing.assert_array_equal(y, x.transpose(0, 2, 1))


def test_two_transposes_of_a_cube_become_one_or_none(client):
    x = numbered(3, 3, 3)
    for first, second in itertools.product(itertools.permutations(range(3)), repeat=2):
        y, ops = run_and_explain(client, around_a_view(first, x.shape, second), x=x)
        np.testing.assert_array_equal(y, x.transpose(first).transpose(second))
        assert ops == ([] if np.array_equal(y, x) else ["Transpose"])


@pytest.mark.parametrize("batch", [1, 2])
def test_keys_transposed_through_a_reshape_are_moved_once(client, batch):
    x = numbered(batch, 5, 3, 4)
    y, ops = run_and_explain(client, around_a_view((0, 2, 1, 3), [-1, 5, 4], (0, 2, 1)), x=x)
    np.testing.assert_array_equal(y, x.transpose(0, 2, 3, 1).reshape(-1, 4, 5))
    assert ops == ["Transpose"]


def test_transposes_around_any_reshape_keep_their_meaning(client):
    generator = np.random.default_rng(0)

    def random_shape():
        shape = np.ones(generator.integers(1, 6), np.int64)
        for factor in (2, 2, 3, 3, 2):
            shape[generator.integers(len(shape))] *= factor
        return shape

    for _ in range(300):
        x, shape = numbered(*random_shape()), random_shape()
        first, second = (generator.permutation(rank).tolist() for rank in (x.ndim, len(shape)))
        y, _ = run_and_explain(client, around_a_view(first, shape, second), x=x)
        expected = x.transpose(first).reshape(shape).transpose(second)
        np.testing.assert_array_equal(
            y, expected, f"{x.shape} {first} {shape} {second}", strict=True
        )


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        ("Transpose", [], {"perm": [1, 0, 2]}),
        ("Slice", [[0, -9], [9, 9], [0, 2]], {}),
        ("Pad", [[0] * 6], {}),
        ("Pad", [[0] * 6], {"mode": "reflect"}),
        ("Expand", [[1, 1, 1, 3]], {}),
        ("Tile", [[1, 1, 1]], {}),
        ("Concat", [], {"axis": 0}),
        ("Concat", [np.zeros((0, 1, 3), np.float32)], {"axis": 0}),
    ],
)
def test_an_op_that_moves_nothing_takes_no_step(client, op, operands, attrs):
    x = numbered(2, 1, 3)
    y, ops = run_and_explain(client, [(op, ["x", *operands], "y", attrs)], x=x)
    np.testing.assert_array_equal(y.ravel(), x.ravel())
    assert ops == []


def test_shape_arithmetic_is_folded_away(client):
    nodes = [
        ("Shape", ["x"], "shape", {}),
        ("Gather", ["shape", 1], "size", {}),
        ("Unsqueeze", ["size", [0]], "sizes", {}),
        ("Concat", [[-1], "sizes"], "target", {"axis": 0}),
        ("Reshape", ["x", "target"], "y", {}),
    ]
    y, ops = run_and_explain(client, nodes, x=numbered(2, 3, 4))
    np.testing.assert_array_equal(y, numbered(8, 3))
    assert ops == []


def test_a_table_gets_a_row_sparse_gradient_from_negative_and_repeated_ids(client):
    client.call("var.put", name="table", value=numbered(1000, 2), requires_grad=True)
    client.call("op.run", op="Gather", inputs=["table", np.array([7, -1, 7, 999])], outputs=["y"])
    client.call("grad.backward", loss="y", seed=numbered(4, 2))
    gradient = client.call("var.get", name="table@GRAD")["value"]
    assert (list(gradient.rows), gradient.height) == ([7, 999], 1000)
    np.testing.assert_array_equal(gradient.data, [[4, 6], [8, 10]])


def test_a_bag_of_embeddings_follows_each_run_s_offsets_and_trains(client):
    nodes = [
        ("Gather", ["table", "ids"], "rows", {}),
        ("RaggedPool", ["rows"], "pooled", {"mode": "mean"}),
        ("Neg", ["pooled"], "y", {}),
    ]
    table, ids = numbered(6, 2), np.array([5, 0, 2, 0])
    load(client, nodes, {"table": table, "ids": tensord.Ragged(ids, [[0, 4]])})
    for offsets in ([0, 1, 4], [0, 3, 4], [0, 1, 2, 4]):
        client.call("var.drop", names=["table"])
        client.call("var.put", name="table", value=table, requires_grad=True)
        feeds = {"table": "table", "ids": tensord.Ragged(ids, [offsets])}
        client.call("graph.run", graph="g", feeds=feeds, store={"y": "y"}, grad=True)
        bags = np.split(ids, offsets[1:-1])
        weights = -np.stack([np.bincount(bag, minlength=6) / len(bag) for bag in bags])
        np.testing.assert_allclose(client.call("var.get", name="y")["value"], weights @ table, 1e-6)

        seed = numbered(len(bags), 2)
        client.call("grad.backward", loss="y", seed=seed)
        gradient = client.call("var.get", name="table@GRAD")["value"]
        np.testing.assert_allclose(gradient.dense(), weights.T @ seed, 1e-6)


def test_an_index_out_of_range_fails_a_run_and_not_the_next(client):
    table = numbered(5, 3)
    load(client, [("Gather", [table, "ids"], "y", {})], {"ids": np.array([0, 0])})
    with pytest.raises(tensord.InvalidArgument, match="index 5 is out of range"):
        client.call("graph.run", graph="g", feeds={"ids": np.array([0, 5])})
    y = client.call("graph.run", graph="g", feeds={"ids": np.array([-5, 4])})["outputs"]["y"]
    np.testing.assert_array_equal(y, table[[0, 4]])


def test_rows_longer_than_a_tile_are_gathered_whole(client):
    x = numbered(2, 2, 600_000)
    request = {"op": "Gather", "inputs": [x, np.array([-1])], "attrs": {"axis": 1}}
    np.testing.assert_array_equal(client.call("op.run", **request)["outputs"][0], x[:, 1:])


@pytest.mark.threaded
@pytest.mark.cpu_only  # A GPU adds the rows of a frequent id in batches.
def test_scattered_sums_have_the_same_bits_on_any_number_of_threads(start_server):
    generator = np.random.default_rng(0)
    ids, updates = generator.integers(-4, 4, (300, 1)), generator.normal(size=(300, 5000))
    expected, updates = np.zeros((4, 5000), np.float32), updates.astype(np.float32)
    request = {"inputs": [expected.copy(), ids, updates], "attrs": {"reduction": "add"}}
    np.add.at(expected, ids[:, 0], updates)
    for threads in (1, 3):
        client = start_server("--threads", threads).connect()
        y = client.call("op.run", op="ScatterND", **request)["outputs"][0]
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("op", "operands"), [("TopK", [np.array([2**22])]), ("Unique", [])])
def test_a_long_sort_stops_at_its_deadline(client, op, operands):
    client.call("var.put", name="x", value=np.random.default_rng(0).random(2**22, np.float32))
    with pytest.raises(tensord.DeadlineExceeded):
        client.call("op.run", op=op, inputs=["x", *operands], deadline_ms=20)
