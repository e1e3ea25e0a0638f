"""How the model builder of onnxruntime-genai renames and fuses a decoder's layers.

    transformers                                 onnxruntime-genai
    LAYER.self_attn.o_proj                       LAYER.attn.o_proj
    LAYER.self_attn.q_proj, k_proj and v_proj    LAYER.attn.qkv_proj, in that order

The adapters of q, k and v are exactly one adapter of the fused layer: their A matrices stacked, and
their B matrices along a diagonal. The other way, each takes all of A and its own rows of B.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np

from ..errors import InvalidArgument
from .peft_files import Lora

PARTS = ("q_proj", "k_proj", "v_proj")


def is_built(variables: Iterable[str]) -> bool:
    """Whether a model with these variables comes from that builder."""
    return any(re.search(r"\.attn\.\w+_proj\.MatMul\.weight", name) for name in variables)


def original_path(module: str) -> str:
    return module.replace(".attn.", ".self_attn.")


def original_parts(module: str) -> list[str]:
    """The paths of the layers that may have been fused into this one, or none."""
    parent, _, layer = original_path(module).rpartition(".")
    return [f"{parent}.{part}" for part in PARTS] if layer == "qkv_proj" else []


def fuse(parts: Mapping[str, Lora], module: str, shape: tuple[int, int]) -> Lora:
    """One adapter for a fused layer of that shape, from those of any of its PARTS."""
    outputs, inputs = shape
    rows = {part: len(lora.b) for part, lora in parts.items()}
    # Keys and values are equally many, so any part gives the sizes of all.
    keys = rows.get("k_proj") or rows.get("v_proj") or (outputs - rows["q_proj"]) // 2
    sizes = dict(zip(PARTS, (outputs - 2 * keys, keys, keys), strict=True))
    fits = all(lora.shape == (sizes[part], inputs) for part, lora in parts.items())
    if not fits or min(sizes.values()) < 1:
        shapes = {part: lora.shape for part, lora in parts.items()}
        raise InvalidArgument(f"adapters for {shapes} do not fit {module!r}, which is {shape}")

    present = [parts[part] for part in PARTS if part in parts]
    scale = present[0].scale
    a = np.concatenate([lora.a for lora in present])
    b = np.zeros((outputs, len(a)), a.dtype)
    row = column = 0
    for part in PARTS:
        if part in parts:
            lora = parts[part]
            b[row : row + sizes[part], column : column + lora.rank] = lora.b * (lora.scale / scale)
            column += lora.rank
        row += sizes[part]
    return Lora(a, b, scale)


def split(fused: Lora, outputs: list[int]) -> list[Lora]:
    """An adapter for each part, given its number of outputs."""
    return [Lora(fused.a, b, fused.scale) for b in np.split(fused.b, np.cumsum(outputs)[:-1])]
