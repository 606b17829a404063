"""The cache of tokens."""

import shutil
from unittest import mock

import pytest
from data_rows import chat, write_rows
from tokenizer import BRACKETS, add_tokenizer

from isoshard import Dataset, load_data


def test_the_cache_is_keyed_on_content_tokenizer_template_and_length(model):
    path = write_rows(model, chat("q", "a"))
    first = load_data(path, model)
    with mock.patch("isoshard.data.store.Encoder", side_effect=AssertionError):
        assert load_data(shutil.copy(path, model.parent / "renamed.jsonl"), model) == first
    assert first.folder.stat().st_mode & 0o077 == 0

    others = [load_data(path, model, seq_len=100), load_data(write_rows(model, chat("q", "b")), model)]
    add_tokenizer(model, BRACKETS)
    others.append(load_data(path, model))
    (model / "tokenizer.json").write_text((model / "tokenizer.json").read_text() + " ")
    others.append(load_data(path, model))
    assert len({data.folder for data in (first, *others)}) == 5


@pytest.mark.parametrize("name", [*Dataset.FILES, "totals.json"])
def test_a_damaged_entry_is_rebuilt(model, name):
    path = write_rows(model, chat("q", "a"), {"text": "b"})
    first = load_data(path, model)
    file = first.folder / name
    sound = file.read_bytes()
    for damaged in (sound[:-8], bytes(len(sound)), b"", None):
        file.unlink()
        if damaged is not None:
            file.write_bytes(damaged)
        assert load_data(path, model) == first
        assert file.read_bytes() == sound
