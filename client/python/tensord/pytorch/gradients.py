"""Watches a module while it is traced, for what autograd would do and the trace would not show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..errors import Unsupported

_SPATIAL_AXES = {functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}


class GradientWatcher(TorchFunctionMode):
    """Turns `no_grad` and `.data` into `detach`, which the exporter records.

    `untrainable` says why PyTorch's gradient is not that of the traced ops, if it is not.
    """

    def __init__(self) -> None:
        self.untrainable: str | None = None
        self._detached: list[torch.Tensor] = []  # views of tensors that have a gradient

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # a branch of torch.cond
            return function(*args, **kwargs)
        if getattr(function, "__self__", None) is torch.Tensor.data:
            if function.__name__ == "__set__":
                raise Unsupported("it assigns to a tensor's .data, which cannot be traced")
            function = torch.Tensor.detach
        self._check(function, args, kwargs)
        # "__get__" reads a property, such as the shape, and computes nothing.
        if not torch.is_grad_enabled() and function.__name__ != "__get__":
            args, kwargs = pytree.tree_map_only(torch.Tensor, _stopped, (args, kwargs))
        if function in _SPATIAL_AXES:
            return _channel_dropout(_SPATIAL_AXES[function], *args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        result = function(*args, **kwargs)
        if function.__name__ == "detach" and args[0].requires_grad:
            self._detached.append(result)
        return result

    def _check(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if function is torch.Tensor.register_hook:
            self.untrainable = "it registers a hook on a gradient"
        if function is torch.Tensor.detach_ and args[0].requires_grad:
            self.untrainable = "it calls detach_, which the exporter drops; call detach instead"
        if args and _writes_in_place(function) and self._is_hidden_from_autograd(args[0]):
            self.untrainable = f"its {function.__name__} changes a tensor behind autograd's back"
        for operand in pytree.tree_leaves((args, kwargs)):
            made_by = operand.grad_fn if isinstance(operand, torch.Tensor) else None
            if isinstance(made_by, torch.autograd.function.BackwardCFunction):
                self.untrainable = f"its {type(made_by).__name__} is written in Python"

    def _is_hidden_from_autograd(self, target: Any) -> bool:
        if any(target is view for view in self._detached):
            return True
        return torch.is_tensor(target) and target.requires_grad and not torch.is_grad_enabled()


def _writes_in_place(function: Callable[..., Any]) -> bool:
    name = function.__name__
    if name in ("requires_grad_", "detach_"):
        return False
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _stopped(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _channel_dropout(
    spatial_axes: int, input: torch.Tensor, p: float, training: bool, inplace: bool
) -> torch.Tensor:
    """In terms of plain dropout, which the server can turn off to evaluate."""
    if not training:
        return input
    # PyTorch's dropout2d takes three axes for a batch of sequences.
    channel_axes = 2 if spatial_axes == 2 else input.ndim - spatial_axes
    shape = [*input.shape[:channel_axes], *[1] * (input.ndim - channel_axes)]
    mask = functional.dropout(input.new_ones(shape), p, training=True)
    return input.mul_(mask) if inplace else input * mask


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """In terms that the exporter gets right."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        # The exporter would hide keys with a finite number, so a query that sees none would not
        # give zeros.
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    result = functional.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    if attn_mask is not None and attn_mask.requires_grad:
        # Given a learned bias, as in T5, the exporter's later passes pick a kernel with another
        # layout, and then fail on a view of its result. A copy has one layout in all of them.
        return result.clone(memory_format=torch.contiguous_format)
    return result
