"""``isoshard verify``, and users' own and stock models."""

import json
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from oracle import FAMILIES, assert_steps_match, config_only, make_documents, make_model, step_of
from runs import write_documents
from safetensors.torch import save_file

import isoshard
from isoshard import InputError
from isoshard.commands import verify as verifying

DOCUMENTS = make_documents()


@pytest.fixture
def verify(cli, on_ranks, monkeypatch):
    """The command, on the ranks that are already there."""
    monkeypatch.setattr(
        "isoshard.commands.launch.run", lambda main, layout, *a, device: on_ranks(main, str(layout), *a)
    )

    def call(*arguments):
        status, stdout, stderr = cli("verify", *arguments, "--device", "cpu", "--json")
        assert stdout, stderr
        return status, json.loads(stdout)

    return call


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_layout_passes(verify, tmp_path, family):
    status, report = verify(make_model(tmp_path, family, dropout=0.1), "--layout", "tp=2,cp=2")
    assert (status, report["passed"], len(report["verdicts"])) == (0, True, 2)


@pytest.mark.parametrize(
    "options",
    [
        ["--precision", "bf16"],
        ["--precision", "fp64"],
        ["--lora-rank", 2],
        ["--init", "random", "--recompute", "full"],
    ],
)
def test_other_options_and_the_users_data(verify, tmp_path, options):
    data = write_documents(tmp_path / "data.jsonl", DOCUMENTS)
    status, report = verify(make_model(tmp_path / "model"), data, "--layout", "pp=2,tp=2", *options)
    assert (status, "6 documents, 71 tokens" in report["notes"][-1]) == (0, True)


def missing_reduction():
    from isoshard.mesh.axis import Pending

    return mock.patch(
        "isoshard.parallel.tensor.megatron.TensorParallel1D.leave", lambda _, term, sizes: Pending(term)
    )


def doubled_gradient():
    from isoshard.parallel.weights import Weight

    add = Weight.add_gradient
    return mock.patch.object(
        Weight, "add_gradient", lambda w, g: add(w, g * (1 + ("model.norm.weight" in w.shapes)))
    )


def dropped_document_mask():
    from isoshard.parallel.context import ring

    attend = ring.attend

    def as_one(q, k, v, block, *rest):
        return attend(q, k, v, block._replace(queries=(len(q),), keys=(len(q),)), *rest)

    return mock.patch.object(ring, "attend", as_one)


