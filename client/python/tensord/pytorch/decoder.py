"""Exports a language model of transformers, with its cache as inputs and outputs.

This uses PyTorch's older exporter, which traces. It is many times faster than the default one on a
model of many layers, and generation needs none of the metadata that it leaves out.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import InvalidArgument, Unsupported
from ..local_files import check_replaceable
from .export import first_line_of_cause, quiet

# The sizes of the example. They differ, and none is 1, so that the trace takes no special path.
_BATCH, _NEW_TOKENS, _PAST_TOKENS = 2, 3, 5
_OPSET = 18


class _WithCache(torch.nn.Module):
    """Takes and gives the cache as plain tensors: the keys and then the values of each layer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[torch.Tensor, ...]:
        # Without the model's config it keeps every token, and a sliding window is left to the mask.
        cache: Any = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
            # `update` has appended them to empty tensors, which need not be in the graph.
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        result = self.model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            return_dict=True,
        )
        return result.logits, *(part for each in cache.layers for part in (each.keys, each.values))


def export_decoder(model: Any, path: Path) -> None:
    """The file appears only once it is whole. The model is left as it was."""
    can_generate = isinstance(model, transformers.GenerationMixin)
    if not can_generate or model.config.is_encoder_decoder:
        raise InvalidArgument(
            f"a {type(model).__name__} is not a decoder, such as AutoModelForCausalLM gives"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    check_replaceable(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        try:
            with quiet(), torch.no_grad(), _ready_to_trace(model):
                _trace(_WithCache(model).eval(), Path(folder, path.name))
        except OSError:
            raise
        except Exception as failure:  # tracing runs the model's code, which may raise anything
            cause = first_line_of_cause(failure)
            raise Unsupported(f"PyTorch cannot export the decoder: {cause}") from failure
        # Past 2 GB the weights are files of their own, which go first.
        for file in sorted(Path(folder).iterdir(), key=lambda each: each.name == path.name):
            file.replace(path.with_name(file.name))


@contextlib.contextmanager
def _ready_to_trace(model: torch.nn.Module) -> Iterator[None]:
    """Widens bfloat16, which this exporter gets wrong. Then it restores weights and modes."""
    modes = {part: part.training for part in model.modules()}
    tensors = [*model.parameters(), *model.buffers()]
    narrow = [tensor for tensor in tensors if tensor.dtype == torch.bfloat16]
    try:
        for tensor in narrow:
            tensor.data = tensor.data.float()
        yield
    finally:
        for tensor in narrow:
            tensor.data = tensor.data.bfloat16()
        for part, training in modes.items():
            part.training = training


def _example_inputs(new_tokens: int, past_tokens: int, device: Any) -> list[torch.Tensor]:
    total = past_tokens + new_tokens
    ids = torch.zeros(_BATCH, new_tokens, dtype=torch.int64)
    mask = torch.ones(_BATCH, total, dtype=torch.int64)
    positions = torch.arange(past_tokens, total).repeat(_BATCH, 1)
    return [each.to(device) for each in (ids, mask, positions)]


def _trace(decoder: _WithCache, path: Path) -> None:
    device = decoder.model.device
    _, *past = decoder(*_example_inputs(_PAST_TOKENS, 0, device))
    if not past:
        raise ValueError("it keeps no cache of keys and values")
    parts = [f"{layer}.{part}" for layer in range(len(past) // 2) for part in ("key", "value")]
    inputs = {
        "input_ids": {0: "batch", 1: "new"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "new"},
        **{f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts},
    }
    outputs = {
        "logits": {0: "batch", 1: "new"},
        **{f"present.{part}": {0: "batch", 2: "total"} for part in parts},
    }
    torch.onnx.export(
        decoder,
        (*_example_inputs(_NEW_TOKENS, _PAST_TOKENS, device), *past),
        str(path),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=inputs | outputs,
        opset_version=_OPSET,
        do_constant_folding=False,  # it would write a tied embedding twice, and rename the weights
        dynamo=False,
    )
