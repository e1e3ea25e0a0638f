"""A small Llama-like decoder with random weights, and what ONNX Runtime computes from it.

It has the inputs and outputs of a plain export: input_ids, attention_mask, position_ids,
past_key_values.N.key and .value, logits, and present.N.key and .value. Random weights soon repeat
one token forever, which would hide faults. So, unlike Llama, it adds its position to the embedding.
"""

import functools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 96
POSITIONS = 1024


class _Graph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], [], []

    def op(self, op, *inputs, name=None, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = name or f"{op}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], **attributes))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        name = name or f"constant.{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name, shape):
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def linear(self, x, name, inputs, outputs, gain=1.0):
        weights = self.random.normal(0, gain / inputs**0.5, (inputs, outputs))
        return self.op("MatMul", x, self.constant(weights, f"{name}.weight"))

    def rms_norm(self, x, name, width):
        mean = self.op("ReduceMean", self.op("Pow", x, 2.0), [-1])
        normal = self.op("Div", x, self.op("Sqrt", self.op("Add", mean, 1e-5)))
        weights = self.random.uniform(0.8, 1.2, width)
        return self.op("Mul", self.constant(weights, f"{name}.weight"), normal)


class _Attention:
    """Makes the attention of each layer. They share the rotations and the causal mask."""

    def __init__(self, graph, width, heads, key_heads, positions):
        self.graph, self.width, self.heads, self.key_heads = graph, width, heads, key_heads
        self.head_width = width // heads
        self.cos, self.sin = self._rotations(positions)
        self.mask = self._causal_mask()

    def _rotations(self, positions):
        op = self.graph.op
        rates = np.tile(10000.0 ** (-np.arange(0, self.head_width, 2) / self.head_width), 2)
        ids = op("Unsqueeze", "position_ids", [1])
        if positions is None:
            angles = op("Mul", op("Cast", op("Unsqueeze", ids, [3]), to=TensorProto.FLOAT), rates)
            return op("Cos", angles), op("Sin", angles)
        angles = np.outer(np.arange(positions), rates)
        return op("Gather", np.cos(angles), ids), op("Gather", np.sin(angles), ids)

    def _causal_mask(self):
        op = self.graph.op
        total = op("Gather", op("Shape", "attention_mask"), 1)
        past = op("Gather", op("Shape", "past_key_values.0.key"), 2)
        queries = op("Unsqueeze", op("Range", past, total, 1), [1])
        is_earlier = op("LessOrEqual", op("Range", 0, total, 1), queries)
        is_given = op("Cast", op("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
        return op("Where", op("And", is_earlier, is_given), 0.0, np.finfo(np.float32).min)

    def _project(self, x, name, inputs, heads, gain=1.0):
        flat = self.graph.linear(x, name, inputs, heads * self.head_width, gain)
        split = self.graph.op("Reshape", flat, [0, 0, heads, self.head_width])
        return self.graph.op("Transpose", split, perm=[0, 2, 1, 3])

    def _rotate(self, x):
        op, half = self.graph.op, self.head_width // 2
        low, high = op("Slice", x, [0], [half], [3]), op("Slice", x, [half], [2 * half], [3])
        turned = op("Concat", op("Neg", high), low, axis=3)
        return op("Add", op("Mul", x, self.cos), op("Mul", turned, self.sin))

    def _append_to_cache(self, x, name):
        shape = ["batch", self.key_heads, "past", self.head_width]
        past = self.graph.input(f"past_key_values.{name}", TensorProto.FLOAT, shape)
        present = self.graph.output(f"present.{name}", [*shape[:2], "total", shape[3]])
        return self.graph.op("Concat", past, x, axis=2, name=present)

    def _repeat_heads(self, x):
        if self.heads == self.key_heads:
            return x
        op = self.graph.op
        copies = op("Expand", op("Unsqueeze", x, [2]), [1, 1, self.heads // self.key_heads, 1, 1])
        return op("Reshape", copies, [0, self.heads, -1, self.head_width])

    def _attend(self, name, queries, keys, values, mask=None):
        op = self.graph.op
        scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = op("Mul", scores, self.head_width**-0.5)
        weights = op("Softmax", op("Add", scores, mask) if mask else scores, axis=-1)
        mixed = op("Transpose", op("MatMul", weights, values), perm=[0, 2, 1, 3])
        merged = op("Reshape", mixed, [0, 0, self.width])
        return self.graph.linear(merged, f"{name}.output", self.width, self.width, gain=1.5)

    def to_the_past(self, x, layer):
        name = f"layers.{layer}.attention"
        queries = self._project(x, f"{name}.query", self.width, self.heads, gain=3.0)
        keys = self._rotate(self._project(x, f"{name}.key", self.width, self.key_heads))
        values = self._project(x, f"{name}.value", self.width, self.key_heads)
        keys = self._repeat_heads(self._append_to_cache(keys, f"{layer}.key"))
        values = self._repeat_heads(self._append_to_cache(values, f"{layer}.value"))
        return self._attend(name, self._rotate(queries), keys, values, self.mask)

    def to_the_encoder(self, x, layer, encoder_width):
        name = f"layers.{layer}.cross_attention"
        queries = self._project(x, f"{name}.query", self.width, self.heads, gain=3.0)
        keys = self._project("encoder_hidden_states", f"{name}.key", encoder_width, self.heads)
        values = self._project("encoder_hidden_states", f"{name}.value", encoder_width, self.heads)
        return self._attend(name, queries, keys, values)


def _feed_forward(graph, x, name, width, hidden):
    gate = graph.linear(x, f"{name}.gate", width, hidden)
    up = graph.linear(x, f"{name}.up", width, hidden)
    gated = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
    return graph.linear(gated, f"{name}.down", hidden, width)


@functools.cache
def tiny_decoder(
    seed=0,
    *,
    layers=2,
    width=64,
    hidden=128,
    heads=4,
    key_heads=2,
    vocabulary=VOCABULARY,
    positions=POSITIONS,
    encoder_width=None,
):
    """The bytes of an ONNX file.

    Its rotations come from a table of `positions` rows. With None they are computed, and the model
    has no last position. With an `encoder_width`, each layer also attends to one more input,
    encoder_hidden_states, of the shape [batch, any length, encoder_width].

    The embedding is the weight "embedding.weight", and the output layer "head.weight".
    """
    graph = _Graph(seed)
    graph.input("input_ids", TensorProto.INT64, ["batch", "length"])
    graph.input("attention_mask", TensorProto.INT64, ["batch", "total"])
    graph.input("position_ids", TensorProto.INT64, ["batch", "length"])
    if encoder_width:
        graph.input("encoder_hidden_states", TensorProto.FLOAT, ["batch", "frames", encoder_width])
    graph.output("logits", ["batch", "length", vocabulary])

    attention = _Attention(graph, width, heads, key_heads, positions)
    embedding = graph.constant(graph.random.normal(size=(vocabulary, width)), "embedding.weight")
    position = graph.op("Squeeze", attention.sin, [1])
    position = graph.linear(position, "position", attention.head_width, width, gain=1.5)
    x = graph.op("Add", graph.op("Gather", embedding, "input_ids"), position)
    for layer in range(layers):
        name = f"layers.{layer}"
        normal = graph.rms_norm(x, f"{name}.attention_norm", width)
        x = graph.op("Add", x, attention.to_the_past(normal, layer))
        if encoder_width:
            normal = graph.rms_norm(x, f"{name}.cross_attention_norm", width)
            x = graph.op("Add", x, attention.to_the_encoder(normal, layer, encoder_width))
        normal = graph.rms_norm(x, f"{name}.feed_forward_norm", width)
        x = graph.op("Add", x, _feed_forward(graph, normal, f"{name}.feed_forward", width, hidden))
    head = graph.constant(
        graph.random.normal(0, 2 / width**0.5, (width, vocabulary)), "head.weight"
    )
    graph.op("MatMul", graph.rms_norm(x, "norm", width), head, name="logits")

    body = helper.make_graph(graph.nodes, "tiny", graph.inputs, graph.outputs, graph.initializers)
    model = helper.make_model(body, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    return model.SerializeToString()


@functools.cache
def _onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model, options)


def first_run_feeds(model, tokens):
    """What the model takes to run on these tokens with no past, but for an encoder's output."""
    feeds = {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(len(tokens))[None],
    }
    for port in _onnxruntime_session(model).get_inputs():
        if port.name.startswith("past_key_values."):
            feeds[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
    return feeds


def reference_logits(model, tokens, feeds=None):
    """A row of logits for each token, from one run of ONNX Runtime on them all."""
    all_feeds = first_run_feeds(model, tokens) | (feeds or {})
    return _onnxruntime_session(model).run(["logits"], all_feeds)[0][0]


def reference_greedy(model, prompt, count, feeds=None):
    """The next `count` tokens, each the likeliest."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(model, tokens, feeds)[-1].argmax()))
    return tokens[len(prompt) :]
