"""Each loss and its gradient are PyTorch's, however the batch is divided."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tensord
from tensord import Graph
from tests.support.arrays import normal
from tests.support.replicas import call_all, group_on, step_on, submit_all

torch.set_num_threads(1)

SGD = {"kind": "sgd", "lr": 1}
X, START = normal(0, 6, 5), normal(1, 5, 4)
CLASSES = np.int64([0, 3, -100, 1, 3, 2])
PROBABILITIES = torch.tensor(normal(2, 6, 4)).softmax(1).numpy()
WEIGHTS = [0.02, 0.1, 0, 0.05]  # those of all the targets add up to less than 1

CASES = {
    "weights": ("cross_entropy", CLASSES, {"weight": WEIGHTS}),
    "smoothing": ("cross_entropy", CLASSES, {"label_smoothing": 0.2}),
    "both": ("cross_entropy", CLASSES, {"weight": np.float32(WEIGHTS), "label_smoothing": 0.2}),
    "soft": ("cross_entropy", PROBABILITIES, {"soft_targets": True}),
    "soft with both": (
        "cross_entropy",
        PROBABILITIES,
        {"soft_targets": True, "weight": WEIGHTS, "label_smoothing": 0.2},
    ),
    "bce": ("bce", PROBABILITIES, {}),
    "bce with a weight": ("bce", PROBABILITIES.round(), {"pos_weight": 3.0}),
    "bce with weights": ("bce", PROBABILITIES, {"pos_weight": [1, 2, 0.5, 7]}),
}
each_case = pytest.mark.parametrize(("kind", "target", "options"), CASES.values(), ids=CASES)


def linear():
    graph = Graph()
    graph.output(y=graph.input("x", "float32", ["batch", 5]) @ graph.variable("w", START))
    return graph


def bare(scores):
    graph = Graph()
    graph.output(y=graph.variable("w", scores))
    return graph


def pytorch(kind, target, options, start=START, forward=lambda w: torch.tensor(X) @ w):
    """The loss, and the weights after a step."""
    options = {
        key: torch.tensor(value) if "weight" in key else value
        for key, value in options.items()
        if key not in ("soft_targets", "axis")
    }
    w = torch.tensor(start, requires_grad=True)
    name = "binary_cross_entropy_with_logits" if kind == "bce" else kind
    loss = getattr(functional, name)(forward(w), torch.tensor(target), **options)
    loss.backward()
    return loss.item(), (w - w.grad).detach().numpy()


@each_case
def test_a_step_is_pytorchs(client, kind, target, options):
    loss, weights = pytorch(kind, target, options)
    trainer = client.load(linear()).trainer({"kind": kind, **options}, SGD)
    assert trainer.step({"x": X, "target": target}) == pytest.approx(loss, 1e-5)
    np.testing.assert_allclose(trainer["w"], weights, atol=1e-5)


@each_case
def test_micro_batches_make_the_step_of_the_whole_batch(client, kind, target, options):
    trainer = client.load(linear()).trainer({"kind": kind, **options}, SGD, accumulate=3)
    for rows in (slice(0, 1), slice(1, 1), slice(1, 6)):
        trainer.step({"x": X[rows], "target": target[rows]})
    np.testing.assert_allclose(trainer["w"], pytorch(kind, target, options)[1], atol=1e-5)


def test_replicas_make_the_step_of_the_whole_batch(server):
    clients = group_on(server, 2)
    for kind, target, options in CASES.values():
        loss, weights = pytorch(kind, target, options)
        trainers = [
            client.load(linear()).trainer({"kind": kind, **options}, SGD, name="trainer")
            for client in clients
        ]
        results = call_all(clients, "graph.run", step_on({"x": X, "target": target}, [1, 5]))
        for trainer, result in zip(trainers, results, strict=True):
            assert result["outputs"]["loss"] == pytest.approx(loss, 1e-5)
            np.testing.assert_allclose(trainer["w"], weights, atol=1e-5)


def test_replicas_with_different_class_weights_are_refused(server):
    clients = group_on(server, 2)
    for rank, client in enumerate(clients):
        loss = {"kind": "cross_entropy", "weight": [1, 1, 1, rank]}
        client.load(linear()).trainer(loss, SGD, name="trainer")
    for result in submit_all(clients, "graph.run", step_on({"x": X, "target": CLASSES}, [3, 3])):
        assert "the replicas disagree" in str(result)


@each_case
def test_the_classes_may_come_before_other_axes(client, kind, target, options):
    scores = normal(3, 2, 4, 3)
    target = np.moveaxis(target.reshape(2, 3, *target.shape[1:]), -1, 1)
    trainer = client.load(bare(scores)).trainer({"kind": kind, "axis": 1, **options}, SGD)
    if kind == "bce":
        options = {key: np.float32(value).reshape(-1, 1) for key, value in options.items()}
    loss, weights = pytorch(kind, target, options, scores, lambda w: w)
    assert trainer.step({"target": target}) == pytest.approx(loss, 1e-5)
    np.testing.assert_allclose(trainer["w"], weights, atol=1e-5)


@pytest.mark.parametrize("logit", [-1e30, -100, -20, 0, 20, 100, 1e30])
def test_bce_is_exact_at_extreme_logits(client, logit):
    scores, target = np.float32([logit, logit]), np.float32([0, 1])
    loss, weights = pytorch("bce", target, {}, scores, lambda w: w)
    trainer = client.load(bare(scores)).trainer("bce", SGD)
    assert trainer.step({"target": target}) == pytest.approx(loss, 1e-6)
    np.testing.assert_allclose(trainer["w"], weights, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": [1, 2]}, "2 weights for 4 classes"),
        ({"weight": []}, "empty"),
        ({"weight": [1, 1, 1, -1]}, "from 0"),
        ({"weight": np.ones((2, 2), "f4")}, "vector"),
        ({"weight": ["a"]}, "weight of a class"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"soft_targets": True, "ignore_index": 0}, "ignore_index"),
        ({"pos_weight": 2}, "pos_weight"),
        ({"kind": "bce", "pos_weight": [1, 2]}, "2 weights for 4 classes"),
    ],
)
def test_wrong_options_are_refused_with_their_cause(client, options, message):
    with pytest.raises((tensord.InvalidArgument, tensord.InvalidType), match=message):
        client.load(linear()).trainer({"kind": "cross_entropy", **options}, SGD).step(
            {"x": X, "target": PROBABILITIES}
        )


def test_a_label_that_is_no_class_is_refused_also_with_weights(client):
    trainer = client.load(linear()).trainer({"kind": "cross_entropy", "weight": WEIGHTS}, SGD)
    with pytest.raises(tensord.InvalidArgument, match="label"):
        trainer.step({"x": X[:1], "target": [4]})
