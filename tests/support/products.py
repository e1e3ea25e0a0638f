"""Builds graphs of matrix products, and the ways in which models spell attention."""

import numpy as np

import tensord

LOWEST = float(np.finfo(np.float32).min)
BATCH, HEADS, WIDTH = 2, 3, 8


def number(value):
    return np.array(value, np.float32)


class Net:
    """A graph whose inputs and weights are seeded noise."""

    def __init__(self, client, seed=1):
        self.client, self.graph, self.feeds = client, tensord.Graph(), {}
        self.op = self.graph.op
        self.random = np.random.default_rng(seed)
        self.weights = 0

    def noise(self, shape):
        return number(self.random.uniform(-1, 1, shape))

    def feed(self, value):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = value
        return self.graph.input(name, value.dtype, value.shape)

    def input(self, *shape):
        return self.feed(self.noise(shape))

    def weight(self, *shape):
        self.weights += 1
        return self.graph.variable(f"w{self.weights}", self.noise(shape))

    def reshape(self, x, *shape):
        return self.op("Reshape", x, np.array(shape))

    def transpose(self, x, *perm):
        return self.op("Transpose", x, perm=list(perm))

    def plan(self, *outputs):
        self.graph.output(**{f"y{i}": y for i, y in enumerate(outputs)})
        self.model = self.client.load(self.graph)
        return [step for step in self.model.explain()["steps"] if step["op"] != "View"]

    def check(self, *outputs):
        """The ops of the optimized plan, once its results have matched the graph's as written."""
        steps = self.plan(*outputs)
        self.plain = self.client.load(self.graph, optimize=False)
        expected = self.plain.run(self.feeds)
        for name, actual in self.model.run(self.feeds).items():
            np.testing.assert_allclose(actual, expected[name], rtol=2e-5, atol=2e-5)
        return [step["op"] for step in steps]

    def gradients(self, model):
        floats = {name: x for name, x in self.feeds.items() if x.dtype == np.float32}
        leaves = {name: self.client.tensor(x, requires_grad=True) for name, x in floats.items()}
        y = model.remote({**self.feeds, **leaves}, grad=True)["y0"]
        y.backward(number(np.random.default_rng(2).uniform(-1, 1, y.shape)))
        return [leaf.grad.numpy() for leaf in leaves.values()]

    def check_gradients(self):
        pairs = zip(self.gradients(self.model), self.gradients(self.plain), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def split_heads(net, x):
    return net.transpose(net.reshape(x, BATCH, -1, HEADS, WIDTH), 0, 2, 1, 3)


def merge_heads(net, x):
    return net.reshape(net.transpose(x, 0, 2, 1, 3), BATCH, -1, HEADS * WIDTH)


def attend(net, queries, keys, weigh):
    q, k, v = (split_heads(net, net.input(BATCH, n, HEADS * WIDTH)) for n in (queries, keys, keys))
    return merge_heads(net, weigh(q, net.transpose(k, 0, 1, 3, 2)) @ v)


def softmax(net, scores):
    return net.op("Softmax", scores, axis=-1)


def guarded(net, scores):
    weights = softmax(net, scores)
    return net.op("Where", net.op("IsNaN", weights), number(0), weights)


def causal(queries, keys):
    return np.tri(queries, keys, max(0, keys - queries), bool)


def padding(keys, low):
    mask = np.zeros((BATCH, 1, 1, keys), np.float32)
    mask[1, ..., keys // 2 + 1 :] = low
    return mask


SPELLINGS = {
    "scaled scores": lambda net, q, k, m, n: softmax(net, q @ k / number(3)),
    "scaled operands, guarded": lambda net, q, k, m, n: guarded(
        net, (q * number(0.6)) @ (k * number(0.6)) + net.feed(padding(n, -np.inf))
    ),
    "padding": lambda net, q, k, m, n: softmax(net, net.feed(padding(n, LOWEST)) + q @ k),
    "bias by head": lambda net, q, k, m, n: softmax(net, q @ k + net.input(HEADS, m, n)),
    "filled, then added": lambda net, q, k, m, n: softmax(
        net,
        net.op("Where", net.feed(causal(m, n)), q @ k, number(LOWEST)) + net.feed(padding(n, -1e4)),
    ),
    "added, then filled": lambda net, q, k, m, n: softmax(
        net, net.op("Where", net.feed(~causal(m, n)), number(-2), q @ k + net.input(m, 1))
    ),
}
