"""Finishes the exporter's model: its names, what it leaves out, and its bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from .example import Axis

_LARGEST_INLINE_BYTES = 64 << 10
_RUNNING_MEAN_INPUT = 3  # of BatchNormalization


def name_ports(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Names the inputs and outputs. In a clash, an inner value is renamed, and a weight is not."""
    ports = [*graph.inputs, *graph.outputs]
    wanted = {*inputs, *outputs}
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name in wanted:
                value.name = f"{value.name}:inner"
    taken = set(graph.initializers)
    for value, name in zip(ports, [*inputs, *outputs], strict=True):
        while name in taken:
            name += "_"
        value.name = name
        taken.add(name)


def fix_sizes(graph: ir.Graph, sizes: Mapping[Axis, int]) -> None:
    """The exporter declares a size as free even if the trace has fixed it."""
    for index, value in enumerate(graph.inputs):
        declared = enumerate(value.shape or ())
        value.shape = ir.Shape([sizes.get(Axis(index, number), size) for number, size in declared])


def fold_fixed_shapes(graph: ir.Graph) -> None:
    """Makes a constant of each Shape whose sizes the trace has fixed.

    The exporter slices a recurrent layer's weights by such sizes, which it takes from a state with
    a free batch. The server's quantizer could not tell that the slices are weights.
    """
    for node in list(graph):
        shape = node.inputs[0].shape if node.op_type == "Shape" and node.inputs[0] else None
        if shape is None:
            continue
        sizes = shape.dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
        if all(isinstance(size, int) for size in sizes):
            node.op_type = "Constant"
            node.resize_inputs(0)
            node.attributes.clear()
            node.attributes.add(ir.AttrTensor("value", ir.tensor(np.array(sizes, np.int64))))


def mark_parameters(graph: ir.Graph, module: torch.nn.Module) -> None:
    """Lists the frozen parameters, and the other names of tied ones."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    in_file = {id(each): name for name, each in parameters.items() if name in graph.initializers}
    frozen = [name for name, each in parameters.items() if not each.requires_grad]
    graph.metadata_props["tensord.frozen"] = "\n".join(frozen)
    graph.metadata_props["tensord.aliases"] = "\n".join(
        f"{name}={in_file[id(each)]}"
        for name, each in parameters.items()
        if name not in graph.initializers and id(each) in in_file
    )


def forbid_training(graph: ir.Graph, cause: str) -> None:
    """Makes `train.create` fail with the cause. The model still runs."""
    lines = [f"{output.name}={cause}" for output in graph.outputs]
    graph.metadata_props["tensord.lost"] = "\n".join(lines)


def cumulative_norms(module: torch.nn.Module) -> dict[str, _BatchNorm]:
    """The batch norms that keep a plain average of all batches, by name."""
    return {
        name: part
        for name, part in module.named_modules()
        if isinstance(part, _BatchNorm) and part.momentum is None and part.track_running_stats
    }


def complete_norms(graph: ir.Graph, module: torch.nn.Module) -> None:
    """Adds the state of norms that the exporter drops, or cannot trace."""
    for name, part in module.named_modules():
        if isinstance(part, _InstanceNorm):
            for buffer_name, buffer in part.named_buffers(name):
                if buffer.is_floating_point() and buffer_name not in graph.initializers:
                    _add_initializer(graph, buffer_name, buffer)
    for name, part in cumulative_norms(module).items():
        prefix = f"{name}." if name else ""
        mean = graph.initializers.get(f"{prefix}running_mean")
        if mean is None or not part.training or part.num_batches_tracked is None:
            continue
        count = _add_initializer(graph, f"{prefix}batches", part.num_batches_tracked.float())
        for node, index in list(mean.uses()):
            if node.op_type == "BatchNormalization" and index == _RUNNING_MEAN_INPUT:
                node.resize_inputs(len(node.inputs) + 1)
                node.replace_input_with(len(node.inputs) - 1, count)


def _add_initializer(graph: ir.Graph, name: str, tensor: torch.Tensor) -> ir.Value:
    value = ir.Value(name=name, const_value=ir.tensor(tensor.detach().cpu(), name=name))
    graph.register_initializer(value)
    return value


def serialize(model: ir.Model) -> tuple[memoryview, dict[str, memoryview]]:
    """The model's bytes, and its external data by location, which is the weights' own memory.

    A protobuf message holds at most 2 GB, and external data has no such limit.
    """
    external: dict[str, memoryview] = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is None or tensor.nbytes <= _LARGEST_INLINE_BYTES:
            continue
        location = str(len(external))
        external[location] = np.ravel(tensor.numpy()).view(np.uint8).data
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            location, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
        )
    return memoryview(ir.to_proto(model).SerializeToString()), external
