"""SmolLM2-135M-Instruct, whose 9 heads do not divide by 2, on the demo's chats. Downloads 270 MB."""

import json
from pathlib import Path

import pytest
import ranks
import torch
from oracle import assert_steps_match, reference_step
from transformers import AutoTokenizer

import isoshard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = Path(__file__).parents[1] / "examples" / "chats.jsonl"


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