@pytest.mark.parametrize(
    ("fault", "harmed"),
    [
        (missing_reduction, "weight"),
        (doubled_gradient, "model.norm.weight"),
        (dropped_document_mask, "weight"),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_planted_fault_is_caught_and_a_weight_named(
    verify, tmp_path, monkeypatch, fault, harmed, precision
):
    sound = verifying._on_layout
    plant = type(fault)(fault.__code__, {"mock": mock})  # travels by value, without this module

    def faulty(*args):
        with plant():
            return sound(*args)

    monkeypatch.setattr(verifying, "_on_layout", faulty)
    status, report = verify(
        make_model(tmp_path), "--layout", "tp=2", "--no-sequence-parallel", "--precision", precision
    )
    wrong = [name for name, error, allowed in report["verdicts"][0]["differences"] if error > allowed]
    assert (status, report["passed"]) == (1, False)
    assert any(name.endswith(harmed) for name in wrong)
    assert fault is not doubled_gradient or wrong == [harmed]


def test_a_model_too_big_for_the_machine_is_shrunk(verify, tmp_path, monkeypatch):
    monkeypatch.setattr(verifying, "host_memory", lambda: 10**9)
    shape = {
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config_only(
        tmp_path, model_type="qwen3", vocab_size=151_936, pad_token_id=151_000, dtype="bfloat16", **shape
    )
    status, report = verify(tmp_path, "--layout", "tp=3")
    assert status == 0
    assert "shrunk: random weights, 2 layers" in report["notes"][0]


def test_the_function_names_a_wrong_gradient_in_any_ranks_result():
    def step(mesh):
        return 1.0, {"right": torch.ones(3), "wrong": torch.ones(3) * (1 + mesh.rank)}

    verdict = isoshard.verify(step, "dp=2", device="cpu")
    assert not verdict
    assert verdict.differences[0][:2] == ("wrong", 1)
    assert "rank 1 of dp=2 against one device: DIFFERENT in 1 of 3" in str(verdict)


@pytest.mark.parametrize(("script", "passes"), [("custom_model.py", 3), ("stock_model.py", 1)])
def test_the_examples(script, passes):
    output = subprocess.check_output(
        [sys.executable, Path(__file__).parents[2] / "examples" / script], text=True
    )
    assert output.count("the same") == passes
    assert "custom" not in script or float(output.split()[-1]) < 1


def test_a_custom_model_against_plain_pytorch(on_ranks, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.embed, self.mix, self.head = (
                layers.embedding("embed"),
                layers.attention("mix", 4, 3),
                layers.head("head"),
            )
            self.up, self.down = layers.linear_in("up", 7), layers.linear_out("down", 7)

        def forward(self, tokens):
            x = self.embed(tokens)
            return self.head(self.down(self.up(x + self.mix(x, tokens), tokens).tanh(), tokens), tokens)

    def step(mesh, documents):
        model = isoshard.CustomModel(
            Net, mesh, vocabulary=97, hidden=10, weights=tmp_path / "w", precision="fp64"
        )
        return model.backward(documents), 0, dict(model.gradients())

    torch.manual_seed(0)
    shapes = {"embed": (97, 10), "head": (97, 10), "up": (7, 10), "down": (10, 7), "mix.out": (10, 12)}
    w = {
        name: torch.randn(shape).double()
        for name, shape in (shapes | {f"mix.{x}": (12, 10) for x in "qkv"}).items()
    }
    save_file({f"{name}.weight": x for name, x in w.items()}, tmp_path / "w")
    loss, w = 0, {name: x.requires_grad_() for name, x in w.items()}
    for document in DOCUMENTS:
        x = w["embed"][document.ids]
        q, k, v = ((x @ w[f"mix.{name}"].T).view(-1, 4, 3).transpose(0, 1) for name in "qkv")
        mixed = (
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            .transpose(0, 1)
            .flatten(1)
        )
        logits = ((x + mixed @ w["mix.out"].T) @ w["up"].T).tanh() @ w["down"].T @ w["head"].T
        loss += torch.nn.functional.cross_entropy(
            logits[:-1], torch.tensor(document.labels[1:]), reduction="sum"
        )
    (loss := loss / sum(document.targets for document in DOCUMENTS)).backward()
    expected = loss.item(), 0, {f"{name}.weight": x.grad for name, x in w.items()}
    for layout in ("fsdp=2,tp=2", "ulysses=2,tp=2x2"):
        assert_steps_match(on_ranks(step, layout, DOCUMENTS)[0], expected, 1e-9)


def test_a_plain_parameter_in_a_custom_model_is_refused(on_ranks):
    with pytest.raises(InputError, match="weight is a plain parameter"):
        on_ranks(
            lambda mesh: isoshard.CustomModel(lambda _: torch.nn.Linear(1, 1), mesh, vocabulary=2, hidden=1),
            "dp=1",
        )


def stock(family, **settings):
    shape = {
        "vocab_size": 97,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(
        family, **shape | special | {"initializer_range": 0.2} | settings
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float64).eval()


GEMMA = {
    "head_dim": 8,
    "num_key_value_heads": 2,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}


@pytest.mark.parametrize(("family", "settings"), [("olmo2", {}), ("gemma3_text", GEMMA), ("gpt_neox", {})])
@pytest.mark.parametrize("documents", [DOCUMENTS, make_documents([2])])
def test_a_stock_decoder_has_its_own_gradients_on_a_ring(on_ranks, family, settings, documents):
    def step(mesh, model):
        loss = isoshard.ContextParallel(model, mesh).backward(documents)
        return loss, 0, {name: weight.grad for name, weight in model.named_parameters()}

    result = on_ranks(step, "cp=2,ulysses=2", stock(family, **settings))[-1]
    loss, _, gradients = step_of(stock(family, **settings), documents)
    assert_steps_match(result, (loss, 0, gradients), 1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gemma2", GEMMA, "gives its attention softcap"),
        ("bloom", {}, "attention interface|cannot honour"),
        (
            "lfm2",
            {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
            "layers of the kind conv",
        ),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "depend on the length"),
    ],
)
def test_what_a_ring_cannot_honour_is_refused(on_ranks, family, settings, reason):
    with pytest.raises(InputError, match=reason):
        on_ranks(lambda mesh: isoshard.ContextParallel(stock(family, **settings), mesh), "cp=1")


def test_a_model_that_mixes_tokens_elsewhere_is_refused(on_ranks):
    model = stock("olmo2")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out.cumsum(1))
    with pytest.raises(InputError, match="mixes tokens outside attention"):
        on_ranks(lambda mesh: isoshard.ContextParallel(model, mesh), "cp=1")


def test_a_custom_model_resumes_and_starts_from_its_export(on_ranks, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.embed, self.norm = layers.embedding("embed"), layers.norm("norm", centred=True)
            self.head = layers.head("head", tied=self.embed)

        def forward(self, tokens):
            return self.head(self.norm(self.embed(tokens), tokens), tokens)

    def loss(mesh, documents, weights=None):
        model = isoshard.CustomModel(Net, mesh, vocabulary=97, hidden=10, weights=weights, precision="fp32")
        optimizer = isoshard.Optimizer(model, lr=0.1)
        with isoshard.Checkpoints(tmp_path / "checkpoints", optimizer) as checkpoints:
            if not weights and not checkpoints.restore():
                model.backward(documents)
                optimizer.step()
                checkpoints.save(True)
                model.export(tmp_path / "out")
        return model.evaluate(documents)

    trained, resumed = (on_ranks(loss, layout, DOCUMENTS)[0] for layout in ("tp=2x2", "cp=3"))
    loaded = on_ranks(loss, "dp=2", DOCUMENTS, tmp_path / "out" / "model.safetensors")[0]
    assert [resumed, loaded] == pytest.approx([trained] * 2, rel=1e-6)
    assert abs(trained - math.log(97)) > 0.01
