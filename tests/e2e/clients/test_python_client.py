"""The Python package: values, remote tensors, the graph builder and models."""

import gc
import itertools
import json
import os
import re
import select
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensord
from tests.support import onnx_models
from tests.support.paths import ROOT
from tests.support.tiny_decoder import tiny_decoder

X = np.arange(24, dtype="float32").reshape(2, 3, 4) / 4 - 2
ROWS = X[0]
LINEAR = ROWS @ onnx_models.WEIGHTS + onnx_models.BIAS


def round_trip(client, value):
    client.call("var.put", name="x", value=value)
    return client.call("var.get", name="x")["value"]


def echo(client, dtype):
    graph = tensord.Graph()
    graph.output(y=graph.input("x", dtype, ["n"]))
    model = client.load(graph)
    return lambda value: model(value)["y"]


@pytest.mark.parametrize(
    "array",
    [
        X.T,
        X[:, ::-1, ::2],
        X.astype(">f8"),
        np.broadcast_to(np.int16(7), (2, 3)),
        np.zeros((0, 3), "uint8"),
        np.array(True),
        np.float32(2.5),
        X.astype(ml_dtypes.bfloat16),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_of_any_layout_come_back_equal_and_writable(client, array):
    back = round_trip(client, array)
    assert (back.dtype.name, back.shape) == (array.dtype.name, array.shape)
    assert back.tolist() == array.tolist()
    assert back.flags.writeable


def test_the_other_kinds_of_value_come_back_as_their_classes(client):
    sparse = round_trip(client, tensord.RowSparse(ROWS, np.array([4, 0, 4]), 5))
    assert_array_equal(sparse.dense(), [ROWS[1], *np.zeros((3, 4)), ROWS[0] + ROWS[2]])
    ragged = round_trip(client, tensord.Ragged.from_segments([ROWS[:1], ROWS[:0], ROWS[1:]]))
    assert ragged.lod == [[0, 1, 1, 3]]
    assert_array_equal(ragged.segments()[2], ROWS[1:])
    array = round_trip(client, tensord.Array([X, ROWS]))
    assert [item.shape for item in array] == [X.shape, ROWS.shape]


def test_outputs_may_be_named_like_the_keys_of_a_value(client):
    graph = tensord.Graph()
    x = graph.input("x", "float32", [3, 4])
    graph.output(dtype=x, shape=x, data=x, items=-x)
    assert_array_equal(client.load(graph)(ROWS)["items"], -ROWS)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", [1, 2]),
        ("float32", np.array([0.5], "float64")),
        ("bfloat16", [0.5, 2.0]),
        ("int64", np.array([-3], "int8")),
        ("int8", [-128, 127]),
        ("uint8", [0, 255]),
        ("uint64", [1, 2**64 - 1]),
        ("int32", [True, False]),
        ("int64", []),
    ],
)
def test_a_feed_is_converted_to_the_dtype_of_the_model(client, dtype, value):
    result = echo(client, dtype)(value)
    assert (result.dtype.name, result.tolist()) == (dtype, list(value))


@pytest.mark.parametrize(
    ("dtype", "value", "error", "words"),
    [
        ("int64", [1.5], tensord.InvalidType, "float64 does not convert to int64"),
        ("bool", [1], tensord.InvalidType, "int64 does not convert to bool"),
        ("float32", ["1"], tensord.InvalidType, "does not convert"),
        ("int32", np.array([2**31]), tensord.InvalidArgument, "2147483648 does not fit"),
        ("uint8", [-1], tensord.InvalidArgument, "-1 does not fit"),
        ("int64", [1, 2**63], tensord.InvalidArgument, "does not fit"),
        ("int64", [2**70], tensord.InvalidArgument, "does not fit"),
        ("int64", [[1], [2, 3]], tensord.InvalidArgument, "rectangular"),
    ],
)
def test_a_feed_that_would_lose_its_meaning_is_refused(client, dtype, value, error, words):
    with pytest.raises(error, match=f"input 'x'.*{words}"):
        echo(client, dtype)(value)


