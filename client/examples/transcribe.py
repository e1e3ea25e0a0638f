"""Transcribes a WAV file with Whisper, and prints the text as it comes.

It needs `pip install transformers`, and downloads whisper-tiny, which is 150 MB, the first time.
"""

import argparse
import json
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import transformers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import tensord

Sound: TypeAlias = NDArray[np.float32]

REPOSITORY = "Xenova/whisper-tiny"
RATE = 16000  # the samples a second that Whisper hears
LONGEST_S = 30  # and how much it hears at once


def read_wav(path: str) -> tuple[Sound, int]:
    """The mean of the channels, from -1 to 1, and its samples a second."""
    with wave.open(path) as file:
        width, channels, rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
        data = np.frombuffer(file.readframes(file.getnframes()), np.uint8)
    whole_frames = data[: len(data) - len(data) % (channels * width)].reshape(-1, channels, width)
    if width == 1:  # only these are unsigned
        samples = (whole_frames.astype(np.float32) - 128) / 2**7
    else:  # the top 16 bits are enough
        samples = whole_frames[:, :, -2:].copy().view("<i2").astype(np.float32) / 2**15
    return samples.mean(axis=(1, 2), dtype=np.float32), rate


def split_at_pauses(sound: Sound, rate: int) -> Iterator[Sound]:
    """Parts that Whisper can hear at once. Each ends at the quietest moment of its last third."""
    longest, moment = LONGEST_S * rate, rate // 5
    while len(sound) > longest:
        starts = range(longest * 2 // 3, longest - moment, moment // 4)
        quietest = min(starts, key=lambda start: float(np.abs(sound[start : start + moment]).sum()))
        part, sound = np.split(sound, [quietest + moment // 2])
        yield part
    yield sound


def resample(sound: Sound, rate: int) -> Sound:
    """Through the spectrum, which drops the frequencies that are too high for the new rate."""
    if rate == RATE:
        return sound
    count = max(len(sound) * RATE // rate, 1)
    return (np.fft.irfft(np.fft.rfft(sound), count) * count / len(sound)).astype(np.float32)


class Whisper:
    def __init__(self, client: tensord.Client) -> None:
        self.encoder = client.load(hf_hub_download(REPOSITORY, "onnx/encoder_model.onnx"))
        self.decoder = client.load(hf_hub_download(REPOSITORY, "onnx/decoder_model_merged.onnx"))
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(REPOSITORY)
        self.tokenizer = transformers.WhisperTokenizer.from_pretrained(REPOSITORY)
        config = Path(hf_hub_download(REPOSITORY, "generation_config.json"))
        self.config = json.loads(config.read_text(encoding="utf-8"))

    def transcribe(self, sound: Sound, language: str | None) -> tensord.Generation[str]:
        features = self.extractor(sound, sampling_rate=RATE)["input_features"]
        # The encoder's output stays on the server, and the decoder gets it by name.
        heard = self.encoder.remote({"input_features": features})["last_hidden_state"]
        feeds = {"encoder_hidden_states": heard}
        prompt = [
            self.config["decoder_start_token_id"],
            self.config["lang_to_id"][f"<|{language}|>"] if language else self.detect(feeds),
            self.config["task_to_id"]["transcribe"],
            self.config["no_timestamps_token_id"],
        ]
        return self.decoder.generate(
            prompt,
            self.config["max_length"] - len(prompt),
            tokenizer=self.tokenizer,
            suppress=self.config["suppress_tokens"],
            suppress_first=self.config["begin_suppress_tokens"],
            feeds=feeds,
        )

    def detect(self, feeds: dict[str, tensord.Tensor]) -> int:
        """The token of the language, which is the likeliest of them to follow the start."""
        others = set(range(len(self.tokenizer))) - set(self.config["lang_to_id"].values())
        start = [self.config["decoder_start_token_id"]]
        return int(next(self.decoder.generate(start, 1, suppress=sorted(others), feeds=feeds)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a WAV file of integer samples, at any rate")
    parser.add_argument("--language", help="a code such as en or de (default: detect it)")
    parser.add_argument("--server", help="HOST:PORT or unix:PATH (default: start a private one)")
    options = parser.parse_args()
    try:
        sound, rate = read_wav(options.file)
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"cannot read {options.file} as a WAV file of integer samples: {error}")

    with tensord.connect(options.server) if options.server else tensord.local() as client:
        whisper = Whisper(client)
        if options.language and f"<|{options.language}|>" not in whisper.config["lang_to_id"]:
            parser.error(f"Whisper has no language with the code {options.language}")
        for part in split_at_pauses(sound, rate):
            if part.any():  # Whisper makes up words for silence
                for piece in whisper.transcribe(resample(part, rate), options.language):
                    print(piece, end="", flush=True)
                print()


if __name__ == "__main__":
    main()
