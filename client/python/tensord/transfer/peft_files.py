"""Reads and writes the two files in which peft keeps LoRA adapters.

In adapter_model.safetensors, the matrices of the module at PATH are
`base_model.model.PATH.lora_A.weight` and `...lora_B.weight`. Any other tensor replaces one of the
base model's. adapter_config.json has each module's rank and alpha, which give its scale.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataLoss, FailedPrecondition, NotFound, Unsupported
from ..local_files import replace_together
from ..values import Dense
from .names import some_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY_PREFIX = "base_model.model."
_A, _B = ".lora_A.weight", ".lora_B.weight"
_DEFAULT_RANK = _DEFAULT_ALPHA = 8
_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I64": "<i8"}

# Options that this file reads, that the tensors' names and shapes imply, or that only affect
# training. Any other that is set may change what an adapter computes.
_UNDERSTOOD = frozenset(
    """
    peft_type r lora_alpha rank_pattern alpha_pattern use_rslora init_lora_weights
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias
    fan_in_fan_out ensure_weight_tying lora_dropout eva_config inference_mode
    task_type auto_mapping peft_version base_model_name_or_path revision runtime_config
    megatron_core qalora_group_size
    """.split()  # noqa: SIM905
)
# The other ways to initialize, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Lora:
    """It adds `scale * b @ a` to a layer's weight."""

    a: Dense
    b: Dense
    scale: float

    @property
    def rank(self) -> int:
        return len(self.a)

    @property
    def shape(self) -> tuple[int, int]:
        """The layer's numbers of outputs and inputs."""
        return self.b.shape[0], self.a.shape[1]


@dataclass(frozen=True)
class AdapterFiles:
    adapters: dict[str, Lora]  # by the module's path
    tensors: dict[str, Dense]  # the base model's that are replaced, by path
    whole_modules: Sequence[str] = ()  # those that hold the tensors; only `write` needs them


def read(folder: Path) -> AdapterFiles:
    config = _read_config(folder / CONFIG)
    _check_supported(config)
    tensors = _read_tensors(folder / WEIGHTS)
    adapters = {}
    for path in [key.removesuffix(_A) for key in tensors if key.endswith(_A)]:
        if path + _B not in tensors:
            raise DataLoss(f"{folder / WEIGHTS} has lora_A for {path!r}, and no lora_B")
        adapters[path] = _adapter(config, path, tensors.pop(path + _A), tensors.pop(path + _B))
    unknown = [key for key in tensors if ".lora_" in key]
    if unknown:
        raise Unsupported(f"only linear layers' adapters are supported, not {some_of(unknown)}")
    if not adapters:
        raise DataLoss(f"{folder / WEIGHTS} has no adapters")
    replaced = {key.replace(".base_layer.", "."): value for key, value in tensors.items()}
    return AdapterFiles(adapters, replaced)


def write(folder: Path, files: AdapterFiles, options: Mapping[str, Any]) -> None:
    """`options` are further entries of the configuration."""
    ranks = {path: lora.rank for path, lora in files.adapters.items()}
    alphas = {path: _alpha_of(lora) for path, lora in files.adapters.items()}
    rank, alpha = (Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": _pattern(ranks, rank),
        "alpha_pattern": _pattern(alphas, alpha),
        "target_modules": list(files.adapters),
        "modules_to_save": sorted(files.whole_modules) or None,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        **options,
    }
    tensors = dict(files.tensors)
    for path, lora in files.adapters.items():
        tensors |= {path + _A: lora.a, path + _B: lora.b}
    keyed = {_KEY_PREFIX + path: value.copy(order="C") for path, value in tensors.items()}
    weights = _safetensors().numpy.save(keyed, metadata={"format": "pt"})
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(config, indent=2) + "\n"
    replace_together({folder / CONFIG: [text.encode()], folder / WEIGHTS: [weights]})


