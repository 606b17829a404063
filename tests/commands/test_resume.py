"""Resuming a run, and refusing to resume another."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from runs import (
    DOCUMENTS,
    FORMAT_1,
    OPTIONS,
    assert_same_run,
    assert_same_weights,
    contents,
    edit_weight,
    metrics,
    record,
    saved,
    write_documents,
)
from safetensors.torch import load_file, save_file

import isoshard
from isoshard.commands.run_folder import RunFolder
from isoshard.engine.checkpoint.format import manifest_text
from isoshard.model.hf.folder import ModelFolder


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
    train(3)
    before = contents(tmp_path / "run")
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
    assert contents(tmp_path / "run") == before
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


def test_ranks_that_see_another_folder_are_named(on_ranks, tmp_path):
    def claim(mesh):
        with (
            mock.patch("isoshard.commands.run_folder._SIGHT_SECONDS", 0),
            pytest.raises(isoshard.InputError) as raised,
        ):
            RunFolder(tmp_path / str(mesh.rank // 2)).claimed(mesh).__enter__()
        return str(raised.value)

    assert all("ranks [2, 3] do not see" in message for message in on_ranks(claim, "dp=4"))


def test_a_run_of_format_1_exports_and_resumes(cli, train, tmp_path):
    """Written on two ranks and stopped after step 3. These files must never change."""
    shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert_same_weights(tmp_path / "out", FORMAT_1 / "run" / "model")
    status, stderr = train(6, model=FORMAT_1 / "model", data=FORMAT_1 / "data.jsonl")
    assert (status, "resuming after step 3" in stderr) == (0, True)
    assert_same_weights(tmp_path / "run" / "model", FORMAT_1 / "after-step-6")


def test_running_out_of_memory_names_the_remedies(train):
    status, stderr = train(1, "--lora-rank", 10**15)
    assert (status, "memory ran out" in stderr, "--micro-tokens" in stderr) == (1, True, True)


def test_a_resume_keeps_as_many_checkpoints_as_the_run_did(train, tmp_path):
    train(3, "--save-every", 1, "--keep", 4)
    train(5, "--save-every", 1)
    assert saved(tmp_path / "run") == [f"step-0000000{step}" for step in (2, 3, 4, 5)]
    as_if_released = {key: record(tmp_path / "run")[key] for key in ("isoshard_format", "settings", "model")}
    (tmp_path / "run" / "run.json").write_text(json.dumps(as_if_released))
    train(6)
    assert len(saved(tmp_path / "run")) == 4
    train(7, "--keep", 1)
    train(8)
    assert saved(tmp_path / "run") == ["step-00000008"]


def test_a_change_outside_the_fingerprints_samples_is_another_model(cli, train, inputs, tmp_path):
    source = shutil.copytree(inputs[0], tmp_path / "source")
    with mock.patch("isoshard.model.hf.folder._SAMPLE_BYTES", 1):
        assert train(1, "--lora-rank", 2, model=source)[0] == 0
        assert train(2, "--lora-rank", 2, "--layout", "dp=2", model=source)[0] == 0
        fingerprint = ModelFolder.open(source).fingerprint()
        edit_weight(source, "transformer.ln_f.bias", 7, 0.5)
        assert ModelFolder.open(source).fingerprint() == fingerprint
        assert "the model differs" in train(3, "--lora-rank", 2, model=source)[1]
        assert "has changed" in cli("export", tmp_path / "run", tmp_path / "out")[2]


def test_a_cut_off_record_blocks_neither_export_nor_resume(cli, train, tmp_path):
    train(2, "--lora-rank", 2)
    whole = record(tmp_path / "run")
    (tmp_path / "run" / "run.json").write_text(json.dumps(whole)[:50])
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "run" / "model")
    assert train(3, "--lora-rank", 2)[0] == 0
    assert record(tmp_path / "run") == whole


@pytest.mark.parametrize("fault", ["other tokens", "cut-off record"])
def test_a_run_of_format_1_that_cannot_resume_goes_on_from_its_weights(cli, train, tmp_path, fault):
    run, data = shutil.copytree(FORMAT_1 / "run", tmp_path / "run"), FORMAT_1 / "data.jsonl"
    if fault == "other tokens":
        data = tmp_path / "data.jsonl"
        data.write_text((FORMAT_1 / "data.jsonl").read_text() * 2)
    else:
        (run / "run.json").write_text("{")
    status, stderr = train(6, model=FORMAT_1 / "model", data=data)
    assert (status, f"`isoshard export {run} NEW`" in stderr) == (2, True)
    assert ("now give other tokens" in stderr) == (fault == "other tokens")
    assert cli("export", run, tmp_path / "new")[0] == 0
    assert_same_weights(tmp_path / "new", FORMAT_1 / "run" / "model")
    assert train(1, model=tmp_path / "new", data=data, out="further")[0] == 0


def test_a_long_count_of_epochs_is_announced_or_refused(cli, inputs, tmp_path):
    command = "train", *inputs, *OPTIONS, "--out", tmp_path / "run", "--epochs"
    status, _, stderr = cli(*command, 10**8)
    assert (status, "give --steps" in stderr) == (2, True)
    with mock.patch("isoshard.commands.setup._SILENT_SECONDS", 0):
        assert "counting the steps of 2 epochs" in cli(*command, 2)[2]
    assert sum(line["tokens"] for line in metrics(tmp_path / "run")) == 2 * sum(map(len, DOCUMENTS))
