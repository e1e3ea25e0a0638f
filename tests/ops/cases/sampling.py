"""Resizing and sampling images, and the ops of object detectors."""

import itertools

import numpy as np

from tests.ops.case_spec import FLOATS, Case, Refusal, given, uniform

SINGLE = ("float32", "float64")


def resize(shape, scales=None, sizes=None, roi=None, **options):
    options.setdefault("dtypes", SINGLE)
    return Case("Resize", shape, roi, scales, sizes, **options)


def doubled(x, *_, **attrs):
    """For more elements than onnx.reference can resize quickly."""
    for axis in (2, 3):
        places = np.arange(2 * x.shape[axis]) / 2 - 0.25
        line = np.arange(x.shape[axis])
        if attrs["mode"] == "linear":
            x = np.apply_along_axis(lambda row, p=places, i=line: np.interp(p, i, row), axis, x)
        else:
            x = x.repeat(2, axis)
    return x


def grid_sample(x, grid, mode="linear", padding_mode="zeros", align_corners=0):
    """Samples an image that NumPy has padded; onnx.reference rounds coordinates to float32."""
    margin, axes = 40, x.ndim - 2
    reflection = "reflect" if align_corners else "symmetric"
    padding = {"zeros": "constant", "border": "edge", "reflection": reflection}[padding_mode]
    sizes = np.array(x.shape[2:])
    x = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *[(margin, margin)] * axes, (0, 0)], padding)
    places = (grid[..., ::-1] + 1) / 2 * (sizes - align_corners) - (not align_corners) / 2
    images = np.arange(len(x)).reshape(-1, *[1] * axes)
    y = 0
    for offsets in itertools.product(range(-1, 3), repeat=axes):
        pixels = np.floor(places).astype(int) + offsets
        d = abs(places - pixels)
        weights = {
            "nearest": pixels == np.rint(places),
            "linear": np.maximum(0, 1 - d),
            "cubic": np.where(d < 1, 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2),
        }[mode]
        y = y + weights.prod(-1)[..., None] * x[images, *np.moveaxis(pixels + margin, -1, 0)]
    return np.moveaxis(y, -1, 1)


