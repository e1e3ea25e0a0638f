"""Functions that PyTorch's exporters spell out have PyTorch's gradients, at their corners too."""

import functools

import numpy as np
import pytest
import torch
from torch.nn import functional

import tensord

ZERO_ROW = [[0.0, 0.0, 0.0], [1.0, 2.0, 4.0]]
CONSTANT_ROW = [[1.0, 1.0, 1.0], [1.0, 2.0, 4.0]]
LOGITS = [[-120.0, 20.0, 120.0], [-20.0, 1.0, 1e4]]
SOME_ZEROS = [[0.0, 2.0, -1.0], [3.0, 0.0, 0.0]]
LABELS = torch.tensor([[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]])
SEES = torch.tensor([[False, False], [True, True]])


def attend(x, mask):
    heads = x[None, None]
    return functional.scaled_dot_product_attention(heads, heads, heads, mask)


def smoothed(x, classes=(0, 2), weight=None):
    return functional.cross_entropy(x, torch.tensor(classes), weight, label_smoothing=0.1)


# Each is a function, and the point at which it is differentiated.
BOTH = {
    "std": (lambda x: x.std(1), CONSTANT_ROW),
    "biased_std": (lambda x: x.std(1, correction=0), CONSTANT_ROW),
    "var": (lambda x: x.var(1), CONSTANT_ROW),
    "norm": (lambda x: x.norm(dim=1), ZERO_ROW),
    "norm_3": (lambda x: x.norm(3, dim=1), ZERO_ROW),
    "norm_half": (lambda x: x.norm(0.5, dim=1), ZERO_ROW),
    "normalize": (functional.normalize, ZERO_ROW),
    "distance": (lambda x: functional.pairwise_distance(x, x * 0, eps=0.0), ZERO_ROW),
    "cosine": (lambda x: functional.cosine_similarity(x, LABELS), ZERO_ROW),
    "cosine_of_two": (lambda x: functional.cosine_similarity(x, x.flip(1) + 1), ZERO_ROW),
    "log_sigmoid": (functional.logsigmoid, LOGITS),
    "softplus": (functional.softplus, LOGITS),
    "bce_with_logits": (lambda x: functional.binary_cross_entropy_with_logits(x, LABELS), LOGITS),
    "logsumexp": (lambda x: x.masked_fill(LABELS == 0, -torch.inf).logsumexp(1), LOGITS),
    "masked_softmax": (lambda x: x.masked_fill(LABELS == 0, -torch.inf).softmax(1), ZERO_ROW),
    "activations": (lambda x: functional.mish(x) + functional.silu(x) + functional.elu(x), LOGITS),
    "log1p": (lambda x: torch.log1p(x * 1e-9) * 1e9, ZERO_ROW),
    "power": (lambda x: x ** (x + 1), ZERO_ROW),
    "product": (lambda x: x.prod(1), SOME_ZEROS),
    "clamp": (lambda x: x.clamp(0, 2), SOME_ZEROS),
    "relu6": (lambda x: functional.relu6(3 * x), SOME_ZEROS),
    "atan2": (lambda x: torch.atan2(x[0], x[1]), [[1.0, -2.0, 3.0], [0.0, 0.0, -1.0]]),
    "boolean_mask": (lambda x: attend(x, SEES), CONSTANT_ROW),
    "tied_amax": (lambda x: x.amax(1) + x.min(), SOME_ZEROS),
}
ONLY_DEFAULT = {
    "tied_max": (lambda x: x.max(1).values, CONSTANT_ROW),
    "tied_min": (lambda x: x.T.min(dim=0, keepdim=True).values, SOME_ZEROS),
    "smoothed": (smoothed, ZERO_ROW),
    "smoothed_and_ignored": (lambda x: smoothed(x, (-100, 1)), ZERO_ROW),
    "float_mask": (lambda x: attend(x, torch.where(SEES, 0, -torch.inf)), CONSTANT_ROW),
    "bce": (lambda x: functional.binary_cross_entropy(x.sigmoid(), LABELS), LOGITS),
    "logaddexp": (lambda x: torch.logaddexp(x, -x), LOGITS),
    "sinc": (torch.sinc, SOME_ZEROS),
    "xlogy": (lambda x: torch.xlogy(LABELS, x), CONSTANT_ROW),
    "atan2_at_0": (lambda x: torch.atan2(x[0], x[1]), [[0.0, -2.0, 0.0], [0.0, 1.0, 1.0]]),
}
ONLY_OLDER = {
    "cdist": (lambda x: torch.cdist(x, x), ZERO_ROW),
}
INFINITE = {"root": (torch.sqrt, ZERO_ROW), "root_of_a_sum": (lambda x: x.sum(1).sqrt(), ZERO_ROW)}
FINITE = {"default": BOTH | ONLY_DEFAULT, "older": BOTH | ONLY_OLDER}
LOST = {"default": {"weighted": (lambda x: smoothed(x, weight=LABELS[0]), ZERO_ROW)}, "older": {}}


