"""Pretrained models in the forms that the usual tools write, and inputs for them.

What is not downloaded is made once, by ONNX Runtime's quantizers and optimizer.
"""

import functools

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import transformers
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer
from onnxruntime.transformers import float16, optimizer

from tests.bench import checkpoints
from tests.bench.checkpoints import CHECKPOINTS
from tests.bench.models import CACHE
from tests.bench.pretrained import pictures

MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, wiped the salt from the great lens, and "
    "wrote in his book that the wind had turned and no ship had passed since noon. "
)


def downloaded(repository, name):
    return lambda: huggingface_hub.hf_hub_download(repository, f"onnx/{name}.onnx")


def exported(name):
    return lambda: CHECKPOINTS[name].onnx("TorchScript")


def converted(name, source, convert):
    """`convert` writes the file at its second argument from that at its first."""

    def path():
        file = CACHE / f"onnxruntime-{onnxruntime.__version__}" / f"{name}.onnx"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            partial = file.with_suffix(".partial.onnx")
            convert(str(source()), str(partial))
            partial.rename(file)
        return file

    return path


def fuse(source, target):
    optimizer.optimize_model(source, "bert", 12, 384, opt_level=0).save_model_to_file(target)


def halve(source, target):
    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def to_int4(source, target):
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        # It declares opset 21 for an int4 table, but leaves the nodes as they are.
        onnx.version_converter.convert_version(onnx.load(source), 21),
        block_size=32,
        is_symmetric=True,
        accuracy_level=4,
        op_types_to_quantize=("MatMul", "Gather"),
    )
    quantizer.process()
    quantizer.model.save_model_to_file(target)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, *batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


def calibrate(form, source, target):
    quantization.quantize_static(
        onnx.load(source),
        target,
        Calibration(pictures(4), pictures(1)),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


# For each model, a function for each form that gives its path.
minilm, resnet, smollm2 = downloaded(MINILM, "model"), exported("resnet50"), exported("smollm2")
FILES = {
    "minilm": {
        "float32": minilm,
        "int8": downloaded(MINILM, "model_quantized"),
        "fused": converted("minilm-fused", minilm, fuse),
        "float16": converted("minilm-float16", minilm, halve),
        "int4": converted("minilm-int4", minilm, to_int4),
    },
    "resnet50": {
        "float32": resnet,
        **{
            form.lower(): converted(f"resnet50-{form}", resnet, functools.partial(calibrate, form))
            for form in ("QDQ", "QOperator")
        },
    },
    "kokoro": {
        "float32": downloaded(KOKORO, "model"),
        "int8": downloaded(KOKORO, "model_quantized"),
    },
    "smollm2": {"float32": smollm2, "int4": converted("smollm2-int4", smollm2, to_int4)},
}


def sentences(batch, length):
    texts = [" ".join((TEXT * 10).split()[first:]) for first in range(batch)]
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return dict(tokenizer(texts, truncation=True, max_length=length, return_tensors="np"))


def phonemes():
    return {
        "input_ids": np.int64([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("float32"),
        "speed": np.ones(1, "float32"),
    }


def continuation(seen, new):
    """Feeds of `new` tokens, and the float32 model's cache of the `seen` ones before them."""
    ids = transformers.AutoTokenizer.from_pretrained(checkpoints.SMOLLM2).encode(TEXT * 10)
    past = CHECKPOINTS["smollm2"].inputs[1]
    cache = dict.fromkeys(past.names, np.zeros((*past.shape[:2], 0, past.shape[3]), "float32"))
    if seen:
        feeds = {"input_ids": np.int64([ids[:seen]]), **cache}
        cache = dict(
            zip(cache, onnxruntime.InferenceSession(smollm2()).run(None, feeds)[1:], strict=True)
        )
    return {"input_ids": np.int64([ids[seen : seen + new]]), **cache}


# For each model, a function for each size that gives its feeds.
FEEDS = {
    "minilm": {
        f"{batch}×{length}": functools.partial(sentences, batch, length)  # noqa: RUF001
        for batch, length in [(1, 16), (1, 128), (8, 128)]
    },
    "resnet50": {"1 image": lambda: pictures(1)},
    "kokoro": {"16 phonemes": phonemes},
    "smollm2": {
        "prompt of 32": lambda: continuation(0, 32),
        "next token": lambda: continuation(32, 1),
    },
}
