"""Pretrained models from the Hugging Face hub, as modules of plain tensors, and their exports."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from tests.bench.models import CACHE, Image, Text

EXPORTERS = ["dynamo", "TorchScript"]
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224"
RESNET = "microsoft/resnet-50"
WHISPER = "openai/whisper-tiny"


def as_cache(tensors):
    return transformers.DynamicCache(zip(tensors[::2], tensors[1::2], strict=True))


def flatten(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class Language(Text):
    """Gives the next token's logits, and the cache with the new tokens in it."""

    def forward(self, input_ids, past):
        result = self.inner(
            input_ids, past_key_values=as_cache(past), use_cache=True, logits_to_keep=1
        )
        return result.logits, *flatten(result[1])


class Listener(Text):
    """Whisper's encoder, up to the keys and values that each layer of the decoder attends to."""

    def forward(self, features):
        states = self.inner.model.encoder(features)[0]
        layers = [layer.encoder_attn for layer in self.inner.model.decoder.layers]
        return tuple(
            project(states).view(1, -1, layer.num_heads, layer.head_dim).transpose(1, 2)
            for layer in layers
            for project in (layer.k_proj, layer.v_proj)
        )


class Writer(Text):
    """Whisper's decoder, with the outputs of `Language`."""

    def forward(self, input_ids, past, heard):
        cache = transformers.EncoderDecoderCache(as_cache(past), as_cache(heard))
        unread = torch.zeros(1, 1, self.inner.config.d_model)  # without it, cross-attention is off
        states = self.inner.model.decoder(input_ids, None, unread, cache, use_cache=True)[0]
        return self.inner.proj_out(states[:, -1:]), *flatten(cache.self_attention_cache)


def numbered(name, count):
    return [f"{name}.{index}" for index in range(count)]


@dataclass
class Input:
    """A tensor, or with `count` a list of them. `free` names the axes whose size may vary."""

    name: str
    shape: tuple[int, ...]
    free: dict[int, str]
    dtype: torch.dtype = torch.float32
    count: int = 0

    @property
    def names(self):
        return numbered(self.name, self.count) or [self.name]

    def each(self, make):
        return [make() for _ in range(self.count)] if self.count else make()

    def example(self):
        return self.each(lambda: torch.ones(self.shape, dtype=self.dtype))

    def dimensions(self):
        return self.each(lambda: dict.fromkeys(self.free, torch.export.Dim.DYNAMIC))


@dataclass
class Checkpoint:
    name: str
    construct: Callable[[], nn.Module]
    inputs: list[Input]
    outputs: list[str]

    def module(self):
        return self.construct().eval()

    def arguments(self, feeds):
        """The module's arguments, from the exported model's feeds."""
        tensors = {name: torch.from_numpy(value) for name, value in feeds.items()}
        return [
            [tensors[name] for name in each.names] if each.count else tensors[each.name]
            for each in self.inputs
        ]

    def onnx(self, exporter, *, for_training=False):
        folder = CACHE / torch.__version__ / f"{self.name}-{exporter}{'-training' * for_training}"
        if not folder.exists():
            partial = folder.with_name(f"{folder.name}.partial")
            partial.mkdir(parents=True, exist_ok=True)
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    self.module(),
                    tuple(each.example() for each in self.inputs),
                    partial / "model.onnx",
                    input_names=[name for each in self.inputs for name in each.names],
                    output_names=self.outputs,
                    verbose=False,
                    **self.options(exporter, optimize=not for_training),
                )
            partial.rename(folder)
        return folder / "model.onnx"

    def options(self, exporter, *, optimize):
        if exporter == "dynamo":
            shapes = [each.dimensions() for each in self.inputs]
            return {"dynamic_shapes": shapes, "optimize": optimize}
        axes = {name: each.free for each in self.inputs for name in each.names}
        return {"dynamo": False, "dynamic_axes": axes, "do_constant_folding": optimize}


def pretrained(wrapper, kind, repository):
    auto_class = getattr(transformers, f"AutoModelFor{kind}")
    return lambda: wrapper(auto_class.from_pretrained(repository, dtype=torch.float32))


def tokens(name, batch=None):
    free = {0: batch, 1: "length"} if batch else {1: "length"}
    return Input(name, (2 if batch else 1, 5), free, torch.int64)


def decoder(name, construct, layers, heads, *more):
    past = Input("past", (1, heads, 7, 64), {2: "seen"}, count=2 * layers)
    outputs = ["logits", *numbered("present", past.count)]
    return Checkpoint(name, construct, [tokens("input_ids"), past, *more], outputs)


def classifier(name, repository):
    construct = pretrained(Image, "ImageClassification", repository)
    return Checkpoint(name, construct, [Input("x", (2, 3, 224, 224), {0: "batch"})], ["logits"])


whisper = functools.partial(pretrained, kind="SpeechSeq2Seq", repository=WHISPER)
HEARD = Input("heard", (1, 6, 1500, 64), {}, count=8)
CHECKPOINTS = {
    checkpoint.name: checkpoint
    for checkpoint in [
        Checkpoint(
            "distilbert",
            pretrained(Text, "SequenceClassification", DISTILBERT),
            [tokens("input_ids", "batch"), tokens("attention_mask", "batch")],
            ["logits"],
        ),
        decoder("distilgpt2", pretrained(Language, "CausalLM", DISTILGPT2), 6, 12),
        decoder("smollm2", pretrained(Language, "CausalLM", SMOLLM2), 30, 3),
        classifier("vit", VIT),
        classifier("resnet50", RESNET),
        Checkpoint(
            "whisper-encoder",
            whisper(Listener),
            [Input("features", (1, 80, 3000), {})],
            HEARD.names,
        ),
        decoder("whisper-decoder", whisper(Writer), 4, 6, HEARD),
    ]
}
