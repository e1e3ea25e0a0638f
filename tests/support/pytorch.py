"""Holds a trainer against PyTorch's training of the same module."""

import copy

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn


class Module(nn.Module):
    """A module whose forward is `function(module, x)`. A part that is a bare tensor is a buffer."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def assert_steps_alike(trainer, module, sgd, steps):
    """Both have the same loss at each step, the module under SGD with the options `sgd`.

    `steps` yields the feeds and the module's loss. It must be lazy, since each loss has to come
    from the weights that the step before has left.
    """
    optimizer = torch.optim.SGD(module.parameters(), **sgd)
    taken = 0
    for feeds, loss in steps:
        assert trainer.step(feeds) == pytest.approx(loss.item(), rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        taken += 1
    assert taken > 1, "only a second loss shows whether the first update was right"


def regression_steps(module, inputs):
    """Steps for `assert_steps_alike`, with the mean squared error from a random target."""
    target = torch.randn_like(copy.deepcopy(module)(inputs[0]))
    for x in inputs:
        yield {"x": x, "target": target}, nn.functional.mse_loss(module(x), target)


def assert_trains_alike(model, module, inputs, sgd, tolerance):
    """Trains both on each of `inputs`, compares their losses and state, and gives the trainer."""
    trainer = model.trainer("mse", {"kind": "sgd", **sgd})
    assert_steps_alike(trainer, module, sgd, regression_steps(module, inputs))
    state = module.state_dict()
    shared = state.keys() & trainer.variables().keys()
    assert shared, "the trainer has none of the module's names"
    for name in shared:
        assert_allclose(trainer[name], state[name], tolerance, tolerance / 10, err_msg=name)
    return trainer
