"""Text to tokens and back, through a Hugging Face tokenizer. Neither library is imported."""

from __future__ import annotations

import re
from typing import Any

from .errors import InvalidType

# A `tokenizers.Tokenizer` does not say which token ends a sequence. These are the usual names.
_END_NAMES = (
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|im_end|>",
)
_BYTE_NAME = re.compile(r"<0x[0-9A-Fa-f]{2}>")  # SentencePiece's byte fallback
_CONTEXT_TOKENS = 4  # enough for the longest character, at one byte a token


class Tokenizer:
    """One interface to a tokenizer of transformers, and to a `tokenizers.Tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._is_of_transformers = hasattr(tokenizer, "convert_ids_to_tokens")
        if not self._is_of_transformers and not hasattr(tokenizer, "id_to_token"):
            raise InvalidType(f"a {type(tokenizer).__name__} is not a Hugging Face tokenizer")

    def encode(self, text: str) -> list[int]:
        encoded = self._tokenizer.encode(text)
        return list(encoded if self._is_of_transformers else encoded.ids)

    def encode_chat(self, messages: Any) -> list[int]:
        """The conversation, and the opening of the assistant's answer."""
        if not hasattr(self._tokenizer, "apply_chat_template"):
            raise InvalidType("chat messages need a tokenizer of transformers, for its template")
        text = self._tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False
        )
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        # The clean-up deletes spaces before punctuation, which a stream may have given out by then.
        options = {"clean_up_tokenization_spaces": False} if self._is_of_transformers else {}
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens, **options)
        )

    def end_tokens(self) -> list[int]:
        if self._is_of_transformers:
            tokens = [self._tokenizer.eos_token_id]
        else:
            tokens = [self._tokenizer.token_to_id(name) for name in _END_NAMES]
        return [token for token in tokens if token is not None]

    def name(self, token: int) -> str | None:
        """None for an id past the vocabulary, which a model's padded output may have."""
        lookup = "convert_ids_to_tokens" if self._is_of_transformers else "id_to_token"
        name: str | None = getattr(self._tokenizer, lookup)(token)
        return name

    def is_special(self, token: int) -> bool:
        return not self.decode([token]) and bool(self.decode([token], skip_special_tokens=False))


class TextStream:
    """Decodes tokens as they come, into pieces that add up to the text of them all.

    A token cannot be decoded alone: it may hold part of a character, and SentencePiece drops the
    space before the first word. So each is decoded after the few before it, and gives what it adds
    to their text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._window: list[int] = []  # the latest tokens, without special ones
        self._given = 0  # how many characters of the window's text have been given out

    def add(self, token: int) -> str:
        """The text that is certain now, and was not before."""
        name = self._tokenizer.name(token)
        if name is None or self._tokenizer.is_special(token):
            return ""
        self._window.append(token)
        if _BYTE_NAME.fullmatch(name):
            return ""  # a run of these is decoded as a whole, and one bad byte spoils it all
        text = self._tokenizer.decode(self._window)
        certain = text.removesuffix("\N{REPLACEMENT CHARACTER}")  # perhaps half a character
        piece = certain[self._given :]
        self._given += len(piece)
        if len(self._window) > 4 * _CONTEXT_TOKENS:
            held = len(text) - self._given
            del self._window[:-_CONTEXT_TOKENS]
            self._given = len(self._tokenizer.decode(self._window)) - held
        return piece

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        rest = self._tokenizer.decode(self._window)[self._given :]
        self._given += len(rest)
        return rest
