"""Finds the axes of a module's inputs that can be free.

PyTorch traces with symbolic sizes, and fixes those that the module needs fixed. Two things are left
to do here. A size of 1 cannot be traced as free, so a batch of 1 is grown first. And a branch on a
size is traced one way only, with a guard that ONNX drops, so such a size must be fixed too, unless
the other way leads to an error or to the same result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .example import Axis, Example

_MOST_BATCH_GUESSES = 16
_LARGEST_SIZE_TRIED = 1 << 14
_TORCH_FOLDER = Path(torch.__file__).parent
_DECOMPOSITIONS = _TORCH_FOLDER / "_decomp"


def grown_batch(module: torch.nn.Module, example: Example) -> dict[Axis, int]:
    """A larger size for the axes that hold a batch of 1, if there are any."""
    sizes = example.sizes
    # Unlike any other size, so that it cannot fit one of them by chance.
    larger = next(size for size in itertools.count(2) if size not in sizes.values())
    ones = [axis for axis, size in sizes.items() if size == 1]
    by_tensor = [list(axes) for _, axes in itertools.groupby(ones, lambda axis: axis.tensor)]
    if not ones:
        return {}
    for guess in itertools.islice(itertools.product(*by_tensor), _MOST_BATCH_GUESSES):
        grown = dict.fromkeys(guess, larger)
        outputs = _try_run(example, module, grown)
        if outputs is None:
            continue
        if all(axis.number == 0 for axis in guess) or _grew(outputs, _try_run(example, module, {})):
            return grown
    return {}


def _grew(outputs: list[torch.Tensor], before: list[torch.Tensor] | None) -> bool:
    """Whether the outputs got larger and kept their ranks. An axis that is squeezed is no batch."""
    if before is None or [each.ndim for each in outputs] != [each.ndim for each in before]:
        return False
    return any(new.numel() > old.numel() for new, old in zip(outputs, before, strict=True))


def free_axes(
    module: torch.nn.Module, example: Example, program: torch.export.ExportedProgram
) -> set[Axis]:
    """The axes along which the program goes on agreeing with the module."""
    symbolic = _symbolic_sizes(program)
    if not symbolic:
        return set()
    # Inputs such as ids and their mask have symbols of their own, yet change size together. So the
    # first symbol of each axis number and size stands for all of them.
    first_alike: dict[tuple[int, int], Any] = {}
    stand_ins = {
        size.expr: first_alike.setdefault((axis.number, size.hint), size.expr)
        for axis, size in symbolic.items()
    }
    symbols = {axis: stand_ins[size.expr] for axis, size in symbolic.items()}
    traced = {symbols[axis]: size.hint for axis, size in symbolic.items()}

    # Each is a symbol, and a size for it at which the module would take another branch.
    trials: set[tuple[Any, int]] = set()
    for branch in _branches(next(iter(symbolic.values())).shape_env):
        condition = branch.subs(stand_ins)
        if condition.free_symbols <= traced.keys():
            for symbol in condition.free_symbols:
                trials.update((symbol, size) for size in _sizes_against(condition, symbol, traced))

    free = set(symbolic)
    for changed, size in trials:
        sizes = {axis: size if each == changed else traced[each] for axis, each in symbols.items()}
        if size > _LARGEST_SIZE_TRIED or not _agree(module, example, program, sizes, size):
            free -= {axis for axis, symbol in symbols.items() if symbol == changed}
    return free


def _symbolic_sizes(program: torch.export.ExportedProgram) -> dict[Axis, Any]:
    """The sizes that the trace left free, each with a SymPy `expr` and its traced value, `hint`."""
    names = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    shapes: list[Any] = [value.shape for value in values if torch.is_tensor(value)]
    return {
        Axis(index, number): size.node
        for index, shape in enumerate(shapes)
        for number, size in enumerate(shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    }


def _branches(shape_env: Any) -> Iterator[Any]:
    """The conditions that the module's code, or an op's decomposition, took for true.

    The rest of PyTorch branches only to check inputs and to choose layouts and kernels.
    """
    for guard in shape_env.guards:
        source = Path(getattr(guard.sloc.framework_loc, "filename", _TORCH_FOLDER))
        if source.is_relative_to(_DECOMPOSITIONS) or not source.is_relative_to(_TORCH_FOLDER):
            yield shape_env.replace(guard.expr)


def _sizes_against(condition: Any, symbol: Any, traced: Mapping[Any, int]) -> list[int]:
    """The nearest size below the traced one, and the nearest above, that make it false."""
    of_symbol = condition.subs({each: size for each, size in traced.items() if each != symbol})
    numbers = [abs(int(atom)) for atom in of_symbol.atoms() if atom.is_Number]
    start = traced[symbol]
    # A condition is likely to change near the numbers in it, or near their products.
    landmarks = [1, start, *numbers, *(a * b for a in numbers for b in numbers)]
    candidates = {max(1, size + step) for size in landmarks for step in (-1, 0, 1)}
    against = [size for size in sorted(candidates) if not of_symbol.subs(symbol, size)]
    below = [size for size in against if size < start]
    above = [size for size in against if size >= start]
    return below[-1:] + above[:1]


def _agree(
    module: torch.nn.Module,
    example: Example,
    program: torch.export.ExportedProgram,
    sizes: Mapping[Axis, int],
    changed_size: int,
) -> bool:
    random_state = torch.get_rng_state()
    expected = _try_run(example, module, sizes)
    if expected is None:  # the branch was a check of the input
        return True
    if not torch.equal(random_state, torch.get_rng_state()):
        # Random results cannot be compared. A branch for a size of 1 is nearly always a shortcut.
        return changed_size == 1
    actual = _try_run(example, program.module(check_guards=False), sizes)
    return (
        actual is not None and len(actual) == len(expected) and all(map(_close, actual, expected))
    )


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    tolerance = 1e-2 if actual.dtype in (torch.float16, torch.bfloat16) else 1e-4
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _try_run(
    example: Example, module: torch.nn.Module, sizes: Mapping[Axis, int]
) -> list[torch.Tensor] | None:
    """None if the module does not take these sizes, which it may say with any exception."""
    try:
        return example.run(module, sizes)
    except Exception:
        return None
