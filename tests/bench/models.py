"""The benchmarks' models: well-known architectures with seeded weights, exported by PyTorch."""

import itertools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import nn

CLASSES = 10
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tensord" / "models"


class Text(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask)[0]


class Image(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(pixel_values=x).logits


class MeanOfRows(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).mean(dim=1)


class Tagger(nn.Module):
    """Labels each token, by two recurrent layers."""

    def __init__(self, kind, size, directions):
        super().__init__()
        self.table = nn.Embedding(1000, 128)
        self.layers = kind(128, size, 2, batch_first=True, bidirectional=directions == 2)
        self.head = nn.Linear(directions * size, CLASSES)

    def forward(self, ids):
        return self.head(self.layers(self.table(ids))[0])


def dense(*widths):
    layers = []
    for width_in, width_out in itertools.pairwise(widths):
        layers += [nn.Linear(width_in, width_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def convolutional():
    layers = []
    for channels_in, channels_out in [(1, 32), (32, 64)]:
        layers += [nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), dense(64 * 7 * 7, 128, CLASSES))


def from_config(auto_class, kind, **settings):
    return auto_class.from_config(transformers.AutoConfig.for_model(kind, **settings))


def encoder(auto_class, depth, width, heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    return Text(from_config(auto_class, "bert", num_hidden_layers=depth, **sizes, **more))


def small_llama():
    sizes = {"hidden_size": 320, "intermediate_size": 864, "vocab_size": 4000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return Text(from_config(BASE, "llama", num_hidden_layers=3, use_cache=False, **sizes, **heads))


def small_t5():
    sizes = {"d_model": 288, "d_kv": 48, "d_ff": 1152, "vocab_size": 4000}
    config = transformers.T5Config(num_layers=3, num_heads=6, **sizes)
    return Text(transformers.T5EncoderModel(config))


def classifier(kind, **settings):
    auto_class = transformers.AutoModelForImageClassification
    return Image(from_config(auto_class, kind, num_labels=1000, **settings))


def sentences(batch, length):
    lengths = torch.where(torch.arange(batch) % 2 == 0, length, length * 3 // 4)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask}


def floats(*shape):
    return lambda batch: {"x": torch.randn(batch, *shape)}


@dataclass
class Workload:
    name: str
    construct: Callable[[], nn.Module]
    feeds: Callable[..., dict[str, torch.Tensor]]
    example: tuple[int, ...] = (2,)
    dynamo: bool = True  # or else PyTorch's older exporter

    def module(self):
        """In evaluation mode. No two parameters are equal, or the exporter would merge them."""
        torch.manual_seed(1)
        module = self.construct().eval()
        for parameter in module.parameters():
            parameter.data.add_(torch.randn(parameter.shape), alpha=0.01)
        return module

    def exporter_options(self, feeds):
        axes = range(len(self.example))
        if self.dynamo:
            return {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)] * len(feeds)}
        names = {axis: f"size{axis}" for axis in axes}
        return {"dynamo": False, "dynamic_axes": dict.fromkeys([*feeds, "y"], names)}

    def onnx(self, *, for_training=False, half=False, cache=CACHE):
        folder = f"{self.name}{'-training' * for_training}{'-half' * half}"
        path = cache / torch.__version__ / folder / "model.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            module, feeds = self.module(), self.feeds(*self.example)
            if half:
                module, feeds = module.half(), to_half(feeds)
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    module,
                    tuple(feeds.values()),
                    path,
                    input_names=list(feeds),
                    output_names=["y"],
                    **self.exporter_options(feeds),
                    optimize=not for_training,
                    verbose=False,
                )
        return path


def tagger(name, *settings):
    def tokens(batch, length):
        return {"ids": torch.randint(1000, (batch, length))}

    return Workload(name, lambda: Tagger(*settings), tokens, (1, 16), dynamo=False)


BASE = transformers.AutoModel
PHOTOS = floats(3, 224, 224)
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("mlp", lambda: dense(784, 256, 128, CLASSES), floats(784)),
        Workload("cnn", convolutional, floats(1, 28, 28)),
        Workload("minilm", lambda: encoder(BASE, 6, 384, 12), sentences, (2, 16)),
        Workload(
            "bert-tiny",
            lambda: encoder(
                transformers.AutoModelForSequenceClassification,
                2,
                128,
                2,
                vocab_size=8000,
                num_labels=CLASSES,
            ),
            sentences,
            (2, 16),
        ),
        Workload(
            "bert-base",
            lambda: encoder(
                transformers.AutoModelForSequenceClassification, 12, 768, 12, num_labels=CLASSES
            ),
            sentences,
            (2, 16),
        ),
        Workload("resnet50", lambda: classifier("resnet"), PHOTOS),
        Workload(
            "gpt2",
            lambda: Text(from_config(BASE, "gpt2", n_layer=6, use_cache=False)),
            sentences,
            (2, 16),
        ),
        Workload("small-llama", small_llama, sentences, (2, 16), dynamo=False),
        Workload("small-t5", small_t5, sentences, (2, 16), dynamo=False),
        Workload(
            "resnet18",
            lambda: classifier(
                "resnet", layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
            ),
            PHOTOS,
        ),
        Workload(
            "mobilenet-v2", lambda: classifier("mobilenet_v2", initializer_range=0.15), PHOTOS
        ),
        tagger("bilstm-256", nn.LSTM, 256, 2),
        tagger("lstm-1024", nn.LSTM, 1024, 1),
        tagger("bigru-64", nn.GRU, 64, 2),
        tagger("gru-512", nn.GRU, 512, 1),
        Workload(
            "recommender",
            lambda: nn.Sequential(MeanOfRows(10**6, 32, sparse=True), dense(32, 64, CLASSES)),
            lambda batch, count: {"ids": torch.randint(10**6, (batch, count))},
            (2, 16),
        ),
    ]
}

INFERENCE = [
    ("minilm", 1, 16),
    ("minilm", 1, 128),
    ("minilm", 8, 128),
    ("gpt2", 1, 64),
    ("small-llama", 1, 100),
    ("small-t5", 1, 100),
    ("resnet18", 1),
    ("mobilenet-v2", 1),
    ("bilstm-256", 1, 100),
    ("bilstm-256", 32, 50),
    ("lstm-1024", 8, 50),
    ("bigru-64", 64, 100),
    ("gru-512", 16, 50),
    ("mlp", 1),
    ("mlp", 256),
]
TRAINING = [("mlp", 64), ("cnn", 64), ("bert-tiny", 16, 64), ("recommender", 256, 20)]


def optimizer_for(name):
    return {"kind": "sgd", "lr": 0.1} if name == "recommender" else {"kind": "adam", "lr": 1e-4}


def torch_optimizer(module, optimizer):
    if optimizer["kind"] == "sgd":
        return torch.optim.SGD(module.parameters(), optimizer["lr"])
    return torch.optim.Adam(module.parameters(), optimizer["lr"], fused=True)


def label(name, *size):
    return f"{name} {'×'.join(map(str, size))}"  # noqa: RUF001


def to_half(feeds):
    return {name: x.half() if x.is_floating_point() else x for name, x in feeds.items()}


def to_numpy(feeds):
    return {name: tensor.numpy() for name, tensor in feeds.items()}
