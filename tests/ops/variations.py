"""Awkward variations of a case, which need not be valid."""

import math
from dataclasses import replace

import numpy as np

from tests.ops.case_spec import INT64_MAX, INT64_MIN, Given, Uniform
from tests.ops.oracle import elements

HOSTILE_INTEGERS = (INT64_MIN, INT64_MAX, 2**62, 2**32, -1, 0)
HOSTILE_FLOATS = (math.nan, math.inf, 1e30, -1.0, 0.0)


def _swept_shape(x):
    if isinstance(x, Given):
        return np.shape(x.elements)
    return x.shape if isinstance(x, Uniform) else ()


def _with_empty_axis(x, axis):
    if isinstance(x, Given):
        return Given(np.take(x.elements, [], axis))
    return replace(x, shape=(*x.shape[:axis], 0, *x.shape[axis + 1 :]))


def emptied(inputs):
    """The inputs with a zero for each one axis, and for all the axes of each one size."""
    sizes = {
        (position, axis): size
        for position, x in enumerate(inputs)
        for axis, size in enumerate(_swept_shape(x))
    }
    groups = [(place,) for place in sizes]
    groups += [tuple(p for p in sizes if sizes[p] == size) for size in sorted(set(sizes.values()))]
    for group in dict.fromkeys(groups):
        changed = list(inputs)
        for position, axis in group:
            changed[position] = _with_empty_axis(changed[position], axis)
        yield changed


def _lists_like(items, numbers):
    for number in numbers:
        yield [number] * len(items)
        if len(items) > 1:
            yield [*items[:-1], number]
    yield from ([], items[:-1], items + items[-1:], items * 13)


def _attribute_values(value):
    if isinstance(value, int):
        return HOSTILE_INTEGERS
    if isinstance(value, float):
        return HOSTILE_FLOATS
    if isinstance(value, str):
        return ("", "%s")
    if isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
        return _lists_like(list(value), _attribute_values(value[0]))
    return ()


def _input_values(x):
    if not isinstance(x, np.ndarray) or x.dtype.name not in ("int32", "int64", "float32"):
        return
    numbers = HOSTILE_FLOATS if x.dtype.kind == "f" else HOSTILE_INTEGERS
    if x.dtype == np.int32:
        numbers = (-(2**31), 2**31 - 1, -1, 0)
    for items in _lists_like(x.ravel().tolist(), numbers):
        array = np.array(items, x.dtype)
        yield array.reshape(x.shape) if array.size == x.size else array


def hostile(case, inputs, described_attrs):
    """Yields (label, attrs, inputs) with one attribute or one input out of all reason."""
    samples = {"int": 0, "float": 0.0, "ints": [0, 0], "floats": [0.0, 0.0]}
    unused = {attr["name"]: samples.get(attr["type"]) for attr in described_attrs}
    for name, usual in (unused | case.attrs).items():
        for value in _attribute_values(usual):
            yield f"{name} = {value}", case.attrs | {name: value}, inputs
    for position, usual in enumerate(inputs):
        for value in () if position in case.swept else _input_values(usual):
            changed = [*inputs[:position], value, *inputs[position + 1 :]]
            yield f"input {position} = {value.ravel()[-4:]}", case.attrs, changed
        if usual is not None:
            scalar = np.ones((), getattr(elements(usual), "dtype", "float32"))
            changed = [*inputs[:position], scalar, *inputs[position + 1 :]]
            yield f"input {position} of rank 0", case.attrs, changed