def test_torch_tensors_are_taken_as_they_are(client):
    torch = pytest.importorskip("torch")
    weights = torch.tensor(X, requires_grad=True)
    assert_array_equal(round_trip(client, weights.permute(2, 1, 0)), X.T)
    assert round_trip(client, weights.bfloat16()).dtype == ml_dtypes.bfloat16
    assert echo(client, "float32")(torch.arange(3)).tolist() == [0, 1, 2]


def test_each_error_code_has_its_class():
    header = (ROOT / "protocol/base/status.h").read_text()
    codes = [line.split('"')[1] for line in header.splitlines() if line.startswith("    X(TD_")]
    assert len(codes) > 10
    assert [getattr(tensord, code.title().replace("_", "")).code for code in codes] == codes


EXPRESSIONS = {
    "arithmetic": lambda x: (1 - x) * 2 + x / 4 - 3 / (x * x + 1) + abs(-x) ** 2,
    "array first": lambda x: ROWS + ROWS * x,
    "product": lambda x: np.ones((5, 3), "float32") @ x @ np.ones(4, "float32"),
    "comparison": lambda x: (x > 0) & ~(x >= 2) | (x < -1),
    "reductions": lambda x: x.sum(1) + x.mean((0, 1)) + x.max(-1, keepdims=True)[:, 0] + x.min(),
    "shapes": lambda x: x.transpose(1, 0, 2).reshape(3, -1).T,
    "cast": lambda x: (x.astype("int32") + 1).argmax(1) + 1,
    "indices": lambda x: x[1, ::-1, 1:3],
    "ellipsis": lambda x: x[-1, ..., 0, ::2],
    "gather": lambda x: x[:, [2, 0, 2]],
    "equality": lambda x: x * (x == 2) + (x != 0.5) * x - (ROWS[0] != x),
    "counting": lambda x: (x > 0).sum(1) + (x * 30).astype("int8").sum(1),
    "bits": lambda x: ~x.astype("int32") & 6 | 1,
    "wider array": lambda x: x.astype("int8") * np.full(4, 1000),
    "wider tensor": lambda x: x.astype("float16") + x * 1e6,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_operators_mean_what_numpy_means_eagerly_and_in_a_graph(client, name):
    expression = EXPRESSIONS[name]
    expected = expression(X)
    eager = expression(client.tensor(X))
    assert (eager.dtype, eager.shape) == (expected.dtype, expected.shape)
    assert_allclose(eager.numpy(), expected, rtol=1e-5, atol=1e-6)

    graph = tensord.Graph()
    graph.output(y=expression(graph.input("x", "float32", ["n", 3, 4])))
    assert_allclose(client.load(graph)(X)["y"], expected, rtol=1e-5, atol=1e-6)


PROMOTIONS = {
    "true division": lambda n: n / 2 + 7 / (n + 4) + n / (n + 4),
    "float constant": lambda n: n * 0.5,
    "fractional bound": lambda n: (n < 1.5) & (n != -0.5),
    "booleans as numbers": lambda n: (n == 2) + 1,
    "function": lambda n: (n + 3).sqrt() + n.sigmoid(),
    "power": lambda n: n**2 + (n + 3) ** 0.5,
}


def evaluated_both_ways(client, expression, array):
    graph = tensord.Graph()
    graph.output(y=expression(graph.input("x", array.dtype, array.shape)))
    return expression(client.tensor(array)).numpy(), client.load(graph)(array)["y"]


@pytest.mark.parametrize("name", PROMOTIONS)
def test_integers_are_promoted_as_in_pytorch(client, name):
    torch = pytest.importorskip("torch")
    integers = np.arange(-3, 4, dtype="int32")
    expected = PROMOTIONS[name](torch.tensor(integers)).numpy()
    for result in evaluated_both_ways(client, PROMOTIONS[name], integers):
        assert_allclose(result, expected, rtol=1e-6, strict=True)


def test_the_mean_of_a_comparison_is_a_fraction(client):
    assert evaluated_both_ways(client, lambda n: (n == 2).mean(), np.arange(4)) == (0.25, 0.25)


def test_an_op_of_unknown_dtype_takes_a_mask_and_is_never_truncated(client):
    def run(expression, array):
        graph = tensord.Graph()
        x = graph.input("x", array.dtype, [2])
        graph.output(y=expression(graph.op("Identity", x), x))
        return client.load(graph)(array)["y"].tolist()

    assert run(lambda op, x: op * (x == 2) / op.mean() / 2, np.float32([2, 6])) == [0.25, 0]
    for expression in (lambda op, x: op / 2, lambda op, x: x / op, lambda op, x: op.mean()):
        with pytest.raises(tensord.InvalidType, match="needs a float"):
            run(expression, np.int64([1, 2]))
    for dtype in ("float16", "int32"):
        assert run(lambda op, x: op.sum(), np.array([200, 100], dtype)) == 300
    with pytest.raises(tensord.InvalidArgument, match="could overflow"):
        run(lambda op, x: op.sum(), np.uint8([200, 100]))


def test_operands_are_keys_by_identity_and_have_no_ambiguous_truth(client):
    first, second = client.tensor([1, 2]), client.tensor([1, 2])
    symbol = tensord.Graph().input("x", "float32", [])
    assert len({first, second, first, symbol}) == 3
    assert first not in (None, "name")
    assert (bool(first.sum() == 3), bool(first.sum() != 3)) == (True, False)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(first == second)
    with pytest.raises(TypeError, match="not known until"):
        bool(symbol == 0)


def test_an_operator_in_place_is_seen_through_every_name_and_keeps_the_dtype(client):
    def through_an_alias(x):
        original = alias = x.astype("float16")
        alias += x
        alias **= 2
        alias @= np.eye(4, dtype="float32")[::-1]
        return original

    for result in evaluated_both_ways(client, through_an_alias, ROWS):
        assert_array_equal(result, through_an_alias(ROWS), strict=True)


@pytest.mark.parametrize("options", [{}, {"name": "w"}, {"requires_grad": True}], ids=str)
def test_an_operator_in_place_cannot_grow_a_tensor(client, options):
    w = client.tensor([1.0, 2.0], **options)
    for bigger in (np.ones((3, 2)), client.tensor([[1.0, 1.0]]) * 2):
        with pytest.raises(tensord.InvalidArgument, match=r"shape \(2,\) cannot hold"):
            w += bigger
    with tensord.no_grad():
        w **= 2
    assert (w.numpy().tolist(), w.requires_grad) == ([1, 4], "requires_grad" in options)


def test_an_operator_in_place_cannot_grow_a_symbol(client):
    graph = tensord.Graph()
    w = graph.variable("w", [1.0, 2.0])
    w += graph.input("x", "float32", [3, 2])
    graph.output(y=w)
    with pytest.raises(tensord.InvalidArgument, match="cannot change its operand's shape"):
        client.load(graph)(np.ones((3, 2)))


def test_what_would_truncate_is_refused(client):
    counts = client.tensor([1, 2])
    with pytest.raises(tensord.InvalidType, match="float32, which cannot be written to int64"):
        counts /= 2
    with pytest.raises(tensord.InvalidArgument, match="negative powers"):
        counts**-1
    with pytest.raises(tensord.InvalidType, match="does not convert to int64"):
        counts[0.5:]


def test_a_long_pipeline_is_right_and_frees_what_is_collected(client):
    total = client.tensor([0.0])
    for _ in range(3000):
        total += 1
    assert total.item() == 3000
    client.tensor([1], name="kept")
    assert {each["name"] for each in client.call("var.list")["variables"]} == {total.name, "kept"}


def test_a_pipelined_failure_is_raised_once_and_nothing_runs_after_it(client):
    state, scratch = client.tensor([1.0], name="state"), client.tensor(X)
    wrong = client.tensor([1.0, 2.0]) + client.tensor([1.0, 2.0, 3.0])
    state += 1
    del scratch
    with pytest.raises(tensord.InvalidArgument, match="Add"):
        state.numpy()
    assert (state.item(), state.shape) == (1, (1,))
    with pytest.raises(tensord.InvalidArgument, match="Add"):
        _ = wrong.shape
    assert [each["name"] for each in client.call("var.list")["variables"]] == ["state"]


def test_leaving_a_with_block_raises_a_failure_that_nobody_waited_for(server):
    with pytest.raises(tensord.Unsupported, match="Nonesuch"), server.connect() as client:
        client.op("Nonesuch")


def test_a_tensor_of_another_session_is_refused(server):
    with pytest.raises(tensord.InvalidArgument, match="another session"):
        server.connect().tensor([1.0]) + server.connect().tensor([1.0])


def test_threads_can_share_a_client(client):
    with ThreadPoolExecutor(4) as pool:
        squares = pool.map(lambda n: (client.tensor(n) * n).item(), range(200))
    assert list(squares) == [n * n for n in range(200)]


def test_a_built_graph_keeps_state_calls_functions_and_branches(client):
    graph = tensord.Graph()
    double = graph.function("double")
    double.output(twice=double.input("number", "float32", []) * 2)
    count = graph.variable("count", 1.0)
    grow, shrink = graph.subgraph(), graph.subgraph()
    grow.output(grown=grow.op("Call", count, function="double"))
    shrink.output(shrunk=count - shrink.constant(3.0))
    after = graph.op("If", graph.input("up", "bool", []), then_branch=grow, else_branch=shrink)
    graph.update(count, after)
    graph.output(after=after + 0)
    model = client.load(graph)
    assert [model(up)["after"] for up in (True, True, False, True)] == [2, 4, 1, 2]
    model["count"] = 10
    assert model.weights() == {"count": 10}


def test_a_model_takes_inputs_in_order_by_name_or_from_the_server(client, tmp_path):
    model = client.load(onnx_models.linear(tmp_path / "linear.onnx"))
    for outputs in (
        model(ROWS.tolist()),
        model(x=client.tensor(ROWS)),
        model.submit({"x": ROWS}).result()["outputs"],
        model.remote({"x": ROWS}),
        client.model(model.name)(ROWS),
    ):
        assert_allclose(np.asarray(outputs["y"]), LINEAR, rtol=1e-5, atol=1e-6)
    with pytest.raises(tensord.InvalidArgument, match="both in order and by name"):
        model(ROWS, x=ROWS)


def test_a_profile_is_a_trace_event_file(client, tmp_path):
    model = client.load(onnx_models.linear(tmp_path / "linear.onnx"))
    model.profile({"x": ROWS}, tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_external_data_is_found_in_a_hub_cache_of_links(client, tmp_path):
    assert_allclose(client.load(onnx_models.in_hub_cache(tmp_path))(ROWS)["y"], LINEAR, atol=1e-6)


@pytest.mark.parametrize("location", ["../canary", "{}/canary", "weights\0"])
def test_a_model_cannot_make_the_client_read_outside_its_folder(client, tmp_path, location):
    path = onnx_models.with_location(tmp_path / "model", location.format(tmp_path))
    with pytest.raises(tensord.InvalidArgument, match="outside the model's folder"):
        client.load(path)


def test_missing_data_and_damaged_models_are_named(client, tmp_path):
    path = onnx_models.with_location(tmp_path / "model", "lost.bin")
    with pytest.raises(tensord.NotFound, match="lost.bin"):
        client.load(path)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(tensord.InvalidArgument, match="cut short"):
        client.load(path)


def test_load_starts_a_private_server_that_ends_with_the_model(tmp_path):
    model = tensord.load(onnx_models.linear(tmp_path / "linear.onnx"))
    assert_allclose(model(ROWS)["y"], LINEAR, atol=1e-6)
    process, folder = (
        model.client.server.process,
        Path(model.client.server.address.removeprefix("unix:")).parent,
    )
    assert folder.stat().st_mode & 0o077 == 0
    del model
    gc.collect()
    assert (process.poll(), folder.exists()) == (0, False)


def test_what_a_private_server_stores_lasts_in_a_folder_made_at_the_first_write(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    path = onnx_models.linear(tmp_path / "linear.onnx")
    with tensord.local() as client:
        model = client.load(path)
        assert client.call("checkpoint.list")["checkpoints"] == []
        with pytest.raises(tensord.NotFound):
            client.model("linear")
        assert not Path("tensord-data").exists()
        model.save("weights")
        model.publish("linear")
    assert Path("tensord-data").is_dir()
    with tensord.local() as client:
        assert_allclose(client.model("linear")(ROWS)["y"], LINEAR, atol=1e-6)
        assert client.load(path).restore("weights")["missing"] == []


def test_a_private_server_starts_under_a_long_tmpdir(tmp_path, monkeypatch):
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)  # which caches $TMPDIR
    with tensord.local() as client:
        assert client.tensor(3).item() == 3


def test_a_private_server_ends_when_its_client_is_killed(tmp_path):
    program = (
        "import tensord; c = tensord.local(); print(c.server.process.pid, flush=True); input()"
    )
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(tensord.__file__).parents[1]),
        "TMPDIR": str(tmp_path),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as owner:
        server = os.pidfd_open(int(owner.stdout.readline()))
        owner.kill()
    assert select.select([server], [], [], 60)[0]
    os.close(server)


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(tensord.Unavailable, match="no option .*nonesuch"):
        tensord.local("--nonesuch")


def test_backward_slices_and_empty_axes_mean_what_they_do_in_numpy(client):
    array = np.arange(3)
    tensor, bounds = client.tensor(array), (None, -9, -3, -2, -1, 0, 1, 9)
    for key in (
        slice(start, stop, step) for start in bounds for stop in bounds for step in (-1, -2)
    ):
        assert tensor[key].numpy().tolist() == array[key].tolist(), key
    assert tensor.sum(()).numpy().tolist() == array.sum(()).tolist()


def scaled_op(client, dtype, factor):
    """The client does not know the dtype of what `op` gives."""
    graph = tensord.Graph()
    graph.output(y=graph.op("Identity", graph.input("x", dtype, [2])) * factor)
    return client.load(graph)


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        ("float64", 0.1),
        ("float16", 0.5),
        ("bfloat16", 257),
        ("int8", -3),
        ("int64", [2**60 + 1, 0]),
    ],
)
def test_a_constant_takes_the_dtype_of_an_op_and_adds_no_step(client, dtype, factor):
    model = scaled_op(client, dtype, factor)
    expected = np.array([1, 2], dtype) * np.array(factor).astype(dtype)
    assert model([1, 2])["y"].tolist() == expected.tolist()
    assert len(model.explain()["steps"]) == 1


