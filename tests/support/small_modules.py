"""Small PyTorch modules to move weights to and from. Each is exported once, since that is slow."""

import copy
import functools

import numpy as np
import torch
import transformers
from torch import nn

from tensord.pytorch import export

TOKENS = torch.tensor([[1, 5, 2, 7], [3, 3, 0, 9]])


class Classifier(nn.Module):
    """It has running statistics, a layer that nothing calls, and a buffer that is not saved."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 6)
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"up": nn.Linear(6, 8), "down": nn.Linear(8, 6)}) for _ in range(2)
        )
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(6, 3)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("offsets", torch.rand(1, 6).expand(4, 6), persistent=False)

    def forward(self, input_ids):
        x = self.embed(input_ids) + self.offsets
        for block in self.blocks:
            x = x + block.down(block.up(x).tanh())
        return {"logits": self.head(self.norm(x.mean(1)))}


def classifier():
    return Classifier().eval()


def gpt2():
    """Its layers are Conv1D, whose weights are transposed, and its head is tied to its table."""
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 10, "n_positions": 8}
    others = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False, "initializer_range": 0.5}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **others)).eval()


@functools.cache
def _exported(make):
    torch.manual_seed(0)
    module = make()
    return module, bytes(export(module, {"input_ids": TOKENS})[0])


def module_and_model(client, make):
    """A new copy of the module, and the same on the server."""
    module, onnx = _exported(make)
    return copy.deepcopy(module), client.load(onnx)


def randomly_adapted(model, **options):
    """With adapters that change the outputs, as trained ones do."""
    adapted, random = model.adapt(**options), np.random.default_rng(0)
    for name, variable in adapted.variables().items():
        if name.endswith("lora_B.weight") and name not in model:
            adapted[name] = random.normal(size=variable["shape"]) / 2
    return adapted


def assert_same_logits(model, module, tolerance=1e-4):
    ours, theirs = model(input_ids=TOKENS)["logits"], module(input_ids=TOKENS)["logits"]
    np.testing.assert_allclose(ours, theirs.detach().float(), rtol=tolerance, atol=tolerance)
