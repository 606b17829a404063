"""``logprobs``, and any loss of them over groups of documents, under every kind of layout."""

from unittest import mock

import pytest
import torch
from oracle import (
    AtLeast,
    as_stored,
    assert_steps_match,
    load_reference,
    make_documents,
    make_model,
    reference_loss,
)

import isoshard
from isoshard import Document
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = [*make_documents((9, 13, 40, 3, 29, 8, 1)), Document([4] * 5, [-100] * 5)]
GROUPS = [DOCUMENTS[:2], DOCUMENTS[2:5], [], DOCUMENTS[5:7], DOCUMENTS[7:]]


def loss(number, logprobs):
    """It is not linear, and it tells every group, document and target from the others."""
    sums = [(x * torch.arange(1, len(x) + 1)).sum() * (place + 1) for place, x in enumerate(logprobs)]
    return torch.sin(sum(sums) / 99) * (number + 1) if sums else 0.25


def logprobs_of(model, document):
    labels = torch.tensor(document.labels[int(model.config.model_type != "bert") :])
    with AtLeast(model.dtype):
        logits = model(torch.tensor(document.ids)[None]).logits[0, : len(labels)]
    return -torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]


def expected_step(model):
    scores = [[logprobs_of(model, document) for document in group] for group in GROUPS]
    (total := sum(loss(*group) for group in enumerate(scores))).backward()
    gradients = as_stored(model, {name: weight.grad for name, weight in model.named_parameters()})
    return [x.detach() for group in scores for x in group], (total.item(), 0, gradients)


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("llama", "dp=1", {}),
        ("llama", "pp=2,tp=2", {"micro_tokens": 9}),
        ("qwen3", "cp=2,ulysses=2", {"shard_weights": True, "recompute": "full"}),
        ("gpt2", "tp=3", {"sequence_parallel": False}),
        ("bert", "tp=2x2", {}),
        ("mixtral", "ep=2,cp=2", {}),
        ("gemma3_text", "fsdp=2,dp=2", {"micro_tokens": 9}),
    ],
)
@pytest.mark.parametrize("chunk_logits", [200, 10**6])
def test_every_gradient(on_ranks, tmp_path, family, layout, options, chunk_logits):
    def step(mesh, folder):
        model = isoshard.Model(folder, mesh, precision="fp64", **options)
        with mock.patch.multiple("isoshard.parallel.tensor.loss", CHUNK_LOGITS=chunk_logits, LEAST_ROWS=1):
            scores, held_out = model.logprobs(DOCUMENTS), model.evaluate(GROUPS, loss)
            return scores, held_out, (model.backward(GROUPS, loss=loss), 0, dict(model.gradients()))

    scores, held_out, result = on_ranks(step, layout, ModelFolder.open(make_model(tmp_path, family)))[0]
    expected_scores, expected = expected_step(load_reference(tmp_path))
    torch.testing.assert_close(scores, expected_scores, rtol=1e-9, atol=1e-9)
    assert held_out == pytest.approx(expected[0], rel=1e-9)
    assert_steps_match(result, expected, 1e-9)


def test_a_stock_model_takes_the_same_loss(on_ranks, tmp_path):
    def step(mesh, model):
        with AtLeast(torch.float64):
            total = isoshard.ContextParallel(model, mesh).backward(GROUPS, loss=loss)
        return total, 0, {name: weight.grad for name, weight in model.named_parameters()}

    result = on_ranks(step, "cp=3", load_reference(make_model(tmp_path)))[0]
    assert_steps_match(result, expected_step(load_reference(tmp_path))[1], 1e-9)


def test_groups_need_a_loss(tmp_path):
    with pytest.raises(isoshard.InputError, match="need a loss"):
        isoshard.run(lambda mesh: isoshard.Model(make_model(tmp_path), mesh).backward(GROUPS), "dp=1")


def test_a_stock_models_own_dropout_is_off_where_ours_is(on_ranks, tmp_path):
    def losses(mesh, model):
        split = isoshard.ContextParallel(model, mesh)
        return split.evaluate(DOCUMENTS), split.backward(DOCUMENTS, dropout=False), split.backward(DOCUMENTS)

    model = load_reference(make_model(tmp_path, "gpt2", dropout=0.5))
    expected = reference_loss(model, DOCUMENTS).item()
    *plain, dropped = on_ranks(losses, "cp=1", model.train())[0]
    assert plain == pytest.approx([expected] * 2, rel=1e-6)
    assert dropped != pytest.approx(expected, rel=1e-3)
