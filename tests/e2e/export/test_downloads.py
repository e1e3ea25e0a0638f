"""The files of an export: reading them, what they hold on to, and how the clients save them."""

import os
import subprocess

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensord
from tests.fuzz.export_seeds import export_calls
from tests.fuzz.seeds import LONGEST, session
from tests.support import onnx_models
from tests.support.exports import download, exported_bytes, load, run_elsewhere
from tests.support.graphs import linear, node, port
from tests.support.wire import Peer

RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(40, 24)).astype("float32")
X = RANDOM.normal(size=(2, 40)).astype("float32")


def chain(layers, width):
    """That many products, each with a weight of its own."""
    weights = {f"w{i}": np.eye(width, dtype="float32") * (i + 1) for i in range(layers)}
    return {
        "inputs": [port("h0", "n", width)],
        "variables": weights,
        "nodes": [node("MatMul", f"h{i} w{i}", f"h{i + 1}") for i in range(layers)],
        "outputs": [f"h{layers}"],
    }


def bytes_in_use(client):
    return client.call("server.stats")["session_bytes"]


@pytest.mark.parametrize("piece", [7, 1000, 4097])
def test_pieces_of_any_size_make_the_same_files(client, piece):
    model = load(client, chain(3, 20))
    files = client.call("graph.export", graph=model.name, external_data=True)["files"]
    assert list(files) == ["model.onnx", "model.onnx.data"]
    for name, size in files.items():
        assert download(client, name, size, piece) == download(client, name, size)
    data = np.frombuffer(download(client, "model.onnx.data", files["model.onnx.data"]), "float32")
    assert_array_equal(data[1024:1424].reshape(20, 20), 2 * np.eye(20))
    assert not data[400:1024].any()


def test_reads_outside_a_file_are_refused(client):
    size = client.call("graph.export", graph=load(client, linear(W)).name)["files"]["model.onnx"]
    assert not client.call("download.read", name="model.onnx", offset=size, size=2**62)["data"]
    for offset, count in [(-1, 1), (size + 1, 0), (0, -1)]:
        with pytest.raises(tensord.InvalidArgument):
            client.call("download.read", name="model.onnx", offset=offset, size=count)
    with pytest.raises(tensord.NotFound, match="no download"):
        client.call("download.read", name="model.onnx.data", offset=0, size=1)


@pytest.mark.parametrize("name", ["", "../model.onnx", "a/b"])
def test_a_file_is_named_without_a_folder(client, name):
    with pytest.raises(tensord.InvalidArgument):
        client.call("graph.export", graph=load(client, linear(W)).name, file=name)


def test_only_an_export_that_succeeds_replaces_the_last(server):
    client, other = server.connect(), server.connect()
    model = load(client, linear(W))
    first = exported_bytes(client, model.name, file="first.onnx")
    with pytest.raises(tensord.NotFound):
        other.call("download.read", name="first.onnx", offset=0, size=1)
    ragged = load(client, linear(W) | {"inputs": [port("x", "n", 40, lod_level=1)]})
    with pytest.raises(tensord.Unsupported):
        client.call("graph.export", graph=ragged.name)
    assert download(client, "first.onnx", len(first)) == first
    assert exported_bytes(client, model.name, file="second.onnx") == first
    with pytest.raises(tensord.NotFound):
        client.call("download.read", name="first.onnx", offset=0, size=1)


@pytest.mark.parametrize("adapts", [False, True])
def test_later_steps_do_not_reach_an_export(client, adapts):
    model = load(client, linear(W))
    source = model.adapt(rank=2, seed=0) if adapts else model
    trainer = source.trainer("mse", {"kind": "adam", "lr": 0.1})
    batch = {"x": X, "target": np.zeros((2, 24), "float32")}
    trainer.step(batch)
    expected = trainer(x=X)["y"]
    size = client.call("graph.export", graph=trainer.name)["files"]["model.onnx"]
    trainer.step(batch)
    assert not np.allclose(trainer(x=X)["y"], expected, atol=0.01)
    trainer.drop()
    source.drop()
    exported = onnx.load_from_string(download(client, "model.onnx", size))
    assert_allclose(run_elsewhere(exported, {"x": X})["y"], expected, atol=1e-4)


