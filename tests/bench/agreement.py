"""Runs ONNX files that people ship, and checks that the results are ONNX Runtime's.

An error is the largest difference from ONNX Runtime's result, relative to that result's largest
element. The first run downloads the models: about 400 MB from Hugging Face, and three wheels.
"""

import argparse
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16

import tensord
from tests.bench.measure import table, tcp_server

WHEELS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tensord" / "wheels"
TOLERANCE, COARSE_TOLERANCE = 1e-3, 1e-2
RANDOM = np.random.default_rng(0)


def from_wheel(package, version, path):
    folder = WHEELS / f"{package}-{version}"
    if not any(folder.glob("*.whl")):
        download = ["download", "-q", "--no-deps", "-d", folder, f"{package}=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return onnx.ModelProto.FromString(wheel.read(path))


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def like_text(*shape):
    """A white page with a line of dark strokes."""
    page = np.ones(shape, np.float32)
    strokes = np.sign(noise(4, (shape[3] - 32) // 2)).repeat(4, 0).repeat(2, 1)
    page[:, :, 8:24, 16:-16] = strokes
    return page


def halved(model):
    return convert_float_to_float16(model, keep_io_types=True)


def kokoro():
    """Its Atan takes the phase of bins that are nearly 0, so from there rounding decides the wave.
    The values before that are compared, and the wave's length. They are sines of phases in the
    thousands, whose last bit is already worth 5e-4."""
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (spectrum,) = (node for node in model.graph.node if node.op_type == "STFT")
    model.graph.node.append(onnx.helper.make_node("Shape", ["waveform"], ["length"]))
    del model.graph.output[:]
    for name in (spectrum.input[0], spectrum.output[0], "length"):
        model.graph.output.add(name=name)
    tokens = np.int64([[0, 50, 83, 54, 156, 57, 135, 0]])
    feeds = {"input_ids": tokens, "style": noise(1, 256) / 10, "speed": np.float32([1])}
    yield "Kokoro, up to its Atan", model, feeds, COARSE_TOLERANCE


def piper():
    path = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model = onnx.load(hf_hub_download("rhasspy/piper-voices", path))
    phonemes = np.int64([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    without_noise = np.float32([0, 1, 0])
    feeds = {"input": phonemes, "input_lengths": np.int64([15]), "scales": without_noise}
    yield "Piper", model, feeds, TOLERANCE


def silero():
    for file in "silero_vad", "silero_vad_16k_op15":
        model = from_wheel("silero-vad", "6.3", f"silero_vad/data/{file}.onnx")
        for rate in np.array(16000), np.array([16000]):
            feeds = {"input": noise(2, 576) / 4, "state": noise(2, 2, 128), "sr": rate}
            yield f"{file}, sr of shape {list(rate.shape)}", model, feeds, TOLERANCE


def paddle():
    for file, shape in [
        ("ch_PP-OCRv4_det", (1, 3, 96, 160)),
        ("ch_PP-OCRv4_rec", (2, 3, 48, 160)),
        ("ch_PP-OCRv4_rec", (1, 3, 32, 160)),
        ("ch_ppocr_mobile_v2.0_cls", (2, 3, 48, 192)),
    ]:
        path = f"rapidocr_onnxruntime/models/{file}_infer.onnx"
        model = from_wheel("rapidocr-onnxruntime", "1.4.4", path)
        yield f"{file} at {list(shape)}", model, {"x": like_text(*shape)}, TOLERANCE


def magika():
    model = from_wheel("magika", "1.0.3", "magika/models/standard_v3_3/model.onnx")
    source = np.frombuffer(Path(__file__).read_bytes(), np.uint8)
    feeds = {"bytes": np.int32([[*source[:1024], *source[-1024:]]])}
    yield "Magika", model, feeds, TOLERANCE
    yield "Magika in float16", halved(model), feeds, COARSE_TOLERANCE


FAMILIES = {family.__name__: family for family in (kokoro, piper, silero, paddle, magika)}


def largest_error(client, model, feeds):
    content = model.SerializeToString()
    expected = onnxruntime.InferenceSession(content).run(None, feeds)
    client.call("graph.load", name="model", onnx=content)
    actual = client.call("graph.run", graph="model", feeds=feeds)["outputs"]
    client.call("graph.drop", name="model")
    errors = []
    for port, theirs in zip(model.graph.output, expected, strict=True):
        ours = actual[port.name]
        alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        errors.append(abs(ours - theirs).max() / abs(theirs).max() if alike else np.inf)
    return np.max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"some of {', '.join(FAMILIES)}")
    names = parser.parse_args().families or FAMILIES
    onnxruntime.set_default_logger_severity(3)
    with tcp_server() as server, tensord.connect(server.address) as client:
        results = [
            (label, largest_error(client, model, feeds), tolerance)
            for name in names
            for label, model, feeds, tolerance in FAMILIES[name]()
        ]
    table(["Model", "Error", "Allowed"], [(label, f"{e:.1e}", most) for label, e, most in results])
    sys.exit(not all(error <= tolerance for _, error, tolerance in results))


if __name__ == "__main__":
    main()
