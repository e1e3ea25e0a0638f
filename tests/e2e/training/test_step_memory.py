"""A step fits itself into its quota, and never holds all the logits of a large vocabulary."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import tensord
from tensord import Graph
from tests.support.arrays import normal
from tests.support.tiny_decoder import tiny_decoder

pytestmark = pytest.mark.cpu_only
MB = 1 << 20
ROWS, WIDTH = 2048, 64


def deep_network():
    """Each of its 24 blocks keeps about 2 MB for the backward pass."""
    graph = Graph()
    x = graph.input("x", "float32", ["batch", WIDTH])
    for block in range(24):
        up, down = (
            graph.variable(f"{name}{block}", normal(block, WIDTH, WIDTH) / 8) for name in "ud"
        )
        gain = graph.variable(f"g{block}", np.ones(WIDTH, "float32"))
        hidden = graph.op("Gelu", graph.op("LayerNormalization", x, gain) @ up)
        x = x + graph.op("Dropout", hidden, np.float32(0.1), np.array(True)) @ down
    graph.output(y=x)
    return graph


BATCH = {"x": normal(14, ROWS, WIDTH), "target": normal(1, ROWS, WIDTH)}


def train(client, source, loss, batch):
    """The losses, the weights, and how many steps of the last plan were recomputed."""
    trainer = client.load(source).trainer(loss, "adamw", seed=3)
    losses = [trainer.step(batch) for _ in range(2)]
    plan = trainer.explain({name: value.shape for name, value in batch.items()})
    recomputed = sum(step["fusion"] == "recomputed" for step in plan["steps"])
    return losses, trainer.weights(), recomputed


def test_a_step_recomputes_as_much_as_its_quota_needs_with_the_same_bits(client, start_server):
    losses, weights, recomputed = train(client, deep_network(), "mse", BATCH)
    counts = [recomputed]
    for quota in ("48M", "28M"):
        tight = start_server("--session-memory", quota).connect()
        own_losses, own_weights, recomputed = train(tight, deep_network(), "mse", BATCH)
        assert own_losses == losses
        for name, weight in weights.items():
            assert_array_equal(own_weights[name], weight)
        counts.append(recomputed)
    assert 0 == counts[0] < counts[1] < counts[2]


def test_a_decoder_recomputes_under_its_tenants_quota(client, start_server):
    decoder = tiny_decoder(layers=12)
    batch = {"input_ids": np.random.default_rng(0).integers(0, 96, (4, 256))}
    losses, weights, _ = train(client, decoder, "next_token", batch)
    tight = start_server("--tenant-memory", "40M").connect()
    own_losses, own_weights, recomputed = train(tight, decoder, "next_token", batch)
    assert recomputed > 0
    assert own_losses == losses
    assert_array_equal(own_weights["embedding.weight"], weights["embedding.weight"])


def test_a_step_that_cannot_fit_is_refused_and_a_smaller_one_then_runs(start_server):
    trainer = (
        start_server("--session-memory", "12M").connect().load(deep_network()).trainer("mse", "sgd")
    )
    with pytest.raises(tensord.ResourceExhausted, match="session"):
        trainer.step(BATCH)
    trainer.step({name: value[:64] for name, value in BATCH.items()})
    assert trainer.steps == 1


TOKENS, CLASSES, DEPTH = 500, 40_000, 4
HEAD, BIAS = normal(10, DEPTH, CLASSES), normal(1, CLASSES)
FEATURES = normal(2, 2, TOKENS // 2, DEPTH)
LABELS = np.random.default_rng(0).integers(0, CLASSES, (2, TOKENS // 2))
LABELS[0, 100:200] = -100


def large_head():
    graph = Graph()
    x = graph.input("x", "float32", ["batch", "length", DEPTH])
    x = x * graph.variable("gain", np.ones(DEPTH, "float32"))
    scores = x @ graph.variable("head", HEAD) + graph.variable("bias", BIAS)
    graph.output(logits=graph.op("Tanh", scores / 5) * 5)
    return graph


@pytest.mark.parametrize(("smoothing", "weight"), [(0, None), (0.1, None), (0.1, abs(BIAS))])
def test_a_loss_over_many_classes_is_pytorchs_without_holding_all_logits(client, smoothing, weight):
    loss = {"kind": "cross_entropy", "axis": -1, "label_smoothing": smoothing}
    if weight is not None:
        loss["weight"], weight = weight, torch.tensor(weight)
    trainer = client.load(large_head()).trainer(loss, {"kind": "sgd", "lr": 1})
    before = trainer.weights()
    leaves = {name: torch.tensor(value, requires_grad=True) for name, value in before.items()}
    scores = (torch.tensor(FEATURES) * leaves["gain"]) @ leaves["head"] + leaves["bias"]
    logits = (torch.tanh(scores / 5) * 5).flatten(0, 1)
    expected = functional.cross_entropy(
        logits, torch.tensor(LABELS).flatten(), weight, label_smoothing=smoothing
    )
    expected.backward()

    assert trainer.step({"x": FEATURES, "target": LABELS}) == pytest.approx(expected.item(), 1e-5)
    for name, leaf in leaves.items():
        assert_allclose(before[name] - trainer[name], leaf.grad, atol=1e-6, rtol=1e-3)

    def arena_bytes(length):
        return trainer.explain({"x": [8, length, DEPTH], "target": [8, length]})["arena_bytes"]

    assert arena_bytes(2048) < 1.1 * arena_bytes(256) < 256 * MB  # of 2,500 MB of logits


def test_logits_that_a_step_fetches_are_whole(client):
    trainer = client.load(large_head()).trainer({"kind": "cross_entropy", "axis": -1}, "sgd")
    feeds = {"x": FEATURES[:, :120], "target": LABELS[:, :120]}
    result = trainer.run(feeds, mode="train", fetch=["logits", "loss"])
    expected = np.tanh((FEATURES[:, :120] @ HEAD + BIAS) / 5) * 5
    assert_allclose(result["logits"], expected, atol=1e-4)