@pytest.mark.cpu_only
def test_the_session_pays_for_an_export_until_it_is_dropped(client):
    model = load(client, chain(4, 256))
    client.call("graph.export", graph=model.name, external_data=True)
    model.drop()
    assert bytes_in_use(client) > 1 << 20
    client.call("download.drop", name="model.onnx.data")
    assert bytes_in_use(client) < 1 << 17
    assert client.call("download.read", name="model.onnx", offset=0, size=1)["data"]
    client.call("download.drop", name="model.onnx")
    with pytest.raises(tensord.NotFound):
        client.call("download.read", name="model.onnx", offset=0, size=1)


@pytest.mark.cpu_only
def test_merging_needs_no_second_copy_of_the_model(start_server):
    client = start_server("--session-memory", "36M", "--threads", 1).connect()
    model = load(client, chain(16, 512)).adapt(rank=1)
    client.call("var.put", name="ballast", value=np.zeros(10 << 20, "uint8"))
    exported = onnx.load_from_string(exported_bytes(client, model.name))
    last = onnx.numpy_helper.to_array(exported.graph.initializer[-1])
    assert_array_equal(last, 16 * np.eye(512))


def test_exports_in_one_folder_keep_their_own_data(client, tmp_path):
    for name, weights in [("a.onnx", W), ("b.onnx", -W)]:
        paths = load(client, linear(weights)).export(tmp_path / name, external_data=True)
        assert paths == [tmp_path / name, tmp_path / f"{name}.data"]
    assert len(list(tmp_path.iterdir())) == 4
    for name, weights in [("a.onnx", W), ("b.onnx", -W)]:
        onnx.checker.check_model(tmp_path / name, full_check=True)
        assert_allclose(run_elsewhere(tmp_path / name, {"x": X})["y"], X @ weights, atol=1e-5)
        assert_allclose(client.load(tmp_path / name)(x=X)["y"], X @ weights, atol=1e-5)
    with pytest.raises(tensord.NotFound):
        client.call("download.read", name="b.onnx", offset=0, size=1)


def test_a_download_that_fails_leaves_the_old_files(client, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    model, call = load(client, linear(W)), client.call

    def lose_the_data(method, **arguments):
        if method == "download.read" and arguments["name"].endswith(".data"):
            raise tensord.Unavailable("the connection is lost")
        return call(method, **arguments)

    monkeypatch.setattr(client, "call", lose_the_data)
    with pytest.raises(tensord.Unavailable):
        model.export(path, external_data=True)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


def test_tensorctl_exports_a_file_or_a_published_model(build, server, client, tmp_path):
    def tensorctl(*arguments):
        command = [build / "tensorctl", "export", "--server", server.address, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    (tmp_path / "out").mkdir()
    onnx_models.linear(tmp_path / "linear.onnx")
    load(client, linear(W)).adapt(rank=1).publish("tuned")
    assert tensorctl("linear.onnx", "out/a.onnx").stdout.startswith("out/a.onnx: ")
    assert tensorctl("tuned", "out/b.onnx", "--external-data", "--no-merge").returncode == 0
    assert "missing/c.onnx" in tensorctl("tuned", "missing/c.onnx").stderr
    os.mkfifo(tmp_path / "pipe")
    assert "pipe exists, and is not a regular file" in tensorctl("tuned", "pipe").stderr

    a, b, data = sorted((tmp_path / "out").iterdir())
    assert data.name == "b.onnx.data"
    expected = X[:, :4] @ onnx_models.WEIGHTS + onnx_models.BIAS
    assert_allclose(run_elsewhere(a, {"x": X[:, :4]})["y"], expected, atol=1e-5)
    assert_allclose(run_elsewhere(b, {"x": X})["y"], X @ W, atol=1e-5)
    assert len(onnx.load(b).graph.initializer) == 3


def test_the_fuzzer_starts_from_exports_that_succeed(server):
    for calls in export_calls():
        seed = session(*calls)
        assert len(seed) <= LONGEST
        with Peer(server) as peer:
            peer.send(seed)
            assert [peer.receive()[2] for _ in calls] == [None] * len(calls)
