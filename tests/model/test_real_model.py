"""Published models, 1.1 GB to download. SmolLM2-135M-Instruct has 9 heads, which do not divide by 2."""

import json
from pathlib import Path

import pytest
import ranks
import torch
from oracle import assert_steps_match, load_reference, reference_step, step_of
from transformers import AutoTokenizer

import isoshard
from isoshard.model.hf.folder import ModelFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = Path(__file__).parents[2] / "examples" / "chats.jsonl"


@pytest.fixture(scope="module")
def data():
    return isoshard.load_data(CHATS, MODEL)


def test_ids_are_the_templates_and_targets_the_replies(data):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for line, document in zip(CHATS.read_text().splitlines(), data, strict=True):
        messages = json.loads(line)["messages"]
        assert document.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
        assert (
            tokenizer.decode(document.labels[document.labels != -100])
            == messages[-1]["content"] + "<|im_end|>"
        )


def test_every_gradient_at_tp_2(data):
    def on_first_rank(mesh, *args):
        result = ranks.step(mesh, *args)
        return result if mesh.rank == 0 else None

    result, _ = isoshard.run(on_first_rank, "tp=2", MODEL, data[7:10], "fp32", device="cpu")
    # Both sides round to fp32 through 30 layers.
    assert_steps_match(result, reference_step(MODEL, data[7:10], torch.float32), 5e-4)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-bert/bert-base-uncased"])
def test_published_gpt2_and_bert_files_on_a_grid(name, tmp_path):
    """They have old names, stored masks, transposed matrices and weights that the loss does not use."""

    def on_first_rank(mesh, folder, documents):
        result = ranks.step(mesh, folder, documents, "fp32", dropout=False)
        isoshard.Model(folder, mesh, precision="fp32").export(tmp_path / "out")
        return result if mesh.rank == 0 else None

    folder, text = ModelFolder.open(name), "The capital of France is Paris, and that of Italy is Rome."
    ids = AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    documents = [isoshard.Document(part, part) for part in (ids, ids[:5])]
    result = isoshard.run(on_first_rank, "tp=2x2", folder, documents, device="cpu")[0]
    source = load_reference(name, torch.float32)
    assert_steps_match(result, step_of(source, documents), 5e-4)
    torch.testing.assert_close(
        load_reference(tmp_path / "out", torch.float32).state_dict(), source.state_dict(), rtol=0, atol=0
    )
    assert ModelFolder.open(tmp_path / "out").stored.keys() == folder.stored.keys()


def test_verify_passes_on_a_ring_of_tensor_ranks(cli):
    status, stdout, _ = cli("verify", MODEL, CHATS, "--layout", "tp=2,cp=2", "--device", "cpu")
    assert (status, stdout.count("the same")) == (0, 2), stdout
