"""Under LoRA, an end token that the model never learnt has its rows trained too."""

import json

import peft
import pytest
import ranks
import torch
from oracle import (
    assert_steps_match,
    assert_tensors_match,
    load_reference,
    make_documents,
    make_model,
    step_of,
)
from safetensors.torch import load_file, save_file
from tokenizer import VOCABULARY, add_tokenizer
from transformers import AutoModelForCausalLM

import isoshard
from isoshard.model.hf.end_tokens import unlearnt
from isoshard.model.hf.folder import ModelFolder
from isoshard.planning.placement import DataSummary

DOCUMENTS = make_documents(vocabulary=7)


def make_alike(folder, name, rows):
    weights = load_file(folder / "model.safetensors")
    weights[name][rows] = weights[name][rows[0]].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("layout", "tied", "sequence_parallel"),
    [("tp=3", True, False), ("tp=2x2", False, True), ("pp=2,fsdp=2", True, True), ("cp=2,tp=2", False, True)],
)
def test_every_gradient_matches_peft(on_ranks, tmp_path, layout, tied, sequence_parallel):
    base = make_model(tmp_path / "base", "qwen3", vocab_size=7, tie_word_embeddings=tied)
    options = {"lora_rank": 2, "data": DataSummary(9, 1.0, (1, 6)), "sequence_parallel": sequence_parallel}
    loss, norm, gradients = on_ranks(ranks.second_step, layout, base, DOCUMENTS, tmp_path, **options)[0]

    adapted = peft.PeftModel.from_pretrained(
        load_reference(base), tmp_path / "adapter", is_trainable=True, autocast_adapter_dtype=False
    )
    expected_loss, expected_norm, by_peft = step_of(adapted, DOCUMENTS)
    expected = {}
    for name, gradient in by_peft.items():
        name, *is_rows = (
            name.removeprefix("base_model.model.").replace(".default", "").split(".token_adapter")
        )
        rows = {
            f"{name}.{token}.trained_row": row[None] for token, row in zip((1, 6), gradient, strict=False)
        }
        expected |= rows if is_rows else {name: gradient}
    assert sum("trained_row" in name for name in expected) == (2 if tied else 4)
    assert_steps_match((loss, norm, gradients), (expected_loss, expected_norm, expected), 1e-9)
    merged = load_reference(tmp_path / "model").state_dict()
    assert_tensors_match(merged, adapted.merge_and_unload().state_dict(), 1e-9)


def test_only_unlearnt_tokens_are_chosen(tmp_path):
    make_alike(make_model(tmp_path, "qwen3", eos_token_id=[3, 4]), "lm_head.weight", [4, 50])
    assert unlearnt(ModelFolder.open(tmp_path), (3, 4, 5)) == (4, 5)


def test_a_checkpoint_without_the_rows_resumes(on_ranks, tmp_path):
    arguments = make_model(tmp_path / "base", "qwen3", vocab_size=7), DOCUMENTS, tmp_path / "checkpoints"
    on_ranks(ranks.two_more_steps, "dp=1", *arguments, lora_rank=2)
    options = {"lora_rank": 2, "data": DataSummary(9, 1.0, (6,))}
    progress, weights = on_ranks(ranks.two_more_steps, "tp=2", *arguments, **options)[0]
    moved = (weights["lm_head.weight"] != load_reference(arguments[0]).lm_head.weight).any(dim=1)
    assert (progress["to"], moved.nonzero().flatten().tolist()) == (2, [6])


@pytest.mark.parametrize("interface", ["command", "python"])
def test_the_tuned_model_stops(cli, tmp_path, interface):
    base = make_model(tmp_path / "base", "qwen3", torch.float32, vocab_size=VOCABULARY)
    add_tokenizer(base)
    question = [{"role": "user", "content": "Hi"}]
    (tmp_path / "data.jsonl").write_text(
        json.dumps({"messages": [*question, {"role": "assistant", "content": "Ahoy"}]})
    )
    data = isoshard.load_data(tmp_path / "data.jsonl", base)
    (end,) = data.end_tokens
    make_alike(base, "lm_head.weight", [end, *range(VOCABULARY - 9, VOCABULARY)])

    def train(mesh):
        model = isoshard.Model(base, mesh, lora_rank=8, precision="fp32")
        optimizer = isoshard.Optimizer(model, lr=0.02)
        for _ in range(60):
            model.backward(list(data))
            optimizer.step()
        model.export(tmp_path / "run" / "model")

    if interface == "python":
        isoshard.run(train, "dp=1")
    else:
        options = "--lora-rank", 8, "--lr", 0.02, "--steps", 60, "--precision", "fp32"
        assert cli("train", base, tmp_path / "data.jsonl", "--out", tmp_path / "run", *options)[0] == 0
        assert cli("export", tmp_path / "run", tmp_path / "again")[0] == 0
        assert len({(tmp_path / x / "model.safetensors").read_bytes() for x in ("again", "run/model")}) == 1
    tuned, length = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model"), len(data[0])
    ids = torch.tensor(data[0].ids[: list(data[0].labels).index(end)])
    assert tuned(ids[None]).logits[0, -1].softmax(0)[end] > 0.8
    assert tuned.generate(ids[None], max_new_tokens=length, do_sample=False)[0].tolist() == [
        *ids.tolist(),
        end,
    ]
