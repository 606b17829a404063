"""Lengths, and texts too long to tokenise at once."""

from unittest import mock

import pytest
from data_rows import write_rows
from oracle import make_model

from isoshard import InputError, load_data


def test_text_is_cut_into_pieces_and_other_rows_only_on_request(model):
    path = model.parent / "book.txt"
    path.write_text("abc\n" * 300)
    whole, pieces = load_data(path, model), load_data(path, model, seq_len=100)
    assert [len(document) for document in whole] == [512, 512, 178]
    assert [len(document) for document in pieces] == [100] * 12 + [2]
    assert [i for d in pieces for i in d.ids] == [i for d in whole for i in d.ids]

    rows = write_rows(model, {"input_ids": [1, 2]}, {"input_ids": [3] * 600})
    with pytest.raises(InputError, match=r"line 2: 600 tokens are more than the model's 512 .* --seq-len"):
        load_data(rows, model)
    cut = load_data(rows, model, seq_len=5)
    assert ([len(document) for document in cut], cut.truncated, pieces.truncated) == ([2, 5], 1, 0)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-bert/bert-base-uncased", "sentencepiece"])
def test_a_long_text_in_chunks_has_the_tokens_of_the_whole(tmp_path, name):
    import random

    from tokenizers import Tokenizer, models, normalizers, trainers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    draw = random.Random(0)
    words = [
        "the",
        " quick",
        " brown",
        "  ",
        "\n\n",
        "'s",
        "1234567",
        "é",
        "e\u0301",
        "🙂",
        "你好世界" * 300,
        "=" * 1500,
        " " * 900,
    ]
    text = "".join(draw.choices(words, [60] * 10 + [1] * 3, k=20_000))
    if name == "sentencepiece":  # as Llama 2's: a mark before the text, and no cut into words
        backend = Tokenizer(models.BPE())
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.train_from_iterator(
            text[:30_000].split("\n\n"), trainers.BpeTrainer(vocab_size=200, special_tokens=["</s>"])
        )
        name = make_model(tmp_path / "model", vocab_size=200)
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    (tmp_path / "long.txt").write_text(text)
    with mock.patch("isoshard.data.formats.text_chunks.CHUNK_CHARACTERS", 2000):
        data = load_data(tmp_path / "long.txt", name, seq_len=500)
    expected = tokenizer(text)["input_ids"] + [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
    assert [token for document in data for token in document.ids.tolist()] == expected
    assert {len(document) for document in data[:-1]} == {500}


def test_a_repetitive_text_is_still_cut_into_chunks():
    from transformers import AutoTokenizer

    from isoshard.data.formats.text_chunks import CHUNK_CHARACTERS, text_chunks

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2").backend_tokenizer
    for pattern in ("The quick brown fox. ", "a ", "你好。"):
        cut = text_chunks([pattern * 1000] * 100, lambda text: tokenizer.encode(text).ids)
        assert max(len(chunk.text) for chunk in cut) < 2 * CHUNK_CHARACTERS
