"""Fourier transforms, windows and filter banks."""

import numpy as np

from tests.ops.case_spec import Case, Refusal

SINGLE = ("float32", "float64")


def stft(x, step, window=None, length=None, onesided=1):
    length = len(window) if length is None else length
    frames = np.lib.stride_tricks.sliding_window_view(x @ [1, 1j][: x.shape[-1]], int(length), 1)
    y = np.fft.fft(frames[:, ::step] * (1 if window is None else window))
    return np.stack([y.real, y.imag], -1)[:, :, : length // 2 + 1 if onesided else None]


CASES = [
    Case("DFT", (2, 16, 2)),
    Case("DFT", (3, 1, 1), dtypes=SINGLE),
    Case("DFT", (2, 8, 2), inverse=1, dtypes=SINGLE),
    Case("DFT", (7, 3, 2), None, 0, inverse=1, dtypes=SINGLE),
    Case("DFT", (2, 9, 3, 1), 12, 1, onesided=1, dtypes=SINGLE),
    Case("DFT", (2, 9, 1), 5, dtypes=SINGLE),
    Case("DFT", (2, 5, 2), inverse=1, onesided=1, dtypes=SINGLE),
    Case("DFT", (2, 6, 2), 7, inverse=1, onesided=1, dtypes=SINGLE),
    Refusal("DFT", (2, 8, 3), message="size 3"),
    Refusal("DFT", (2, 8, 2), None, -1, message="last axis"),
    Refusal("DFT", (2, 8, 2), 0, message="length 0"),
    Case("STFT", (2, 23, 1), 3, (10,), oracle=stft),
    Case("STFT", (2, 17, 2), 5, None, 4, onesided=0, oracle=stft, dtypes=SINGLE),
    Refusal("STFT", (1, 8, 1), 2, None, 9, message="signal of 8"),
    Refusal("STFT", (1, 8, 1), 0, (4,), message="frame_step"),
    Case("HannWindow", 10, returns="float32", oracle=lambda n: np.hanning(n + 1)[:-1]),
    Case("HannWindow", 0),
    Case(
        "HammingWindow",
        9,
        periodic=0,
        alpha=0.54,
        beta=0.46,
        returns="float32",
        oracle=lambda n, **_: np.hamming(n),
    ),
    Case("BlackmanWindow", 9, periodic=0, output_datatype=11, oracle=lambda n, **_: np.blackman(n)),
    Refusal("HannWindow", -1, message="size cannot be -1"),
    Case("MelWeightMatrix", 8, 16, 8192, np.float32(0), np.float32(4096)),
    Case("MelWeightMatrix", 20, 400, 16000, np.float32(50), np.float32(7600)),
    Refusal("MelWeightMatrix", 8, 16, 0, np.float32(0), np.float32(1), message="sample_rate"),
]