class Costs(torch.nn.Module):
    """A cost for each function, of a parameter of its own."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        for name, (_, point) in functions.items():
            self.register_parameter(f"{name}_point", torch.nn.Parameter(torch.tensor(point)))

    def point(self, name):
        return getattr(self, f"{name}_point")

    def cost(self, name):
        y = self.functions[name][0](self.point(name)).flatten()
        return (y * torch.tensor([1.0, 2, 3, 4, 5, 6][: len(y)])).sum()

    def forward(self, gain):
        return tuple(gain * self.cost(name) for name in self.functions)


@functools.cache
def export(exporter, folder):
    module = Costs(FINITE[exporter] | INFINITE | LOST[exporter])
    path = folder / f"{exporter}.onnx"
    if exporter == "older":
        options = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING}
        options["do_constant_folding"] = False
    else:
        options = {"optimize": False, "verbose": False}
    names = [f"{name}_cost" for name in module.functions]
    torch.onnx.export(module, (torch.ones(()),), path, output_names=names, **options)
    return exporter, module, path


@pytest.fixture(params=FINITE)
def exported(request, tmp_path_factory):
    """The exporter's name, a module, and its file."""
    return export(request.param, tmp_path_factory.getbasetemp())


def loss_and_gradient(model, name):
    trainer = model.trainer(
        f"{name}_cost", {"kind": "sgd", "momentum": 0.5}, params=f"{name}_point"
    )
    loss = trainer.step(dict.fromkeys(model.inputs, np.float32(1)))
    return loss, trainer[f"{name}_point@momentum_buffer"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("optimize", [True, False])
def test_gradients_equal_pytorchs_where_those_are_finite(client, exported, optimize):
    exporter, module, path = exported
    model = client.load(path, optimize=optimize)
    for name in FINITE[exporter]:
        cost = module.cost(name)
        (expected,) = torch.autograd.grad(cost, module.point(name))
        assert expected.isfinite().all(), name
        loss, gradient = loss_and_gradient(model, name)
        assert loss == pytest.approx(cost.item(), rel=1e-4, abs=1e-6), name
        np.testing.assert_allclose(gradient, expected, 1e-4, 1e-6, err_msg=name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", INFINITE)
def test_a_gradient_that_is_infinite_in_pytorch_refuses_the_step(client, exported, name):
    _, module, path = exported
    assert torch.autograd.grad(module.cost(name), module.point(name))[0].isinf().any()
    with pytest.raises(tensord.InvalidArgument, match=f"gradient of '{name}_point' is not finite"):
        loss_and_gradient(client.load(path), name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exported", ["default"], indirect=True)
def test_a_plain_run_keeps_the_file_s_finite_mask(client, exported):
    _, module, path = exported
    lowest = torch.finfo(torch.float32).min
    y = attend(module.point("boolean_mask"), torch.where(SEES, 0, lowest)).flatten()
    cost = client.load(path).run({"gain": np.float32(1)}, fetch=["boolean_mask_cost"])
    assert cost["boolean_mask_cost"] == pytest.approx((y * torch.arange(1, 7)).sum().item())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exported", ["default"], indirect=True)
def test_label_smoothing_with_class_weights_is_refused(client, exported):
    with pytest.raises(tensord.InvalidArgument, match="label_smoothing"):
        client.load(exported[2]).trainer("weighted_cost", "sgd")
