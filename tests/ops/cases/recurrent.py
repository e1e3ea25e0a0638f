"""The recurrent layers, and the ops that run a body along an axis or a sequence."""

from functools import partial

import numpy as np

from tests.ops.case_spec import Case, Refusal, sequence, uniform

FUNCTIONS = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": lambda x: np.tanh(x),
    "Relu": lambda x: np.maximum(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "LeakyRelu": lambda x: np.where(x < 0, 0.01 * x, x),
    "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Affine": lambda alpha, beta, x: alpha * x + beta,
    "ScaledTanh": lambda alpha, beta, x: alpha * np.tanh(beta * x),
    "HardSigmoid": lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1),
}
USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def functions_of(op, attrs):
    alphas, betas = iter(attrs.get("activation_alpha", ())), iter(attrs.get("activation_beta", ()))
    for name in attrs.get("activations", 2 * USUAL[op]):
        takes = name in ("Affine", "ScaledTanh", "HardSigmoid")
        yield partial(FUNCTIONS[name], *((next(alphas), next(betas)) if takes else ()))


def step(op, x, h, c, w, r, b, p, functions, attrs):
    """The standard's formulas, for one element of one sequence."""
    bound = attrs.get("clip", np.inf)
    f, *others = [lambda x, f=f: f(np.clip(x, -bound, bound)) for f in functions]
    wb, rb = np.split(b, 2)
    xs, hs = np.split(w @ x + wb, GATES[op]), np.split(r @ h + rb, GATES[op])
    if op == "RNN":
        return f(xs[0] + hs[0]), c
    if op == "GRU":
        z, reset = f(xs[0] + hs[0]), f(xs[1] + hs[1])
        late = np.split(r, 3)[2] @ (reset * h) + np.split(rb, 3)[2]
        candidate = others[0](xs[2] + (reset * hs[2] if attrs.get("linear_before_reset") else late))
        return (1 - z) * candidate + z * h, c
    pi, po, pf = np.split(p, 3)
    i = f(xs[0] + hs[0] + pi * c)
    forget = 1 - i if attrs.get("input_forget") else f(xs[2] + hs[2] + pf * c)
    c = forget * c + i * others[0](xs[3] + hs[3])
    return f(xs[1] + hs[1] + po * c) * functions[2](c), c


def layer(op, x, w, r, b=None, lengths=None, h=None, c=None, p=None, **attrs):
    if attrs.get("layout"):
        x, h, c = (None if v is None else v.swapaxes(0, 1) for v in (x, h, c))
    (steps, batch, _), (directions, width, size) = x.shape, r.shape
    h, c = (np.zeros((directions, batch, size)) if v is None else v.copy() for v in (h, c))
    b = np.zeros((directions, 2 * width)) if b is None else b
    p = np.zeros((directions, 3 * size)) if p is None else p
    y, listed = np.zeros((steps, directions, batch, size)), functions_of(op, attrs)
    for d in range(directions):
        functions = [next(listed) for _ in USUAL[op]]
        for n in range(batch):
            times = range(steps if lengths is None else lengths[n])
            if not times:
                h[d, n] = c[d, n] = 0
            for t in reversed(times) if d or attrs.get("direction") == "reverse" else times:
                h[d, n], c[d, n] = step(
                    op, x[t, n], h[d, n], c[d, n], w[d], r[d], b[d], p[d], functions, attrs
                )
                y[t, d, n] = h[d, n]
    if attrs.get("layout"):
        return y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
    return y, h, c


def recurrent(op, steps=4, batch=3, size=5, lengths=None, bare=False, peepholes=False, **attrs):
    directions, width = 1 + (attrs.get("direction") == "bidirectional"), GATES[op] * size
    order = -1 if attrs.get("layout") else 1
    weights = partial(uniform, directions, low=-0.5, high=0.5)
    state = (*(directions, batch)[::order], size)
    inputs = [(*(steps, batch)[::order], 2), weights(width, 2), weights(width, size)]
    if not bare:
        inputs += [weights(2 * width), lengths and np.int32(lengths), state]
        inputs += [state, weights(3 * size) if peepholes else None] if op == "LSTM" else []
    return Case(op, *inputs, oracle=partial(layer, op), outputs=2 + (op == "LSTM"), **attrs)


def quantized_layer(x, w, r, b, lengths, h, c, p, w_scale, w_zero, r_scale, r_zero, **attrs):
    """The float layer that it stands for. An e2e test has ONNX Runtime as its oracle."""
    w, r = (
        (codes.swapaxes(1, 2) - zero.reshape(len(zero), -1, 1).astype(float))
        * scale.reshape(len(scale), -1, 1)
        for codes, scale, zero in ((w, w_scale, w_zero), (r, r_scale, r_zero))
    )
    return layer("LSTM", x, w, r, b, lengths, h, c, p, **attrs)


def quantized_inputs(dtype="int8", directions=1, each=(), **changed):
    inputs = {"x": (4, 3, 2)}
    inputs["w"], inputs["r"] = (uniform(directions, depth, 20, dtype=dtype) for depth in (2, 5))
    inputs |= dict.fromkeys(("b", "lengths", "h", "c", "p"))
    for name in "wr":
        inputs[f"{name}_scale"] = uniform(directions, *each, low=0.02, high=0.06, dtype="float32")
        inputs[f"{name}_zero"] = uniform(directions, *each, dtype=dtype)
    return (inputs | changed).values()


