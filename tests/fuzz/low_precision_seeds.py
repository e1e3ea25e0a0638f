"""Small graphs of low precision, and of ONNX Runtime's own ops.

Their weights are constants, so that loading packs them and running takes the fused kernels. Each
is a seed both as requests and as an ONNX file.
"""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.graphs import node, port

CONTRIB = "com.microsoft"


def ramp(dtype, *shape):
    """Its elements fit into every dtype."""
    return (np.arange(np.prod(shape)) % 7 + 1).reshape(shape).astype(dtype)


def floats(*shape):
    return ramp("float32", *shape) / 4 - 1


def contrib(op, inputs, outputs, **attrs):
    """A "-" stands for an absent input."""
    made = node(f"{CONTRIB}.{op}", inputs, outputs, **attrs)
    return made | {"inputs": [name.strip("-") for name in made["inputs"]]}


ROWS, TOKENS, IMAGE = floats(3, 32), floats(1, 3, 16), floats(1, 8, 4, 4)
IDS = np.int32([[1, 0, 3]])
# A graph gets those of these that it reads.
CONSTANTS = {
    "scale": np.array(0.05, "float32"),
    "zero": np.array(128, "uint8"),
    "signed_zero": np.array(0, "int8"),
    "scales": ramp("float32", 8) / 64,
    "zeros": np.zeros(8, "int8"),
    "bias": floats(8),
    "integer_bias": ramp("int32", 8),
    "matrix": ramp("int8", 32, 8),
    "filter": ramp("int8", 8, 8, 3, 3),
    "depthwise": ramp("int8", 8, 1, 3, 3),
    "halves": ramp("float16", 32, 8),
    "bfloats": ramp(ml_dtypes.bfloat16, 8, 8, 1, 1),
    "nibbles": ramp(ml_dtypes.int4, 8, 32),
    "blocks": ramp("uint8", 8, 2, 8),
    "block_scales": ramp("float32", 8, 2) / 16,
    "block_zeros": ramp("uint8", 8, 1),
    "gain": floats(16),
    "table": floats(4, 16),
    "square": floats(16, 16),
    "qkv": floats(16, 12),
    "qkv_codes": ramp("int8", 16, 12),
    "qkv_bias": floats(12),
    "gates": ramp("int8", 1, 16, 16),
    "recurrent_gates": ramp("int8", 1, 4, 16),
    "gate_scale": np.float32([0.05]),
    "gate_zero": np.int8([0]),
    "turns": floats(4, 4),
    "first": np.int64([0]),
    "last_position": np.int32([2]),
    "length": np.array(3, "int32"),
}
PADDED = {"pads": [1, 1, 1, 1]}
QUANTIZE = node("QuantizeLinear", "x scale zero", "q")
DYNAMIC = node("DynamicQuantizeLinear", "x", "q step offset")
WIDEN_NIBBLES = node("DequantizeLinear", "nibbles block_scales", "w", axis=1, block_size=16)
NBITS = {"K": 32, "N": 8, "bits": 4, "block_size": 16}


def qdq(layer, weight, axis):
    return [
        QUANTIZE,
        node("DequantizeLinear", "q scale zero", "a"),
        node("DequantizeLinear", f"{weight} scales zeros", "w", axis=axis),
        layer,
        node("Relu", "h", "active"),
        node("QuantizeLinear", "active scale zero", "r"),
        node("DequantizeLinear", "r scale zero", "y"),
    ]


def dynamic(layer):
    scaling = [node("Cast", "sums", "h", to=TensorProto.FLOAT), node("Mul", "step scale", "both")]
    return [DYNAMIC, layer, *scaling, node("Mul", "h both", "y")]


def qoperator(*layers):
    return [QUANTIZE, *layers, node("DequantizeLinear", "r scale zero", "y")]


