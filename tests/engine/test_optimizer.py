"""Several steps with the sharded optimizer, against ``torch.optim`` on Transformers' model."""

from unittest import mock

import numpy as np
import pytest
import ranks
import torch
from oracle import assert_tensors_match, load_reference, make_documents, make_model, reference_loss

import isoshard
from isoshard import Document
from isoshard.model.hf.folder import ModelFolder

STEPS = [make_documents(seed=seed) for seed in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    return ModelFolder.open(make_model(path, "qwen3", tie_word_embeddings=True))


@pytest.mark.parametrize("layout", ["tp=3", "dp=3", "dp=2,tp=2"])
@pytest.mark.parametrize(("kind", "clip"), [("adamw", 0.1), ("sgd", 0.1), ("sgd", 0)])
def test_steps_follow_torch_optim(on_ranks, folder, layout, kind, clip):
    reference = load_reference(folder.path)
    before = {name: p.detach().clone() for name, p in reference.named_parameters()}
    groups = [
        {"params": [p for p in reference.parameters() if p.dim() == 2], "weight_decay": 0.3},
        {"params": [p for p in reference.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = (
        torch.optim.SGD(groups, 0.01) if kind == "sgd" else torch.optim.AdamW(groups, 0.01, (0.8, 0.9))
    )
    expected = []
    for documents in STEPS:
        optimizer.zero_grad()
        loss = reference_loss(reference, documents)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), clip or 1e9)
        assert norm > 0.1
        optimizer.step()
        expected.append((loss.item(), norm.item()))

    options = {"kind": kind, "lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.3, "clip": clip}
    history, weights, _ = on_ranks(ranks.train, layout, folder, STEPS, options)[0]
    np.testing.assert_allclose(history, expected, rtol=1e-5)
    # Adam divides each gradient by its own size, which magnifies the reference's fp32 noise in small ones.
    assert_tensors_match(
        {name: weights[name] - before[name] for name in before},
        {name: p.detach() - before[name] for name, p in reference.named_parameters()},
        1e-5 if kind == "sgd" else 1e-2,
    )
    assert_tensors_match(weights, on_ranks(ranks.train, "dp=1", folder, STEPS, options)[0][1], 1e-9)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_copies_stay_bit_equal(on_ranks, folder, precision, sequence_parallel):
    results = on_ranks(
        ranks.train, "dp=2,tp=4", folder, STEPS, {"lr": 0.01}, precision, sequence_parallel=sequence_parallel
    )
    first, other_tensor_rank = results[0][2], results[7][2]
    assert {"q_norm", "k_proj", "input_layernorm", "o_proj"} <= {
        name.split(".")[-2] for name, _ in first.keys() & other_tensor_rank.keys()
    }
    for _, _, held in results:
        for key in first.keys() & held.keys():
            assert torch.equal(held[key], first[key]), key


def test_every_element_has_one_owner(on_ranks, folder):
    def owned(mesh):
        state = isoshard.Model(folder, mesh).state
        return sum(piece.within(b.master).numel() for b in state.buckets for piece in b.pieces())

    assert sum(on_ranks(owned, "dp=2,tp=4")) == load_reference(folder.path).num_parameters()


def test_gradients_set_off_during_backward(on_ranks, folder):
    def events(mesh):
        from isoshard.engine.state.bucket import Bucket, Slot

        model, seen = isoshard.Model(folder, mesh), []
        add, reduce = Slot.add_product, Bucket.reduce
        with (
            mock.patch.object(
                Slot, "add_product", lambda s, *g: (seen.append(("add", s.boxes[0].name)), add(s, *g))
            ),
            mock.patch.object(
                Bucket, "reduce", lambda b: (seen.append(("sum", b.slots[0].boxes[0].name)), reduce(b))
            ),
        ):
            model.backward(STEPS[0])
        return [(kind, name.split(".")[2]) for kind, name in seen if ".layers." in name]

    seen = on_ranks(events, "dp=2")[0]
    assert seen.index(("sum", "1")) < seen.index(("add", "0"))


def test_bf16_keeps_sums_and_weights_in_fp32(on_ranks, folder):
    document = STEPS[0][2]
    once, many = (
        on_ranks(ranks.step, "dp=1", folder, [document] * n, "bf16", micro_tokens=1)[0][2] for n in (1, 256)
    )
    assert_tensors_match(many, once, 1e-2)  # a bf16 sum of 256 equal terms is off by a tenth or more

    fresh = ModelFolder.open(folder.path, with_weights=False)
    _, weights, _ = on_ranks(ranks.train, "dp=2", fresh, STEPS[:1], {"lr": 1e-5}, "bf16")[0]
    assert (weights["model.norm.weight"] - 1).abs().median().item() == pytest.approx(1e-5, rel=0.02)


def test_a_step_without_targets_changes_nothing(on_ranks, folder):
    idle = [Document([1, 2], [-100, -100])]
    options = {"lr": 0.01, "weight_decay": 0.1}
    history, weights, _ = on_ranks(ranks.train, "dp=2", folder, [STEPS[0], idle, STEPS[1]], options)[0]
    assert history[1] == (None, 0)
    assert_tensors_match(weights, on_ranks(ranks.train, "dp=2", folder, STEPS[:2], options)[0][1], 0)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(on_ranks, folder):
    def poisoned(mesh):
        model = isoshard.Model(folder, mesh)
        before = dict(model.weights())
        model.backward(STEPS[0])
        model.state.buckets[0].gradient()[0] = torch.nan
        with pytest.raises(isoshard.RunError, match="nan"):
            isoshard.Optimizer(model, lr=1).step()
        return before, dict(model.weights())

    assert_tensors_match(*on_ranks(poisoned, "dp=2")[0], 0)


def test_random_weights_ignore_the_layout(on_ranks, folder):
    def initial(layout, seed):
        return on_ranks(ranks.train, layout, folder.path, [], {"lr": 0}, init="random", seed=seed)[0][1]

    weights = initial("dp=1", 1)
    assert_tensors_match(initial("dp=2,tp=2", 1), weights, 1e-15)
    matrices = [w.flatten()[:300] for w in (*weights.values(), *initial("dp=1", 2).values()) if w.dim() == 2]
    assert (torch.corrcoef(torch.stack(matrices)) - torch.eye(len(matrices))).abs().max() < 0.3
    assert torch.cat(matrices).std().item() == pytest.approx(0.02, rel=0.03)
    assert weights["model.layers.0.self_attn.q_norm.weight"].eq(1).all()
    assert weights["model.layers.0.self_attn.q_proj.bias"].eq(0).all()
