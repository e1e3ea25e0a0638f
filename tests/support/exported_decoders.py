"""Tiny models of transformers with random weights, and their decoders as ONNX files."""

import functools
import io
import warnings

import onnx
import torch
import transformers
from onnx import TensorProto, helper

VOCABULARY, POSITIONS, WINDOW, LAYERS, WIDTH = 96, 160, 9, 2, 64
MEL_BINS, FRAMES = 8, 20

_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": POSITIONS,
}
_CONFIGS = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": WINDOW},
    "gemma2": {
        **_LLAMA,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
        "attn_implementation": "eager",  # the others leave the cap out
    },
    "mixtral": {**_LLAMA, "num_local_experts": 4, "experts_implementation": "batched_mm"},
    "gpt2": {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4, "n_positions": POSITIONS},
    "bloom": {"hidden_size": WIDTH, "n_layer": LAYERS, "n_head": 4},
    "t5": {
        "d_model": WIDTH,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 1,
        "num_decoder_layers": LAYERS,
        "num_heads": 4,
    },
    "whisper": {
        "d_model": WIDTH,
        "encoder_layers": 1,
        "decoder_layers": LAYERS,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 96,
        "decoder_ffn_dim": 96,
        "num_mel_bins": MEL_BINS,
        "max_source_positions": FRAMES,
        "max_target_positions": POSITIONS,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    },
}
_CLASSES = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}


@functools.cache
def tiny_model(architecture):
    """Its weights are far larger than training starts with, so that attention matters."""
    config = transformers.AutoConfig.for_model(architecture, **_COMMON, **_CONFIGS[architecture])
    maker = getattr(transformers, _CLASSES.get(architecture, "AutoModelForCausalLM"))
    torch.manual_seed(0)
    model = maker.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 0.15)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def expected_logprobs(model, tokens, new_tokens, feeds=None):
    """A row for the choice of each new token, from one run of transformers without a cache."""
    ids = torch.tensor([tokens + new_tokens[:-1]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if feeds:
        mask = feeds.get("encoder_attention_mask")
        inputs = {
            "decoder_input_ids": ids,
            "encoder_outputs": (torch.tensor(feeds["encoder_hidden_states"]),),
            "attention_mask": None if mask is None else torch.tensor(mask),
        }
    with torch.no_grad():
        logits = model(**inputs, use_cache=False).logits[0, len(tokens) - 1 :]
    return logits.double().log_softmax(-1).numpy()


class _Step(torch.nn.Module):
    """Takes its inputs in the order of `names`, and gives the logits and then the presents."""

    def __init__(self, model, names, step):
        super().__init__()
        self.model, self.names, self.step = model, names, step

    def forward(self, inputs):
        return self.step(dict(zip(self.names, inputs)))


def _free_axes(name):
    return (0, 2) if name.startswith(("past_key_values.", "present.")) else (0, 1)


def _export(model, step, example, outputs, dynamo=False):
    names = list(example)
    module, arguments = _Step(model, names, step).eval(), (list(example.values()),)
    ports = {"input_names": names, "output_names": outputs}
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = [dict.fromkeys(_free_axes(name), torch.export.Dim.DYNAMIC) for name in names]
            options = {"dynamic_shapes": (shapes,), "opset_version": 23, "verbose": False}
            return torch.onnx.export(module, arguments, **ports, **options).model_proto
        axes = {name: {axis: f"{name}:{axis}" for axis in _free_axes(name)} for name in names}
        file = io.BytesIO()
        options = {"dynamic_axes": axes, "opset_version": 18, "dynamo": False}
        torch.onnx.export(module, arguments, file, **ports, **options)
    return onnx.load_from_string(file.getvalue())


def _cache_names(prefix, owner=""):
    return [f"{prefix}.{n}.{owner}{part}" for n in range(LAYERS) for part in ("key", "value")]


def _filled(cache, inputs, owner=""):
    tensors = [inputs[name] for name in _cache_names("past_key_values", owner)]
    for layer in range(LAYERS):
        cache.update(tensors[2 * layer], tensors[2 * layer + 1], layer)
    return cache


def _contents(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _ids(length):
    return torch.ones(2, length, dtype=torch.long)


@functools.cache
def causal_decoder(architecture, dynamo=False, keeps_window=False):
    """The bytes of a file. If it `keeps_window`, a sliding layer's present drops the old tokens."""
    model = tiny_model(architecture)

    def step(inputs):
        cache = transformers.DynamicCache(config=model.config if keeps_window else None)
        given = {name: inputs[name] for name in ("input_ids", "attention_mask", "position_ids")}
        result = model(**given, past_key_values=_filled(cache, inputs), use_cache=True)
        return result.logits, *_contents(result.past_key_values)

    past = _contents(model(_ids(5), use_cache=True).past_key_values)
    example = {
        "input_ids": _ids(3),
        "attention_mask": _ids(8),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
        **{name: each.clone() for name, each in zip(_cache_names("past_key_values"), past)},
    }
    outputs = ["logits", *_cache_names("present")]
    return _export(model, step, example, outputs, dynamo).SerializeToString()


def _both_caches(prefix):
    return _cache_names(prefix, "decoder.") + _cache_names(prefix, "encoder.")


@functools.cache
def merged_decoder(architecture):
    """As Optimum writes it: an If chooses between a first run, and one token after a past."""
    model = tiny_model(architecture)

    def step(inputs):
        own, encoders = transformers.DynamicCache(), transformers.DynamicCache()
        if "past_key_values.0.decoder.key" in inputs:
            _filled(own, inputs, "decoder.")
            _filled(encoders, inputs, "encoder.")
        result = model(
            decoder_input_ids=inputs["input_ids"],
            encoder_outputs=(inputs["encoder_hidden_states"],),
            attention_mask=inputs.get("encoder_attention_mask"),
            past_key_values=transformers.EncoderDecoderCache(own, encoders),
            use_cache=True,
        )
        return result.logits, *_contents(own), *_contents(encoders)

    first = {"input_ids": _ids(3), "encoder_hidden_states": torch.ones(2, FRAMES, WIDTH)}
    if architecture == "t5":
        first["encoder_attention_mask"] = _ids(FRAMES)
    with warnings.catch_warnings(action="ignore"):
        past = dict(zip(_both_caches("past_key_values"), step(first)[1:]))
    later = {**first, "input_ids": _ids(1), **past}
    outputs = ["logits", *_both_caches("present")]

    def branch(example):
        graph = _export(model, step, example, [f"branch.{name}" for name in outputs]).graph
        del graph.input[:]
        for output in graph.output:
            output.type.tensor_type.ClearField("shape")
        return graph

    def port(name, tensor):
        shape = [None if axis in _free_axes(name) else n for axis, n in enumerate(tensor.shape)]
        dtype = helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
        return helper.make_tensor_value_info(name, dtype, shape)

    branches = {"then_branch": branch(later), "else_branch": branch(first)}
    inputs = [port(name, tensor) for name, tensor in later.items()]
    inputs.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    graph = helper.make_graph(
        [helper.make_node("If", ["use_cache_branch"], outputs, **branches)],
        "merged",
        inputs,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()
