"""Trained, quantized and adapted models, as ONNX files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensord
from tests.support.exports import checked_export, load, op_types, run_elsewhere
from tests.support.graphs import node, port
from tests.support.onnx_runtime import build, onnxruntime_outputs
from tests.support.tiny_decoder import first_run_feeds, tiny_decoder

RANDOM = np.random.default_rng(0)
PROMPT = [5, 17, 3, 60, 41]
DECODER = tiny_decoder(layers=1)
FEEDS = first_run_feeds(DECODER, PROMPT)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def assert_same_decoder(client, model, exported, tolerance=1e-4):
    expected = model(FEEDS)["logits"]
    assert_allclose(run_elsewhere(exported, FEEDS)["logits"], expected, atol=tolerance)
    again = client.load(exported.SerializeToString())
    assert list(again.generate(PROMPT, 6)) == list(model.generate(PROMPT, 6))
    assert "runs_alone" not in again.explain(generate=True)


def with_trained_adapters(model):
    adapted = model.adapt(rank=2, alpha=3, seed=0)
    for name, variable in adapted.variables().items():
        if "lora_B" in name:
            adapted[name] = 0.1 * normal(*variable["shape"])
    return adapted


def test_an_imported_decoder_keeps_its_ports_and_weights(client):
    model = client.load(DECODER)
    exported = checked_export(client, model.name)
    assert_same_decoder(client, model, exported)
    again = client.load(exported.SerializeToString())
    assert (again.inputs, again.outputs) == (model.inputs, model.outputs)
    assert np.array_equal(again["head.weight"], model["head.weight"])


def test_an_old_file_survives_two_round_trips(client):
    nodes = "a = Softmax<axis=1>(x) b = ReduceMean<axes=[0]>(a) y = Clip<max=0.1>(b)"
    model, feeds = build(nodes, opset=9, x=normal(2, 3, 4))
    (expected,) = onnxruntime_outputs(model, feeds)
    for _ in range(2):
        model = checked_export(client, client.load(model.SerializeToString()).name)
        assert_allclose(run_elsewhere(model, feeds)["y"], expected, atol=1e-6)


# ONNX Runtime rounds the inputs of int4 products in blocks of its own.
@pytest.mark.parametrize(
    ("weights", "tolerance"),
    [("int8", 0.05), ("int4", 0.15), ("float16", 1e-4), ("bfloat16", 1e-4)],
)
def test_a_quantized_decoder_stays_small_and_generates(client, weights, tolerance):
    model = client.load(DECODER).quantize(weights)
    exported = checked_export(client, model.name)
    assert_same_decoder(client, model, exported, tolerance)
    assert exported.ByteSize() < model.report.bytes + 50_000


def test_int8_layers_round_each_row_and_image_by_itself(client):
    graph = {
        "inputs": [port("x", "n", 16, 5, 5)],
        "variables": {"filter": normal(32, 16, 3, 3), "bias": normal(32), "w": normal(800, 8)},
        "nodes": [
            node("Conv", "x filter bias", "images", pads=[1] * 4),
            node("Flatten", "images", "rows"),
            node("MatMul", "rows w", "y"),
        ],
        "outputs": ["images", "y"],
    }
    model = load(client, graph).quantize("int8")
    scales = np.array([1, 100, 0], "float32")
    x = normal(3, 16, 5, 5) * scales[:, None, None, None]
    expected, actual = model(x=x), run_elsewhere(checked_export(client, model.name), {"x": x})
    for name in expected:
        for ours, theirs in zip(expected[name], actual[name], strict=True):
            assert_allclose(theirs, ours, atol=1e-3 * np.abs(ours).max())


@pytest.mark.parametrize(
    ("weights", "merge", "keeps_adapters"),
    [(None, True, False), (None, False, True), ("int4", True, True)],
)
def test_adapters_are_merged_into_float_weights(client, weights, merge, keeps_adapters):
    base = client.load(DECODER)
    model = with_trained_adapters(base.quantize(weights) if weights else base)
    assert np.abs(model(FEEDS)["logits"] - base(FEEDS)["logits"]).max() > 0.5
    exported = checked_export(client, model.name, merge=merge)
    assert_same_decoder(client, model, exported, 0.15 if weights else 1e-4)
    assert any("lora" in tensor.name for tensor in exported.graph.initializer) == keeps_adapters


def test_a_weight_that_is_read_transposed_is_merged(client):
    graph = tensord.Graph()
    graph.output(y=graph.linear("layer", graph.input("x", "float32", ["n", 6]), 6, 3, seed=0))
    model, x = with_trained_adapters(client.load(graph)), normal(2, 6)
    a, b = (model[name] for name in sorted(model.variables()) if "lora" in name)
    expected = x @ (model["layer.weight"] + 1.5 * b @ a).T + model["layer.bias"]
    y = run_elsewhere(checked_export(client, model.name), {"x": x})["y"]
    assert_allclose(y, expected, atol=1e-5)


def test_a_trainer_gives_its_present_weights_for_inference(client):
    ones = np.ones(4, "float32")
    graph = {
        "inputs": [port("x", "n", 4)],
        "variables": {"w": normal(4, 4), "g": ones, "b": ones, "mean": 0 * ones, "var": ones},
        "nodes": [
            node("MatMul", "x w", "h"),
            node("BatchNormalization", "h g b mean var", "normal", trains=1, unbiased=1),
            node("Dropout", "normal", "y", trains=1),
        ],
        "outputs": ["y"],
    }
    trainer, x = load(client, graph).trainer("mse", "adam", params=["w", "g", "b"]), normal(8, 4)
    trainer.step({"x": x, "target": x})
    exported, now = checked_export(client, trainer.name), trainer.weights()
    assert now["mean"].any()
    expected = (x @ now["w"] - now["mean"]) / np.sqrt(now["var"] + 1e-5) * now["g"] + now["b"]
    assert_allclose(run_elsewhere(exported, {"x": x})["y"], expected, atol=1e-5)
    assert op_types(exported) == {"MatMul", "BatchNormalization", "Dropout"}
    assert {tensor.name for tensor in exported.graph.initializer} == set(graph["variables"])


def test_a_trainer_of_a_decoder_gives_a_decoder(client):
    adapted = client.load(DECODER).adapt(rank=2, seed=0)
    trainer = adapted.trainer({"kind": "next_token"}, {"kind": "adam", "lr": 0.02})
    batch = {"input_ids": FEEDS["input_ids"]}
    first = trainer.step(batch)
    logits = run_elsewhere(checked_export(client, trainer.name), FEEDS)["logits"][0, :-1]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), PROMPT[1:]]
    assert losses.mean() == pytest.approx(trainer.step(batch), abs=1e-4)
    assert losses.mean() < first - 0.1
