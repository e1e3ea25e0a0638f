"""Generation with a tokenizer. The tokenizers are small, but decode as the real kinds do."""

import random

import pytest

import tensord
from tensord.text import TextStream, Tokenizer
from tests.support.tiny_decoder import reference_greedy, tiny_decoder

tokenizers = pytest.importorskip("tokenizers")

SPECIAL = ["<s>", "</s>"]
DECODER = tiny_decoder(vocabulary=288)  # more than the tokenizers have, as in a padded model
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def assemble(names, decoder, pre_tokenizer=None, **options):
    vocabulary = {name: number for number, name in enumerate([*SPECIAL, *names])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], **options))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.decoder, tokenizer.pre_tokenizer = decoder, pre_tokenizer
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return tokenizer


def like_gpt2():
    """Tokens are bytes, and a few hold the end of one character and the start of the next."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(two, _)] = splitter.pre_tokenize_str("語😀")
    names = [*sorted(splitter.alphabet()), two[:2], two[2:4], two[4:], two[5:] + two[:1], "Ġthe"]
    return assemble(names, tokenizers.decoders.ByteLevel(), splitter)


def like_llama():
    """SentencePiece, which spells rare characters in bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", "▁the", "▁.", *"abct"]
    steps = tokenizers.decoders
    decoder = [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    splitter = tokenizers.pre_tokenizers.Metaspace()
    return assemble(names, steps.Sequence(decoder), splitter, byte_fallback=True)


def like_t5():
    names = ["▁", "▁the", "▁.", "▁n't", *"abct語😀é"]
    return assemble(names, tokenizers.decoders.Metaspace(), tokenizers.pre_tokenizers.Metaspace())


def in_transformers(tokenizer):
    return pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE
    )


def pieces_of(tokenizer, tokens):
    stream = TextStream(Tokenizer(tokenizer))
    return [*map(stream.add, tokens), stream.flush()]


@pytest.mark.parametrize("make", [like_gpt2, like_llama, like_t5])
def test_the_pieces_add_up_to_the_text_of_all_tokens_whatever_they_are(make):
    tokenizer, draw = make(), random.Random(0)
    size = tokenizer.get_vocab_size()
    phrases = [tokenizer.encode(text).ids for text in ["語😀", "a café", "  b"]]
    phrases += [[0] * 20, *([token] for token in range(size - 8, size + 1))]
    for _ in range(200):
        tokens = []
        for _ in range(draw.randrange(40)):
            tokens += draw.choice(phrases) if draw.random() < 0.8 else [draw.randrange(size)]
        assert "".join(pieces_of(tokenizer, tokens)) == tokenizer.decode(tokens), tokens


def test_a_character_comes_whole_with_its_last_byte():
    tokenizer = like_gpt2()
    tokens = tokenizer.encode("a語😀", add_special_tokens=False).ids
    assert pieces_of(tokenizer, tokens) == ["a", "", "", "語", "", "", "", "😀", ""]


@pytest.mark.parametrize("make", [like_gpt2, like_llama])
@pytest.mark.parametrize("token", [1, 130, 260], ids=["special", "bad byte", "word"])
def test_decoding_takes_linear_time(make, token):
    class Counting:
        decoded = 0
        id_to_token = make().id_to_token

        def decode(self, tokens, tokenizer=make(), **options):  # noqa: B008
            self.decoded += len(tokens)
            return tokenizer.decode(tokens, **options)

    counting = Counting()
    pieces_of(counting, [token] * 1000)
    assert counting.decoded < 20 * 1000


@pytest.mark.parametrize("make", [like_gpt2, like_llama])
@pytest.mark.parametrize("wrap", [lambda same: same, in_transformers], ids=["bare", "transformers"])
def test_text_goes_in_and_comes_out(client, make, wrap):
    model, prompt = client.load(DECODER), make().encode("a cat").ids
    expected = reference_greedy(DECODER, prompt, 40)
    text = make().decode(expected)
    generation = model.generate("a cat", 40, tokenizer=wrap(make()), stop=[])
    pieces = list(generation)
    assert all(pieces)
    assert ("".join(pieces), generation.text, generation.tokens) == (text, text, expected)
    assert model.generate(prompt, 40, tokenizer=wrap(make()), stop=[]).wait().text == text


@pytest.mark.parametrize("wrap", [lambda same: same, in_transformers], ids=["bare", "transformers"])
def test_the_end_of_sequence_token_stops_by_default_and_is_not_in_the_text(client, wrap):
    model, options = client.load(DECODER), {"suppress": [0, *range(2, 288)]}
    generation = model.generate("a", 3, tokenizer=wrap(like_gpt2()), **options)
    assert (list(generation), generation.tokens, generation.finished) == ([], [1], "stop")
    generation = model.generate("a", 3, tokenizer=wrap(like_gpt2()), stop=[], **options)
    assert generation.wait().tokens == [1, 1, 1]


def test_chat_messages_go_through_the_template_and_get_no_second_start_token(client):
    model, messages = client.load(DECODER), [{"role": "user", "content": "hi"}]
    prompt = like_gpt2().encode("user: hi</s>assistant:").ids
    generation = model.generate(messages, 10, tokenizer=in_transformers(like_gpt2()), stop=[])
    assert generation.wait().tokens == reference_greedy(DECODER, prompt, 10)
    with pytest.raises(tensord.InvalidType, match="tokenizer of transformers"):
        model.generate(messages, tokenizer=like_gpt2())
