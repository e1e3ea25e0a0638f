"""`client.load(module, example)`: names, free sizes, and what no exported file holds.

An export takes a second or two, so one module often serves several tests.
"""

import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose

import tensord
from tests.support.pytorch import Module, assert_trains_alike

nn = torch.nn


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_same_output(model, module, x):
    assert_allclose(model(x)["output"], module(x).detach(), rtol=1e-4, atol=1e-5, strict=True)


def assert_module_trains(model, module, x):
    sgd = {"lr": 0.1, "weight_decay": 0.1}
    return assert_trains_alike(model, module, [x, x + 1, x + 2], sgd, tolerance=1e-4)


def test_gradients_stop_where_pytorch_stops_them(client):
    def forward(self, x):
        hidden = self.first(x)
        with torch.no_grad():
            taught = self.teacher(hidden)
            with torch.enable_grad():
                within = hidden.sin()
        with torch.inference_mode():
            inferred = hidden.cos()
        rounded = hidden + (hidden.round() - hidden).detach()
        return self.frozen(rounded + taught + within + inferred) * hidden.data

    parts = {name: nn.Linear(4, 4) for name in ("first", "teacher", "frozen")}
    module = Module(forward, **parts)
    module.frozen.weight.requires_grad_(False)
    module.frozen.bias = module.first.bias
    with torch.no_grad():  # which is the caller's business, and not the module's
        model = client.load(module, torch.randn(3, 4))
    trainer = assert_module_trains(model, module, torch.randn(5, 4))
    assert "frozen.weight" not in trainer.params
    for name in ("first.bias", "frozen.bias"):  # a tied weight loads under either name
        model.restore(safetensors.numpy.save({name: np.ones(4, "float32")}), strict=False)
        (held,) = {"first.bias", "frozen.bias"} & model.variables().keys()
        assert model[held].tolist() == [1] * 4
        model[held] = np.zeros(4)


def test_attention_with_a_learned_bias_trains(client):
    def forward(self, x):
        heads = self.project(x).view(len(x), 3, 2, 2).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, 2 * self.bias)
        return attended.transpose(1, 2).contiguous().view(len(x), 3, 4)

    module = Module(forward, project=nn.Linear(4, 4), bias=nn.Parameter(torch.randn(1, 2, 3, 3)))
    x = torch.randn(5, 3, 4)
    assert "bias" in assert_module_trains(client.load(module, x), module, x).params


def test_a_query_that_sees_no_key_gives_zeros(client):
    def forward(self, x):
        sees = torch.tensor([[False, False], [True, True]])
        return nn.functional.scaled_dot_product_attention(*[self.project(x)] * 3, attn_mask=sees)

    module, x = Module(forward, project=nn.Linear(4, 4)), torch.randn(3, 1, 2, 4)
    model = client.load(module, x)
    assert_same_output(model, module, x)
    assert_module_trains(model, module, x)


def test_an_lstm_with_a_projection_is_refused_with_the_cause(client):
    with pytest.raises(tensord.Unsupported, match="proj_size"):
        client.load(nn.LSTM(4, 5, proj_size=3), torch.randn(2, 3, 4))


def test_loading_leaves_no_trace_and_norms_keep_pytorch_s_statistics(
    client, tmp_path, monkeypatch, capfd
):
    def forward(self, x):
        self.calls += 1
        return self.plain(x) + self.cumulative(x) + self.instance(x)

    module = Module(
        forward,
        calls=0,
        plain=nn.BatchNorm1d(4),
        cumulative=nn.BatchNorm1d(4, momentum=None),
        instance=nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    )
    x = torch.randn(3, 4, 5)
    module(2 * x + 1)
    state, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error"):
        model = client.load(module, x[:1])
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])
    assert (module.calls, module.cumulative.momentum, module.training) == (1, None, True)
    assert not module._forward_hooks and torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)

    trainer = assert_module_trains(model, module, x)
    assert_same_output(trainer, module.eval(), x)


def test_ports_are_named_after_the_arguments_and_the_keys_of_the_result(client):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(200, 100))  # large enough to travel apart

        def forward(self, add, pair, power=1, **more):
            total = (add + pair[0] * pair[1] + more["extra"]) ** power @ self.scale.T
            return {"scale": total, "same": add, "parts": (total, None, -total)}

    module, (a, b, c, d) = Named(), torch.randn(4, 3, 100)
    one = a[:1].numpy()
    model = client.load(module, {"extra": one, "power": 2, "pair": (one, one), "add": one})
    assert list(model.inputs) == ["add", "pair_0", "pair_1", "extra"]
    assert list(model.outputs) == ["scale_", "same", "parts_0", "parts_2"]
    expected = module(a, (b, c), 2, extra=d)["parts"][2].detach()
    assert_allclose(model(a, b, c, d)["parts_2"], expected, atol=1e-3)


