"""Copies a model's weights into a PyTorch module, with the adapters merged.

It first downloads and converts all that would change, and writes only then. So a refusal, or a lost
connection, leaves the module as it was.
"""

from __future__ import annotations

import inspect
import itertools
import math
import warnings
from collections import defaultdict

import numpy as np
import torch

from ..errors import FailedPrecondition, InvalidArgument, InvalidType, NotFound, Unsupported
from .contents import Adapter, Contents
from .names import (
    as_prefix,
    find_prefix,
    is_exporters_name,
    is_transposed_layer,
    linear_shape,
    parent_of,
    some_of,
)


def write_back(contents: Contents, module: torch.nn.Module, prefix: str | None) -> None:
    writes = _Writes(contents, module, prefix)
    writes.stage()
    writes.commit()


class _Writes:
    """`name` is a variable's name in the model, and `path` a tensor's name in the module."""

    def __init__(self, contents: Contents, module: torch.nn.Module, prefix: str | None) -> None:
        self._contents = contents
        self._module = module
        self._tensors: dict[str, torch.Tensor] = dict(
            itertools.chain(
                module.named_parameters(remove_duplicate=False),
                module.named_buffers(remove_duplicate=False),
            )
        )
        self._layers = dict(module.named_modules(remove_duplicate=False))
        self._paths: dict[torch.Tensor, list[str]] = defaultdict(list)  # a tied one has several
        for path, tensor in self._tensors.items():
            self._paths[tensor].append(path)
        names = [*contents.weights, *(f"{each.module}.weight" for each in contents.adapters)]
        self._prefix = find_prefix({*names}, self._tensors) if prefix is None else as_prefix(prefix)

        self._sources: dict[torch.Tensor, str] = {}  # the variable that each tensor is set from
        self._used: set[str] = set()
        self._values: dict[torch.Tensor, torch.Tensor] = {}  # only those that differ
        self._untied: list[tuple[list[str], torch.nn.Parameter]] = []  # a weight for those layers

    def stage(self) -> None:
        for adapter in self._contents.adapters:
            if adapter.module.startswith(self._prefix):
                self._stage_merged(adapter)
        for name in self._contents.weights:
            tensor = self._tensor_for(name)
            if tensor is not None and self._sources.get(tensor) != name:
                self._stage(tensor, name, self._download(name))
        if not self._used:
            raise NotFound(f"the model has none of the module's names after {self._prefix!r}")
        self._check_nothing_is_lost()

    def commit(self) -> None:
        with torch.inference_mode():  # which can also write a tensor that was made in that mode
            for tensor, value in self._values.items():
                tensor.copy_(value)
        for paths, weight in self._untied:
            for path in paths:
                self._layers[path].weight = weight
        if self._untied:
            for layer in self._layers.values():  # or transformers would tie them again on loading
                if getattr(getattr(layer, "config", None), "tie_word_embeddings", False):
                    setattr(layer.config, "tie_word_embeddings", False)  # noqa: B010
            untied = some_of(path for paths, _ in self._untied for path in paths)
            message = f"{untied} had an adapter on a tied weight, and now has a weight of its own"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _tensor_for(self, name: str) -> torch.Tensor | None:
        path = name.removeprefix(self._prefix)
        return self._tensors.get(path) if name.startswith(self._prefix) else None

    def _download(self, name: str) -> torch.Tensor:
        array = self._contents.download(name)
        return torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "V" else array)

    def _stage(self, tensor: torch.Tensor, name: str, value: torch.Tensor) -> None:
        value = _converted(value, tensor, name)
        earlier = self._sources.setdefault(tensor, name)
        if earlier != name and not _same(value, self._values.get(tensor, tensor)):
            raise FailedPrecondition(
                f"the module ties {earlier!r} and {name!r}, which differ in the model; untie them"
            )
        if not _same(value, tensor):
            self._values[tensor] = value
        self._used.add(name)

    def _stage_merged(self, adapter: Adapter) -> None:
        if adapter.weight is None:
            raise Unsupported(
                f"the adapter of {adapter.module!r} is not on a float weight, so it cannot be "
                "merged; use save_adapter, and give the folder to peft"
            )
        path = adapter.module.removeprefix(self._prefix)
        layer, merged = self._layers.get(path), self._merged(adapter, adapter.weight)
        if layer is not None and linear_shape(layer) is not None:
            tensor = self._tensors.get(f"{path}.weight")
            merged = merged.T if is_transposed_layer(layer) else merged
        else:  # a bare parameter, as in `x @ self.w`
            tensor = self._tensor_for(adapter.weight)
            merged = merged.T if adapter.transposed else merged
        if tensor is None:
            raise NotFound(f"the module has no weight for the adapter of {adapter.module!r}")

        owners = [parent_of(each) for each in self._paths[tensor]]
        linear = [each for each in owners if linear_shape(self._layers[each]) is not None]
        if linear and linear != owners and adapter.weight not in self._contents.trained:
            if any(map(_scales_if_tied, self._layers.values())):
                raise Unsupported(
                    f"merging the adapter of {adapter.module!r} would untie it from the embedding, "
                    "and this model scales its outputs only while tie_word_embeddings is on; use "
                    "save_adapter or export, or adapt other layers"
                )
            weight = _converted(merged, tensor, adapter.weight).to(tensor.device).contiguous()
            self._untied.append((linear, torch.nn.Parameter(weight, tensor.requires_grad)))
            self._used.add(adapter.weight)
        elif linear != owners and (linear or self._contents.is_table(adapter.weight)):
            raise Unsupported(
                f"merging the adapter of {adapter.module!r} would also change the embedding that "
                "shares its weight; use export, or adapt other layers"
            )
        else:
            self._stage(tensor, adapter.weight, merged)

    def _merged(self, adapter: Adapter, weight: str) -> torch.Tensor:
        """As [outputs, inputs], in the dtype of the adapter, which is never a half."""
        a, b, frozen = map(self._download, (adapter.a, adapter.b, weight))
        return (frozen.T if adapter.transposed else frozen) + adapter.scale * (b @ a)

    def _check_nothing_is_lost(self) -> None:
        """Refuses a variable that has no place in the module, if it may have been trained."""
        contents = self._contents
        left = [
            name
            for name in (contents.trained if contents.is_trainer else contents.weights)
            if name not in self._used and (name.startswith(self._prefix) or is_exporters_name(name))
        ]
        unset = [each for each in self._module.parameters() if each not in self._sources]
        if not contents.is_trainer:  # Of a plain model's, only those that look like a parameter.
            sizes = {each.numel() for each in unset if each.ndim > 1}
            left = [
                name
                for name in left
                if math.prod(contents.shape(name)) in sizes or self._is_quantized(name)
            ]
        if any(is_exporters_name(name) or self._is_quantized(name) for name in left):
            raise NotFound(
                f"the module has no tensor for {some_of(left)}; an exporter's optimizer and "
                "quantization rename weights, so train a float model that was loaded as a module"
            )
        if left:
            others = some_of(self._paths[each][0] for each in unset)
            raise NotFound(
                f"the module has no tensor for {some_of(left)}"
                + (f", and the model has none for its {others}" if others else "")
                + "; names must agree, so rename the part or the call, or write each part back "
                "by itself, with its name in the model as prefix"
            )

    def _is_quantized(self, name: str) -> bool:
        """Whether it is named like NAME.quantized, after one of the module's tensors."""
        return self._tensor_for(parent_of(name)) is not None


