"""Python's operators and NumPy's common methods, in terms of ONNX ops.

An operator first promotes its operands to one dtype (promotion.py), and then hands an op to
`apply_op`. A Tensor starts that op on the server, and a Symbol appends it to its graph.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from . import promotion
from .errors import InvalidArgument, InvalidType, Unsupported
from .promotion import FLOAT, INTEGER, kind_of
from .values import as_array, as_dtype, as_value, dense_part

Axes = int | Sequence[int] | None
_T = TypeVar("_T", bound="Operand")

# ONNX's TensorProto.DataType, which Cast takes.
_ONNX_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7,
    "bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16,
    "uint4": 21, "int4": 22,
}  # fmt: skip
_LAST = 2**63 - 1  # Slice clamps it to the end of the axis


def _integers(*numbers: int | Sequence[int]) -> Any:
    """From `f(2, 3)` or `f((2, 3))`."""
    return as_array(np.array(numbers).tolist(), "int64").reshape(-1)


def _moves_axes_in_numpy(keys: Sequence[Any]) -> bool:
    """NumPy puts an array's axes first unless the array and all integers stand side by side."""
    picks = [at for at, item in enumerate(keys) if item is not ... and not isinstance(item, slice)]
    arrays = [at for at in picks if not isinstance(keys[at], int | np.integer | None)]
    if not arrays:
        return False
    are_adjacent = picks[-1] - picks[0] == len(picks) - 1
    # With only integers before the array, its axes come first anyway.
    follows_only_integers = picks.index(arrays[0]) == arrays[0]
    return not are_adjacent and not follows_only_integers