@pytest.mark.parametrize(
    ("dtype", "factor", "error", "words"),
    [
        ("int64", 0.5, tensord.InvalidType, "float constant does not convert"),
        ("int8", 128, tensord.InvalidArgument, "integer constant does not fit"),
        ("uint8", [1, 511], tensord.InvalidArgument, "integer constant does not fit"),
        ("bool", 2, tensord.InvalidType, "integer constant does not fit"),
        ("uint64", -1, tensord.InvalidArgument, "integer constant does not fit"),
    ],
)
def test_a_constant_that_the_dtype_of_an_op_cannot_hold_is_refused(
    client, dtype, factor, error, words
):
    with pytest.raises(error, match=words):
        scaled_op(client, dtype, factor)([1, 2])


def test_an_index_gives_what_numpy_gives_or_is_refused(client):
    array = np.arange(120).reshape(2, 3, 4, 5)
    tensor, refused = client.tensor(array), []
    for key in itertools.product([0, slice(None), ..., [1, 0]], repeat=3):
        if key.count(...) > 1 or key.count([1, 0]) > 1:
            continue
        try:
            assert tensor[key].numpy().tolist() == array[key].tolist(), key
        except tensord.Unsupported:
            refused.append(key)
    assert refused == [(0, slice(None), [1, 0]), (0, ..., [1, 0])]


