"""Distillation, against the KL divergence of Transformers' whole logits."""

import math
from dataclasses import replace
from functools import cache

import pytest
import ranks
import torch
from oracle import AtLeast, assert_steps_match, load_reference, make_documents, make_model, step_with_loss
from tokenizer import VOCABULARY, add_tokenizer

import isoshard
from isoshard import Document, InputError
from isoshard.model.hf.folder import ModelFolder
from isoshard.objectives.distill import require_teacher

DOCUMENTS = make_documents()
# A teacher differs in width, depth and heads, and has dropout that must stay off.
TEACHER = {"hidden_size": 28, "num_hidden_layers": 5, "num_attention_heads": 4, "dropout": 0.3}


def reference_step(student, teacher, documents, dtype=torch.float64):
    student, teacher = load_reference(student.path, dtype), load_reference(teacher.path, dtype)
    shift, terms = int(student.config.model_type != "bert"), []
    for document in documents:
        is_target = torch.tensor(document.labels[shift:] != -100)
        with AtLeast(dtype):
            ours, theirs = (
                model(torch.tensor(document.ids)[None]).logits[0, : len(is_target)][is_target].double()
                for model in (student, teacher)
            )
        ours, theirs = ours.log_softmax(-1), theirs.detach()[:, : ours.shape[1]].log_softmax(-1)
        terms.append((theirs.exp() * (theirs - ours[:, : theirs.shape[1]])).sum(-1))
    return step_with_loss(student, torch.cat(terms).mean())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def build(family, has_tokenizer=False, **settings):
        path = make_model(tmp_path_factory.mktemp(family), family, **settings)
        if has_tokenizer:
            add_tokenizer(path)
        return ModelFolder.open(path)

    return build


@pytest.mark.parametrize(
    ("student", "teacher", "layout", "options"),
    [
        ("llama", "gpt2", "dp=1", {}),
        ("llama", "gemma3_text", "dp=1", {"chunk_logits": 200, "micro_tokens": 30}),
        ("gpt2", "qwen2", "tp=3", {"sequence_parallel": False, "recompute": "full", "chunk_logits": 200}),
        ("mistral", "llama", "cp=2,tp=2x2", {"chunk_logits": 200}),
        ("qwen2", "gpt2", "cp=2,ulysses=2,tp=2", {"shard_weights": True}),
        ("llama", "gemma3_text", "pp=2,fsdp=2,tp=2", {"micro_tokens": 20, "recompute": "selective"}),
        ("mixtral", "qwen3_moe", "ep=3", {"micro_tokens": 20}),
        ("qwen3_moe", "llama", "ep=3", {}),
        ("bert", "bert", "pp=2,tp=2x2", {"chunk_logits": 200}),
    ],
)
def test_every_gradient(on_ranks, folder, student, teacher, layout, options):
    models = folder(student), folder(teacher, **TEACHER)
    expected = reference_step(*models, DOCUMENTS)
    for result in on_ranks(ranks.distilled, layout, *models, DOCUMENTS, **options):
        assert_steps_match(result, expected, 1e-9)


@pytest.mark.parametrize(("layout", "options"), [("pp=2,dp=2,cp=2", {"interleave": 2}), ("tp=3", {})])
def test_ranks_without_targets_or_tokens(on_ranks, folder, layout, options):
    models = folder("llama", num_hidden_layers=4), folder("gpt2", **TEACHER)
    documents = [Document([5, 6]), Document([7, 8, 9], [-100] * 3), Document([4]), Document([])]
    result = on_ranks(ranks.distilled, layout, *models, documents, **options)[0]
    assert_steps_match(result, reference_step(*models, documents[:3]), 1e-9)


@pytest.mark.parametrize("sizes", [(VOCABULARY, 300), (450, VOCABULARY)])  # The last rank has only padding.
def test_one_tokenizer_with_other_padding(on_ranks, folder, sizes):
    models = folder("llama", True, vocab_size=sizes[0]), folder("gpt2", True, vocab_size=sizes[1], **TEACHER)
    result = on_ranks(ranks.distilled, "tp=3", *models, DOCUMENTS, chunk_logits=2000)[0]
    assert_steps_match(result, reference_step(*models, DOCUMENTS), 1e-9)


def test_bf16_is_as_accurate_as_transformers_in_bf16(folder):
    models = folder("llama"), folder("gpt2", **TEACHER)
    exact_loss, _, exact = reference_step(*models, DOCUMENTS)

    def error(gradients):
        return math.hypot(*((gradients[name] - exact[name]).norm() for name in exact))

    loss, _, ours = isoshard.run(ranks.distilled, "dp=1", *models, DOCUMENTS, "bf16", chunk_logits=999)[0]
    assert loss == pytest.approx(exact_loss, rel=2**-7)
    assert error(ours) < 1.5 * error(reference_step(*models, DOCUMENTS, torch.bfloat16)[2])


def test_a_model_under_lora_starts_with_nothing_to_learn_from_itself(folder):
    loss, norm, gradients = isoshard.run(
        ranks.distilled, "dp=1", *[folder("qwen3")] * 2, DOCUMENTS, lora_rank=2
    )[0]
    assert all(".lora_" in name for name in gradients)
    assert (loss, norm) == pytest.approx((0, 0), abs=1e-12)


def test_a_teacher_that_does_not_suit_is_refused_with_its_cause(folder, tmp_path):
    student = folder("llama", True, vocab_size=VOCABULARY)
    add_tokenizer(tmp_path / "more", special=["<new>"])
    add_tokenizer(tmp_path / "same", template="{{ messages }}")
    require_teacher(student, replace(student, path=tmp_path / "same"))
    for teacher, cause in [
        (replace(student, path=tmp_path / "more"), "id 260 is '<new>' to it and no token to the model"),
        (folder("llama"), "a vocabulary of 97 and the model one of 260"),
        (folder("bert"), "masked ones"),
        (student.with_scoring_head(["reward"]), "has a scoring head"),
    ]:
        with pytest.raises(InputError, match=cause):
            require_teacher(student, teacher)

    def main(mesh, short):
        model, other = (isoshard.Model(folder("llama"), mesh) for _ in range(2))
        teacher = isoshard.Teacher(short.path, model)
        for call, cause in [
            (lambda: model.backward(DOCUMENTS, teacher), "the teacher .* only 20 positions"),
            (lambda: model.backward([DOCUMENTS[:2]], teacher), "flat list"),
            (lambda: other.evaluate(DOCUMENTS[:2], teacher), "another model"),
        ]:
            with pytest.raises(InputError, match=cause):
                call()

    isoshard.run(main, "dp=1", folder("gpt2", max_position_embeddings=20))
