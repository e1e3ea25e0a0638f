"""Globs choose parameters and their options, and a step reports its gradients' norm."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tensord
from tensord import Graph
from tests.support.arrays import normal
from tests.support.graphs import node, port
from tests.support.replicas import call_all, group_on, step_on

torch.set_num_threads(1)

SHAPES = {
    "body.table": (9, 5),
    "body.weight": (5, 6),
    "body.bias": (6,),
    "head.weight": (6, 3),
    "head.bias": (3,),
}
START = {name: normal(seed, *shape) for seed, (name, shape) in enumerate(SHAPES.items())}
BATCH = {"ids": np.int64([1, 7, 1, 1, 4, 7]), "target": np.int64([0, 2, 1, 0, 1, 2])}


def network():
    graph = Graph()
    table, w1, b1, w2, b2 = (graph.variable(name, value) for name, value in START.items())
    x = graph.op("Gather", table, graph.input("ids", "int64", ["batch"]))
    graph.output(y=(x @ w1 + b1).tanh() @ w2 + b2)
    return graph


def pytorch_weights():
    return {name: torch.tensor(value, requires_grad=True) for name, value in START.items()}


def backward(weights):
    table, w1, b1, w2, b2 = weights.values()
    y = (table[BATCH["ids"]] @ w1 + b1).tanh() @ w2 + b2
    functional.cross_entropy(y, torch.tensor(BATCH["target"])).backward()


GROUPS = [
    {"params": ["bias"], "weight_decay": 0},
    {"params": ["body.table"], "lr_scale": 3, "weight_decay": 0},
    {"params": ["body.*"], "lr_scale": 0.1, "weight_decay": 0.5},
]
RATES_AND_DECAYS = [(0.3, 0), (0.01, 0.5), (0.01, 0), (0.1, 0.2), (0.1, 0)]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("kind", "theirs"), [("sgd", torch.optim.SGD), ("adamw", torch.optim.AdamW)]
)
def test_a_parameter_takes_each_option_from_the_first_group_that_sets_it(
    server, kind, theirs, replicas
):
    weights = pytorch_weights()
    pairs = zip(weights.values(), RATES_AND_DECAYS, strict=True)
    optimizer = theirs(
        [{"params": [w], "lr": lr, "weight_decay": decay} for w, (lr, decay) in pairs]
    )
    clients = group_on(server, replicas) if replicas > 1 else [server.connect()]
    options = {"kind": kind, "lr": 5, "weight_decay": 0.2, "groups": GROUPS}
    for client in clients:
        trainer = client.load(network()).trainer("cross_entropy", options, name="trainer")
    step = step_on(BATCH, [6 // replicas] * replicas)
    for _ in range(3):
        call_all(clients, "graph.run", lambda rank: {**step(rank), "lr": 0.1})
        optimizer.zero_grad()
        backward(weights)
        optimizer.step()
    for name, expected in weights.items():
        np.testing.assert_allclose(trainer[name], expected.detach(), atol=2e-5)


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        ({"params": ["bias", "body.*"]}, tensord.NotFound, r"'body\.\*' matches no trained"),
        ({"params": ["ias"]}, tensord.NotFound, "matches no trained"),
        ({"params": ["bias"], "lr_scale": -1}, tensord.InvalidArgument, "lr_scale"),
        ({"params": ["bias"], "lr": 1}, tensord.InvalidArgument, "lr"),
        ({"params": ["*"] * 1025}, tensord.InvalidArgument, "1024 globs"),
        ({}, tensord.InvalidArgument, "params"),
    ],
)
def test_a_wrong_group_is_refused(client, group, error, message):
    with pytest.raises(error, match=message):
        client.load(network()).trainer("mse", {"kind": "sgd", "groups": [group]}, params="head.*")


@pytest.mark.parametrize(
    ("params", "chosen"),
    [
        (["a.*"], ["a.weight"]),
        (["weight"], ["weight"]),
        (["*weight", "a.weight"], ["a.weight", "weight"]),
        (["frozen"], ["a.frozen"]),
    ],
)
def test_a_glob_takes_buffers_only_if_it_matches_no_parameter(client, params, chosen):
    graph = {
        "inputs": [port("x", 2)],
        "variables": {name: np.ones(2, "f4") for name in ("a.weight", "a.frozen", "weight")},
        "marks": [{"name": "a.frozen", "kind": "buffer"}],
        "nodes": [node("Sum", "x a.weight a.frozen weight", "y")],
        "outputs": ["y"],
    }
    client.call("graph.load", name="model", graph=graph)
    assert client.model("model").trainer("mse", "sgd", params=params).params == chosen


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [("sgd", {}), ("adam", {}), ("sgd", {"clip_norm": 0.01}), ("sgd", {"accumulate": 2})],
)
def test_a_step_reports_the_norm_that_clipping_would_see(client, optimizer, options):
    weights = pytorch_weights()
    backward(weights)
    expected = torch.nn.utils.clip_grad_norm_(weights.values(), 0.01).item()
    trainer = client.load(network()).trainer("cross_entropy", optimizer, **options)
    for rows in np.array_split(np.arange(6), options.get("accumulate", 1)):
        feeds = {name: column[rows] for name, column in BATCH.items()}
        norm = trainer.run(feeds, mode="train", fetch=["grad_norm"])["grad_norm"]
    assert norm == pytest.approx(expected, 1e-5)


def test_a_step_that_is_not_asked_for_the_norm_does_not_compute_it_twice(client):
    trainer = client.load(network()).trainer("cross_entropy", "sgd")
    ops = [step["op"] for step in trainer.explain({"ids": [6], "target": [6]})["steps"]]
    assert (ops.count("GradientNorm"), ops.count("MergeRows")) == (1, 0)
