"""The arguments that a module is traced with, and what it returns."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ..errors import InvalidArgument


class Axis(NamedTuple):
    """An axis of one of the example's tensors."""

    tensor: int
    number: int


class Example:
    """`tensors` are the graph's inputs, under `names`. Other arguments become constants."""

    def __init__(self, module: torch.nn.Module, given: Any) -> None:
        signature = inspect.signature(module.forward)
        try:
            if isinstance(given, Mapping):
                bound = signature.bind(**given)
            else:
                bound = signature.bind(*(given if isinstance(given, tuple | list) else [given]))
        except TypeError as cause:
            takes = ", ".join(signature.parameters)
            raise InvalidArgument(f"the example does not fit forward({takes}): {cause}") from None
        self._leaves, self._structure = pytree.tree_flatten((bound.args, bound.kwargs))
        is_double = any(each.dtype == torch.float64 for each in module.parameters())
        self._leaves = [_from_numpy(leaf, is_double) for leaf in self._leaves]
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        named = pytree.tree_map(lambda leaf: _from_numpy(leaf, is_double), _by_name(bound))
        self.names = [name for name, _ in named_tensors(named)]

    @property
    def sizes(self) -> dict[Axis, int]:
        return {
            Axis(index, number): size
            for index, tensor in enumerate(self.tensors)
            for number, size in enumerate(tensor.shape)
        }

    def resized(self, sizes: Mapping[Axis, int]) -> list[torch.Tensor]:
        """Copies of the tensors, cut or repeated to have these sizes."""
        tensors = [tensor.detach().clone() for tensor in self.tensors]
        for (index, number), size in sizes.items():
            tensor = tensors[index]
            picks = torch.arange(size, device=tensor.device) % tensor.shape[number]
            tensors[index] = tensor.index_select(number, picks)
        return tensors

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with these tensors in place of the example's."""
        remaining = iter(tensors)
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return args, kwargs

    def run(self, module: torch.nn.Module, sizes: Mapping[Axis, int]) -> list[torch.Tensor]:
        """The outputs at these sizes. It runs on a copy of the module's state."""
        state = [*module.named_parameters(), *module.named_buffers()]
        copies = {name: tensor.detach().clone() for name, tensor in state}
        with attributes_restored(module), torch.no_grad():
            result = torch.func.functional_call(
                module, copies, *self.arguments(self.resized(sizes))
            )
        return [tensor for _, tensor in named_tensors(result)]


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested dicts, tuples, lists and dataclasses, named by the way to them."""
    if isinstance(value, torch.Tensor):
        yield name or "output", value
        return
    if isinstance(value, Mapping):
        parts = value
    elif hasattr(value, "_asdict"):
        parts = value._asdict()
    elif hasattr(value, "__dataclass_fields__"):
        parts = {field: getattr(value, field) for field in value.__dataclass_fields__}
    elif isinstance(value, tuple | list):
        parts = dict(enumerate(value))
        name = name or "output"
    else:
        return
    for key, part in parts.items():
        yield from named_tensors(part, f"{name}_{key}" if name else str(key))


@contextlib.contextmanager
def attributes_restored(module: torch.nn.Module) -> Iterator[None]:
    """Takes back every assignment to an attribute of the module or of its parts.

    That includes parameters and buffers. `functional_call` leaves its stand-ins for them in a part
    that the module has under two names.
    """
    tables = [
        table
        for attributes in map(vars, module.modules())
        for table in (attributes, attributes["_parameters"], attributes["_buffers"])
        if isinstance(table, dict)  # a ScriptModule keeps its tensors elsewhere
    ]
    saved = [(table, dict(table)) for table in tables]
    try:
        yield
    finally:
        for table, before in saved:
            table.clear()
            table.update(before)


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    """The arguments in order, with those that `**kwargs` gathered under their own names."""
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_gathered = bound.signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        named.update(value if is_gathered else {name: value})
    return named


def _from_numpy(leaf: Any, is_double: bool) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    tensor = torch.from_numpy(leaf.copy())
    return tensor.float() if tensor.dtype == torch.float64 and not is_double else tensor
