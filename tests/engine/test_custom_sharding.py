"""A custom model is sharded layer by layer, however its forward calls the layers."""

import pytest
import torch
from oracle import assert_steps_match, make_documents

import isoshard

DOCUMENTS = make_documents()


class Tangled(torch.nn.Module):
    """Its layers run out of order, twice, never, and under recompute."""

    def __init__(self, layers):
        super().__init__()
        self.down, self.up = layers.linear_out("down", 7), layers.linear_in("up", 7, bias=True)
        self.mix, self.unused = layers.attention("mix", 6, 3, kv_heads=3), layers.norm("unused")
        self.embed = layers.embedding("embed")
        self.head = layers.head("head", tied=self.embed)

    def block(self, x, tokens):
        return x + self.down(self.up(x + self.mix(x, tokens), tokens).tanh(), tokens)

    def forward(self, tokens):
        x = self.block(self.embed(tokens) * 30, tokens)
        return self.head(isoshard.recompute(lambda x: self.block(x, tokens), x), tokens)


def custom(mesh, **options):
    return isoshard.CustomModel(Tangled, mesh, vocabulary=97, hidden=10, precision="fp64", **options)


@pytest.mark.parametrize("layout", ["fsdp=3", "fsdp=2,tp=2", "fsdp=2,dp=2"])
@pytest.mark.parametrize("micro_tokens", [9, None])
def test_every_gradient(on_ranks, layout, micro_tokens):
    def step(mesh):
        model = custom(mesh, micro_tokens=micro_tokens)
        return model.backward(DOCUMENTS), 0, dict(model.gradients())

    assert_steps_match(on_ranks(step, layout)[0], on_ranks(step, "dp=1")[0], 1e-9)


def test_only_the_running_layer_and_the_next_are_whole(on_ranks):
    def most_whole(mesh):
        model, counts = custom(mesh), []

        def count(*_):
            counts.append(
                sum(bool(bucket.values.untyped_storage().nbytes()) for bucket in model.state.buckets)
            )

        for unit in model.stages[0].units():
            unit.register_forward_hook(count)
        model.evaluate(DOCUMENTS)
        return max(counts), len(model.state.buckets)

    assert on_ranks(most_whole, "fsdp=3") == [(2, 5)] * 3


def test_options_that_it_cannot_honour_are_refused(on_ranks):
    with pytest.raises(isoshard.InputError, match="neither recompute nor LoRA"):
        on_ranks(custom, "dp=1", recompute="full")


def test_ranks_that_call_different_layers_are_refused(on_ranks):
    class Either(torch.nn.Module):
        def __init__(self, layers, rank):
            super().__init__()
            self.embed, self.head, self.rank = layers.embedding("embed"), layers.head("head"), rank
            self.norms = torch.nn.ModuleList(layers.norm(name) for name in "abcd")

        def forward(self, tokens):
            return self.head(self.norms[1 + self.rank](self.embed(tokens), tokens), tokens)

    def step(mesh):
        model = isoshard.CustomModel(lambda layers: Either(layers, mesh.rank), mesh, vocabulary=97, hidden=10)
        return model.backward(DOCUMENTS)

    with pytest.raises(isoshard.InputError, match="same layers"):
        on_ranks(step, "fsdp=2")
