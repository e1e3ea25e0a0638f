"""Chooses the modules that are saved whole beside the adapters, as peft's `modules_to_save`.

Whoever loads the files has the base model's checkpoint, and nothing else. So they need each module
that differs from the base model's, and each that transformers draws anew when it loads a checkpoint
for another task.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..errors import FailedPrecondition, InvalidArgument, NotFound, Unsupported
from ..values import Dense
from . import genai
from .contents import Contents
from .names import TASK_HEADS, is_transposed_layer, parent_of, some_of
from .peft_files import AdapterFiles, Lora

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)


class WholeModules:
    """A `path` is a name in the base model. The model's variable has `prefix` before it."""

    def __init__(self, contents: Contents, base: torch.nn.Module, prefix: str) -> None:
        self._contents = contents
        self._base = base
        self._prefix = prefix
        self._tensors: dict[str, torch.Tensor] = base.state_dict(keep_vars=True)
        self._layers = dict(base.named_modules(remove_duplicate=False))

    def files(self, adapters: dict[str, Lora], trained: list[str]) -> AdapterFiles:
        """peft adapts nothing in a module that is saved whole, so the adapters there are merged."""
        changed = [*trained, *self._differing(trained)]
        self._check_can_be_restored(changed)
        holders = {parent_of(path) for path in changed}
        modules = self._as_peft_finds({*holders, *self._drawn_anew()})
        tensors = {
            path: self._value(path, has_changed=parent_of(path) in holders)
            for path in self._tensors
            if _is_within(path, modules)
        }
        kept = {path: lora for path, lora in adapters.items() if not _is_within(path, modules)}
        if not kept:
            raise Unsupported(
                f"every adapter is in a module that must be saved whole, {some_of(modules)}, since "
                "it is a new head or differs from the base model's; use export or write_back"
            )
        for path in adapters.keys() - kept.keys():
            lora, weight = adapters[path], f"{path}.weight"
            change = lora.scale * (lora.b @ lora.a)
            change = change.T if is_transposed_layer(self._layers[path]) else change
            tensors[weight] = tensors[weight] + change
        return AdapterFiles(kept, tensors, modules)

    def _differing(self, known: list[str]) -> list[str]:
        """A tensor that is on the meta device, quantized or renamed cannot be compared."""
        variables = self._contents.variables
        has_other_norms = genai.is_built(variables)  # which adds 1 to the gains of some models
        paths = [
            path
            for path, tensor in self._tensors.items()
            if self._prefix + path in variables
            and "float" in variables[self._prefix + path]["dtype"]
            and tensor.dtype in _FLOATS
            and not (tensor.is_meta or path in known or (has_other_norms and "norm" in path))
        ]
        differing = [
            path for path in paths if not _is_same(self._download(path), self._tensors[path])
        ]
        statistics = [path for path in self._tensors if path.endswith(".running_var")]
        if differing and any(self._prefix + path not in variables for path in statistics):
            raise FailedPrecondition(
                f"the model differs from the base model in {some_of(differing)}, perhaps since an "
                "exporter folded batch norms into them; adapt a model that was loaded as a module"
            )
        return differing

    def _check_can_be_restored(self, changed: list[str]) -> None:
        for path in changed:
            tensor = self._tensors.get(path)
            if not parent_of(path) or sum(each is tensor for each in self._tensors.values()) != 1:
                raise Unsupported(
                    f"{path!r} was trained too, or differs from the base model's, and peft cannot "
                    "restore a tensor that is tied, or is in none of the base model's layers; use "
                    "export or write_back"
                )

    def _drawn_anew(self) -> list[str]:
        """The head and the pooler of a model of transformers, unless that is a language model."""
        base: Any = self._base
        if not hasattr(base, "base_model_prefix") or base.get_output_embeddings() is not None:
            return []
        backbone = base.base_model
        heads = [
            name
            for name, child in base.named_children()
            if name in TASK_HEADS or (backbone is not base and child is not backbone)
        ]
        pooler = "pooler" if backbone is base else f"{base.base_model_prefix}.pooler"
        is_used = any(
            _is_within(name, [self._prefix + pooler]) for name in self._contents.variables
        )
        modules = [*heads, pooler] if is_used else heads
        return [each for each in modules if any(_is_within(path, [each]) for path in self._tensors)]

    def _as_peft_finds(self, modules: set[str]) -> list[str]:
        """It takes each module whose path ends in one of these, and cannot nest them."""
        found = [path for path in self._layers if path.endswith(tuple(modules))]
        return [path for path in found if not _is_within(parent_of(path), found)]

    def _value(self, path: str, has_changed: bool) -> Dense:
        """The model's. If it lacks one, the base model's will do in a layer that is unchanged."""
        tensor = self._tensors[path]
        if self._prefix + path in self._contents.variables:
            value = self._download(path)
            if value.shape != tensor.shape:
                raise InvalidArgument(
                    f"{path!r} has shape {value.shape}, and the base model's {tuple(tensor.shape)}"
                )
            return value
        variables, layer = self._contents.variables, self._prefix + parent_of(path)
        # Only a bias can show that a quantized layer is the base model's.
        is_unknown = f"{layer}.weight.quantized" in variables and f"{layer}.bias" not in variables
        if tensor.is_meta or is_unknown or (has_changed and tensor.is_floating_point()):
            raise NotFound(
                f"peft saves whole modules, and the model lacks {path!r}; if that is quantized, "
                "name it in the `skip` of quantize"
            )
        return (tensor.float() if tensor.dtype in _HALVES else tensor).detach().cpu().numpy()

    def _download(self, path: str) -> Dense:
        array = self._contents.download(self._prefix + path)
        return array.astype(np.float32) if array.dtype.name.endswith("float16") else array


def _is_within(path: str, modules: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def _is_same(value: Dense, tensor: torch.Tensor) -> bool:
    """Apart from rounding, since either side may be, or have been, in half precision."""
    ours, theirs = torch.from_numpy(value).flatten(), tensor.detach().cpu().flatten()
    if len(ours) != len(theirs):
        return False
    roundings = (theirs.to(dtype).to(ours.dtype) for dtype in (ours.dtype, *_HALVES))
    if any(torch.equal(ours, each) for each in roundings):
        return True
    if theirs.dtype not in _HALVES:
        return False
    return torch.allclose(ours, theirs.to(ours.dtype), torch.finfo(theirs.dtype).eps, atol=1e-7)
