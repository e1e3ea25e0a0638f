"""Python's operators and NumPy's common methods, in terms of ONNX ops."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from . import promotion
from .errors import InvalidArgument, InvalidType, Unsupported
from .promotion import FLOAT, INTEGER, kind_of
from .values import as_array, as_dtype, as_value, dense_part

Axes = int | Sequence[int] | None

# ONNX's TensorProto.DataType, which Cast takes.
_ONNX_TYPES = {
    **{"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7},
    **{"bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16},
}
_LAST = 2**63 - 1


def _integers(*numbers: int | Sequence[int]) -> Any:
    """From `f(2, 3)` or `f((2, 3))`."""
    return as_array(np.array(numbers).tolist(), "int64").reshape(-1)


def _moves_axes_in_numpy(keys: Sequence[Any]) -> bool:
    """NumPy puts an array's axes first unless the array and all integers stand side by side."""
    picks = [at for at, item in enumerate(keys) if item is not ... and not isinstance(item, slice)]
    arrays = [at for at in picks if not isinstance(keys[at], int | np.integer | None)]
    if not arrays or picks[-1] - picks[0] == len(picks) - 1:
        return False
    return picks.index(arrays[0]) != arrays[0]  # or else they come first anyway


class Operand(ABC):
    """What a remote tensor and a value in a graph under construction have in common."""

    __array_ufunc__ = None  # so that `array + operand` comes here too

    @abstractmethod
    def _apply(self, op: str, inputs: Sequence[Any], dtype: str | None, /, **attrs: Any) -> Self:
        """Runs or appends an op of one output, whose dtype is `dtype`, or else this operand's."""

    @abstractmethod
    def _dtype_name(self) -> str | None:
        """None if only the server will know, when it loads the graph."""

    @abstractmethod
    def _in_place(self, op: str, other: Any) -> Self:
        """Makes this operand the result of the op, which must have its shape."""

    def _cast(self, dtype: str) -> Self:
        return self if self._dtype_name() == dtype else self.astype(dtype)

    def _as_float(self) -> Self:
        """Integers and booleans become float32."""
        dtype = self._dtype_name()
        return self if dtype is None or kind_of(dtype) == FLOAT else self.astype("float32")

    def _as_summand(self) -> Self:
        """Booleans and integers are summed in 64 bits."""
        dtype = self._dtype_name()
        is_wide = dtype is None or dtype == "uint64" or kind_of(dtype) == FLOAT
        return self if is_wide else self._cast("int64")

    def _common_dtype(self, op: str, other: Any) -> str:
        own = self._dtype_name()
        assert own is not None
        if isinstance(other, Operand):
            common = promotion.of_tensors(own, other._dtype_name() or own)
        else:
            is_array = not isinstance(other, list | tuple)
            common = promotion.with_constant(own, dense_part(as_value(other)), is_array=is_array)
        return "float32" if op == "Div" and kind_of(common) != FLOAT else common

    def _promoted(self, op: str, other: Any) -> tuple[Self, Any]:
        """This operand and `other`, in the dtype in which `op` computes."""
        dtype = self._common_dtype(op, other)
        converted = other._cast(dtype) if isinstance(other, Operand) else as_value(other, dtype)
        return self._cast(dtype), converted

    def _binary(self, op: str, other: Any, dtype: str | None = None) -> Self:
        left, right = self._promoted(op, other)
        return left._apply(left._op_for(op, right), [left, right], dtype)

    def _reflected(self, op: str, other: Any) -> Self:
        right, left = self._promoted(op, other)
        return right._apply(right._op_for(op, right), [left, right], None)

    def _op_for(self, op: str, last_input: Any) -> str:
        """The op that does for this operand's dtype what `op` stands for."""
        if kind_of(self._dtype_name() or "float32") != INTEGER:
            return op
        if op == "Pow" and isinstance(last_input, np.ndarray) and (last_input < 0).any():
            raise InvalidArgument("integers have no negative powers; cast the base to a float")
        return f"Bitwise{op}" if op in ("And", "Or", "Not") else op

    def _check_holds_result(self, op: str, other: Any) -> None:
        """In place, a result may lose width, but a float cannot go into an integer."""
        own = self._dtype_name()
        if own is not None and kind_of(result := self._common_dtype(op, other)) > kind_of(own):
            raise InvalidType(f"the result is {result}, which cannot be written to {own} in place")

    def _unary(self, op: str, *parameters: Any, **attrs: Any) -> Self:
        return self._apply(op, [self, *parameters], None, **attrs)

    def _reduce(self, op: str, axis: Axes, keepdims: bool) -> Self:
        axes = [] if axis is None else [_integers(axis)]
        return self._unary(op, *axes, keepdims=int(keepdims), noop_with_empty_axes=len(axes))

    def __add__(self, other: Any) -> Self:
        return self._binary("Add", other)

    def __radd__(self, other: Any) -> Self:
        return self._reflected("Add", other)

    def __sub__(self, other: Any) -> Self:
        return self._binary("Sub", other)

    def __rsub__(self, other: Any) -> Self:
        return self._reflected("Sub", other)

    def __mul__(self, other: Any) -> Self:
        return self._binary("Mul", other)

    def __rmul__(self, other: Any) -> Self:
        return self._reflected("Mul", other)

    def __truediv__(self, other: Any) -> Self:
        return self._binary("Div", other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._reflected("Div", other)

    def __pow__(self, other: Any) -> Self:
        return self._binary("Pow", other)

    def __rpow__(self, other: Any) -> Self:
        return self._reflected("Pow", other)

    def __matmul__(self, other: Any) -> Self:
        return self._binary("MatMul", other)

    def __rmatmul__(self, other: Any) -> Self:
        return self._reflected("MatMul", other)

    def __lt__(self, other: Any) -> Self:
        return self._binary("Less", other, "bool")

    def __le__(self, other: Any) -> Self:
        return self._binary("LessOrEqual", other, "bool")

    def __gt__(self, other: Any) -> Self:
        return self._binary("Greater", other, "bool")

    def __ge__(self, other: Any) -> Self:
        return self._binary("GreaterOrEqual", other, "bool")

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if isinstance(other, str | None) else self.equal(other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if isinstance(other, str | None) else ~self.equal(other)

    def __hash__(self) -> int:
        """By identity, as in PyTorch, so that operands can be keys."""
        return id(self)

    def equal(self, other: Any) -> Self:
        """The same as `==`."""
        return self._binary("Equal", other, "bool")

    def __and__(self, other: Any) -> Self:
        return self._binary("And", other)

    def __rand__(self, other: Any) -> Self:
        return self._reflected("And", other)

    def __or__(self, other: Any) -> Self:
        return self._binary("Or", other)

    def __ror__(self, other: Any) -> Self:
        return self._reflected("Or", other)

    def __invert__(self) -> Self:
        return self._unary(self._op_for("Not", self))

    def __iadd__(self, other: Any) -> Self:
        return self._in_place("Add", other)

    def __isub__(self, other: Any) -> Self:
        return self._in_place("Sub", other)

    def __imul__(self, other: Any) -> Self:
        return self._in_place("Mul", other)

    def __itruediv__(self, other: Any) -> Self:
        return self._in_place("Div", other)

    def __ipow__(self, other: Any) -> Self:
        return self._in_place("Pow", other)

    def __imatmul__(self, other: Any) -> Self:
        return self._in_place("MatMul", other)

    def __iand__(self, other: Any) -> Self:
        return self._in_place("And", other)

    def __ior__(self, other: Any) -> Self:
        return self._in_place("Or", other)

    def __neg__(self) -> Self:
        return self._unary("Neg")

    def __abs__(self) -> Self:
        return self._unary("Abs")

    def exp(self) -> Self:
        return self._as_float()._unary("Exp")

    def log(self) -> Self:
        return self._as_float()._unary("Log")

    def sqrt(self) -> Self:
        return self._as_float()._unary("Sqrt")

    def tanh(self) -> Self:
        return self._as_float()._unary("Tanh")

    def sigmoid(self) -> Self:
        return self._as_float()._unary("Sigmoid")

    def relu(self) -> Self:
        return self._unary("Relu")

    def softmax(self, axis: int = -1) -> Self:
        return self._unary("Softmax", axis=axis)

    def log_softmax(self, axis: int = -1) -> Self:
        return self._unary("LogSoftmax", axis=axis)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._as_summand()._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._as_float()._reduce("ReduceMean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("ReduceMin", axis, keepdims)

    def argmax(self, axis: int, keepdims: bool = False) -> Self:
        return self._apply("ArgMax", [self], "int64", axis=axis, keepdims=int(keepdims))

    def astype(self, dtype: DTypeLike) -> Self:
        name = as_dtype(dtype).name
        if name not in _ONNX_TYPES:
            raise Unsupported(f"there is no dtype {name}")
        return self._apply("Cast", [self], name, to=_ONNX_TYPES[name])

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        sizes = _integers(*shape)
        return self._unary("Reshape", sizes, allowzero=int(math.prod(sizes.tolist()) == 0))

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        return self._unary("Transpose", **({"perm": _integers(*axes).tolist()} if axes else {}))

    @property
    def T(self) -> Self:
        return self.transpose()

    def detach(self) -> Self:
        """The same value, through which no gradient flows."""
        return self._unary("StopGradient")

    def __getitem__(self, key: Any) -> Self:
        """Integers, slices, one `...`, and one array of indices, which selects along its axis."""
        keys = list(key) if isinstance(key, tuple) else [key]
        gap = next((at for at, item in enumerate(keys) if item is ...), len(keys))
        # Innermost first before the gap and outermost first after it: an axis that goes away
        # then moves none that is still to come.
        order = [(at, keys[at]) for at in reversed(range(gap))]
        order += [(at - len(keys), keys[at]) for at in range(gap + 1, len(keys))]
        if sum(not isinstance(item, int | np.integer | slice) for _, item in order) > 1:
            raise Unsupported("an index can hold one array, and one '...'")
        if _moves_axes_in_numpy(keys):
            raise Unsupported(
                "NumPy and PyTorch order the axes differently when a slice parts an integer from "
                "an array; index in two steps, as in x[0][:, [1, 2]]"
            )
        result = self
        for axis, item in order:
            result = result._select(axis, item)
        return result

    def _select(self, axis: int, item: Any) -> Self:
        if item is None or item is ...:
            raise Unsupported("an index cannot hold None, or a second '...'; use reshape")
        if not isinstance(item, slice):
            indices = item if isinstance(item, Operand) else np.asarray(item)
            return self._unary("Gather", indices, axis=axis)
        if item.start is None and item.stop is None and item.step is None:
            return self
        step = 1 if item.step is None else item.step
        if step < 0 and item.start is not None and item.start < -1:
            # Such a start may lie before the first element, which Slice would then include.
            mirrored = slice(~item.start, None if item.stop is None else ~item.stop, -step)
            return self._select(axis, slice(None, None, -1))._select(axis, mirrored)
        start = (0 if step > 0 else _LAST) if item.start is None else item.start
        stop = (_LAST if step > 0 else -_LAST) if item.stop is None else item.stop
        return self._unary("Slice", *map(_integers, (start, stop, axis, step)))

    __iter__ = None  # without it, Python would index for ever
