"""Saving, resuming, stopping and exporting."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracle import assert_tensors_match, edit_config, load_reference, make_documents, make_model
from ranks import two_more_steps
from runs import assert_same_run, assert_same_weights, metrics, write_documents
from safetensors.torch import load_file, save_file

import isoshard
from isoshard.commands.run_folder import RunFolder
from isoshard.engine.checkpoint import checkpoints
from isoshard.engine.checkpoint.format import Checkpoint, manifest_text
from isoshard.model.hf.folder import ModelFolder

DOCUMENTS = make_documents((9, 13, 17, 3, 20, 8, 25))
OPTIONS = [
    "--precision",
    "fp64",
    "--batch-tokens",
    30,
    "--device",
    "cpu",
    "--lr",
    0.01,
    "--schedule",
    "constant",
]
FORMAT_1 = Path(__file__).parents[1] / "format1"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return make_model(folder / "model", "gpt2", dropout=0.2), write_documents(
        folder / "data.jsonl", DOCUMENTS
    )


@pytest.fixture
def train(cli, inputs, tmp_path):
    def call(steps, *options, out="run", model=inputs[0], data=inputs[1]):
        status, _, stderr = cli(
            "train", model, data, *OPTIONS, "--out", tmp_path / out, "--steps", steps, *options
        )
        return status, stderr

    return call


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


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


def test_a_resume_in_the_second_epoch_on_another_layout_gives_the_unbroken_run(train, tmp_path):
    assert train(9, out="unbroken")[0] == train(6, "--save-every", 1, "--keep", 3)[0] == 0
    assert saved(tmp_path / "run") == [f"step-0000000{step}" for step in (4, 5, 6)]
    (tmp_path / "run" / "model" / "model.safetensors.bak").write_text("mine")
    (tmp_path / "run" / "model" / "link").symlink_to("nowhere")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "loss": 1}\n{"step": 8, "lo')
    status, stderr = train(9, "--layout", "pp=2,tp=2", "--recompute", "full", "--micro-tokens", 10)
    assert status == 0
    assert "resuming after step 6" in stderr
    assert "the rest now follow the schedule for 9" in stderr
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert (tmp_path / "run" / "model" / "model.safetensors.bak").read_text() == "mine"
    assert (tmp_path / "run" / "model" / "link").is_symlink()
    assert train(9)[0] == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_any_other_change_is_refused_by_name_and_changes_nothing(train, inputs, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("[!.]*") if path.is_file()}

    train(3)
    before = contents()
    for option, value in [
        ("--lr", 0.02),
        ("--seed", 1),
        ("--batch-tokens", 31),
        ("--precision", "fp32"),
        ("--lora-rank", 1),
    ]:
        status, stderr = train(4, option, value)
        assert (status, f"{option} was" in stderr, f"is now {value}" in stderr) == (2, True, True)
    assert "past the 2 asked for" in train(2)[1]
    assert "the data differs" in train(4, data=write_documents(tmp_path / "other.jsonl", DOCUMENTS[::-1]))[1]
    other = shutil.copytree(inputs[0], tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["transformer.ln_f.bias"][0] += 1
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    assert "the model differs" in train(4, model=other)[1]
    assert contents() == before
    moved = shutil.copytree(inputs[0], tmp_path / "moved"), shutil.copy(inputs[1], tmp_path / "moved.jsonl")
    assert train(4, "--precision", "auto", model=moved[0], data=moved[1])[0] == 0


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def drop_a_piece(path):
    manifest = json.loads(path.read_text())
    del manifest["sha256"], manifest["files"]["rank-00000.safetensors"]["pieces"][0]
    path.write_text(manifest_text(manifest))


@pytest.mark.parametrize(
    ("file", "damage", "named"),
    [
        ("rank-00000.safetensors", flip_a_bit, "does not match its checksum"),
        ("rank-00000.safetensors", Path.unlink, "is missing"),
        ("manifest.json", lambda path: path.write_text(path.read_text()[:-5]), "cannot be read"),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace('"updates": 4', '"updates": 5')),
            "checksum",
        ),
        ("manifest.json", drop_a_piece, "values of"),
    ],
)
def test_a_damaged_newest_is_named_and_the_one_before_used(train, tmp_path, file, damage, named):
    train(4, "--save-every", 2)
    shutil.copytree(tmp_path / "run", tmp_path / "unbroken")
    damage(tmp_path / "run" / "checkpoints" / "step-00000004" / file)
    status, stderr = train(4)
    assert (status, "step-00000004 is damaged" in stderr, named in stderr, "using step 2" in stderr) == (
        0,
        True,
        True,
        True,
    )
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert saved(tmp_path / "run")[1:] == ["step-00000002", "step-00000004"]


def test_a_run_is_never_begun_again_for_want_of_a_readable_checkpoint(train, tmp_path):
    train(2)
    manifest = tmp_path / "run" / "checkpoints" / "step-00000002" / "manifest.json"
    for text, message in [
        (manifest.read_text().replace('"format": 1', '"format": 2'), "upgrade"),
        ("", "no sound"),
    ]:
        manifest.write_text(text)
        status, stderr = train(3)
        assert (status, message in stderr, len(metrics(tmp_path / "run"))) == (2, True, 2)
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    assert "a trained model but no checkpoint" in train(1)[1]
    assert len(metrics(tmp_path / "run")) == 2


def test_a_save_in_the_background_holds_its_own_step(inputs, tmp_path):
    def main(mesh):
        model, go_on = isoshard.Model(inputs[0], mesh, precision="fp64"), threading.Event()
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


@pytest.mark.parametrize("victim", ["rank-00000.safetensors", "model.safetensors"])
def test_a_full_disk_costs_nothing_earlier(train, tmp_path, victim):
    def full(path, *args):
        if Path(path).name == victim:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open(path, *args)

    train(2, "--keep", 1)
    model = (tmp_path / "run" / "model" / "model.safetensors").read_bytes()
    with mock.patch("isoshard.model.hf.safetensors.open", full, create=True):
        status, stderr = train(4, "--keep", 1)
    assert (status, "Traceback" in stderr) == (1, False)
    assert f"cannot write {tmp_path / 'run'}" in stderr
    assert "No space left" in stderr
    assert saved(tmp_path / "run") == ["step-00000002" if "rank" in victim else "step-00000004"]
    assert (tmp_path / "run" / "model" / "model.safetensors").read_bytes() == model
    assert not any((tmp_path / "run").rglob("*.partial"))
    assert train(4)[0] == 0


@pytest.mark.parametrize("rate", [1e30, 1e39])
def test_what_is_not_finite_reaches_no_checkpoint(train, tmp_path, rate):
    status, stderr = train(9, "--precision", "fp32", "--lr", rate, "--save-every", 1)
    assert (status, "try a lower rate" in stderr, (tmp_path / "run" / "model").exists()) == (1, True, False)
    files = list((tmp_path / "run").glob("checkpoints/*/*.safetensors"))
    assert len(files) == (rate < 1e38)
    assert all(x.isfinite().all() for file in files for x in load_file(file).values())


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg), (signal.SIGTERM, os.killpg)]
)
def test_a_signal_saves_and_stops_and_no_other_job_gets_in(train, inputs, tmp_path, number, send):
    command = [
        "-m",
        "isoshard",
        "train",
        *inputs,
        *OPTIONS,
        "--out",
        tmp_path / "run",
        "--steps",
        10**6,
        "--warmup",
        0,
    ]
    command = [sys.executable, *map(str, command), "--layout", "pp=2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as job:
        try:
            while not ((tmp_path / "run" / "metrics.jsonl").exists() and metrics(tmp_path / "run")):
                assert job.poll() is None
                time.sleep(0.02)
            with mock.patch("isoshard.commands.run_folder._SIGHT_SECONDS", 0):
                status, stderr = train(5, "--warmup", 0)
            assert (status, "another job is running" in stderr) == (2, True)
            send(job.pid, number)
            job.stderr.close()  # as when the signal also ends a tee
            assert job.wait(60) == 1
        finally:
            job.kill()
    steps = len(metrics(tmp_path / "run"))
    assert saved(tmp_path / "run") == [f"step-{steps:08}"]
    assert train(steps + 1, "--warmup", 0)[0] == train(steps + 1, "--warmup", 0, out="unbroken")[0] == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_ranks_that_see_another_folder_are_named(on_ranks, tmp_path):
    def claim(mesh):
        with (
            mock.patch("isoshard.commands.run_folder._SIGHT_SECONDS", 0),
            pytest.raises(isoshard.InputError) as raised,
        ):
            RunFolder(tmp_path / str(mesh.rank // 2)).claimed(mesh).__enter__()
        return str(raised.value)

    assert all("ranks [2, 3] do not see" in message for message in on_ranks(claim, "dp=4"))


def test_export_needs_only_the_runs_folder(cli, train, tmp_path):
    source = make_model(tmp_path / "source", "bert", torch.bfloat16)
    weights = load_file(source / "model.safetensors") | {"bert.pooler.dense.bias": torch.ones(30)}
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    train(2, model=source)
    shutil.rmtree(source)
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    files = [
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("out", "run/model")
    ]
    assert files[0] == files[1]
    assert load_reference(tmp_path / "out", "auto").dtype is torch.bfloat16
    for arguments, message in [(("run", "out"), "already in use"), (("out", "new"), "not a run's folder")]:
        status, _, stderr = cli("export", *(tmp_path / name for name in arguments))
        assert (status, message in stderr) == (2, True)


def test_export_of_a_lora_run(cli, train, inputs, tmp_path):
    source = shutil.copytree(inputs[0], tmp_path / "source")
    train(1, "--lora-rank", 2, model=source)
    source = source.rename(tmp_path / "moved")
    train(2, "--lora-rank", 2, model=source)
    assert cli("export", tmp_path / "run", tmp_path / "merged")[0] == 0
    assert_same_weights(tmp_path / "merged", tmp_path / "run" / "model")
    edit_config(source, layer_norm_epsilon=1.0)
    assert "has changed" in cli("export", tmp_path / "run", tmp_path / "again")[2]
    assert cli("export", tmp_path / "run", tmp_path / "adapter", "--adapter")[0] == 0
    files = [
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("adapter", "run/adapter")
    ]
    assert files[0] == files[1]


def test_a_mixtures_metrics(train, tmp_path):
    assert train(2, model=make_model(tmp_path / "source", "mixtral", router_aux_loss_coef=0.1))[0] == 0
    for line in metrics(tmp_path / "run"):
        assert 2 <= line["aux_loss"] < 5
        assert [1 <= load <= 2.5 for load in line["expert_load"]] == [True, True]


def test_a_run_of_format_1_exports_and_resumes(cli, train, tmp_path):
    """Written on two ranks and stopped after step 3. These files must never change."""
    shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert_same_weights(tmp_path / "out", FORMAT_1 / "run" / "model")
    status, stderr = train(6, model=FORMAT_1 / "model", data=FORMAT_1 / "data.jsonl")
    assert (status, "resuming after step 3" in stderr) == (0, True)
    assert_same_weights(tmp_path / "run" / "model", FORMAT_1 / "after-step-6")


def test_kills_at_random_moments():
    command = [sys.executable, Path(__file__).parents[1] / "support" / "kills.py", "4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "the runs are the same" in done.stdout, done.stderr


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
def test_one_ranks_disk(inputs, tmp_path, monkeypatch, fault):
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
        isoshard.run(main, "dp=2", ModelFolder.open(inputs[0]), device="cpu")
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000000"] * (fault == "slow")


def test_running_out_of_memory_names_the_remedies(train):
    status, stderr = train(1, "--lora-rank", 10**15)
    assert (status, "memory ran out" in stderr, "--micro-tokens" in stderr) == (1, True, True)
