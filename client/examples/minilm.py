"""The pretrained sentence encoder all-MiniLM-L6-v2, for the examples that use it.

It needs `pip install huggingface_hub tokenizers`, and downloads 90 MB the first time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


def model_path() -> str:
    return hf_hub_download(REPOSITORY, "onnx/model.onnx")


def tokenize(sentences: Sequence[str]) -> dict[str, NDArray[Any]]:
    """The model's feeds, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    encodings = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }
