"""Mixtures of experts: ``ep``, routing's corner cases, and the balancing loss."""

from unittest import mock

import numpy as np
import pytest
import ranks
import torch
from oracle import (
    AtLeast,
    as_stored,
    assert_steps_match,
    assert_tensors_match,
    edit_config,
    load_reference,
    make_documents,
    make_model,
    reference_loss,
    reference_step,
)
from safetensors.torch import load_file, save_file

import isoshard
from isoshard import Document, InputError
from isoshard.kernels.choice import PLAIN
from isoshard.kernels.gemm.grouped import Grouped
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents()
LAYOUTS = [
    "ep=2",
    "ep=3",
    "ep=4",
    "ep=2,tp=3",
    "ep=2,tp=2x2",
    "ep=2,cp=3",
    "dp=2,ep=2",
    "ep=2,ulysses=2,fsdp=2",
    "pp=2,ep=2",
]


@pytest.fixture(
    scope="module", params=[("mixtral", {}), ("qwen3_moe", {}), ("qwen3_moe", {"norm_topk_prob": True})]
)
def case(request, tmp_path_factory):
    family, settings = request.param
    folder = ModelFolder.open(make_model(tmp_path_factory.mktemp(family), family, **settings))
    return (
        folder,
        reference_step(folder.path, DOCUMENTS),
        isoshard.run(ranks.step, "dp=1", folder, DOCUMENTS)[0],
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options", [{}, {"sequence_parallel": False, "micro_tokens": 16, "recompute": "most"}]
)
def test_every_gradient(on_ranks, case, layout, options):
    folder, transformers, one_device = case
    for result in on_ranks(ranks.step, layout, folder, DOCUMENTS, **options):
        assert_steps_match(result, transformers, 1e-9)
        assert_steps_match(result, one_device, 1e-9)


@pytest.mark.parametrize("layout", ["ep=2", "ep=2,tp=2", "ep=2,tp=2x2"])
def test_all_tokens_go_to_one_ranks_experts(on_ranks, tmp_path, layout):
    def step(mesh, *args):
        model = isoshard.Model(args[0], mesh, precision="fp64")
        model.backward(args[1])
        return model.expert_tokens, ranks.step(mesh, *args)

    weights = load_file(make_model(tmp_path, "mixtral") / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 1000  # feature 0 then outweighs the rest in every layer
    for layer in (0, 1):
        weights[f"model.layers.{layer}.block_sparse_moe.gate.weight"][:, 0] = torch.tensor(
            [1, 1.1, -1, -1, -1]
        )
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    load, result = on_ranks(step, layout, ModelFolder.open(tmp_path), DOCUMENTS)[-1]
    assert load == [[70, 70, 0, 0, 0]] * 2
    assert_steps_match(result, reference_step(tmp_path, DOCUMENTS), 1e-9)


@pytest.fixture(scope="module")
def with_balancing(tmp_path_factory):
    """The reference is Transformers' own balancing loss, taken for one layer and one document at a time."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    path = make_model(tmp_path_factory.mktemp("balancing"), "mixtral", router_aux_loss_coef=0.7)
    documents, model = [*DOCUMENTS, Document([5] * 9, [-100] * 9)], load_reference(path)
    loss, aux_loss = reference_loss(model, documents), 0
    with AtLeast(torch.float64):
        for document in documents:
            share = len(document) / sum(map(len, documents))
            for logits in model(torch.tensor(document.ids)[None], output_router_logits=True).router_logits:
                aux_loss += load_balancing_loss_func((logits,), 5, 2) * share / 2
    (loss + 0.7 * aux_loss).backward()
    gradients = as_stored(model, {name: weight.grad for name, weight in model.named_parameters()})
    arguments = ModelFolder.open(path), documents
    return (
        arguments,
        (loss.item(), aux_loss.item(), gradients),
        isoshard.run(ranks.balancing_step, "dp=1", *arguments)[0],
    )


@pytest.mark.parametrize("layout", [*LAYOUTS, "tp=3x2", "cp=2,tp=2"])
@pytest.mark.parametrize(
    "options",
    [{}, {"micro_tokens": 16, "recompute": "full"}, {"sequence_parallel": False, "recompute": "selective"}],
)
def test_the_balancing_loss_is_the_same_in_every_layout(on_ranks, with_balancing, layout, options):
    arguments, transformers, one_device = with_balancing
    result = on_ranks(ranks.balancing_step, layout, *arguments, **options)[-1]
    assert_steps_match(result, transformers, 1e-9)
    assert_steps_match(result, one_device, 1e-9)
    assert result[3] == one_device[3]
    assert [sum(layer) for layer in result[3]] == [2 * 80] * 2


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts_load_and_transformers_loads_the_export(on_ranks, tmp_path, family):
    source = make_model(tmp_path / "source", family, save={"save_original_format": False})
    assert any(tensor.dim() == 3 for tensor in load_file(source / "model.safetensors").values())
    folder = ModelFolder.open(source)
    assert_steps_match(
        on_ranks(ranks.step, "ep=2,tp=2", folder, DOCUMENTS)[0], reference_step(source, DOCUMENTS), 1e-9
    )
    _, weights, _ = on_ranks(ranks.train, "ep=3", folder, [DOCUMENTS], {"lr": 0.1}, export=tmp_path / "out")[
        0
    ]
    exported = load_reference(tmp_path / "out")
    assert_tensors_match(weights, as_stored(exported, dict(exported.named_parameters())), 0)


def test_no_two_random_experts_are_alike(on_ranks, tmp_path):
    folder = ModelFolder.open(make_model(tmp_path, "mixtral"), with_weights=False)
    weights, single = (
        on_ranks(ranks.train, layout, folder, [], {"lr": 0})[0][1] for layout in ("ep=3", "dp=1")
    )
    assert_tensors_match(weights, single, 0)
    assert len({w.sum().item() for name, w in weights.items() if "experts" in name}) == 2 * 5 * 3


def test_what_cannot_be_honoured_is_refused(on_ranks, tmp_path):
    with pytest.raises(InputError, match="5 experts, so ep=6"):
        on_ranks(ranks.step, "ep=6", ModelFolder.open(make_model(tmp_path, "mixtral")), DOCUMENTS)
    edit_config(tmp_path, router_jitter_noise=0.1)
    with pytest.raises(InputError, match="router_jitter_noise"):
        ModelFolder.open(tmp_path)


def test_pytorchs_grouped_product_gives_what_the_loop_does():
    torch.manual_seed(0)
    products = Grouped(np.array([[3, 1, 20], [0, 9, 1]]), torch.device("cpu"), PLAIN)
    x, g, w = (
        products.arrange(torch.randn(34, 16)),
        products.arrange(torch.randn(34, 8)),
        torch.randn(3 * 8, 16),
    )

    def all_three():
        return products.forward(x, w), products.dgrad(g, w), products.wgrad(g, x)

    with mock.patch("isoshard.kernels.gemm.grouped._is_fused", return_value=True):
        fused = all_three()
    torch.testing.assert_close(fused, all_three())
