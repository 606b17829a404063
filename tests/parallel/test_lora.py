"""LoRA, against PEFT."""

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
    reference_loss,
    step_of,
)
from safetensors.torch import load_file

import isoshard
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents()
LORA = {"lora_rank": 3, "lora_alpha": 5.0}


@pytest.fixture(scope="module", params=["llama", "mistral", "gpt2", "bert", "mixtral"])
def case(request, tmp_path_factory):
    """One device's second step, since in the first B is zero, and what it exported before that."""
    folder, out = (
        ModelFolder.open(make_model(tmp_path_factory.mktemp("model"), request.param)),
        tmp_path_factory.mktemp("out"),
    )
    return folder, out, isoshard.run(ranks.second_step, "dp=1", folder, DOCUMENTS, export=out, **LORA)[0]


def test_peft_loads_the_adapter_and_has_the_same_gradients(case):
    folder, out, result = case
    model = peft.PeftModel.from_pretrained(
        load_reference(folder.path), out / "adapter", is_trainable=True
    ).eval()
    loss, norm, gradients = step_of(model, DOCUMENTS)
    renamed = {
        name.removeprefix("base_model.model.").replace(".default", ""): g for name, g in gradients.items()
    }
    assert_steps_match(result, (loss, norm, renamed), 1e-9)
    assert all(gradient.any() for gradient in renamed.values())


def test_the_merged_export_has_the_adapted_loss(case):
    folder, out, (loss, _, _) = case
    assert reference_loss(load_reference(out / "model"), DOCUMENTS).item() == pytest.approx(loss, rel=1e-6)
    assert abs(reference_loss(load_reference(folder.path), DOCUMENTS).item() - loss) > 1e-3


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=4", {}),
        ("tp=3", {"sequence_parallel": False, "recompute": "full"}),
        ("tp=2x3", {"recompute": "selective"}),
        ("cp=2,ulysses=2,dp=2", {"micro_tokens": 20}),
        ("pp=2,fsdp=2,tp=2", {"micro_tokens": 20}),
    ],
)
def test_every_layout(on_ranks, case, tmp_path, layout, options):
    folder, out, expected = case
    result = on_ranks(ranks.second_step, layout, folder, DOCUMENTS, export=tmp_path, **LORA, **options)[-1]
    assert_steps_match(result, expected, 1e-9)
    for file in ("model/model.safetensors", "adapter/adapter_model.safetensors"):
        assert_tensors_match(load_file(tmp_path / file), load_file(out / file), 1e-9)


def test_frozen_weights_cost_only_their_values_and_export_unrounded(tmp_path):
    def main(mesh):
        model = isoshard.Model(source, mesh, precision="bf16", lora_rank=1)
        optimizer = isoshard.Optimizer(model, lr=0)
        model.backward(DOCUMENTS)
        frozen = [bucket for bucket in model.state.buckets if bucket.is_frozen]
        assert all(b.master.data_ptr() == b.values.data_ptr() and not hasattr(b, "_terms") for b in frozen)
        assert not set(frozen) & set(optimizer._moments)
        optimizer.step()
        model.export(tmp_path / "out")
        return sum(bucket.parameters for bucket in model.state.trained)

    source = make_model(tmp_path / "source", dtype=torch.float32)
    assert isoshard.run(main, "dp=1", device="cpu") == [2 * (90 + 2 * 50 + 90 + 3 * 67)]
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "out"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