def test_an_op_may_have_several_outputs(client):
    halves = client.op_outputs("Split", 2, [1, 2, 3, 4], num_outputs=2)
    assert [half.numpy().tolist() for half in halves] == [[1, 2], [3, 4]]


def test_a_model_takes_a_dict_of_inputs_and_one_name_to_fetch(client, tmp_path):
    model = client.load(onnx_models.linear(tmp_path / "linear.onnx"))
    assert_allclose(model({"x": ROWS})["y"], LINEAR, atol=1e-6)
    assert list(model.run({"x": ROWS}, fetch="product")) == ["product"]
    assert list(model.remote({"x": ROWS}, fetch="product")) == ["product"]
    with pytest.raises(tensord.InvalidArgument, match="both in a dict and by name"):
        model({"x": ROWS}, x=ROWS)
    with pytest.raises(tensord.InvalidType, match="feeds are a dict"):
        model.run(ROWS)


def test_a_model_takes_only_its_own_variables_in_their_shapes(client, tmp_path):
    model = client.load(onnx_models.linear(tmp_path / "linear.onnx"))
    with pytest.raises(tensord.NotFound, match="no variable 'bias'"):
        model["bias"] = np.ones(3)
    with pytest.raises(tensord.InvalidArgument, match=r"\(3,\), not \(7,\)"):
        model["b"] = np.ones(7)
    assert ("b" in model, "bias" in model) == (True, False)
    assert_allclose(model(ROWS)["y"], LINEAR, atol=1e-6)


