"""The dtype in which an operator computes, by name. The rules are PyTorch's."""

from __future__ import annotations

import functools

import numpy as np

from .values import Dense

BOOLEAN, INTEGER, FLOAT = range(3)  # the kinds of dtype, from lowest to highest
_DEFAULT_OF_KIND = ("bool", "int64", "float32")


def kind_of(dtype: str) -> int:
    if dtype == "bool":
        return BOOLEAN
    return INTEGER if dtype.startswith(("int", "uint")) else FLOAT


@functools.lru_cache
def of_tensors(first: str, second: str) -> str:
    """The higher kind wins. Within a kind, it is the narrowest dtype that holds both."""
    if first == second:
        return first
    if kind_of(first) != kind_of(second):
        return max(first, second, key=kind_of)
    if "bfloat16" in (first, second):  # which NumPy does not know
        return "float64" if "float64" in (first, second) else "float32"
    return np.promote_types(first, second).name


def with_constant(dtype: str, constant: Dense, *, is_array: bool) -> str:
    """Numbers and lists can raise only the kind. An array counts as a tensor does.

    NumPy makes float64 wherever it is not told otherwise, so such an array counts as float32.
    """
    if is_array and constant.ndim > 0:
        name = constant.dtype.name
        return of_tensors(dtype, "float32" if name == "float64" else name)
    kind = {"b": BOOLEAN, "f": FLOAT, "V": FLOAT}.get(constant.dtype.kind, INTEGER)
    return _DEFAULT_OF_KIND[kind] if constant.size and kind > kind_of(dtype) else dtype