def _scales_if_tied(layer: torch.nn.Module) -> bool:
    """Whether its forward pass depends on `config.tie_word_embeddings`, as in T5's family."""
    config = getattr(layer, "config", None)
    if not getattr(config, "tie_word_embeddings", False):
        return False
    names_read = inspect.unwrap(type(layer).forward).__code__.co_names
    # transformers 5 derives the second from the first whenever it loads a configuration.
    return "tie_word_embeddings" in names_read or "scale_decoder_outputs" in names_read


def _converted(value: torch.Tensor, tensor: torch.Tensor, name: str) -> torch.Tensor:
    """The value in the tensor's dtype."""
    if tensor.is_meta:
        raise InvalidArgument(f"the module's tensor for {name!r} is on the meta device")
    if value.shape != tensor.shape:
        raise InvalidArgument(
            f"{name!r} has shape {tuple(value.shape)}, and the module's {tuple(tensor.shape)}"
        )
    are_floats = value.is_floating_point() and tensor.is_floating_point()
    if value.dtype != tensor.dtype and not are_floats:
        raise InvalidType(f"{name!r} is {value.dtype}, and the module's is {tensor.dtype}")
    converted = value.to(tensor.dtype)
    if (converted.isinf() & value.isfinite()).any():
        raise InvalidArgument(f"{name!r} has values that are too large for {tensor.dtype}")
    return converted


def _same(value: torch.Tensor, tensor: torch.Tensor) -> bool:
    return torch.equal(value, tensor.detach().cpu())
