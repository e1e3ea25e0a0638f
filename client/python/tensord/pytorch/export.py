"""Runs the exporter, as often as it takes to find the sizes that can be free."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import _patches
from torch.fx.experimental import _config as symbolic_config

from ..errors import InvalidArgument, Unsupported
from . import onnx_form, sizes
from .example import Axis, Example, attributes_restored, named_tensors
from .gradients import GradientWatcher


@dataclass
class _Trace:
    program: torch.onnx.ONNXProgram
    output_names: list[str]
    untrainable: str | None


def export(module: torch.nn.Module, given: Any) -> tuple[memoryview, dict[str, memoryview]]:
    """An ONNX model's bytes, and its external data. The module is left as it was."""
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise InvalidArgument("the module has lazy parameters; call it once to give them sizes")
    if any(isinstance(part, torch.nn.LSTM) and part.proj_size for part in module.modules()):
        raise Unsupported("PyTorch cannot export the module: it drops an LSTM's proj_size")
    with quiet(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        example = Example(module, given)
        trace = _trace_with_free_sizes(module, example)
    graph = trace.program.model.graph
    onnx_form.name_ports(graph, example.names, trace.output_names)
    onnx_form.fold_fixed_shapes(graph)
    onnx_form.mark_parameters(graph, module)
    onnx_form.complete_norms(graph, module)
    untrainable = trace.untrainable or _parameter_hook(module)
    if untrainable:
        onnx_form.forbid_training(
            graph, f"the module's gradient cannot be exported, since {untrainable}"
        )
    return onnx_form.serialize(trace.program.model)


def _trace_with_free_sizes(module: torch.nn.Module, example: Example) -> _Trace:
    """Starts with every axis free, and fixes more of them each time that a trace is not right."""
    grown = sizes.grown_batch(module, example)
    free = {axis for axis, size in example.sizes.items() if size > 1} | grown.keys()
    while True:
        grown = {axis: size for axis, size in grown.items() if axis in free}
        try:
            trace = _trace(module, example, grown, free)
        except Exception as failure:  # tracing runs the user's code, which may raise anything
            _check_runs(module, example, grown)
            if not free:
                raise Unsupported(
                    f"PyTorch cannot export the module: {first_line_of_cause(failure)}"
                ) from failure
            # Try with only the batch free, and after that with nothing free.
            batch = {axis for axis in free if axis.number == 0 or axis in grown}
            free = batch if batch != free else set()
            continue
        program = trace.program.exported_program
        assert program is not None
        free &= sizes.free_axes(module, example, program)
        if grown.keys() <= free:  # or else the trace has fixed a batch at its grown size
            fixed = {axis: size for axis, size in example.sizes.items() if axis not in free}
            onnx_form.fix_sizes(trace.program.model.graph, fixed)
            return trace


def _trace(
    module: torch.nn.Module, example: Example, grown: Mapping[Axis, int], free: Set[Axis]
) -> _Trace:
    tensors = example.resized(grown)
    args, kwargs = example.arguments(tensors)
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for index, tensor in enumerate(tensors):
        shapes[tensor] = {
            axis.number: torch.export.Dim.AUTO for axis in free if axis.tensor == index
        }
    watcher = GradientWatcher()
    with attributes_restored(module), _watched(module, watcher) as names, _tracing_settings():
        for norm in onnx_form.cumulative_norms(module).values():
            norm.momentum = 0.1  # any number: `complete_norms` has the server ignore it
        # Left to trace by itself, the exporter would turn what the module demands of its sizes into
        # assertions, and then drop those.
        traced = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    traced.example_inputs = None  # or else PyTorch writes code to check them, which **kwargs break
    program = torch.onnx.export(traced, optimize=False, verbose=False)
    assert program is not None
    return _Trace(program, names, watcher.untrainable)


@contextlib.contextmanager
def _tracing_settings() -> Iterator[None]:
    """As the exporter's own: a free size may be 1, and a recurrent layer keeps a free length."""
    with (
        torch.enable_grad(),
        symbolic_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        yield


@contextlib.contextmanager
def _watched(module: torch.nn.Module, watcher: GradientWatcher) -> Iterator[list[str]]:
    """Makes the module run under the watcher and return a flat list, whose names this fills in.

    Hooks do that without a wrapper module, which would change the names of the parameters.
    """
    names: list[str] = []
    watching = contextlib.ExitStack()

    def before(*_: object) -> None:
        watching.enter_context(watcher)

    def after(_module: object, _args: object, result: Any) -> list[torch.Tensor]:
        with watching:
            outputs = list(named_tensors(result))
            names[:] = [name for name, _ in outputs]
            # Copies, so that each output is a value of its own, which can take its own name.
            return [tensor.clone() for _, tensor in outputs]

    with (
        module.register_forward_pre_hook(before, prepend=True),
        module.register_forward_hook(after, always_call=True),
    ):
        yield names


def _check_runs(module: torch.nn.Module, example: Example, grown: Mapping[Axis, int]) -> None:
    try:
        example.run(module, grown)
    except Exception as cause:
        raise InvalidArgument(f"the module fails on the example: {cause}") from cause


def first_line_of_cause(failure: BaseException) -> str:
    """The first line of the innermost error. The exporter's own message is a page of advice."""
    while failure.__cause__ is not None:
        failure = failure.__cause__
    return str(failure).strip().partition("\n")[0] or type(failure).__name__


def _parameter_hook(module: torch.nn.Module) -> str | None:
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks:  # noqa: SLF001  (PyTorch has no public way to ask)
            return f"it has a hook on the gradient of {name}"
    return None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns, logs and prints about matters that are dealt with here."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
