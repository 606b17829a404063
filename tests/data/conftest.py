"""A tiny model with a byte-level tokenizer."""

import shutil

import pytest
from data_rows import prompts_and_targets, write_rows
from oracle import edit_config, make_model
from tokenizer import CALLS, VOCABULARY, add_tokenizer

from isoshard import load_data


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY)


@pytest.fixture
def model(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    add_tokenizer(folder)
    return folder


@pytest.fixture
def load(model):
    """``load(*rows, template=...)`` gives the rows' data set, and each reply's prompt and targets as text."""

    def run(*rows, template=CALLS, seq_len=None, objective="auto", label_names=(), **options):
        tokenizer = add_tokenizer(model, template, **options)
        edit_config(model, vocab_size=len(tokenizer), max_position_embeddings=100_000)
        data = load_data(
            write_rows(model, *rows), model, seq_len=seq_len, objective=objective, label_names=label_names
        )
        return data, prompts_and_targets(data, tokenizer)

    return run
