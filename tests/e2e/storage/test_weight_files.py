"""Safetensors files that other programs wrote: any dtypes, any metadata, and shards."""

import json
import subprocess

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors
import safetensors.numpy

import tensord
from tensord import Graph
from tests.support.checkpoints import entry, file_with, make_trainer
from tests.support.variables import state

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def holder(client, **variables):
    graph = Graph()
    graph.output(**{f"{name}_out": -graph.variable(name, v) for name, v in variables.items()})
    return client.load(graph)


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize("held", FLOATS)
def test_floats_are_converted_to_the_variables_dtype(client, stored, held):
    values = np.random.default_rng(0).normal(size=70_001).astype("f4").astype(stored)
    values[:4] = [np.inf, -np.inf, np.nan, 6e4]
    model = holder(client, w=np.zeros(values.shape, held))
    model.restore(safetensors.numpy.save({"w": values}))
    assert model.variables()["w"]["dtype"] == np.dtype(held).name
    np.testing.assert_array_equal(model["w"].astype("f8"), values.astype(held).astype("f8"))


@pytest.mark.parametrize(
    ("value", "held"),
    [
        (np.float32(65520), np.float16),
        (ml_dtypes.bfloat16(-1e5), np.float16),
        (np.finfo("f4").max, ml_dtypes.bfloat16),
        (np.float64(1e39), np.float32),
    ],
)
def test_a_value_that_would_overflow_loads_nothing(client, value, held):
    model = holder(client, a=np.zeros(1, held), b=np.zeros(1, held))
    with pytest.raises(tensord.InvalidArgument, match="'b' holds .* too large"):
        model.restore(safetensors.numpy.save({"a": np.ones(1), "b": np.array([value])}))
    assert model["a"] == 0


BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "C64": 64} | {
    f"F8_{kind}": 8 for kind in ("E4M3", "E5M2", "E8M0", "E4M3FNUZ", "E5M2FNUZ")
}
VALID_BUT_UNSUPPORTED = {
    name: file_with({"a": entry((8,), (0, bits), name)}, bytes(bits)) for name, bits in BITS.items()
} | {
    "NUL": file_with({"a\0b": entry()}, bytes(4)),
    "rank": file_with({"a": entry([1] * 13)}, bytes(4)),
    "limit": file_with({"a": entry((0, 2**60), (0, 0))}),
    "too large": file_with({"a": entry((0, 2**63), (0, 0))}),
}


@pytest.mark.parametrize("cause", VALID_BUT_UNSUPPORTED)
def test_a_valid_file_that_cannot_be_loaded_is_unsupported_with_the_cause(client, cause):
    assert len(safetensors.deserialize(VALID_BUT_UNSUPPORTED[cause])) == 1
    with pytest.raises(tensord.Unsupported, match=cause):
        client.call("checkpoint.load", data=VALID_BUT_UNSUPPORTED[cause])


def test_metadata_comes_back_whole_with_a_nul_in_it(client):
    file = safetensors.numpy.save({"a": np.ones(1)}, {"note": "before\0after"})
    assert client.call("checkpoint.load", data=file)["metadata"] == {"note": "before\0after"}


def test_a_file_whose_first_byte_is_a_brace_is_not_taken_for_an_index(client):
    header = json.dumps({"a": entry()}).encode().ljust(ord("{"))
    client.call("checkpoint.load", data=file_with(header, np.float32(7).tobytes()))
    assert client.variable("a").numpy() == 7


WEIGHTS = {"w": np.full((2, 3), 2, "f4"), "b": np.full(3, 5, "f2")}
SHARDS = {
    f"{name}.safetensors": safetensors.numpy.save({name: value}, {"format": "pt"})
    for name, value in WEIGHTS.items()
}
PLACES = {name: f"{name}.safetensors" for name in WEIGHTS}


def index_of(places):
    return json.dumps({"metadata": {"total_size": 30}, "weight_map": places}, indent=2).encode()


@pytest.fixture
def index(tmp_path):
    for name, contents in SHARDS.items():
        (tmp_path / name).write_bytes(contents)
    (path := tmp_path / "model.safetensors.index.json").write_bytes(index_of(PLACES))
    return path


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"], ids=["plain", "byte order mark"])
def test_a_sharded_model_loads_from_its_index(client, index, mark):
    index.write_bytes(mark + index.read_bytes())
    trainer = make_trainer(client)
    loaded = trainer.restore(index)
    assert (loaded["missing"], loaded["metadata"]) == ([], {"format": "pt"})
    for name, value in WEIGHTS.items():
        np.testing.assert_array_equal(trainer[name], value)


def test_uploaded_shards_are_freed_by_the_load(client):
    for name, contents in SHARDS.items():
        client.call("upload.write", name=name, size=len(contents), offset=0, data=contents)
    shards = {name: {"upload": name} for name in SHARDS}
    client.call("checkpoint.load", data=index_of(PLACES), shards=shards)
    assert client.variable("b").numpy().tolist() == [5, 5, 5]
    with pytest.raises(tensord.NotFound, match="no upload"):
        client.call("checkpoint.load", data=index_of(PLACES), shards=shards)


@pytest.mark.parametrize(
    ("places", "shards", "error", "words"),
    [
        (PLACES, None, tensord.Unsupported, "'shards'"),
        (PLACES, {"w.safetensors": SHARDS["w.safetensors"]}, tensord.NotFound, "b.safetensors"),
        (PLACES, SHARDS | {"b.safetensors": b"cut"}, tensord.DataLoss, "shard 'b.safetensors'"),
        (PLACES, dict.fromkeys(SHARDS, SHARDS["w.safetensors"]), tensord.DataLoss, "in both"),
        (PLACES | {"c": "b.safetensors"}, SHARDS, tensord.DataLoss, "puts 'c'"),
        (PLACES | {"b": "../b.safetensors"}, SHARDS, tensord.InvalidArgument, "its folder"),
        ([], SHARDS, tensord.DataLoss, "weight_map"),
        (PLACES, SHARDS | {"spare": {"upload": 5}}, tensord.InvalidType, "must be a string"),
    ],
)
def test_shards_load_all_or_nothing(client, places, shards, error, words):
    trainer = make_trainer(client)
    before = state(trainer)
    with pytest.raises(error, match=words):
        client.call("checkpoint.load", scope=trainer.name, data=index_of(places), shards=shards)
    assert state(trainer) == before


def test_python_names_a_shard_that_is_missing_or_outside_the_folder(client, index):
    trainer = make_trainer(client)
    for shard, error in (("gone", tensord.NotFound), ("../b", tensord.InvalidArgument)):
        index.write_bytes(index_of(PLACES | {"b": shard}))
        with pytest.raises(error, match=shard):
            trainer.restore(index)


@pytest.mark.parametrize("sharded", [False, True])
def test_tensorctl_runs_a_model_with_other_weights(server, build, tmp_path, index, sharded):
    text = """<ir_version: 10, opset_import: ["": 21]>
        affine (float[1, 2] x) => (float[1, 3] y)
        <float[2, 3] w = {0, 0, 0, 0, 0, 0}, float[3] b = {0, 0, 0}> { y = Gemm(x, w, b) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.ones((1, 2), "f4"))
    safetensors.numpy.save_file(WEIGHTS, tmp_path / "whole.safetensors")
    weights = index if sharded else "whole.safetensors"
    command = [build / "tensorctl", "run", "model.onnx", "--input", "x.npy", "--output", "."]
    command += ["--weights", weights, "--server", server.address]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert np.load(tmp_path / "y.npy").tolist() == [[9, 9, 9]]