QUANTIZED = "com.microsoft.DynamicQuantizeLSTM"
ROUNDED = {"oracle": quantized_layer, "outputs": 3, "tolerance": 300}


def body(inputs, outputs, *nodes):
    nodes = [{"op": op, "inputs": names, "outputs": [output]} for output, op, *names in nodes]
    return {"inputs": [{"name": name} for name in inputs], "nodes": nodes, "outputs": outputs}


RUNNING_SUM = body(["sum", "x"], ["next", "next"], ("next", "Add", "sum", "x"))
PRODUCTS = body(["a", "b"], ["product"], ("product", "Mul", "a", "b"))

CASES = [
    recurrent("RNN", bare=True, hidden_size=5),
    recurrent("RNN", direction="bidirectional", lengths=[4, 0, 2], size=19),
    recurrent("RNN", direction="bidirectional", activations=["Relu", "Softsign"], layout=1),
    recurrent("RNN", direction="bidirectional", activations=["LeakyRelu", "ThresholdedRelu"]),
    recurrent("GRU", direction="reverse"),
    recurrent("GRU", activations=["Softplus", "Elu"], clip=0.5, lengths=[3, 0, 4]),
    recurrent("GRU", linear_before_reset=1, size=17, direction="bidirectional", lengths=[1, 4, 3]),
    recurrent(
        "GRU",
        activations=["HardSigmoid", "ScaledTanh"],
        activation_alpha=[0.25, 1.5],
        activation_beta=[0.5, 0.75],
    ),
    recurrent("LSTM", bare=True, steps=1, batch=1, size=16),
    recurrent("LSTM", direction="bidirectional", lengths=[2, 4, 1], layout=1, size=9),
    recurrent("LSTM", peepholes=True, clip=0.75),
    recurrent(
        "LSTM",
        input_forget=1,
        activations=["Sigmoid", "Affine", "Softsign"],
        activation_alpha=[0.5],
        activation_beta=[0.125],
    ),
    Case(QUANTIZED, *quantized_inputs(), hidden_size=5, **ROUNDED),
    Case(
        QUANTIZED,
        *quantized_inputs("uint8", 2, (20,), b=(2, 40), lengths=np.int32([4, 0, 2]), p=(2, 15)),
        direction="bidirectional",
        hidden_size=5,
        **ROUNDED,
    ),
    *[
        Refusal(QUANTIZED, *quantized_inputs(**changed), hidden_size=5, code=code, message=message)
        for changed, code, message in [
            ({"w": np.zeros((1, 20, 2), "int8")}, "invalid_argument", "W has size 20 along axis 1"),
            ({"r": np.zeros((1, 5, 19), "int8")}, "invalid_argument", "R has size 19 along axis 2"),
            ({"r_scale": np.ones((1, 5), "float32")}, "invalid_argument", "R_scale has size 5"),
            ({"w_zero": np.zeros((), "int8")}, "invalid_argument", "W_zero_point"),
            ({"r_zero": np.zeros(1, "uint8")}, "invalid_type", "R_zero_point is uint8"),
        ]
    ],
    Refusal("LSTM", (4, 3, 2), (1, 20, 3), (1, 20, 5), message="W has size 3 along axis 2"),
    Refusal("GRU", (4, 3, 2), (1, 15, 2), (1, 15, 5), hidden_size=4, message="needs 4"),
    Refusal("RNN", (4, 3, 2), (1, 5, 2), (1, 5, 5), activations=["Gelu"], message="Softplus"),
    *[
        Refusal(
            "RNN",
            *[(4, 1, 2), (1, 5, 2), (1, 5, 5), None, np.int32([length])],
            outputs=2,
            message="out of range",
        )
        for length in (5, -1)
    ],
    Case(
        "Scan",
        *[(3,), (5, 3)],
        body=RUNNING_SUM,
        num_scan_inputs=1,
        outputs=2,
        dtypes=("float32", "float64", "int64"),
        oracle=lambda start, x, **_: (start + x.sum(0), start + x.cumsum(0)),
    ),
    Case(
        "Scan",
        *[(3, 4), (4, 3)],
        body=PRODUCTS,
        num_scan_inputs=2,
        scan_input_axes=[-1, 0],
        scan_input_directions=[1, 0],
        scan_output_axes=[-1],
        scan_output_directions=[1],
        dtypes=("float32", "float64"),
        oracle=lambda a, b, **_: a * b[::-1].T,
    ),
    Refusal("Scan", (3, 2), (4, 2), body=PRODUCTS, num_scan_inputs=2, message="3 and 4 steps"),
    Refusal("Scan", (3, 2), body=PRODUCTS, num_scan_inputs=1, message="takes 2 inputs"),
    Case(
        "SequenceMap",
        *[sequence((2, 3), (3,), (0, 3)), (3,)],
        body=PRODUCTS,
        dtypes=("float32", "int64"),
        oracle=lambda items, x, **_: [item * x for item in items],
    ),
    Case(
        "SequenceMap",
        *[sequence((2,), (3,)), sequence((2,), (1,))],
        body=PRODUCTS,
        dtypes="float32",
        oracle=lambda left, right, **_: [a * b for a, b in zip(left, right, strict=True)],
    ),
    Refusal("SequenceMap", sequence((2,), (2,)), sequence((2,)), body=PRODUCTS, message="2 and 1"),
]
