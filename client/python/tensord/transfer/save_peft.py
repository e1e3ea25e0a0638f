"""Turns a model's adapters into what peft's files hold.

peft finds a module by its path, and skips a path that the base model lacks. Given that model, each
path is checked against it. Without it, only names that are plainly paths are written.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import FailedPrecondition, NotFound, Unsupported
from . import genai, peft_files
from .contents import Adapter, Contents
from .names import (
    TASK_HEADS,
    as_prefix,
    find_prefix,
    is_exporters_name,
    is_transposed_layer,
    linear_shape,
    parent_of,
    some_of,
)
from .peft_files import AdapterFiles, Lora

_PASS_BASE = "pass the PyTorch model that peft will adapt as `base`"
_LANGUAGE_MODEL_PARTS = (
    *("model", "transformer", "gpt_neox", "gpt_neox_japanese", "biogpt"),  # backbones
    *("lm_head", "embed_out", "output_projection"),  # heads
)


def save_peft(
    contents: Contents, changed: Iterable[str], folder: Path, base: Any, prefix: str | None
) -> None:
    """`changed` has the variables, apart from adapters, that are known to have changed."""
    if not contents.adapters:
        raise FailedPrecondition("the model has no adapters; adapt or load_adapter adds them")
    layers = None if base is None else dict(base.named_modules(remove_duplicate=False))
    prefix = _find_prefix(contents, layers) if prefix is None else as_prefix(prefix)
    adapters: dict[str, Lora] = {}
    for adapter in contents.adapters:
        if adapter.module.startswith(prefix):
            path = adapter.module.removeprefix(prefix)
            lora = Lora(contents.download(adapter.a), contents.download(adapter.b), adapter.scale)
            if layers is None:
                _check_is_path(contents, adapter)
            adapters |= {path: lora} if layers is None else _for_layers(layers, path, lora)
    if not adapters:
        raise NotFound(f"the model has no adapters after {prefix!r}")

    others = [name for name in changed if name.startswith(prefix) or is_exporters_name(name)]
    if layers is None:
        heads = tuple(f"{prefix}{head}." for head in TASK_HEADS)
        others = others or [name for name in contents.weights if name.startswith(heads)]
        if others:
            raise FailedPrecondition(f"{some_of(others)} must be saved too; for that, {_PASS_BASE}")
        peft_files.write(folder, AdapterFiles(adapters, {}), {})
        return

    from .whole_modules import WholeModules  # which imports PyTorch

    trained = [name.removeprefix(prefix) for name in others]
    files = WholeModules(contents, base, prefix).files(adapters, trained)
    options = {
        "fan_in_fan_out": any(is_transposed_layer(layers[path]) for path in files.adapters),
        "base_model_name_or_path": getattr(base, "name_or_path", None) or None,
        # By this, peft's AutoPeftModel classes make the base model.
        "auto_mapping": {
            "base_model_class": type(base).__name__,
            "parent_library": type(base).__module__,
        },
    }
    peft_files.write(folder, files, options)


def _find_prefix(contents: Contents, layers: dict[str, Any] | None) -> str:
    modules = [adapter.module for adapter in contents.adapters]
    if layers is None:
        # A language model of transformers has these at the top, so what precedes is a wrapper's.
        parts = tuple(f"model.{part}." for part in _LANGUAGE_MODEL_PARTS)
        is_wrapped = "model.lm_head.weight" in contents.variables or all(
            f"{module}.".startswith(parts) for module in modules
        )
        return "model." if is_wrapped else ""
    if genai.is_built(contents.variables):
        modules = [name for each in modules for name in _original_names(each)]
    return find_prefix(modules, {path for path, layer in layers.items() if linear_shape(layer)})


def _original_names(module: str) -> list[str]:
    return [module, genai.original_path(module), *genai.original_parts(module)]


def _check_is_path(contents: Contents, adapter: Adapter) -> None:
    if genai.is_built(contents.variables):
        raise FailedPrecondition(
            f"onnxruntime-genai renames, fuses and splits a model's layers; {_PASS_BASE}"
        )
    is_path = re.fullmatch(r"\w+(\.\w+)*", adapter.module) and not is_exporters_name(adapter.module)
    if not is_path or adapter.module in contents.variables:
        raise Unsupported(
            f"the model does not tell which PyTorch module {adapter.module!r} belongs to, so peft "
            "could not place its adapter; use export or save"
        )
    if "embed" in adapter.module and adapter.weight and contents.is_table(adapter.weight):
        raise FailedPrecondition(f"{adapter.module!r} is a head with an embedding's name")


def _for_layers(layers: dict[str, Any], path: str, lora: Lora) -> dict[str, Lora]:
    """The adapter under its layer's path in the base model, or in parts if that has three."""
    for each in (path, genai.original_path(path)):
        if _adaptable_shape(layers, each) == lora.shape:
            return {each: lora}
    parts = genai.original_parts(path)
    shapes = [shape for part in parts if (shape := _adaptable_shape(layers, part))]
    outputs = [shape[0] for shape in shapes]
    if len(shapes) == len(genai.PARTS) and (sum(outputs), shapes[0][1]) == lora.shape:
        return dict(zip(parts, genai.split(lora, outputs), strict=True))
    raise NotFound(
        f"the base model has no linear layer {path!r} of shape {lora.shape} that peft can adapt"
    )


def _adaptable_shape(layers: dict[str, Any], path: str) -> tuple[int, int] | None:
    # MultiheadAttention reads its out_proj's weight, and never calls the layer that peft wraps.
    is_bypassed = hasattr(layers.get(parent_of(path)), "in_proj_weight")
    return None if is_bypassed else linear_shape(layers.get(path))