def test_the_members_that_the_docs_call_public_exist(client, server):
    page = (ROOT / "docs/python.md").read_text()
    table = page.partition("## What is public")[2].partition("\n## ")[0]
    graph = tensord.Graph()
    x = graph.input("x", "float32", [1])
    graph.output(y=x * graph.variable("w", [1.0]))
    model = client.load(graph)
    others = [model.trainer("mse", "sgd"), client.tensor(1), client.submit("server.ping")]
    others += [tensord.Error(""), tensord.RowSparse(X, [], 0), tensord.Ragged(X, [])]
    others += [tensord.QuantizationReport("int8", [], 0, 0, {}), tensord.OutputError(0, 0)]
    others += [client.load(tiny_decoder()).generate([1], 1).wait()]
    others += [tensord.History(), tensord.Schedule(1)]
    others += [client.optimizer([client.tensor(1.0, requires_grad=True)], "sgd")]
    samples = {type(each).__name__: each for each in (client, graph, x, model, *others)}
    rows = re.findall(r"^\| `(.+?)` \| (.+) \|$", table, re.MULTILINE)
    assert rows
    for classes, members in rows:
        for name in classes.split("`, `"):
            sample = server if name == "Server" else samples[name]
            assert set(re.findall(r"`(\w+)`", members)) <= set(dir(sample)), name


def test_large_arrays_among_small_ones_arrive_whole_and_are_not_kept(client):
    sizes = [3, 70_000, 65_536, 0, 65_535, 300_000]
    parts = [np.arange(size, dtype="float32") for size in sizes]
    np.testing.assert_array_equal(client.op("Concat", *parts, axis=0).get(), np.concatenate(parts))
    memory = bytearray(1 << 20)
    client.call("var.put", name="x", value=np.frombuffer(memory, "uint8"))
    memory.clear()  # It would raise if a view of it were left.