def affine_grid(theta, size, align_corners=0):
    lines = [np.linspace(-1, 1, n) * (1 if align_corners else 1 - 1 / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("...j,nij->n...i", points, theta)


def deform_conv(x, w, offset, b=None, mask=None, *, strides, pads, dilations, **groups):
    (n, channels, *sizes), (_, _, rows, columns) = x.shape, offset.shape
    count, taps = groups["offset_group"], w[0, 0].size
    offset = offset.reshape(n, count, taps, 2, rows, columns)
    mask = mask.reshape(n, count, taps, 1, rows, columns)
    patches = np.zeros((n, count, channels // count, taps, rows, columns))
    for g, (tap, at) in itertools.product(range(count), enumerate(np.ndindex(w.shape[2:]))):
        regular = np.moveaxis(np.indices((rows, columns)), 0, -1) * strides - pads[:2]
        places = regular + np.multiply(at, dilations) + np.moveaxis(offset[:, g, tap], 1, -1)
        grid = ((places + 0.5) / sizes * 2 - 1)[..., ::-1]
        patches[:, g, :, tap] = grid_sample(np.split(x, count, 1)[g], grid) * mask[:, g, tap]
    patches = patches.reshape(n, groups["group"], -1, rows, columns)
    y = np.einsum("ngkij,gmk->ngmij", patches, w.reshape(groups["group"], -1, w[0].size))
    return y.reshape(n, -1, rows, columns) + b[:, None, None]


def col2im(x, image, block, strides, pads, dilations):
    before, after = np.split(np.array(pads), 2)
    counts = (image + before + after - (block - 1) * dilations - 1) // strides + 1
    x = x.reshape(len(x), x.shape[1] // np.prod(block), *block, *counts)
    y = np.zeros((*x.shape[:2], *(image + before + after)), x.dtype)
    for tap, at in itertools.product(np.ndindex(*block), np.ndindex(*counts)):
        y[:, :, *(np.multiply(tap, dilations) + np.multiply(at, strides))] += x[:, :, *tap, *at]
    return y[:, :, *map(slice, before, before + image)]


REGIONS = given([[0, 0, 9, 7], [1.5, 2.25, 4, 3], [-6, -5, 30, 4], [3, 3, 3, 3]])
BOXES = np.float32([[[0, 0, 1, 1], [1, 1.1, 0, 0.1], [0, 10, 1, 11], [0, 10.4, 1, 11.4]]] * 2)
SCORES = uniform(2, 3, 4, low=0, high=1, dtype="float32")

CASES = [
    resize((1, 2, 3, 2), [1.0, 1, 2, 3], dtypes=(*FLOATS, "uint8", "int64")),
    *[
        resize((7, 3), sizes=[4, 7], nearest_mode=mode, coordinate_transformation_mode="asymmetric")
        for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ],
    *[
        resize((3, 8), [2.25, 0.625], mode="linear", coordinate_transformation_mode=mode)
        for mode in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    ],
    resize((3, 8), [1.5, 0.6], mode="linear", coordinate_transformation_mode="align_corners"),
    resize((2, 5), sizes=[2, 3], mode="linear", dtypes=(*FLOATS, "uint8", "int8")),
    # onnx.reference finds the cubic's weights in float32.
    resize(
        (4, 5), sizes=[7, 3], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1, dtypes="float32"
    ),
    resize((9, 2), sizes=[4, 3], mode="cubic", antialias=1, dtypes="float32"),
    resize((2, 11), [1, 0.375], mode="linear", antialias=1),
    *[
        resize((2, 4, 6), sizes=[4, 5], axes=[2, 1], keep_aspect_ratio_policy=policy, mode="linear")
        for policy in ("not_larger", "not_smaller")
    ],
    resize(
        (4, 5),
        sizes=[3, 4],
        roi=np.float64([0.25, -0.5, 1.25, 0.75]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=10.0,
    ),
    # The last output lies on the region's end, although 5 times 0.75 is not whole.
    resize(
        (5,),
        [0.75],
        roi=np.float64([0, 1]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        oracle=lambda x, *_, **__: x[::2],
        empty_oracle=False,
    ),
    *[
        resize(
            (2, channels, 3, 5),
            [1.0, 1, 2, 2],
            mode=mode,
            oracle=doubled,
            empty_oracle=None if mode == "nearest" else False,
        )
        for channels, mode in [(19, "nearest"), (19, "linear"), (3, "linear")]
    ],
    # In float32, 0.7 is a little less, and yet gives seven of ten.
    resize((10,), [0.7], oracle=lambda x, *_: x[[0, 2, 3, 4, 6, 7, 9]], empty_oracle=False),
    Refusal("Resize", (2, 3), message="exactly one of scales and sizes"),
    Refusal("Resize", (2, 3), None, [1.0, 0], message="not positive"),
    Refusal("Resize", (2, 3), None, [2.0], message="scales has size 1"),
    Refusal("Resize", (2, 0), None, None, [2, 2], message="size 0 cannot be resized"),
    *[
        Case(
            "GridSample",
            *[(2, 3, 4, 5), (2, 3, 2, 2)],
            mode=mode,
            padding_mode=padding,
            align_corners=corners,
            oracle=grid_sample,
            dtypes=SINGLE,
        )
        for mode, padding, corners in [
            ("linear", "zeros", 0),
            ("linear", "reflection", 1),
            ("nearest", "border", 1),
            ("cubic", "reflection", 0),
        ]
    ],
    Case("GridSample", (1, 2, 2, 1, 3), (1, 2, 2, 3, 3), oracle=grid_sample, dtypes=FLOATS),
    Refusal("GridSample", (1, 2, 4, 4), (1, 2, 2, 3), message="grid has size 3 along axis 3"),
    Case("AffineGrid", (2, 2, 3), [2, 1, 3, 4], oracle=affine_grid),
    Case("AffineGrid", (2, 3, 4), [2, 1, 3, 2, 4], align_corners=1, oracle=affine_grid),
    Refusal("AffineGrid", (2, 2, 3), [3, 1, 3, 4], message="theta has size 2 along axis 0"),
    Case(
        "Col2Im",
        *[(2, 12, 12), [5, 6], [2, 3]],
        strides=[2, 1],
        pads=[1, 0, 0, 2],
        dilations=[1, 2],
        oracle=col2im,
        dtypes=(*SINGLE, "int32"),
    ),
    Refusal("Col2Im", (1, 4, 5), [3, 3], [2, 2], message="needs 4"),
    Case(
        "DeformConv",
        *[(2, 4, 5, 4), (6, 2, 2, 2), (2, 16, 3, 3), (6,), (2, 8, 3, 3)],
        strides=[2, 1],
        pads=[1, 0, 0, 1],
        dilations=[1, 2],
        group=2,
        offset_group=2,
        oracle=deform_conv,
        empty_oracle=False,
    ),
    Refusal("DeformConv", (1, 1, 3, 3), (1, 1, 2, 2), (1, 4, 2, 2), message="offset has size 4"),
    Case(
        "RoiAlign",
        *[(2, 3, 4, 5), REGIONS, [0, 1, 1, 0]],
        output_height=2,
        output_width=3,
        spatial_scale=0.5,
        gradient=[0],
    ),
    Case(
        "RoiAlign",
        *[(2, 9, 4, 5), REGIONS, [1, 0, 1, 0]],
        coordinate_transformation_mode="output_half_pixel",
        sampling_ratio=2,
        gradient=[0],
        dtypes=SINGLE,
    ),
    Case(
        "RoiAlign", (2, 2, 4, 5), REGIONS, [0, 1, 1, 0], mode="max", output_width=2, gradient=False
    ),
    Refusal("RoiAlign", (2, 2, 4, 5), (1, 4), [2], message="out of range"),
    Case("NonMaxSuppression", BOXES, SCORES, [3], [0.5]),
    Case("NonMaxSuppression", BOXES, SCORES, [2**63 - 1], [0.25], [0.4]),
    Case("NonMaxSuppression", BOXES, SCORES, [2], [0.5], center_point_box=1),
    Case("NonMaxSuppression", BOXES, SCORES, oracle=lambda *_: np.zeros((0, 3), np.int64)),
    Refusal("NonMaxSuppression", BOXES, SCORES, [3], [1.5], message="iou_threshold"),
    Refusal("NonMaxSuppression", BOXES[:1], SCORES, message="[1,4,4]"),
]
