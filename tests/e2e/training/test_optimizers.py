"""Trainers take the steps that PyTorch takes."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensord import Graph

torch.set_num_threads(1)

STEPS = 6
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


class Pair:
    """An embedding bag with a hidden layer, on the server and in PyTorch."""

    def __init__(self, client, optimizer, loss="cross_entropy", dtype="float32", **options):
        self.random = random = np.random.default_rng(1)
        shapes = {"table": (50, 19), "hidden": (19, 901), "out": (901, 5), "bias": (5,)}
        start = {name: random.normal(0, 0.2, shape).astype(dtype) for name, shape in shapes.items()}
        graph = Graph()
        w = {name: graph.variable(name, value) for name, value in start.items()}
        bags = graph.op("Gather", w["table"], graph.input("ids", "int64", ["batch", 3])).mean(1)
        graph.output(y=(bags @ w["hidden"]).tanh() @ w["out"] + w["bias"])
        self.trainer = client.load(graph).trainer(loss, optimizer, **options)

        self.loss, self.dtype, self.lazy = loss, dtype, optimizer.get("lazy", False)
        self.w = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
        self.trained = [self.w[name] for name in options.get("params", shapes)]
        settings = {key: value for key, value in optimizer.items() if key not in ("kind", "lazy")}
        kind = OPTIMIZERS[optimizer["kind"]]
        self.optimizers = [kind(self.trained[self.lazy :], **settings)]
        if self.lazy:
            self.optimizers.append(torch.optim.SparseAdam(self.trained[:1], **settings))

    def batch(self, size=8):
        target = self.random.integers(0, 5, size)
        if self.loss != "cross_entropy":
            target = self.random.normal(size=(size, 5)).astype(self.dtype)
        return {"ids": self.random.integers(0, 50, (size, 3)), "target": target}

    def torch_step(self, batch, clip_norm=None, lr=None):
        w = self.w
        bags = functional.embedding(torch.tensor(batch["ids"]), w["table"], sparse=self.lazy)
        y = (bags.mean(1) @ w["hidden"]).tanh() @ w["out"] + w["bias"]
        name = {"mse": "mse_loss", "l1": "l1_loss"}.get(self.loss, self.loss)
        loss = getattr(functional, name)(y, torch.tensor(batch["target"]))
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(self.trained, clip_norm)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] if lr is None else lr
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def step_both(self, batch, clip_norm=None, lr=None):
        expected = self.torch_step(batch, clip_norm, lr)
        assert self.trainer.step(batch, lr=lr) == pytest.approx(expected, rel=1e-4)

    def check_weights(self):
        tolerance = 1e-10 if self.dtype == "float64" else 5e-5
        for name, expected in self.w.items():
            np.testing.assert_allclose(self.trainer[name], expected.detach(), 0, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "optimizer",
    [
        {"kind": "sgd", "lr": 0.05},
        {"kind": "sgd", "lr": 0.05, "weight_decay": 0.1},
        {"kind": "sgd", "lr": 0.05, "momentum": 0.9, "dampening": 0.3},
        {"kind": "sgd", "lr": 0.02, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
        {"kind": "sgd", "maximize": True, "weight_decay": 0.5},
        {"kind": "adam"},
        {"kind": "adam", "betas": [0.5, 0.6], "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True},
        {"kind": "adam", "lr": 0.003, "eps": 1e-4, "lazy": True},
        {"kind": "adamw", "lr": 0.003, "eps": 1e-6},
        {"kind": "adamw", "eps": 1e-6, "weight_decay": 2, "maximize": True},
    ],
    ids=lambda optimizer: "-".join([optimizer["kind"], *list(optimizer)[1:]]),
)
def test_optimizers_equal_pytorch(client, optimizer, dtype):
    pair = Pair(client, optimizer, dtype=dtype)
    for _ in range(STEPS):
        pair.step_both(pair.batch())
    pair.check_weights()
    assert pair.trainer.steps == STEPS


@pytest.mark.parametrize("loss", ["mse", "l1"])
def test_regression_losses_equal_pytorch(client, loss):
    pair = Pair(client, {"kind": "sgd", "lr": 0.01}, loss)
    for size in (8, 1, 3):
        pair.step_both(pair.batch(size))
    pair.check_weights()


@pytest.mark.parametrize("momentum", [0, 0.9], ids=["sparse", "dense"])
@pytest.mark.parametrize("clip_norm", [0.1, 1000])
def test_clipping_by_global_norm_equals_pytorch(client, clip_norm, momentum):
    optimizer = {"kind": "sgd", "lr": 0.1, "momentum": momentum}
    pair = Pair(client, optimizer, dtype="float64", clip_norm=clip_norm)
    for _ in range(STEPS):
        pair.step_both(pair.batch(32), clip_norm)
    pair.check_weights()


def test_a_fed_learning_rate_applies_to_its_step_alone(client):
    pair = Pair(client, {"kind": "adamw", "weight_decay": 1}, dtype="float64")
    for lr in (0.01, None, 0, 0.002, None):
        pair.step_both(pair.batch(), lr=lr)
    pair.check_weights()


def test_frozen_parameters_stay_and_have_no_state(client):
    pair = Pair(client, {"kind": "adam", "eps": 1e-5}, params=["table", "bias"])
    for _ in range(STEPS):
        pair.step_both(pair.batch())
    pair.check_weights()
    assert {name for name in pair.trainer.variables() if name.endswith("@exp_avg")} == {
        "table@exp_avg",
        "bias@exp_avg",
    }


def test_ignored_targets_count_for_nothing(client):
    pair = Pair(client, {"kind": "sgd", "lr": 0.1})
    for ignored in (1, 7):
        batch = pair.batch()
        batch["target"][:ignored] = -100
        pair.step_both(batch)
    pair.check_weights()


def test_micro_batches_of_5_3_and_0_rows_make_the_step_of_one_batch_of_8(client):
    pair = Pair(client, {"kind": "adam"}, dtype="float64", accumulate=3, clip_norm=0.5)
    for step in range(3):
        batch = pair.batch()
        batch["target"][step] = -100
        for rows in (slice(0, 5), slice(5, 8), slice(0, 0)):
            pair.check_weights()
            assert pair.trainer.steps == step
            pair.trainer.step({name: column[rows] for name, column in batch.items()})
        pair.torch_step(batch, clip_norm=0.5)
    pair.check_weights()
