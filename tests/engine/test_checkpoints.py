"""Saving and restoring from Python."""

import errno
import os
import sys
import threading
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from oracle import (
    assert_tensors_match,
    make_documents,
    make_model,
)
from ranks import two_more_steps
from runs import (
    DOCUMENTS,
)

import isoshard
from isoshard.engine.checkpoint import checkpoints
from isoshard.engine.checkpoint.format import Checkpoint
from isoshard.model.hf import stored
from isoshard.model.hf.folder import ModelFolder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("source"), "gpt2", dropout=0.2)


@pytest.mark.parametrize(("family", "options"), [("mixtral", {}), ("bert", {}), ("llama", {"lora_rank": 2})])
def test_any_layout_resumes_any_other(on_ranks, tmp_path, family, options):
    folder = ModelFolder.open(make_model(tmp_path / "model", family, dropout=0.2))
    layouts = ["tp=2x2", "pp=2,fsdp=2", "ep=3" if family == "mixtral" else "cp=3", "dp=2,tp=4", "dp=1"]
    for index, layout in enumerate(layouts):
        progress, weights = on_ranks(
            two_more_steps, layout, folder, DOCUMENTS, tmp_path / "mixed", **options
        )[-1]
        assert progress == ({"from": 2 * index - 2 or None, "to": 2 * index} if index else None)
        assert_tensors_match(
            weights,
            on_ranks(two_more_steps, "dp=1", folder, DOCUMENTS, tmp_path / "single", **options)[0][1],
            1e-9,
        )
    assert sorted(os.listdir(tmp_path / "mixed")) == ["step-00000009", "step-00000010"]


def test_a_save_in_the_background_holds_its_own_step(source, tmp_path):
    def main(mesh):
        model, go_on = isoshard.Model(source, mesh, precision="fp64"), threading.Event()
        optimizer, write = isoshard.Optimizer(model, lr=0.1), checkpoints.write_safetensors
        with (
            mock.patch.object(checkpoints, "write_safetensors", lambda *a: go_on.wait() and write(*a)),
            isoshard.Checkpoints(tmp_path, optimizer) as store,
        ):
            before = dict(model.weights())
            store.save()
            model.backward(DOCUMENTS)
            optimizer.step()
            assert not any(tmp_path.glob("step-*"))
            go_on.set()
        with pytest.raises(isoshard.InputError, match="restore it first"):
            isoshard.Checkpoints(tmp_path, optimizer).save()
        return before["transformer.wte.weight"]

    expected = isoshard.run(main, "dp=1", device="cpu")[0]
    assert Checkpoint(tmp_path / "step-00000000").whole("transformer.wte.weight").equal(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="counts resident memory as Linux does")
def test_a_400_mb_model_at_fsdp_4_stays_within_its_share(tmp_path):
    """Loading, training, saving, resuming and exporting."""
    from isoshard.commands.bench import Stopwatch
    from isoshard.mesh.machine import peak_memory_mib

    def growth(mesh, folder):
        before, model = peak_memory_mib(mesh.device), isoshard.Model(folder, mesh, precision="fp32")
        optimizer, watch = isoshard.Optimizer(model, lr=1e-4), Stopwatch(model)
        with isoshard.Checkpoints(tmp_path / "checkpoints", optimizer, keep=1) as store:
            for _ in range(2):
                model.backward(make_documents([32] * 4))
                optimizer.step()
            store.save()
            store.restore()
        model.export(tmp_path / "out")
        return (peak_memory_mib(mesh.device) - before) * 2**20, watch.activations or 0

    shape = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 11, "head_dim": 128}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    folder = ModelFolder.open(make_model(tmp_path / "source", "qwen3", torch.float32, **shape, **heads))
    parameters = (folder.path / "model.safetensors").stat().st_size / 4
    assert parameters > 100e6
    share, two_layers, snapshot = 16 * parameters / 4, 2 * 4 * parameters / 11, 12 * parameters / 4
    for grown, activations in isoshard.run(growth, "fsdp=4", folder, device="cpu"):
        print(grown / (share + two_layers + activations + snapshot))
        assert grown < 1.3 * (share + two_layers + activations + snapshot)


@pytest.mark.parametrize("fault", ["slow", "full"])
def test_one_ranks_disk(source, tmp_path, monkeypatch, fault):
    """A slow one is not taken for a hang, and a full one is what the job reports."""

    def main(mesh, folder):
        def write(*args):
            time.sleep(4 if fault == "slow" else 0.2)
            if fault == "full":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*args)

        original, optimizer = (
            checkpoints.write_safetensors,
            isoshard.Optimizer(isoshard.Model(folder, mesh), lr=1),
        )
        checkpoints.write_safetensors = write if mesh.rank == (fault == "full") else original
        with isoshard.Checkpoints(tmp_path, optimizer) as store:
            store.save()

    monkeypatch.setenv("ISOSHARD_TIMEOUT", "2")
    with pytest.raises(isoshard.RunError, match="No space left") if fault == "full" else nullcontext():
        isoshard.run(main, "dp=2", ModelFolder.open(source), device="cpu")
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000000"] * (fault == "slow")


def test_a_save_between_backward_and_step_is_refused(source, tmp_path):
    def main(mesh):
        model = isoshard.Model(source, mesh)
        optimizer = isoshard.Optimizer(model, lr=0.1)
        with isoshard.Checkpoints(tmp_path, optimizer) as store:
            model.backward(DOCUMENTS)
            with pytest.raises(isoshard.InputError, match=r"save after step\(\)"):
                store.save()
            optimizer.step()
            store.save()

    isoshard.run(main, "dp=1", device="cpu")
    assert Checkpoint(tmp_path / "step-00000001").updates == 1


def test_loading_and_restoring_parse_each_file_once(tmp_path):
    def main(mesh, folder):
        optimizer = isoshard.Optimizer(isoshard.Model(folder, mesh), lr=0.1)
        with isoshard.Checkpoints(tmp_path / "checkpoints", optimizer) as store:
            store.save("saved")
            return store.restore()

    folder = make_model(tmp_path / "source", "mixtral")
    with mock.patch.object(stored, "safe_open", side_effect=stored.safe_open) as opened:
        assert isoshard.run(main, "dp=1", folder, device="cpu") == ["saved"]
    assert [call.args[0].name for call in opened.call_args_list] == [
        "model.safetensors",
        "rank-00000.safetensors",
    ]