def _alpha_of(lora: Lora) -> float:
    alpha = float(f"{lora.scale * lora.rank:.15g}")  # without the error of dividing by the rank
    return int(alpha) if alpha.is_integer() else alpha


def _pattern(values: Mapping[str, float], usual: float) -> dict[str, float]:
    return {f"^{re.escape(path)}": value for path, value in values.items() if value != usual}


def _safetensors() -> Any:
    try:
        import safetensors.numpy  # optional, and needed for nothing else
    except ImportError:
        raise FailedPrecondition("peft's files need a package: pip install safetensors") from None
    return safetensors


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise NotFound(f"there is no {path}; pass the folder that peft's save_pretrained wrote")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise DataLoss(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or "peft_type" not in config:
        raise DataLoss(f'{path} has no "peft_type"')
    return config


def _check_supported(config: Mapping[str, Any]) -> None:
    if config["peft_type"] != "LORA":
        raise Unsupported(f"the adapter is {config['peft_type']!r}, and only 'LORA' is supported")
    options = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    if options:
        raise Unsupported(f"only plain LoRA is supported, and {CONFIG} sets {some_of(options)}")
    start = config.get("init_lora_weights")
    if start not in _PLAIN_STARTS:
        raise Unsupported(
            f"init_lora_weights is {start!r}, which may change the base model; have peft save it "
            "as plain LoRA, with path_initial_model_for_weight_conversion"
        )
    if not isinstance(config.get("use_rslora"), bool | None):
        raise DataLoss(f"use_rslora in {CONFIG} is {config['use_rslora']!r}, not true or false")


def _read_tensors(path: Path) -> dict[str, Dense]:
    """By their paths in the base model."""
    if not path.is_file():
        raise NotFound(f"there is no {path}; have peft save with safe_serialization=True")
    library = _safetensors()
    try:
        entries = library.deserialize(path.read_bytes())
    except library.SafetensorError as error:
        raise DataLoss(f"{path} is damaged: {error}") from None
    return {key.removeprefix(_KEY_PREFIX): _array(key, entry) for key, entry in sorted(entries)}


def _array(key: str, entry: Mapping[str, Any]) -> Dense:
    """Halves are widened, since NumPy lacks bfloat16, and adapters train in float32."""
    if entry["dtype"] == "BF16":  # the upper half of a float32
        array = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    elif entry["dtype"] in _DTYPES:
        array = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
    else:
        raise Unsupported(f"{key!r} is of the dtype {entry['dtype']}, which is not supported")
    return array.astype(np.float32 if array.itemsize == 2 else array.dtype).reshape(entry["shape"])


def _adapter(config: Mapping[str, Any], path: str, a: Dense, b: Dense) -> Lora:
    if a.ndim != 2 or b.ndim != 2:
        raise Unsupported(f"only linear layers' adapters are supported, not that of {path!r}")
    rank = _setting(config, "r", "rank_pattern", path, _DEFAULT_RANK)
    alpha = _setting(config, "lora_alpha", "alpha_pattern", path, _DEFAULT_ALPHA)
    if not rank == a.shape[0] == b.shape[1]:
        raise DataLoss(
            f"{CONFIG} gives {path!r} rank {rank}, and its matrices are {a.shape} and {b.shape}"
        )
    return Lora(a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _setting(config: Mapping[str, Any], key: str, patterns: str, path: str, default: int) -> float:
    """As in peft, the first pattern that matches the end of the path overrides the key."""
    try:
        listed = (config.get(patterns) or {}).items()
        matches = [value for each, value in listed if re.match(rf"(.*\.)?({each})$", path)]
    except (AttributeError, re.error) as error:
        raise DataLoss(f"{patterns} in {CONFIG} is no map of expressions: {error}") from None
    value = matches[0] if matches else config.get(key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise DataLoss(f"{key} in {CONFIG} is {value!r} for {path!r}, not a positive number")
    return float(value) if key == "lora_alpha" else value
