"""A handle to a variable in a session."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from .errors import InvalidArgument, InvalidType, NotFound
from .operand import Operand
from .values import (
    Array,
    Dense,
    Ragged,
    RowSparse,
    Value,
    ValueLike,
    as_dtype,
    as_value,
    dense_part,
)

if TYPE_CHECKING:
    from .client import Client
    from .connection import Reply

recording: ContextVar[bool] = ContextVar("recording", default=True)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Within it, nothing is recorded for `backward`."""
    previous = recording.set(False)
    try:
        yield
    finally:
        recording.reset(previous)


class Tensor(Operand):
    """A value on the server, made by `Client.tensor`, `Client.op` or an operator.

    Operators wait for the server only to learn a dtype or shape that they depend on. If one fails,
    those after it are skipped, and the next call that waits raises its error. A tensor that was
    not given a name is freed when it is collected.
    """

    def __init__(self, client: Client, name: str) -> None:
        self.client = client
        self.name = name
        self._owned = False
        self._dtype: str | None = None
        self._shape: tuple[int, ...] | None = None
        self._origin: tuple[Reply, int] | None = None  # the reply that describes it, and where
        self._leaf = False

    def __del__(self) -> None:
        if self._owned:
            self.client._garbage.append(self.name)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a remote tensor cannot be copied or pickled; use numpy() or op('Identity')"
        )

    def __repr__(self) -> str:
        return f"<tensord.Tensor {self.name}>"

    def _to_wire(self) -> str:
        return self.name

    def _look_up(self) -> dict[str, Any]:
        for variable in self.client.call("var.list")["variables"]:
            if variable["name"] == self.name:
                return dict(variable)
        raise NotFound(f"the session has no variable {self.name!r}")

    def _describe(self) -> dict[str, Any]:
        if self._origin is None:
            return self._look_up()
        self.client.synchronize()
        reply, index = self._origin
        description = reply.result()["outputs"][index]
        if not isinstance(description, dict) or "shape" not in description:
            raise InvalidType("an array of tensors has no one dtype and shape")
        return description

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._dtype is None:
            self._dtype = self._describe()["dtype"]
        return as_dtype(self._dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """Waits for the op that makes this tensor."""
        return tuple(self._describe()["shape"]) if self._shape is None else self._shape

    @property
    def requires_grad(self) -> bool:
        """Whether it is trainable, or was recorded from what is. It asks the server."""
        return bool(self._look_up().get("requires_grad"))

    def get(self) -> Value:
        """Downloads the value, of whichever kind."""
        value: Value = self.client.call("var.get", name=self.name)["value"]
        return value

    def numpy(self) -> Dense:
        """Downloads the value as one dense array."""
        value = self.get()
        if isinstance(value, Array):
            raise InvalidType("an array of tensors is not one tensor; use get()")
        if isinstance(value, RowSparse):
            return value.dense()
        return value.data if isinstance(value, Ragged) else value

    def item(self) -> Any:
        return self.numpy().item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Dense:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def backward(self, seed: ValueLike | None = None, *, retain_graph: bool = False) -> None:
        """Adds this tensor's gradient to the `.grad` of each leaf that it was computed from."""
        start = None if seed is None else self._like(seed)
        self.client._defer("grad.backward", loss=self.name, seed=start, retain_graph=retain_graph)

    @property
    def grad(self) -> Tensor:
        """The accumulated gradient. It is a live handle: later passes change what it holds."""
        gradient = Tensor(self.client, f"{self.name}@GRAD")
        gradient._dtype, gradient._shape = self._dtype, self._shape
        return gradient

    def zero_grad(self) -> None:
        self.client._defer("grad.zero", names=[self.name])

    def assign(self, value: Tensor | ValueLike) -> None:
        """Overwrites the value with one of the same dtype and shape, without recording that.

        It waits for the shapes that it compares.
        """
        new, shape = self._like(value), self.shape
        if isinstance(new, Tensor) and new.dtype != self.dtype:
            raise InvalidType(f"cannot assign {new.dtype} to a tensor of {self.dtype}")
        if isinstance(new, Array):
            raise InvalidType("cannot assign an array of tensors to a tensor")
        given = new.data.shape if isinstance(new, RowSparse | Ragged) else new.shape
        if given != shape:
            raise InvalidArgument(f"cannot assign shape {given} to a tensor of shape {shape}")
        self._update("Identity", new)

    def _in_place(self, op: str, other: Any) -> Tensor:
        self._check_holds_result(op, other)
        self._check_keeps_shape(op, other)
        left, right = self._promoted(op, other)
        op, dtype = left._op_for(op, right), self.dtype.name
        grad = None if recording.get() else False
        if self._owned and not self._leaf:
            # The handle moves to a new variable, so that the op can be recorded.
            self._swap(left._apply(op, [left, right], None)._cast(dtype))
        elif left is self:
            self._update(op, self, right, grad=grad)
        else:
            self._update("Identity", left._apply(op, [left, right], None)._cast(dtype), grad=grad)
        return self

    def _check_keeps_shape(self, op: str, other: Any) -> None:
        """Waits for the shapes, unless `other` is a number."""
        theirs = (
            other._dense_shape() if isinstance(other, Tensor) else _dense_shape(as_value(other))
        )
        if theirs == ():
            return
        own = self._dense_shape()
        if op == "MatMul":
            fits = theirs[-2:] == own[-1:] * 2 and _broadcasts_to(theirs[:-2], own[:-2])
        else:
            fits = _broadcasts_to(theirs, own)
        if not fits:
            raise InvalidArgument(
                f"a tensor of shape {own} cannot hold its {op} with one of shape {theirs} in place"
            )

    def _dense_shape(self) -> tuple[int, ...]:
        """Like `shape`, but with a row-sparse value's height in place of its number of rows."""
        if self._shape is not None:
            return self._shape
        description = self._describe()
        shape = tuple(description["shape"])
        return (description["height"], *shape[1:]) if "height" in description else shape

    def _swap(self, other: Tensor) -> None:
        self.name, other.name = other.name, self.name
        self._origin, other._origin = other._origin, self._origin

    def _update(self, op: str, *inputs: Any, grad: bool | None = False) -> None:
        operands = [self.client._input(operand) for operand in inputs]
        self.client._defer("op.run", op=op, inputs=operands, outputs=[self.name], grad=grad)
        self._origin = None  # the value may have become dense

    def _apply(self, op: str, inputs: Sequence[Any], dtype: str | None, /, **attrs: Any) -> Tensor:
        result = self.client.op(op, *inputs, **attrs)
        result._dtype = dtype or self._dtype
        return result

    def _dtype_name(self) -> str:
        return self._dtype or self.dtype.name

    def _like(self, other: Any) -> Any:
        return other if isinstance(other, Tensor) else as_value(other, self.dtype)


def _dense_shape(value: Value) -> tuple[int, ...]:
    shape = dense_part(value).shape
    return (value.height, *shape[1:]) if isinstance(value, RowSparse) else shape


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
