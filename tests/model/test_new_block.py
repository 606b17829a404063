"""A new kind of block stands in this one file, and trains, verifies and is planned with no other edit."""

import json
from dataclasses import dataclass, replace

import pytest
import ranks
import torch
from oracle import assert_steps_match, load_reference, make_documents, make_model, step_of
from runs import metrics, write_documents
from safetensors.torch import load_file, save_file

import isoshard
from isoshard.model.blocks.block import Block, Footprint
from isoshard.model.blocks.layer import Layer
from isoshard.model.blocks.mlp import MLP
from isoshard.model.blocks.projection import vector
from isoshard.model.families import FAMILIES, llama
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents()


@dataclass(frozen=True)
class ScaledMLP(Block):
    """LayerScale: a learnt gain follows the last product, so recompute has to replay that."""

    mlp: MLP

    is_token_wise = True

    def parts(self):
        return [self.mlp]

    def build(self, parallelism, prefix):
        return _ScaledMLP(self, parallelism, prefix)

    def footprint(self, sizes):
        own = Footprint(weights=vector(sizes), kept=sizes.hidden_values)
        return super().footprint(sizes._replace(ends_layer=False)) + own


class _ScaledMLP(torch.nn.Module):
    def __init__(self, block, parallelism, prefix):
        super().__init__()
        self.mlp = block.mlp.build(parallelism, prefix)
        self.gain = parallelism.tp.weight([(f"{prefix}mlp.gain", (parallelism.hidden,))], "ones")

    def forward(self, x, tokens):
        return self.mlp(x, tokens) * self.gain()


def scaled_llama(config):
    arch = llama.llama(config)
    attention, mlp = arch.layers[0].residuals
    layer = Layer((attention, replace(mlp, branch=ScaledMLP(mlp.branch))))
    return replace(arch, layers=(layer,) * len(arch.layers))


@pytest.fixture
def case(tmp_path, monkeypatch):
    """The folder of such a model, and Transformers' Llama with the same gains put in by hooks."""
    monkeypatch.setitem(FAMILIES, "llama", scaled_llama)
    folder = make_model(tmp_path / "model")
    reference, weights = load_reference(folder), load_file(folder / "model.safetensors")
    for index, layer in enumerate(reference.model.layers):
        layer.mlp.gain = torch.nn.Parameter(torch.randn(30, dtype=torch.float64))
        layer.mlp.register_forward_hook(lambda mlp, _, out: out * mlp.gain)
        weights[f"model.layers.{index}.mlp.gain"] = layer.mlp.gain.detach()
    save_file(weights, folder / "model.safetensors")
    return folder, reference


@pytest.mark.parametrize(
    ("layout", "recompute"), [("tp=2x2", "full"), ("pp=2,tp=2", "most"), ("fsdp=2,cp=2", "selective")]
)
def test_every_gradient(on_ranks, case, layout, recompute):
    result = on_ranks(ranks.step, layout, ModelFolder.open(case[0]), DOCUMENTS, recompute=recompute)[0]
    assert_steps_match(result, step_of(case[1], DOCUMENTS), 1e-9)


def test_it_trains_and_verifies(cli, case, tmp_path):
    def step(mesh, folder):
        model = isoshard.Model(folder, mesh, precision="fp64", recompute="full")
        return model.backward(DOCUMENTS), model.gradients()

    assert isoshard.verify(step, "tp=2", ModelFolder.open(case[0]), device="cpu").passed
    data = write_documents(tmp_path / "data.jsonl", DOCUMENTS)
    assert cli("train", case[0], data, "--out", tmp_path / "run", "--steps", 5, "--lr", 0.01)[0] == 0
    assert metrics(tmp_path / "run")[-1]["loss"] < metrics(tmp_path / "run")[0]["loss"]
    before, after = (load_file(x / "model.safetensors") for x in (case[0], tmp_path / "run" / "model"))
    assert not after["model.layers.1.mlp.gain"].equal(before["model.layers.1.mlp.gain"])


def test_it_is_planned(on_ranks, cli, case):
    def sent(mesh, folder):
        model = isoshard.Model(folder, mesh, precision="fp64", recompute="full")
        before = mesh.job.log.sent
        model.backward([isoshard.Document([1] * 500)] * 2)
        return mesh.job.log.sent - before

    folder = ModelFolder.open(case[0])
    assert folder.architecture.parameters == sum(weight.numel() for weight in case[1].parameters())
    options = "--layout", "tp=2", "--recompute", "full", "--seq-len", 500, "--batch-tokens", 1000
    (row,) = json.loads(cli("plan", case[0], "--devices", 2, "--precision", "fp64", *options, "--json")[1])[
        "rows"
    ]
    # What is left over is the sum of the gradients of the norms, the gains and the biases.
    assert row["bytes_sent"]["tp"] == pytest.approx(sum(on_ranks(sent, "tp=2", folder)) / 2, rel=0.005)
