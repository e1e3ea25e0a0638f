"""Seeded random graphs: the passes change no result, and threads and load change no bit.

All sizes of a value are equal, so that a pass that confuses two axes still makes a graph that runs.
TENSORD_RANDOM_GRAPHS sets how many are tried.
"""

import itertools
import os

import numpy as np
import pytest

import tensord

COUNT = int(os.environ.get("TENSORD_RANDOM_GRAPHS", "300"))


class Maker:
    """Grows a graph out of pieces that the passes look for, joined at random."""

    def __init__(self, seed, size=None):
        self.rng = np.random.default_rng(seed)
        self.rank = int(self.rng.integers(2, 5))
        self.size = size or self.pick([2, 3, 8, 17] if self.rank < 4 else [2, 3, 8])
        self.shape = (self.size,) * self.rank
        self.graph = tensord.Graph()
        self.op = self.graph.op
        self.serial = itertools.count()
        self.feeds = {name: self.numbers(self.shape) for name in "ab"}
        self.values = [self.graph.input(name, "float32", self.shape) for name in "ab"]
        pieces = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("piece_")]
        for _ in range(self.rng.integers(3, 14)):
            self.values.append(self.pick(pieces)(self.recent()))
        self.graph.output(y=self.values[-1], other=self.pick(self.values))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def recent(self):
        return self.values[-1] if self.rng.random() < 0.7 else self.pick(self.values)

    def numbers(self, shape):
        return self.rng.standard_normal(shape).astype("float32")

    def weight(self, *shape, scale=1):
        return self.graph.variable(f"w{next(self.serial)}", self.numbers(shape) * np.float32(scale))

    def keep(self, value):
        """Sometimes lets later pieces read a value from the middle of this one."""
        if self.rng.random() < 0.2:
            self.values.append(value)
        return value

    def axis(self):
        return int(self.rng.integers(self.rank)) if self.rng.random() < 0.5 else -1

    def broadcast_shape(self):
        rank = self.rng.integers(self.rank + 1)
        return [self.pick([1, self.size]) for _ in range(rank)]

    def piece_transpose(self, x):
        return self.op("Transpose", x, perm=self.rng.permutation(self.rank).tolist())

    def piece_transpose_through_reshape(self, x):
        folded = self.op("Reshape", x, [self.size, -1])
        return self.op("Reshape", self.op("Transpose", folded), list(self.shape))

    def piece_swap_halves(self, x):
        axis = self.axis()
        first, second = self.graph.op_outputs("Split", 2, x, [1, self.size - 1], axis=axis)
        return self.op("Concat", second, first, axis=axis)

    def piece_reverse(self, x):
        return self.op("Slice", x, [-1], [-(2**62)], [self.axis()], [-1])

    def piece_activation(self, x):
        return self.op(self.pick(["Relu", "Tanh", "Sigmoid", "Gelu", "Neg", "Abs", "HardSwish"]), x)

    def piece_arithmetic(self, x):
        other = self.pick([self.pick(self.values), self.weight(*self.broadcast_shape())])
        return self.op(
            self.pick(["Add", "Sub", "Mul", "Max"]), *self.pick([(x, other), (other, x)])
        )

    def piece_scale(self, x):
        return self.pick([x * 1.0, x + 0.0, x * 0.5, x / 2.0, 1.0 - x])

    def piece_linear(self, x):
        w = self.weight(self.size, self.size, scale=self.size**-0.5)
        w = self.op("Transpose", w) if self.rng.random() < 0.5 else w
        y = self.keep(self.pick([x @ w, x @ w, w @ x]))
        y = self.keep(y + self.weight(*self.pick([[self.size], self.broadcast_shape()])))
        return self.pick([self.piece_activation(y), y + self.pick(self.values), y])

    def piece_product(self, x):
        y = self.piece_transpose(x) @ self.piece_transpose(self.pick(self.values))
        return self.op("Tanh", self.keep(y) / float(self.size))

    def piece_chain_of_products(self, x):
        return (
            self.keep(x @ self.weight(self.size, self.size, scale=0.3)) @ self.weight(self.size, 1)
            + x
        )

    def piece_softmax(self, x):
        return self.op(self.pick(["Softmax", "LogSoftmax"]), x, axis=self.axis())

    def piece_attention(self, x):
        q, k, v = (self.piece_transpose(self.piece_linear(x)) for _ in range(3))
        scores = self.keep((q @ k) * (1 / self.size))
        mask = self.weight(*self.broadcast_shape())
        weights = self.op("Softmax", self.pick([scores, scores + mask]), axis=self.axis())
        guarded = self.op("Where", self.op("IsNaN", weights), np.float32(0), weights)
        return self.piece_transpose(self.keep(self.pick([weights, guarded])) @ v)

    def piece_spelled_gelu(self, x):
        root = self.pick([2**0.5, 2**0.5, 1.5])
        return self.keep(x * (self.op("Erf", x / root) + 1.0)) * 0.5

    def piece_spelled_norm(self, x):
        axes = [self.axis()]
        centred = self.keep(x - self.op("ReduceMean", x, axes)) if self.rng.random() < 0.7 else x
        squares = self.op("Pow", centred, np.float32(2))
        variance = self.op("ReduceMean", squares, self.pick([axes, axes, [0]]))
        normal = self.keep(centred / self.op("Sqrt", variance + 0.1))
        return normal * self.weight(self.size) + self.weight(*self.broadcast_shape())

    def piece_convolution(self, x):
        if self.rank == 2:
            return x
        kernel, groups = self.pick([1, 3]), self.pick([1, 1, self.size])
        shape = (self.size, self.size // groups, *[kernel] * (self.rank - 2))
        pads = [kernel // 2] * 2 * (self.rank - 2)
        w = self.weight(*shape, scale=np.prod(shape[1:]) ** -0.5)
        y = self.keep(self.op("Conv", x, w, self.weight(self.size), pads=pads, group=groups))
        if self.rng.random() < 0.5:
            statistics = [self.weight(self.size) for _ in range(3)]
            variance = self.graph.constant(np.full(self.size, 2, "float32"))
            y = self.keep(self.op("BatchNormalization", y, *statistics, variance))
        return self.pick([self.piece_activation(y), self.piece_arithmetic(y), y])

    def piece_pool(self, x):
        if self.rank == 2:
            return x
        window = {"kernel_shape": [3] * (self.rank - 2), "pads": [1] * 2 * (self.rank - 2)}
        return self.op(self.pick(["MaxPool", "AveragePool"]), x, **window)


def assert_close(actual, expected, seed):
    for name, value in expected.items():
        tolerance = 3e-4 * max(1, np.abs(value).max())
        np.testing.assert_allclose(
            actual[name], value, 0, tolerance, err_msg=f"seed {seed}: {name}"
        )


def test_optimized_equals_unoptimized(client):
    steps = {True: 0, False: 0}
    for seed in range(COUNT):
        made = Maker(seed)
        results = {}
        for optimize in steps:
            model = client.load(made.graph, name="model", optimize=optimize)
            results[optimize] = model.run(made.feeds)
            steps[optimize] += len(model.explain()["steps"])
        assert_close(results[True], results[False], seed)
    assert steps[True] < 0.75 * steps[False]


def test_a_value_that_fusion_would_remove_can_be_fetched(client):
    for seed in range(COUNT // 5):
        made = Maker(seed)
        names = [name for node in made.graph.to_wire()["nodes"] for name in node["outputs"]]
        fetch = ["y", *{made.pick(names[:-2]) for _ in range(3)}]
        fused, plain = (
            client.load(made.graph, name="model", optimize=optimize).run(made.feeds, fetch=fetch)
            for optimize in (True, False)
        )
        assert_close(*({k: v.astype(float) for k, v in r.items()} for r in (fused, plain)), seed)


def test_an_optimized_training_step_equals_an_unoptimized_one(client):
    for seed in range(COUNT // 3):
        made = Maker(seed)
        made.graph.output(
            loss=made.op("ReduceMean", made.piece_linear(made.values[-1]), keepdims=0)
        )
        weights = []
        for optimize in (True, False):
            model = client.load(made.graph, name="model", optimize=optimize)
            trainer = model.trainer("loss", {"kind": "sgd", "lr": 1.0}, name="trainer")
            trainer.step(made.feeds)
            weights.append(trainer.weights())
        assert_close(*weights, seed)


@pytest.mark.threaded
def test_results_repeat_bit_for_bit_whatever_the_threads_and_the_load(start_server):
    servers = [start_server("--threads", threads) for threads in (1, 2, 5)]
    sizes = {2: 300, 3: 48, 4: 20}
    for seed in range(COUNT // 20):
        made = Maker(seed, sizes[Maker(seed).rank])
        models = [server.connect().load(made.graph) for server in servers for _ in range(2)]
        replies = [model.submit(made.feeds) for model in models * 2]
        assert len({reply.result()["outputs"]["y"].tobytes() for reply in replies}) == 1, seed
