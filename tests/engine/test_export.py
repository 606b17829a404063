"""What an export keeps, and what it says of itself."""

import json
from unittest import mock

import pytest
import torch
from oracle import edit_config, make_documents, make_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig

import isoshard
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.rounding import round_keeping_update, round_stochastically

DOCUMENTS = make_documents((9, 13, 17, 3, 20, 8, 25))
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def step_and_export(mesh, folder, out, documents=DOCUMENTS, dtype="source", **options):
    model = isoshard.Model(folder, mesh, precision="fp64", **options)
    model.backward(documents)
    isoshard.Optimizer(model, lr=3e-4).step()
    model.export(out, dtype=dtype)
    return dict(model.weights())


@HALVES
def test_every_value_that_the_dtype_holds_stays_bit_equal(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()]
    assert round_stochastically(values.float(), dtype, "w").view(torch.int16).equal(values.view(torch.int16))


@HALVES
@pytest.mark.parametrize("start", [1.0, -0.75, 2.0**-20, 0.0])
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.9])
def test_a_value_goes_to_its_neighbours_in_proportion(dtype, start, fraction):
    near = torch.tensor(start, dtype=dtype)
    far = (near.view(torch.int16) + 1).view(dtype)
    x = (near.double() + fraction * (far.double() - near.double())).expand(701, 503).contiguous()
    rounded = round_stochastically(x, dtype, "w")
    assert ((rounded == near) | (rounded == far)).all()
    moved, deviation = (rounded == far).double(), (fraction * (1 - fraction)) ** 0.5
    assert abs(moved.mean() - fraction) < 4 * deviation / x.numel() ** 0.5
    for dimension in (0, 1):  # No row or column moves together.
        assert moved.mean(dimension).std() < 1.3 * deviation / x.shape[dimension] ** 0.5


@HALVES
@pytest.mark.parametrize("size", [1e-6, 1e-4, 1e-2])
def test_a_known_update_is_kept_in_every_column_with_less_noise(dtype, size):
    generator = torch.Generator().manual_seed(0)
    base = (torch.randn(2999, 401, generator=generator) * torch.logspace(-2, -1, 401)).to(dtype)
    update = size * torch.randn(base.shape, generator=generator)
    update[7], base[7, 0] = 0, -0.0
    exact = base + update
    exact[7] = base[7]
    rounded = round_keeping_update(exact, update, dtype, "w")
    assert rounded[7].view(torch.int16).equal(base[7].view(torch.int16))
    below, above = (torch.nextafter(rounded, torch.full_like(rounded, way)) for way in (-9, 9))
    assert ((below < exact) & (exact < above)).all()
    kept = ((rounded.float() - base) * update).sum(0) / update.square().sum(0)
    assert (kept.mean(), kept.min()) == (pytest.approx(1, abs=0.01), pytest.approx(1, abs=0.25))
    assert (rounded - exact).norm() < 0.8 * (round_stochastically(exact, dtype, "w") - exact).norm()


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_every_layout_exports_the_same_bytes_and_keeps_the_update(on_ranks, tmp_path, options):
    source = make_model(tmp_path / "source", "gpt2", torch.bfloat16, hidden_size=240)
    folder, files = ModelFolder.open(source), set()
    for layout in ("tp=2x2", "pp=2,fsdp=2", "dp=1"):
        exact = on_ranks(step_and_export, layout, folder, tmp_path / layout, **options)[0]
        files.add((tmp_path / layout / "model.safetensors").read_bytes())
    assert len(files) == 1
    before, after = (load_file(path / "model.safetensors") for path in (source, tmp_path / "dp=1"))
    wanted, kept = (
        torch.cat([(weights[name].double() - before[name]).flatten() for name in exact])
        for weights in (exact, after)
    )
    assert 0.95 < kept @ wanted / (wanted @ wanted) < 1.05
    assert (wanted == 0).any()
    assert not kept[wanted == 0].any()


@pytest.mark.parametrize(
    ("name", "dtype"), [("source", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32)]
)
def test_the_config_says_the_dtype_of_the_files(on_ranks, tmp_path, name, dtype):
    source = make_model(tmp_path / "source", "llama", torch.bfloat16)
    edit_config(source, dtype="float64")
    on_ranks(step_and_export, "dp=1", source, tmp_path / "out", dtype=name)
    assert {x.dtype for x in load_file(tmp_path / "out" / "model.safetensors").values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype is dtype
    assert json.loads((tmp_path / "out" / "isoshard.json").read_text())["step"] == 1


def test_an_overflow_is_an_error_on_every_rank_and_leaves_nothing(on_ranks, tmp_path):
    def export(mesh, folder):
        with pytest.raises(isoshard.RunError, match=r"model.norm.weight reaches 7e\+04.*--export-dtype bf16"):
            step_and_export(mesh, folder, tmp_path / "out", dtype="fp16")

    source = make_model(tmp_path / "source", "llama", torch.float32)
    weights = load_file(source / "model.safetensors")
    weights["model.norm.weight"][3] = 7e4
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    on_ranks(export, "dp=4", ModelFolder.open(source))
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_only_the_writer_reads_the_base_of_a_lora_export(on_ranks, tmp_path):
    def names_read(mesh, folder):
        model = isoshard.Model(folder, mesh, lora_rank=2)
        with mock.patch.object(ModelFolder, "read", autospec=True, side_effect=ModelFolder.read) as read:
            model.export(tmp_path / "out")
        return sorted(call.args[1] for call in read.call_args_list)

    folder = ModelFolder.open(make_model(tmp_path / "source", "llama"))
    assert on_ranks(names_read, "dp=2,tp=2", folder) == [sorted(folder.stored), [], [], []]


@pytest.mark.parametrize(
    ("stated", "expected"), [(2, [2, 7]), ([7, 2], [7, 2]), (None, [3, 7]), ("no file", [3, 7])]
)
def test_generation_stops_at_the_tokens_that_ended_the_replies(on_ranks, tmp_path, stated, expected):
    source = make_model(tmp_path / "source", "llama")
    edit_config(source, bos_token_id=5, eos_token_id=3)
    (source / "generation_config.json").write_text(json.dumps({"bos_token_id": 5, "eos_token_id": stated}))
    if stated == "no file":
        (source / "generation_config.json").unlink()
    chats = [isoshard.Document([5, 9, 8, 7], end_tokens=[7])]
    on_ranks(step_and_export, "dp=1", source, tmp_path / "out", chats)
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.bos_token_id, generation.eos_token_id) == (5, expected)