def test_a_batch_of_one_is_free_on_any_axis_and_an_axis_that_is_squeezed_is_not(client):
    module = Module(lambda self, x: x.squeeze(1).cumsum(0))
    model = client.load(module, torch.randn(5, 1, 1, 4))
    assert model.inputs["x"]["shape"][1] == 1
    assert_same_output(model, module, torch.randn(2, 1, 3, 6))


def test_a_size_is_fixed_only_if_a_branch_on_it_changes_the_result(client):
    def forward(self, x):
        assert x.shape[0] <= 64
        if x.shape[1] > 1:
            x = x.cumsum(1)
        return -x if x.shape[2] > 8 else x

    module = Module(forward)
    model = client.load(module, torch.randn(2, 3, 4))
    assert_same_output(model, module, torch.randn(7, 1, 4))
    with pytest.raises(tensord.InvalidArgument, match="shape"):
        model(torch.randn(2, 3, 9))


def test_dropout_of_channels_drops_in_a_step_and_not_in_an_evaluation(client):
    module = Module(lambda self, x: self.drop(x * self.w), drop=nn.Dropout2d(0.5))
    module.w = nn.Parameter(torch.ones(1))
    x = torch.ones(8, 8, 2, 3)
    trainer = client.load(module, x).trainer("mse", {"kind": "sgd", "lr": 0}, seed=0)
    dropped = trainer.run({"x": x, "target": x}, mode="train", fetch="output")["output"]
    assert set(dropped.mean((2, 3)).flat) == {0, 2}
    assert_same_output(trainer, module.eval(), x)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def clamp_unseen(hidden):
    with torch.no_grad():
        return hidden.clamp_(0, 1)


@pytest.mark.parametrize(
    ("function", "cause"), [(Reversal.apply, "ReversalBackward"), (clamp_unseen, "clamp_")]
)
def test_a_module_whose_gradient_is_not_that_of_its_ops_runs_and_is_not_trained(
    client, function, cause
):
    module, x = (
        Module(lambda self, x: function(self.linear(x)), linear=nn.Linear(4, 2)),
        torch.eye(4),
    )
    model = client.load(module, x)
    assert_same_output(model, module, x)
    with pytest.raises(tensord.Error, match=cause):
        model.trainer("mse", "sgd")


@pytest.mark.parametrize(
    ("module", "example", "error", "words"),
    [
        (nn.Linear(4, 2), None, tensord.InvalidArgument, "needs an example"),
        (b"", torch.ones(1), tensord.InvalidArgument, "only with a PyTorch module"),
        (nn.Linear(4, 2), {"x": 1}, tensord.InvalidArgument, r"does not fit forward\(input\)"),
        (
            nn.Linear(4, 2),
            torch.ones(2, 3),
            tensord.InvalidArgument,
            "fails on the example: .*mat1",
        ),
        (nn.LazyLinear(2), torch.ones(2, 3), tensord.InvalidArgument, "call it once"),
        (
            Module(lambda self, x: x if x.sum() > 0 else -x),
            torch.tensor(1.0),
            tensord.Unsupported,
            "cannot export the module: .*data-dependent",
        ),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_cause(client, module, example, error, words):
    with pytest.raises(error, match=words):
        client.load(module, example)


def test_the_package_does_not_import_pytorch():
    program = "import sys, tensord; sys.exit('torch' in sys.modules)"
    path = str(Path(tensord.__file__).parents[1])
    subprocess.run(
        [sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": path}, check=True
    )


def test_the_weights_of_a_recurrent_layer_can_be_quantized(client):
    model = client.load(nn.LSTM(64, 96, batch_first=True), torch.randn(2, 9, 64))
    report = model.quantize("int8", samples={"input": torch.randn(3, 5, 64)}).report
    assert report.bytes < 0.3 * report.source_bytes
    assert all(0 < error.relative < 0.02 for error in report.errors.values())


def test_a_part_with_two_names_keeps_its_own_tensors(client):
    part = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    module = nn.Sequential(part, part).eval()
    before = module.state_dict(keep_vars=True)
    client.load(module, torch.randn(1, 4))
    assert all(tensor is before[name] for name, tensor in module.state_dict(keep_vars=True).items())
