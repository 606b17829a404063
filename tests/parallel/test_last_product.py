"""Recompute skips a layer's last product when it can, and never when a gradient needs the result."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from isoshard.kernels.choice import PLAIN
from isoshard.kernels.dropout import DropoutSite, dropout
from isoshard.kernels.gemm.linear import Products
from isoshard.model.blocks.mlp import MLP
from isoshard.options import ModelOptions
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.recompute.policy import RecomputePolicy
from isoshard.parallel.tensor.interface import own_features
from isoshard.parallel.tensor.lora import Lora
from isoshard.parallel.tokens import Rows
from isoshard.parallel.weights import Weight

HIDDEN, UNITS, TOKENS, TILES = 7, 11, 6, 3


def dropped(y, x, gain):
    mask = DropoutSite(0.5, 1).mask((torch.arange(len(y))[:, None],), torch.arange(y.shape[1]))
    return dropout(y, mask, PLAIN)


# What a block may do with its MLP's output y, and whether a gradient then needs y.
ENDINGS = {
    "residual": (lambda y, x, gain: x + y, False),
    "dropout": (dropped, False),
    "gain": (lambda y, x, gain: x + gain * y, True),
    "gate": (lambda y, x, gain: x + (x @ gain).sigmoid()[:, None] * y, True),
    "detached": (lambda y, x, gain: y + gain * (y.detach() > 0), True),
}


def tokens_of(count, holders):
    def tiles(parts):
        return [tokens_of(count // parts, holders)] * parts

    return SimpleNamespace(sizes=[count] * holders, rows=Rows([count] * holders), tiles=tiles)


def gradients_and_products(mesh, mode, ending, place, lora):
    """The ending stands in the ``place`` named: in an untiled layer, in each tile, or after the tiles."""
    torch.manual_seed(mesh.rank)
    options = ModelOptions(precision="fp64", lora_rank=lora and lora.rank, lora_alpha=lora and lora.alpha)
    parallelism = Parallelism(mesh, options, HIDDEN)
    split, features = parallelism.tp, len(own_features(parallelism.tp, parallelism.hidden))
    up, down = (part.build(parallelism, "") for part in MLP(UNITS, names=("up", "down")).parts())
    gradients = []
    for weight in (w for layer in (up, down) for w in layer.modules() if isinstance(w, Weight)):
        weight.value = torch.randn(weight.shape, dtype=torch.float64, requires_grad=True)
        gradients.append(total := torch.zeros(weight.shape, dtype=torch.float64))
        weight.add_gradient = total.add_
        weight.add_product = lambda g, x, _, total=total: total.addmm_(g.t(), x)
    x = torch.randn(TOKENS, features, dtype=torch.float64, requires_grad=True)
    gain = torch.randn(features, dtype=torch.float64, requires_grad=True)
    policy, end, tokens = (
        RecomputePolicy(mode, split),
        ENDINGS[ending][0],
        tokens_of(TOKENS, split.holders.size),
    )

    def block(x, tokens):
        y = down(up(x, tokens).tanh(), tokens)
        return y if place == "after" else end(y, x, gain)

    def layer(x):
        y = policy.run_in_tiles(block, x.sin(), tokens)
        return end(y, x, gain) if place == "after" else y

    calls, tile = Counter(), 99 if place == "whole" else TOKENS * split.sequence.size // TILES
    forward = Products.forward

    def counted(self, x, w, out=None):
        calls[w.data_ptr()] += 1
        return forward(self, x, w, out)

    with (
        mock.patch("isoshard.parallel.recompute.policy.TILE_TOKENS", tile),
        mock.patch.object(Products, "forward", counted),
    ):
        policy.begin_pass(1, x)
        policy.run(layer, x).square().sum().backward()
    return [*gradients, x.grad, gain.grad], calls[down.weight.value.data_ptr()]


@pytest.mark.parametrize("layout", ["tp=1", "tp=2", "tp=2x2"])
@pytest.mark.parametrize("ending", ["gain", "gate", "detached"])
def test_what_follows_the_last_product_gets_its_gradient(on_ranks, layout, ending):
    def compare(mesh):
        for place in ("whole", "tiles", "after"):
            for lora in (None, Lora(2, 3.0)):
                expected, _ = gradients_and_products(mesh, "none", ending, place, lora)
                assert expected[-1].norm() > 0
                for mode in ("selective", "most", "full"):
                    actual, _ = gradients_and_products(mesh, mode, ending, place, lora)
                    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)

    on_ranks(compare, layout)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("lora", [None, Lora(2, 3.0)])
@pytest.mark.parametrize(("place", "runs"), [("whole", 1), ("tiles", TILES)])
def test_the_last_product_is_replayed_only_if_a_gradient_needs_it(on_ranks, ending, lora, place, runs):
    for _, products in on_ranks(gradients_and_products, "tp=2", "full", ending, place, lora):
        assert products == runs * (1 + ENDINGS[ending][1])
