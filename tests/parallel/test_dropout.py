"""Random numbers by global index: the same run under every layout, and numbers worth the name."""

from itertools import combinations
from unittest import mock

import pytest
import ranks
import torch
from oracle import (
    assert_steps_match,
    assert_tensors_match,
    config_only,
    load_reference,
    make_documents,
    make_model,
    step_of,
)
from plain import plain_mask

import isoshard
from isoshard.kernels.dropout import DropoutSite
from isoshard.kernels.random import key_of
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents((2, 13, 17, 3, 40, 8))
LAYOUTS = ["dp=3", "tp=3", "tp=2x2", "tp=3x2", "dp=2,tp=2x2", "cp=3", "ulysses=4", "cp=2,ulysses=2,tp=2"]


# A resumed run draws its masks by these names, so they are fixed.
SITES = {
    "gpt2": (["transformer.wte"], "transformer.h", ["attention", "ln_1", "ln_2"]),
    "bert": (
        ["bert.embeddings.word_embeddings"],
        "bert.encoder.layer",
        ["attention", "attention.output.LayerNorm", "output.LayerNorm"],
    ),
    "mistral": ([], "model.layers", ["attention"]),
}


def sites_in_order(family):
    first, prefix, inner = SITES[family]
    return first + [f"{prefix}.{layer}.{name}" for layer in range(2) for name in inner]


@pytest.mark.parametrize("family", ["gpt2", "bert", "mistral"])
def test_every_gradient_matches_transformers_given_the_same_masks(on_ranks, tmp_path, family):
    folder = ModelFolder.open(make_model(tmp_path, family, dropout=0.5))
    calls = [(number, site) for number in range(len(DOCUMENTS)) for site in sites_in_order(family)]

    def dropout(x, p, *_, **__):
        document, site = calls.pop(0)
        return x * plain_mask(key_of(key_of(7, 0), site), p, document, x.shape[1:]) / (1 - p)

    with mock.patch("torch.nn.functional.dropout", dropout):
        expected = step_of(load_reference(tmp_path, attn_implementation="eager").train(), DOCUMENTS)
    assert not calls
    assert_steps_match(on_ranks(ranks.step, "dp=1", folder, DOCUMENTS, seed=7)[0], expected, 1e-9)


@pytest.fixture(scope="module", params=["gpt2", "bert", "qwen2"])
def one_device(request, tmp_path_factory):
    path = make_model(tmp_path_factory.mktemp("model"), request.param, dropout=0.5)
    arguments = ModelFolder.open(path, with_weights=False), [DOCUMENTS] * 3, {"lr": 0.5, "kind": "sgd"}
    return arguments, isoshard.run(ranks.train, "dp=1", *arguments, seed=3)[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"micro_tokens": 20, "sequence_parallel": False}])
def test_one_seed_gives_one_run_from_random_weights(on_ranks, one_device, layout, options):
    arguments, (history, weights, _) = one_device
    results = on_ranks(ranks.train, layout, *arguments, seed=3, **options)
    torch.testing.assert_close(results[-1][0], history, rtol=1e-9, atol=0)
    assert_tensors_match(results[-1][1], weights, 1e-9)
    copies = {}
    for _, _, held in results:
        assert all(copies.setdefault(box, value).equal(value) for box, value in held.items())


def test_seeds_and_steps_differ_and_evaluation_drops_nothing(on_ranks, tmp_path):
    def losses(mesh, folder, seed):
        model = isoshard.Model(folder, mesh, precision="fp64", seed=seed)
        found = [model.backward(DOCUMENTS), model.evaluate(DOCUMENTS), model.backward(DOCUMENTS)]
        model.step = 0
        return [*found, model.backward(DOCUMENTS)]

    folder = make_model(tmp_path / "with", "gpt2", dropout=0.5)
    (first, plain, second, again), other = (on_ranks(losses, "dp=1", folder, seed)[0] for seed in (0, 1))
    assert len({first, plain, second, other[0], other[2]}) == 5
    assert again == first
    assert plain == other[1] == on_ranks(losses, "dp=1", make_model(tmp_path / "without", "gpt2"), 0)[0][0]


def centred_mask(rate=0.3, seed=0, step=0, site="a"):
    """By document, position, head and column."""
    documents, positions, heads = (torch.arange(n).view(n, *[1] * k) for n, k in ((8, 3), (64, 2), (8, 1)))
    mask = DropoutSite(rate, key_of(key_of(seed, step), site)).mask(
        (documents, positions, heads), torch.arange(512)
    )
    return (mask.kept(torch.float32) - (1 - rate)) / (rate * (1 - rate)) ** 0.5


def assert_noise(products, sigmas=5):
    """The mean of what should be independent terms with mean 0 and variance 1."""
    assert abs(products.mean().item()) < sigmas / products.numel() ** 0.5


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_keep_rate(rate):
    assert_noise(centred_mask(rate))


def test_sites_steps_and_seeds_are_uncorrelated():
    changes = [{}, {"seed": 1}, {"step": 1}, {"step": 2}, {"site": "b"}, {"seed": 1, "step": 1}]
    for first, second in combinations([centred_mask(**change) for change in changes], 2):
        assert_noise(first * second)


def test_documents_rows_heads_and_columns_are_uncorrelated():
    mask = centred_mask()
    for dim in range(4):
        lines = mask.movedim(dim, 0).flatten(1)
        correlations = (lines @ lines.T / lines.shape[1] ** 0.5).fill_diagonal_(0)
        assert correlations.abs().max() < 5.5
    rows = mask.view(-1, 512)
    assert (rows @ rows.T / 512**0.5).std().item() == pytest.approx((1 + 512 / 4096) ** 0.5, rel=0.01)
    # The corners of a rectangle would give away a hash that is a sum of a row's and a column's part.
    assert_noise(rows[::2, ::2] * rows[1::2, ::2] * rows[::2, 1::2] * rows[1::2, 1::2])
    assert (rows.sum(dim=1) / 512**0.5).std().item() == pytest.approx(1, rel=0.05)


def test_random_weights_have_transformers_scales_and_no_two_are_alike(on_ranks, tmp_path):
    folder = config_only(tmp_path, model_type="gpt2", n_embd=128, n_head=4, n_layer=2, vocab_size=128)
    weights = on_ranks(ranks.train, "tp=2x2", folder, [], {"lr": 0})[0][1]
    corners = []
    for name, weight in weights.items():
        if weight.dim() == 1:
            assert (weight == (".ln_" in name and name.endswith("weight"))).all()
        else:
            assert weight.std().item() == pytest.approx(0.01 if "c_proj" in name else 0.02, rel=0.03)
            corners += [weight[:64, :64].flatten(), weight[64:128, 64:128].flatten()]
    assert torch.corrcoef(torch.stack(corners)).fill_diagonal_(0).abs().max() < 5 / 64


def test_no_rank_builds_more_than_its_part_of_a_random_weight(on_ranks, tmp_path):
    def made(mesh, folder):
        with mock.patch("isoshard.model.initial.fill_normal_", side_effect=lambda out, *_: out) as fill:
            shapes = isoshard.Model(folder, mesh).state.shapes
        return sum(call.args[0].numel() for call in fill.call_args_list), shapes

    counts, shapes = zip(
        *on_ranks(made, "tp=2x2", config_only(tmp_path, model_type="gpt2", n_embd=24)), strict=True
    )
    assert sum(counts) == sum(shape[0] * shape[1] for shape in shapes[0].values() if len(shape) == 2)
