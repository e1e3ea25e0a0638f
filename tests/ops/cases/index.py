import numpy as np

from tests.ops.case_spec import (
    FLOATS,
    INT64_MAX,
    INT64_MIN,
    NUMBERS,
    Case,
    Ragged,
    Refusal,
    given,
    ragged,
    uniform,
)

REDUCTIONS = ("none", "add", "mul", "max", "min")
NAN = float("nan")
EXTREMES = np.array([INT64_MIN, INT64_MAX])


def scatter_rows(data, indices, updates, reduction):
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    if reduction == "none":
        data[indices[:, 0]] = updates
    else:
        combine[reduction].at(data, indices[:, 0], updates)
    return data


def scatter_means(data, indices, updates, reduction):
    """Integers are summed as Python's, which cannot overflow."""
    counts = 1 + np.bincount(indices[:, 0], minlength=len(data))[:, None]
    if data.dtype.kind == "f":
        return scatter_rows(data, indices, updates, "add") / counts
    sums = scatter_rows(data.astype(object), indices, updates.astype(object), "add")
    return (sums // counts.astype(object)).astype(data.dtype)


def along_axis(data, indices, axis):
    others = tuple(slice(None if at == axis else size) for at, size in enumerate(indices.shape))
    return np.take_along_axis(data[others], indices, axis)


def reversed_rows(x, lengths, **_):
    for row, length in zip(x, lengths, strict=True):
        row[:length] = np.flip(row[:length])
    return x


def top(x, k, axis=-1, largest=1):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k[0]), axis)
    return np.take_along_axis(x, order, axis), order


def compress(x, condition, axis):
    """A condition that is longer than the axis is cut to it."""
    return np.compress(condition[: x.shape[axis]], x, axis)


def unique(x, axis=None, sorted=1):
    _, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    return (
        x.take(first[order], axis),
        first[order],
        np.argsort(order)[inverse.ravel()],
        counts[order],
    )


def ids(*shape, size):
    return uniform(*shape, low=-size, high=size - 1, dtype="int64")


