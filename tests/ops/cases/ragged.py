from itertools import pairwise

import numpy as np

from tests.ops.case_spec import Case, Ragged, Refusal, given, ragged

POOLS = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.max(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}
GAPS = [0, 0, 2, 2, 7, 7]


def segments(x):
    return [x.values[start:end] for start, end in pairwise(x.lod[-1])]


def with_outer_levels(values, x):
    return Ragged(values, x.lod[:-1]) if len(x.lod) > 1 else values


def pool(x, mode):
    pooled = np.zeros((len(x.lod[-1]) - 1, *x.values.shape[1:]))
    for index, rows in enumerate(segments(x)):
        pooled[index] = POOLS[mode](rows) if len(rows) else 0
    return with_outer_levels(pooled, x)


def softmax(x):
    weights = [np.exp(rows - rows.max(0)) for rows in segments(x) if len(rows)]
    return Ragged(np.concatenate([rows / rows.sum(0) for rows in weights]), x.lod)


def pad(x, pad_value=0, length=None):
    parts = [rows[:length] for rows in segments(x)]
    length = max(map(len, parts)) if length is None else length
    padded = np.full((len(parts), length, *x.values.shape[1:]), pad_value, x.values.dtype)
    for index, rows in enumerate(parts):
        padded[index, : len(rows)] = rows
    return with_outer_levels(padded, x), np.array([len(rows) for rows in parts])


CASES = [
    *(Case("RaggedPool", ragged((7, 2, 3), GAPS), mode=mode, oracle=pool) for mode in POOLS),
    *(Case("RaggedPool", ragged((0, 2), [0, 0, 0]), mode=mode, oracle=pool) for mode in POOLS),
    Case("RaggedPool", ragged((5,), [0, 2, 3], [0, 2, 2, 5]), mode="mean", oracle=pool),
    Case("RaggedPool", ragged((5, 0), [0, 2, 3], [0, 2, 2, 5]), mode="sum", oracle=pool),
    Case("RaggedPool", ragged((0, 2), [0]), mode="max", oracle=pool),
    Case("RaggedPool", ragged((40000,), [0, 5, 33000, 33000, 40000]), mode="mean", oracle=pool),
    Refusal("RaggedPool", (5, 2), code="invalid_type"),
    Case("RaggedSoftmax", ragged((7, 3), GAPS), oracle=softmax),
    Case("RaggedSoftmax", ragged(given([900, 901, -900]), [0, 2], [0, 2, 3]), oracle=softmax),
    Case("RaggedPad", ragged((7, 2), GAPS), outputs=2, oracle=pad, exact=True),
    Case("RaggedPad", ragged((7, 2), GAPS), 1.0, length=3, outputs=2, oracle=pad, exact=True),
    Case("RaggedPad", ragged((5,), [0, 2, 3], [0, 2, 2, 5]), length=4, oracle=pad),
    Case("RaggedPad", ragged((0, 2), [0, 0]), 1.0, length=2, oracle=pad),
]
