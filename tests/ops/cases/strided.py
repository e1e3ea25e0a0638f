import itertools

import numpy as np

from tests.ops.case_spec import INT64_MAX, INT64_MIN, Case, Refusal

SIZES = ("float32", "float64", "float16", "uint8")  # a dtype of each width


def cropped_then_padded(x, pads, mode):
    before, after = np.split(pads, 2)
    kept = tuple(slice(max(-b, 0), n + min(a, 0)) for b, a, n in zip(before, after, x.shape))
    return np.pad(x[kept], np.maximum(np.stack([before, after], 1), 0), mode)


def concat(*parts, axis):
    """A part that adds nothing along the axis may have any other sizes."""
    return np.concatenate([part for part in parts if part.shape[axis]] or parts[:1], axis)


CASES = [
    Case("Transpose", (2, 3, 4), exact=True),
    Case("Transpose", (), exact=True),
    *(
        Case("Transpose", (9, 17, 33), perm=list(perm), dtypes=SIZES[::3], exact=True)
        for perm in itertools.permutations(range(3))
    ),
    Case("Transpose", (257, 191), perm=[1, 0], dtypes=SIZES, exact=True),
    # Around the side of a tile, and tiles that are narrow on either side.
    *(
        Case("Transpose", (2, *matrix), perm=[0, 2, 1], dtypes=SIZES, exact=True)
        for matrix in [(31, 33), (32, 32), (36, 64), (2, 257), (129, 8), (16, 17)]
    ),
    Case("Transpose", (19, 20, 2), perm=[1, 0, 2], dtypes=SIZES, exact=True),
    Case("Transpose", (2, 3, 70, 70), perm=[0, 2, 3, 1], dtypes="float32", exact=True),
    Case("Transpose", (2, 70, 70, 3), perm=[0, 3, 1, 2], dtypes="float32", exact=True),
    Case("Transpose", (2,) * 12, perm=[3, 11, 0, 9, 1, 7, 5, 10, 2, 8, 6, 4], dtypes="float32"),
    Case("Transpose", (1, 5, 1, 3), perm=[2, 1, 3, 0], dtypes=SIZES),
    Refusal("Transpose", (2, 3), perm=[0, 0], message="repeated"),
    Refusal("Transpose", (2, 3), perm=[0, 2]),
    Refusal("Transpose", (2, 3), perm=[0], message="rank is 2"),
    Case("Expand", (3, 1), [2, 1, 37], exact=True),
    *(Case("Expand", (3, 1), [3, n], dtypes=SIZES, exact=True) for n in (2, 4, 16)),
    Case("Expand", (2, 1, 5), [4, 1], dtypes=SIZES),
    Case("Expand", (2, 3), [1, 2, 3], dtypes=SIZES),
    Case("Expand", (), [70001], dtypes=SIZES, exact=True, tolerance=10),
    Refusal("Expand", (3,), [2]),
    Refusal("Expand", (1,), [-1]),
    Refusal("Expand", (1,), [2**40, 2**40]),
    Case("Tile", (2, 3), [2, 3], exact=True),
    Case("Tile", (2, 1, 3), [1, 4, 1], dtypes=SIZES),
    Case("Tile", (2, 3), [0, 2], dtypes=SIZES),
    Refusal("Tile", (2, 3), [2], message="rank 2"),
    Refusal("Tile", (2,), [-1]),
    Refusal("Tile", (4,), [2**47]),
    Case(
        "Concat",
        (2, 3, 4),
        (2, 1, 4),
        (2, 0, 4),
        (2, 5, 4),
        axis=1,
        exact=True,
        empty_oracle=concat,
    ),
    Case("Concat", (3,), axis=0),
    Case("Concat", (0, 3), (2, 3), axis=0, dtypes=SIZES, empty_oracle=concat),
    Case("Concat", (300, 1), (300, 200), axis=-1, dtypes=SIZES),
    Case(
        "Concat",
        (5, 0),
        (2, 3),
        (0, 0),
        axis=1,
        oracle=lambda _, x, *__, **___: x,
        empty_oracle=False,
    ),
    Refusal("Concat", (2, 3), (3, 3), axis=1, message="sizes 2 and 3"),
    Refusal("Concat", (2, 3), (3,), axis=0, message="ranks"),
    Refusal("Concat", (2,), [1], axis=0, code="invalid_type"),
    Refusal("Concat", (2,), (2,), message="axis"),
    Case("Split", (2, 6), [1, 0, 5], axis=-1, outputs=3, exact=True),
    Case("Split", (7, 2), num_outputs=3, outputs=3, dtypes=SIZES, empty_oracle=False),
    Refusal("Split", (6,), [2, 3], outputs=2, message="add up to 5"),
    Refusal("Split", (6,), [7, -1], outputs=2, message="size -1"),
    Refusal("Split", (6,), [3, 3], outputs=3, message="2 parts"),
    Refusal("Split", (5,), num_outputs=4, outputs=4, message="does not split"),
    Case("Slice", (4, 5, 6), [1, -4], [3, 100], [0, -1], exact=True),
    Case("Slice", (4, 5), [-1, 4], [INT64_MIN, 0], [0, 1], [-1, -3], exact=True),
    Case("Slice", (4, 5), np.int32([1]), np.int32([3]), dtypes=SIZES),
    Case("Slice", (4, 5), [0], [INT64_MAX], [1], dtypes=SIZES),
    Case("Slice", (4, 5), [3], [1], dtypes=SIZES),
    Case("Slice", (4, 5), [1, 3], [9, -9], None, [INT64_MAX, INT64_MIN], dtypes=SIZES),
    Case("Slice", (3, 50001), [1], [INT64_MAX], [1], [2], dtypes="float32"),
    Refusal("Slice", (4,), [0], [4], [0], [0], message="step is 0"),
    Refusal("Slice", (4, 4), [0, 0], [4, 4], [1, -1], message="repeated"),
    Refusal("Slice", (4, 4), [0, 0], [4], message="as long as"),
    Case("Pad", (2, 3), [1, 0, 2, 3], 1.0, exact=True),
    Case("Pad", (2, 3, 4), [2, 1], None, [-2], dtypes=SIZES),
    Case("Pad", (3, 4), [1, 7, 2, 9], mode="reflect", oracle=cropped_then_padded, exact=True),
    Case("Pad", (1, 4), [2, 0, 2, 3], mode="reflect", oracle=cropped_then_padded, dtypes=SIZES),
    Case("Pad", (3, 4), [2, 0, 1, 3], mode="edge", dtypes=SIZES),
    Case("Pad", (3, 4), [4, 1, 0, 9], mode="wrap", dtypes=SIZES),
    *(
        Case(
            "Pad",
            (4, 5),
            [-1, 2, 2, -2],
            mode=mode,
            oracle=cropped_then_padded,
            empty_oracle=False,
            dtypes=SIZES,
        )
        for mode in ("constant", "edge")
    ),
    Refusal("Pad", (2,), [-2, -1]),
    Refusal("Pad", (2,), [1], message="two for each"),
    Refusal("Pad", (2,), [INT64_MAX, 1]),
    Refusal("Pad", (0,), [1, 1], mode="reflect", message="nothing to repeat"),
    Case("CenterCropPad", (7, 4, 3), [4, 7, 3], exact=True),
    Case("CenterCropPad", (7, 4, 3), [6, 2], axes=[-1, 0], dtypes=SIZES),
    Refusal("CenterCropPad", (7, 4), [6], message="2 axes"),
    Case("DepthToSpace", (2, 12, 2, 3), blocksize=2, exact=True),
    Case("DepthToSpace", (1, 18, 2, 3), blocksize=3, mode="CRD", dtypes=SIZES),
    Refusal("DepthToSpace", (1, 6, 2, 2), blocksize=2, message="multiple of 4"),
    Case("SpaceToDepth", (2, 3, 4, 6), blocksize=2, exact=True),
    Case(
        "SpaceToDepth",
        (1, 2, 4, 4),
        blocksize=2,
        mode="CRD",
        dtypes=SIZES,
        empty_oracle=False,
        oracle=lambda x, **_: x.reshape(2, 2, 2, 2, 2).transpose(0, 2, 4, 1, 3).reshape(1, 8, 2, 2),
    ),
    Refusal("SpaceToDepth", (1, 1, 3, 2), blocksize=2, message="multiple of 2"),
]