# The feed x, and the nodes that make y of it.
GRAPHS = [
    (ROWS, dynamic(node("MatMulInteger", "q matrix offset signed_zero", "sums"))),
    (IMAGE, dynamic(node("ConvInteger", "q filter offset signed_zero", "sums", **PADDED))),
    (ROWS, [node("DynamicMatMul", "x matrix scales", "h"), node("Add", "h bias", "y")]),
    (IMAGE, [node("DynamicConv", "x filter scales bias", "y", **PADDED)]),
    (ROWS, qdq(node("MatMul", "a w", "h"), "matrix", 1)),
    (IMAGE, qdq(node("Conv", "a w bias", "h", **PADDED), "filter", 0)),
    (IMAGE, qdq(node("Conv", "a w", "h", group=8, **PADDED), "depthwise", 0)),
    (ROWS, qoperator(node("QLinearMatMul", "q scale zero matrix scales zeros scale zero", "r"))),
    (
        ROWS,
        qoperator(
            contrib("QGemm", "q scale zero matrix scales zeros integer_bias scale zero", "r")
        ),
    ),
    (
        IMAGE,
        qoperator(
            node(
                "QLinearConv",
                "q scale zero filter scales zeros scale zero integer_bias",
                "c",
                **PADDED,
            ),
            contrib("QLinearAdd", "c scale zero q scale zero scale zero", "sum"),
            node("MaxPool", "sum", "pooled", kernel_shape=[2, 2]),
            contrib("QLinearSigmoid", "pooled scale zero scale zero", "gated"),
            contrib("QLinearGlobalAveragePool", "gated scale zero scale zero", "r"),
        ),
    ),
    (ROWS, [contrib("DynamicQuantizeMatMul", "x matrix scales zeros bias", "y")]),
    (
        ROWS,
        [DYNAMIC, contrib("MatMulIntegerToFloat", "q matrix step scales offset zeros bias", "y")],
    ),
    (ROWS, [node("Cast", "halves", "w", to=TensorProto.FLOAT), node("MatMul", "x w", "y")]),
    (IMAGE, [node("Cast", "bfloats", "w", to=TensorProto.FLOAT), node("Conv", "x w", "y")]),
    *(
        (
            IMAGE,
            [
                node("DequantizeLinear", f"{name} scales", "w", axis=0),
                node("Conv", "x w", "y", group=group),
            ],
        )
        for name, group in [("filter", 1), ("depthwise", 8)]
    ),
    (ROWS, [WIDEN_NIBBLES, node("Gemm", "x w bias", "y", transB=1)]),
    (IDS, [WIDEN_NIBBLES, node("Gather", "w x", "y")]),
    (ROWS, [contrib("MatMulNBits", "x blocks block_scales", "y", accuracy_level=4, **NBITS)]),
    (ROWS[:1], [contrib("MatMulNBits", "x blocks block_scales block_zeros - bias", "y", **NBITS)]),
    (IDS, [contrib("GatherBlockQuantized", "nibbles x block_scales", "y", block_size=16)]),
    (
        ROWS,
        [
            node("QuantizeLinear", "x scale", "q", output_dtype=TensorProto.INT4),
            node("Transpose", "q", "turned"),
            node("Cast", "turned", "y", to=TensorProto.FLOAT),
        ],
    ),
    (
        TOKENS,
        [
            contrib(
                "DynamicQuantizeLSTM",
                "x gates recurrent_gates - - - - - gate_scale gate_zero gate_scale gate_zero",
                "y",
                hidden_size=4,
            )
        ],
    ),
    (
        IDS,
        [
            contrib("EmbedLayerNormalization", "x - table table - gain gain", "h mask"),
            contrib("Attention", "h qkv qkv_bias mask", "y", num_heads=2),
        ],
    ),
    (
        TOKENS,
        [
            DYNAMIC,
            contrib("QAttention", "q qkv_codes qkv_bias step scale - offset", "y", num_heads=2),
        ],
    ),
    (
        TOKENS,
        [
            contrib("FusedMatMul", "x square", "h", alpha=0.5, transB=1),
            contrib("BiasGelu", "h gain", "active"),
            contrib("SkipLayerNormalization", "active x gain gain", "normal"),
            contrib("MultiHeadAttention", "normal x x", "y", num_heads=2),
        ],
    ),
    (
        TOKENS,
        [
            contrib("SkipSimplifiedLayerNormalization", "x x gain", "h"),
            contrib("RotaryEmbedding", "h first turns turns", "q"),
            contrib(
                "GroupQueryAttention",
                "q h h - - last_position length",
                "y k v",
                num_heads=2,
                kv_num_heads=2,
            ),
        ],
    ),
]


