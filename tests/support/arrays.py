"""Short ways to write an array, of given or of seeded random elements."""

import numpy as np


def ints(*items):
    return np.array(items, np.int64)


def floats(*items):
    return np.array(items, np.float32)


def noise(*shape):
    """The same normal float32 elements for each shape."""
    return np.asarray(np.random.default_rng([7, *shape]).standard_normal(shape), np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, "float32")
