"""Small ONNX files with the metadata and the damage that PyTorch's exporters leave."""

import numpy as np
import onnx

SIGNATURE = """
# inputs
p_w: PARAMETER target='a.weight'
p_b: PARAMETER target='a.bias'
p_tied: PARAMETER target='b.weight'
p_gain: PARAMETER target='gain'
b_mean: BUFFER target='mean' persistent=True
b_var: BUFFER target='var' persistent=False
x: USER_INPUT

# outputs
h: BUFFER_MUTATION target='mean'
mul: USER_OUTPUT
"""
GRAPH_METADATA = {
    "pkg.torch.export.ExportedProgram.graph_signature": SIGNATURE,
    "tensord.frozen": "a.bias",
    "tensord.aliases": "other=a.weight",
    "tensord.lost": "h=a cause",
}
MATRIX, VECTOR = np.arange(4, dtype="float32").reshape(2, 2), np.ones(2, "float32")
VARIABLES = {"a.weight": MATRIX, "folded": MATRIX.T, "gain": VECTOR, "one": 1, "last": [-1]}

# Each node is ONNX's text, with the ATen op and the arguments of the call that it came from.
EXPORTS = [
    [
        ("h = MatMul(x, folded)", "linear", "%x, %p_w, %p_b"),
        ("y = Add(h, gain)", "linear", "%x, %p_w, %p_b"),
    ],
    [
        ("h = Gemm(x, folded)", "linear", "%x, %p_tied, %p_b"),
        ("y = Mul(h, gain)", "mul", "%detach_1, 1.0"),
    ],
    [
        (
            "h = BatchNormalization(x, gain, gain, gain, gain)",
            "_native_batch_norm_legit_functional",
            "%x, %p_gain, None, %b_mean, %b_var, True, 0.1, 1e-05",
        ),
        ("y = Identity(h)", "detach", "%h,"),
    ],
    [
        ("h = Unsqueeze(x, last)", "unsqueeze", "%detach, 1"),
        (
            "y = InstanceNormalization(h, gain, gain)",
            "instance_norm",
            "%h, %p_gain, %p_b, %b_mean, %b_var, True, 0.1, 1e-05, False",
        ),
    ],
    [
        ("h = Gather(folded, one)", "embedding", "%p_tied, %x, 0, True"),
        ("y = MatMul(h, x)", "scaled_dot_product_attention", "%h, %x, %x, None, 0.25"),
    ],
    [
        ("h = SplitToSequence(x, one)", "split", "%x, 1"),
        ("y = SequenceAt(h, one)", "getitem", "%split, 1"),
    ],
]


def pytorch_model(nodes, variables):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20], producer_name: "pytorch">'
        f"g (float[2, 2] x) => (float y) {{{' '.join(nodes)}}}"
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for name, value in variables.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def annotate(message, entries):
    for key, value in entries.items():
        message.metadata_props.add(key=key, value=value)


def default_export(nodes):
    model = pytorch_model([text for text, _, _ in nodes], VARIABLES)
    annotate(model.graph, GRAPH_METADATA)
    folded = model.graph.value_info.add(name="folded")
    annotate(folded, {"pkg.onnxscript.optimizer.folded_from": "['a.weight', 'val_1']"})
    for node, (_, op, arguments) in zip(model.graph.node, nodes, strict=True):
        call = f"call_function[target=torch.ops.aten.{op}.default]"
        entries = {
            "pkg.torch.onnx.fx_node": f"%{op} : {call}(args = ({arguments}), kwargs = {{a: 1}})",
            "pkg.torch.onnx.name_scopes": f"['', 'b', '{op}']",
            "pkg.onnxscript.rewriter.rule_name": "RemoveOptionalBiasFromGemm",
        }
        annotate(node, entries)
    return model


def older_export():
    nodes = [
        "bias = Identity(gain)",
        "rows = Gather(weight, one) h = Add(x, rows)",
        'p = MatMul(h, "onnx::MatMul_1") d = Dropout(p)',
        "y, m, v = BatchNormalization<training_mode = 1>(d, gain, bias, gain, bias)",
    ]
    table = MATRIX * [[0], [1]]
    variables = {"weight": table.astype("float32"), "onnx::MatMul_1": table.T.astype("float32")}
    return pytorch_model(nodes, {**VARIABLES, **variables})


def marked_models():
    for model in *map(default_export, EXPORTS), older_export():
        yield model.SerializeToString()
