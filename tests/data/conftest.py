"""A tiny model with a byte-level tokenizer."""

import shutil

import pytest
from oracle import make_model
from tokenizer import VOCABULARY, add_tokenizer


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY)


@pytest.fixture
def model(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    add_tokenizer(folder)
    return folder