class Operand(ABC):
    """What a remote tensor and a value in a graph under construction have in common."""

    __array_ufunc__ = None  # so that `array + operand` comes here too

    # Subclasses supply or refine the methods from here down to `promoted`. Users do not call them.

    @abstractmethod
    def apply_op(self, op: str, inputs: Sequence[Any], dtype: str | None, /, **attrs: Any) -> Self:
        """Runs or appends an op of one output, whose dtype is `dtype`, or else this operand's."""

    @abstractmethod
    def dtype_name(self) -> str | None:
        """None if only the server will know, when it loads the graph."""

    @abstractmethod
    def apply_in_place(self, op: str, other: Any) -> Self:
        """Makes this operand the result of the op, which must have its shape."""

    def as_float(self) -> Self:
        """Integers and booleans become float32."""
        dtype = self.dtype_name()
        return self if dtype is None or kind_of(dtype) == FLOAT else self.astype("float32")

    def as_summand(self) -> Self:
        """Booleans and integers are summed in 64 bits."""
        dtype = self.dtype_name()
        is_wide = dtype is None or dtype == "uint64" or kind_of(dtype) == FLOAT
        return self if is_wide else cast(self, "int64")

    def promoted(self, op: str, other: Any) -> tuple[Self, Any]:
        """This operand and `other`, in the dtype in which `op` computes."""
        dtype = _common_dtype(self, op, other)
        converted = cast(other, dtype) if isinstance(other, Operand) else as_value(other, dtype)
        return cast(self, dtype), converted

    def __add__(self, other: Any) -> Self:
        return binary(self, "Add", other)

    def __radd__(self, other: Any) -> Self:
        return _reflected(self, "Add", other)

    def __sub__(self, other: Any) -> Self:
        return binary(self, "Sub", other)

    def __rsub__(self, other: Any) -> Self:
        return _reflected(self, "Sub", other)

    def __mul__(self, other: Any) -> Self:
        return binary(self, "Mul", other)

    def __rmul__(self, other: Any) -> Self:
        return _reflected(self, "Mul", other)

    def __truediv__(self, other: Any) -> Self:
        return binary(self, "Div", other)

    def __rtruediv__(self, other: Any) -> Self:
        return _reflected(self, "Div", other)

    def __pow__(self, other: Any) -> Self:
        return binary(self, "Pow", other)

    def __rpow__(self, other: Any) -> Self:
        return _reflected(self, "Pow", other)

    def __matmul__(self, other: Any) -> Self:
        return binary(self, "MatMul", other)

    def __rmatmul__(self, other: Any) -> Self:
        return _reflected(self, "MatMul", other)

    def __lt__(self, other: Any) -> Self:
        return binary(self, "Less", other, "bool")

    def __le__(self, other: Any) -> Self:
        return binary(self, "LessOrEqual", other, "bool")

    def __gt__(self, other: Any) -> Self:
        return binary(self, "Greater", other, "bool")

    def __ge__(self, other: Any) -> Self:
        return binary(self, "GreaterOrEqual", other, "bool")

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if isinstance(other, str | None) else self.equal(other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if isinstance(other, str | None) else ~self.equal(other)

    def __hash__(self) -> int:
        """By identity, as in PyTorch, so that operands can be keys."""
        return id(self)

    def equal(self, other: Any) -> Self:
        """The same as `==`."""
        return binary(self, "Equal", other, "bool")

    def __and__(self, other: Any) -> Self:
        return binary(self, "And", other)

    def __rand__(self, other: Any) -> Self:
        return _reflected(self, "And", other)

    def __or__(self, other: Any) -> Self:
        return binary(self, "Or", other)

    def __ror__(self, other: Any) -> Self:
        return _reflected(self, "Or", other)

    def __invert__(self) -> Self:
        return _unary(self, op_for(self, "Not", self))

    def __iadd__(self, other: Any) -> Self:
        return self.apply_in_place("Add", other)

    def __isub__(self, other: Any) -> Self:
        return self.apply_in_place("Sub", other)

    def __imul__(self, other: Any) -> Self:
        return self.apply_in_place("Mul", other)

    def __itruediv__(self, other: Any) -> Self:
        return self.apply_in_place("Div", other)

    def __ipow__(self, other: Any) -> Self:
        return self.apply_in_place("Pow", other)

    def __imatmul__(self, other: Any) -> Self:
        return self.apply_in_place("MatMul", other)

    def __iand__(self, other: Any) -> Self:
        return self.apply_in_place("And", other)

    def __ior__(self, other: Any) -> Self:
        return self.apply_in_place("Or", other)

    def __neg__(self) -> Self:
        return _unary(self, "Neg")

    def __abs__(self) -> Self:
        return _unary(self, "Abs")

    def exp(self) -> Self:
        return _unary(self.as_float(), "Exp")

    def log(self) -> Self:
        return _unary(self.as_float(), "Log")

    def sqrt(self) -> Self:
        return _unary(self.as_float(), "Sqrt")

    def tanh(self) -> Self:
        return _unary(self.as_float(), "Tanh")

    def sigmoid(self) -> Self:
        return _unary(self.as_float(), "Sigmoid")

    def relu(self) -> Self:
        return _unary(self, "Relu")

    def softmax(self, axis: int = -1) -> Self:
        return _unary(self, "Softmax", axis=axis)

    def log_softmax(self, axis: int = -1) -> Self:
        return _unary(self, "LogSoftmax", axis=axis)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return _reduce(self.as_summand(), "ReduceSum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return _reduce(self.as_float(), "ReduceMean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return _reduce(self, "ReduceMax", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return _reduce(self, "ReduceMin", axis, keepdims)

    def argmax(self, axis: int, keepdims: bool = False) -> Self:
        return self.apply_op("ArgMax", [self], "int64", axis=axis, keepdims=int(keepdims))

    def astype(self, dtype: DTypeLike) -> Self:
        name = as_dtype(dtype).name
        if name not in _ONNX_TYPES:
            raise Unsupported(f"there is no dtype {name}")
        return self.apply_op("Cast", [self], name, to=_ONNX_TYPES[name])

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        sizes = _integers(*shape)
        return _unary(self, "Reshape", sizes, allowzero=int(math.prod(sizes.tolist()) == 0))

    def unsqueeze(self, axis: int) -> Self:
        """With a new axis of size 1."""
        return _unary(self, "Unsqueeze", _integers(axis))

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        if not axes:
            return _unary(self, "Transpose")
        return _unary(self, "Transpose", perm=_integers(*axes).tolist())

    @property
    def T(self) -> Self:
        return self.transpose()

    def detach(self) -> Self:
        """The same value, through which no gradient flows."""
        return _unary(self, "StopGradient")

    def __getitem__(self, key: Any) -> Self:
        """Integers, slices, one `...`, and one array of indices, which selects along its axis."""
        keys = list(key) if isinstance(key, tuple) else [key]
        gap = next((at for at, item in enumerate(keys) if item is ...), len(keys))
        # An integer removes its axis. Axes before the `...` count from the front, so they are taken
        # last to first; those after it count from the back, and are taken first to last. Then no
        # removal renumbers an axis that is still to come.
        selections = [(at, keys[at]) for at in reversed(range(gap))]
        selections += [(at - len(keys), keys[at]) for at in range(gap + 1, len(keys))]
        if sum(not isinstance(item, int | np.integer | slice) for _, item in selections) > 1:
            raise Unsupported("an index can hold one array, and one '...'")
        if _moves_axes_in_numpy(keys):
            raise Unsupported(
                "NumPy and PyTorch order the axes differently when a slice parts an integer from "
                "an array; index in two steps, as in x[0][:, [1, 2]]"
            )
        result = self
        for axis, item in selections:
            result = _select(result, axis, item)
        return result

    __iter__ = None  # without it, Python would index for ever


def cast(operand: _T, dtype: str) -> _T:
    return operand if operand.dtype_name() == dtype else operand.astype(dtype)


def _common_dtype(operand: Operand, op: str, other: Any) -> str:
    own = operand.dtype_name()
    assert own is not None
    if isinstance(other, Operand):
        common = promotion.of_tensors(own, other.dtype_name() or own)
    else:
        is_array = not isinstance(other, list | tuple)
        common = promotion.with_constant(own, dense_part(as_value(other)), is_array=is_array)
    return "float32" if op == "Div" and kind_of(common) != FLOAT else common


def binary(operand: _T, op: str, other: Any, dtype: str | None = None) -> _T:
    """`operand OP other`, whose dtype is `dtype`, or else the one that both are promoted to."""
    left, right = operand.promoted(op, other)
    return left.apply_op(op_for(left, op, right), [left, right], dtype)


def _reflected(operand: _T, op: str, other: Any) -> _T:
    """`other OP operand`."""
    right, left = operand.promoted(op, other)
    return right.apply_op(op_for(right, op, right), [left, right], None)


def op_for(operand: Operand, op: str, last_input: Any) -> str:
    """The op that does what `op` stands for in the operand's dtype: And on integers is bitwise."""
    if kind_of(operand.dtype_name() or "float32") != INTEGER:
        return op
    if op == "Pow" and isinstance(last_input, np.ndarray) and (last_input < 0).any():
        raise InvalidArgument("integers have no negative powers; cast the base to a float")
    return f"Bitwise{op}" if op in ("And", "Or", "Not") else op


def check_holds_result(operand: Operand, op: str, other: Any) -> None:
    """In place, a result may lose width, but a float cannot go into an integer."""
    own = operand.dtype_name()
    if own is None:
        return
    result = _common_dtype(operand, op, other)
    if kind_of(result) > kind_of(own):
        raise InvalidType(f"the result is {result}, which cannot be written to {own} in place")


def _unary(operand: _T, op: str, *parameters: Any, **attrs: Any) -> _T:
    return operand.apply_op(op, [operand, *parameters], None, **attrs)


def _reduce(operand: _T, op: str, axis: Axes, keepdims: bool) -> _T:
    axes = [] if axis is None else [_integers(axis)]
    return _unary(operand, op, *axes, keepdims=int(keepdims), noop_with_empty_axes=len(axes))


def _select(operand: _T, axis: int, item: Any) -> _T:
    if item is None or item is ...:
        raise Unsupported("an index cannot hold None, or a second '...'; use unsqueeze")
    if not isinstance(item, slice):
        indices = item if isinstance(item, Operand) else np.asarray(item)
        return _unary(operand, "Gather", indices, axis=axis)
    if item.start is None and item.stop is None and item.step is None:
        return operand
    step = 1 if item.step is None else item.step
    if step < 0 and item.start is not None and item.start < -1:
        # Such a start may lie before the first element, which Slice would then include.
        # So the axis is reversed, which moves element i to ~i, and then sliced forwards.
        mirrored = slice(~item.start, None if item.stop is None else ~item.stop, -step)
        return _select(_select(operand, axis, slice(None, None, -1)), axis, mirrored)
    first, end = (0, _LAST) if step > 0 else (_LAST, -_LAST)
    start = first if item.start is None else item.start
    stop = end if item.stop is None else item.stop
    return _unary(operand, "Slice", *map(_integers, (start, stop, axis, step)))
