"""A little model, its data, and a command that trains it."""

import pytest
from oracle import make_model
from runs import DOCUMENTS, OPTIONS, write_documents


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return make_model(folder / "model", "gpt2", dropout=0.2), write_documents(
        folder / "data.jsonl", DOCUMENTS
    )


@pytest.fixture
def train(cli, inputs, tmp_path):
    def call(steps, *options, out="run", model=inputs[0], data=inputs[1]):
        status, _, stderr = cli(
            "train", model, data, *OPTIONS, "--out", tmp_path / out, "--steps", steps, *options
        )
        return status, stderr

    return call