def constants_of(nodes):
    read = {name for each in nodes for name in each["inputs"]}
    return {name: value for name, value in CONSTANTS.items() if name in read}


def load_and_run(x, nodes, variables):
    inputs = [port("x", "n", *x.shape[1:], dtype=x.dtype.name)]
    graph = {"inputs": inputs, "variables": variables, "nodes": nodes, "outputs": ["y"]}
    return [
        ("graph.load", {"name": "g", "graph": graph}),
        ("graph.run", {"graph": "g", "feeds": {"x": x}}),
    ]


def listed(*shape):
    """A weight that is large enough to be quantized, in a byte for each element."""
    return {"dtype": "float32", "shape": shape, "data": ramp("int64", *shape).ravel().tolist()}


def quantizing():
    branch = {"nodes": [node("Gemm", "x w", "r", transB=1)], "outputs": ["r"]}
    sources = [
        (ROWS, [node("Transpose", "w", "t"), node("MatMul", "x t", "y")], listed(32, 32)),
        (IDS, [node("Gather", "w x", "h"), node("MatMul", "h w", "y")], listed(32, 32)),
        (
            ROWS,
            [node("Split", "w", "p q", num_outputs=2), node("MatMul", "x p", "y")],
            listed(64, 32),
        ),
        (IMAGE, [node("Conv", "x w", "y", **PADDED)], listed(16, 8, 3, 3)),
        (ROWS, [node("If", "yes", "y", then_branch=branch, else_branch=branch)], listed(32, 32)),
    ]
    for x, nodes, weight in sources:
        load, run = load_and_run(x, nodes, {"w": weight, "yes": np.array(True)})
        for options in [
            {"weights": "int8", "skip": ["ye?"]},
            {"weights": "int4", "block": 16},
            {"weights": "float16"},
        ]:
            yield [load, ("graph.quantize", {"graph": "g", "name": "g", **options}), run]
    adapt = ("graph.adapt", {"graph": "g", "name": "g", "rank": 2, "alpha": 4, "targets": ["*"]})
    for x, nodes, weight in sources[:3] + sources[4:]:
        load, run = load_and_run(x, nodes, {"w": weight, "yes": np.array(True)})
        yield [load, adapt, ("graph.describe", {"graph": "g"}), run]


def low_precision_calls():
    """Lists of calls, each of which succeeds."""
    for x, nodes in GRAPHS:
        yield load_and_run(x, nodes, constants_of(nodes))
    yield from quantizing()
    yield [
        ("var.put", {"name": "x", "value": {"dtype": "uint4", "shape": [3], "data": [1, 15, 0]}}),
        ("op.run", {"op": "Pad", "inputs": ["x", np.int64([1, 1])], "outputs": ["x"]}),
        ("var.get", {"name": "x"}),
    ]


def onnx_node(described):
    domain, _, op = described["op"].rpartition(".")
    operands = described["inputs"], described["outputs"]
    return helper.make_node(op, *operands, domain=domain, **described["attrs"])


def low_precision_models():
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)]
    for x, nodes in GRAPHS:
        dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
        graph = helper.make_graph(
            map(onnx_node, nodes),
            "g",
            [helper.make_tensor_value_info("x", dtype, ["n", *x.shape[1:]])],
            [helper.make_empty_tensor_value_info("y")],
            [numpy_helper.from_array(value, name) for name, value in constants_of(nodes).items()],
        )
        yield helper.make_model(graph, opset_imports=opsets).SerializeToString()
