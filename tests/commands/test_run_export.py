"""A run's ``model/``, and ``isoshard export``."""

import shutil

import torch
from oracle import edit_config, load_reference, make_model
from runs import assert_same_weights
from safetensors.torch import load_file, save_file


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
