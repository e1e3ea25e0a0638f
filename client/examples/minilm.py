"""The pretrained sentence encoder all-MiniLM-L6-v2, for the examples that use it.

It needs `pip install huggingface_hub tokenizers`, and downloads 90 MB the first time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import tensord

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
WIDTH = 384  # of an embedding


def model_path() -> str:
    return hf_hub_download(REPOSITORY, "onnx/model.onnx")


@functools.cache
def load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    return tokenizer


def tokenize(sentences: Sequence[str], prefix: str = "") -> dict[str, NDArray[Any]]:
    """The model's feeds, padded to the longest sentence, with the prefix before their names."""
    encodings = load_tokenizer().encode_batch(list(sentences))
    return {
        f"{prefix}input_ids": np.array([each.ids for each in encodings]),
        f"{prefix}attention_mask": np.array([each.attention_mask for each in encodings]),
        f"{prefix}token_type_ids": np.array([each.type_ids for each in encodings]),
    }


def embed(graph: tensord.Graph, encoder: tensord.Model, prefix: str = "") -> tensord.Symbol:
    """Adds inputs for a batch of sentences, and gives the mean of each one's tokens, normalized."""
    inputs = graph.inputs_like(encoder, prefix)
    tokens = graph.call(encoder, inputs, name="encoder")["last_hidden_state"]
    total = (tokens * inputs["attention_mask"].unsqueeze(2)).sum(axis=1)
    return total / (total * total).sum(axis=1, keepdims=True).sqrt()
