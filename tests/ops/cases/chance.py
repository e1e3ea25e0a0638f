"""Random ops. Each bound is at least 6 standard errors wide, so a sound op never fails by luck."""

import math

import numpy as np
from onnx import TensorProto

from tests.ops.case_spec import FLOATS, Case, Refusal, given, positive

COUNT = 4099


def assert_mean(samples, mean, deviation):
    assert abs(samples.astype(float).mean() - mean) < 6 * deviation / math.sqrt(samples.size)


def is_uniform(low, high, dtype=None):
    def check(outputs, inputs):
        assert (outputs[0].shape, outputs[0].dtype) == ((COUNT,), dtype or inputs[0].dtype)
        unit = (outputs[0].astype(float) - low) / (high - low)
        assert 0 <= unit.min() < 0.02 and 0.98 < unit.max() <= 1
        assert_mean(unit, 0.5, 0.29)
        assert_mean((unit[1:] - 0.5) * (unit[:-1] - 0.5), 0, 1 / 12)

    return check


def is_normal(mean, scale, dtype=None):
    def check(outputs, inputs):
        assert (outputs[0].shape, outputs[0].dtype) == ((COUNT,), dtype or inputs[0].dtype)
        unit = (outputs[0].astype(float) - mean) / scale
        assert_mean(unit, 0, 1)
        assert_mean(unit**2, 1, math.sqrt(2))
        assert_mean(abs(unit) < 1, 0.6827, 0.47)

    return check


def follows_its_chances(outputs, inputs):
    never, sometimes, always = outputs[0].astype(float)
    assert not never.any() and always.all() and set(sometimes) == {0, 1}
    assert_mean(sometimes, 0.25, 0.44)


def follows_its_classes(outputs, inputs):
    first, second = outputs[0]
    assert outputs[0].dtype == np.int32 and set(first) == {1, 2} and set(second) == {0}
    assert_mean(first == 2, 0.75, 0.44)


def drops_three_quarters(outputs, inputs):
    y, kept = outputs
    assert_mean(kept, 0.25, 0.44)
    np.testing.assert_array_equal(y.astype(float), 4 * inputs[0].astype(float) * kept)


def is_philox_of_zero(outputs, inputs):
    """The known answer that Random123 publishes for a key and a counter of 0."""
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    np.testing.assert_array_equal(outputs[0], (words >> 8) / 2**24)


def keeps_everything(x, *_):
    return x, np.ones(x.shape, bool)


CHANCES = given(np.repeat([[0], [0.25], [1]], COUNT, axis=1))
LOGITS = given([[-math.inf, 0, math.log(3)], [5, -math.inf, -math.inf]])

CASES = [
    Case("RandomUniform", shape=[COUNT], low=-1.0, high=3.0, check=is_uniform(-1, 3, "float32")),
    Case(
        "RandomUniform", shape=[COUNT], dtype=TensorProto.DOUBLE, check=is_uniform(0, 1, "float64")
    ),
    Case("RandomUniform", shape=[4], seed=0.0, check=is_philox_of_zero),
    Case("RandomUniformLike", (COUNT,), dtypes=FLOATS, check=is_uniform(0, 1)),
    Case("RandomNormal", shape=[COUNT], mean=1.0, scale=2.0, check=is_normal(1, 2, "float32")),
    Case("RandomNormalLike", (COUNT,), dtypes=FLOATS, seed=3.0, check=is_normal(0, 1)),
    Case("Bernoulli", CHANCES, check=follows_its_chances),
    Case("Multinomial", LOGITS, sample_size=COUNT, check=follows_its_classes),
    Case("Dropout", positive(COUNT), np.float32(0.75), True, outputs=2, check=drops_three_quarters),
    Case("Dropout", (3, 5), outputs=2, oracle=keeps_everything),
    Case("Dropout", (3, 5), np.float32(0.5), False, oracle=keeps_everything),
    Case("Dropout", (3, 5), np.float32(0), True, outputs=2, oracle=keeps_everything),
    Refusal("RandomNormal", shape=[2, -1]),
    Refusal("RandomUniform", shape=[2], dtype=TensorProto.INT32, code="invalid_type"),
    Refusal("RandomNormalLike", [1, 2], code="invalid_type", message="dtype"),
    Refusal("Multinomial", (3,), message="classes"),
    Refusal("Multinomial", given([[math.nan, 0.0]]), message="NaN"),
    Refusal("Dropout", (3,), (2,), True, message="one element"),
]