CASES = [
    Case("Gather", (5, 3), [[0, -1], [4, 4]], exact=True),
    Case("Gather", (2, 5, 3), np.int32([3, -5, 3]), axis=1, exact=True),
    Case("Gather", (2, 5), 1, axis=-1),
    Case("Gather", (4,), -1),
    Case("Gather", (5, 3), [], oracle=lambda x, indices: x[indices]),
    Case("Gather", (50, 40), ids(3000, size=50), dtypes=FLOATS[:2], oracle=lambda x, i: x[i]),
    Case("Gather", (7, 50), ids(9000, size=50), axis=1, dtypes="float32", oracle=np.take),
    Case(
        "Gather",
        (5, 2),
        ragged([4, 0, -1], [0, 1, 1, 3]),
        oracle=lambda x, i: Ragged(x[i.values], i.lod),
    ),
    Case(
        "Gather",
        (3, 5),
        ragged([4, 0, -1], [0, 1, 3]),
        axis=1,
        oracle=lambda x, i, axis: x[:, i.values],
    ),
    Refusal("Gather", (5, 3), [0, 5], message="index 5 is out of range for size 5"),
    Refusal("Gather", (5, 3), [-6], message="index -6"),
    Refusal("Gather", (5, 3), [INT64_MIN], message="out of range"),
    Refusal("Gather", (0, 3), [0], message="out of range"),
    Refusal("Gather", (), 0),
    Case("GatherElements", (3, 4), [[0, -1, 2], [2, 2, 0]], axis=0, oracle=along_axis, exact=True),
    Case("GatherElements", (3, 4, 5), ids(2, 6, 5, size=4), axis=1, oracle=along_axis),
    Case(
        "GatherElements", (130, 9), ids(129, 131, size=9), axis=1, oracle=along_axis, dtypes="int8"
    ),
    Refusal("GatherElements", (2, 3), [[3]], axis=1, message="out of range"),
    Refusal("GatherElements", (2, 3), [[0], [0], [0]], axis=1, message="size 3"),
    Refusal("GatherElements", (2, 3), [0], message="rank"),
    Case("GatherND", (3, 4, 2), [[[0, -1]], [[2, 1]], [[0, 3]]], exact=True),
    Case("GatherND", (3, 4), [1, 2]),
    Case("GatherND", (2, 3, 4), [[[1], [-1]], [[0], [0]]], batch_dims=1, empty_oracle=False),
    Refusal("GatherND", (3, 4), [[0, 4]], message="index 4"),
    Refusal("GatherND", (3, 4), [[0, 0, 0]], message="too long"),
    Refusal("GatherND", (3, 4), [[0], [0]], batch_dims=1, message="batch sizes"),
    Case("ScatterElements", (3, 4), [[1, -1], [0, 2]], (2, 2), axis=1, exact=True),
    Case("ScatterElements", (3, 2), [[1, 0], [1, -3]], (2, 2), reduction="add"),
    Refusal("ScatterElements", (3,), [3], (1,), message="out of range"),
    Refusal("ScatterElements", (3,), [0], (2,), message="updates"),
    Case("ScatterND", (3, 4, 2), [[0, -1], [2, 1]], (2, 2), exact=True),
    *(
        Case("ScatterND", (4, 9), [[1], [-3], [0], [1]], (4, 9), reduction=r, oracle=scatter_rows)
        for r in REDUCTIONS
    ),
    Case("ScatterND", (3,), [[0], [0], [1], [1], [2]], given([0, 2, 0, 0, 3]), reduction="mul"),
    Case(
        "ScatterND",
        (2,),
        [[0], [0]],
        given([NAN, 1]),
        reduction="max",
        oracle=scatter_rows,
        dtypes=FLOATS,
        gradient=False,
    ),
    Case(
        "ScatterND",
        (3, 2100),
        ids(200, 1, size=3),
        (200, 2100),
        reduction="add",
        oracle=scatter_rows,
        dtypes="float32",
    ),
    # Ids so frequent that their rows are folded in batches, and more than a few merges sort.
    *(
        Case(
            "ScatterND",
            (3, width),
            ids(count, 1, size=3),
            (count, width),
            reduction=reduction,
            oracle=scatter_rows,
            dtypes=("float32", "int32"),
            gradient=False,
        )
        for count, width, reduction in [(1025, 5, "add"), (130, 8, "min"), (64, 3, "max")]
    ),
    *(
        Case("ScatterND", x, [[1], [0], [1]], y, reduction="mean", oracle=scatter_means, **options)
        for x, y, options in [
            ((4, 9), (3, 9), {"dtypes": NUMBERS}),
            (np.tile(EXTREMES, (3, 1)), np.tile(EXTREMES - np.sign(EXTREMES), (3, 1)), {}),
        ]
    ),
    Refusal("ScatterND", [True], [[0]], [False], reduction="mean", code="invalid_type"),
    Refusal("ScatterND", (3, 2), [[INT64_MAX]], (1, 2), message="out of range"),
    Case("TensorScatter", (2, 3, 5, 2), (2, 3, 2, 2), [3, 0], exact=True),
    Case("TensorScatter", (2, 4, 3), (2, 3, 3), [3, 6], mode="circular", axis=1),
    Case("TensorScatter", (2, 4, 3), (2, 1, 3)),
    Refusal("TensorScatter", (1, 4, 3), (1, 2, 3), [3], message="out of range"),
    Refusal("TensorScatter", (1, 4, 3), (1, 2, 3), [-1], message="out of range"),
    Case("ReverseSequence", (4, 3, 2), [4, 1, 2], exact=True),
    Case("ReverseSequence", (3, 4), [0, 3, 4], batch_axis=0, time_axis=1, oracle=reversed_rows),
    Refusal("ReverseSequence", (4, 1), [5], message="out of range"),
    Refusal("ReverseSequence", (4, 1), [-1], message="out of range"),
    Case("TopK", (3, 20), [4], outputs=2, oracle=top, exact=True),
    Case("TopK", (2, 5, 3), [5], axis=1, largest=0, outputs=2, oracle=top),
    Case("TopK", (3, 4), [0], outputs=2, oracle=top),
    Case("TopK", (2, 5000), [4500], outputs=2, oracle=top, dtypes=("float32", "int8")),
    Case(
        "TopK",
        given([1, NAN, -0.0, 0, -np.inf]),
        [5],
        outputs=2,
        oracle=top,
        dtypes=FLOATS,
        gradient=False,
    ),
    Refusal("TopK", (3,), [4], outputs=2, message="K is 4"),
    Case("NonZero", given([[[0, 1], [2, 0]], [[0, 0], [0, 3]]]), gradient=False),
    Case("NonZero", (40, 70), dtypes=("bool", "int8")),
    Case("NonZero", 1.0, oracle=lambda _: np.zeros((0, 1), np.int64), gradient=False),
    Case("Compress", (3, 4), [True, False, True], axis=1, exact=True, empty_oracle=compress),
    Case("Compress", (3, 4), [False, True, False, False, True], empty_oracle=False),
    Case("Compress", (2,), [False, True, True], oracle=lambda x, _: x[1:], empty_oracle=False),
    Case("Unique", given([[2, 1, 1], [3, 0, 3]]), outputs=4, oracle=unique, gradient=False),
    Case("Unique", (300,), sorted=0, outputs=4, oracle=unique, dtypes=("int8", "float32")),
    Case("Unique", (2, 40, 2), axis=1, outputs=4, oracle=unique, dtypes="bool", empty_oracle=False),
    Case(
        "Unique",
        uniform(30, 2, low=-1, high=1),
        axis=0,
        sorted=0,
        outputs=4,
        oracle=unique,
        dtypes="int32",
        empty_oracle=False,
    ),
]
