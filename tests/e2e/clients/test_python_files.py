"""What `export` and `save_adapter` do with the files that are at their paths."""

import os

import pytest

import tensord


@pytest.fixture
def model(client):
    graph = tensord.Graph()
    graph.output(y=graph.linear("layer", graph.input("x", "float32", ["n", 64]), 64, 64))
    return client.load(graph)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("elsewhere")])
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_export_replaces_only_regular_files(model, tmp_path, make, name):
    make(tmp_path / name)
    before = (tmp_path / name).lstat()
    with pytest.raises(tensord.InvalidArgument, match=f"{name} is not a regular file"):
        model.export(tmp_path / "model.onnx", external_data=True)
    assert [(file.name, file.lstat().st_ino) for file in tmp_path.iterdir()] == [
        (name, before.st_ino)
    ]


def test_export_names_the_path_whose_folder_is_missing(model, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing/model.onnx"):
        model.export(tmp_path / "missing" / "model.onnx")


def test_an_adapter_that_cannot_be_written_leaves_the_old_one(model, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    model.adapt(rank=1).save_adapter(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="the disk is full"):
        model.adapt(rank=2).save_adapter(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
