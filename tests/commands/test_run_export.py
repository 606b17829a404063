"""A run's ``model/``, and ``isoshard export``."""

import json
import shutil
import signal

import pytest
import torch
from oracle import edit_config, load_reference, make_model, reference_loss
from runs import (
    DOCUMENTS,
    assert_same_run,
    assert_same_weights,
    before_step,
    contents,
    metrics,
    write_documents,
)
from safetensors.torch import load_file, save_file
from tokenizer import VOCABULARY, add_tokenizer

import isoshard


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


def stamped_step(export):
    return json.loads((export / "isoshard.json").read_text())["step"]


@pytest.mark.parametrize("options", [[], ["--lora-rank", 2, "--layout", "pp=2"]])
def test_the_last_held_out_loss_is_the_exports(cli, train, inputs, tmp_path, options):
    source, run = make_model(tmp_path / "source", "llama", torch.bfloat16), tmp_path / "run"
    assert train(2, "--eval-data", inputs[1], *options, model=source)[0] == 0
    assert cli("export", run, tmp_path / "same")[0] == 0
    assert contents(tmp_path / "same") == contents(run / "model")
    assert cli("export", run, tmp_path / "exact", "--export-dtype", "fp32")[0] == 0
    rounded, exact = (
        reference_loss(load_reference(folder), DOCUMENTS).item()
        for folder in (run / "model", tmp_path / "exact")
    )
    assert metrics(run)[-1]["eval_loss"] == pytest.approx(rounded, rel=1e-7)
    assert exact != pytest.approx(rounded, rel=1e-5)
    # Scoring the export has left the run's own state alone.
    assert (
        train(3, *options[:2], model=source)[0]
        == train(3, *options[:2], model=source, out="unbroken")[0]
        == 0
    )
    assert_same_run(run, tmp_path / "unbroken")


def test_a_finished_run_is_left_alone(train, inputs, tmp_path):
    options, run = ["--lora-rank", 2, "--eval-data", inputs[1]], tmp_path / "run"
    train(2, *options)
    edit_config(run / "model", use_cache=False)
    (run / "adapter" / "adapter_config.json").write_text("mine")
    before = contents(run)
    status, stderr = train(2, *options)
    assert (status, "is left as it is" in stderr) == (0, True)
    status, stderr = train(2, *options, "--export-dtype", "fp16")
    assert (status, "isoshard export" in stderr) == (2, True)
    assert contents(run) == before
    shutil.rmtree(run / "model")
    assert train(2, *options, "--export-dtype", "fp16")[0] == 0
    assert load_reference(run / "model", "auto").dtype is torch.float16


@pytest.mark.parametrize("is_stamped", [True, False])
def test_an_outdated_model_says_its_step(train, tmp_path, is_stamped):
    model = tmp_path / "run" / "model"
    train(2)
    if not is_stamped:  # An earlier release wrote it.
        (model / "isoshard.json").unlink()
        assert "is left as it is" in train(2)[1]
    with before_step(3, lambda: signal.raise_signal(signal.SIGTERM)):
        status, stderr = train(9)
    assert (status, f"{model} holds step 2" in stderr, stamped_step(model)) == (1, True, 2)
    assert (train(3)[0], stamped_step(model)) == (0, 3)


def test_export_of_an_earlier_step(cli, train, tmp_path):
    train(3, "--save-every", 1)
    train(2, out="shorter")
    assert cli("export", tmp_path / "run", tmp_path / "out", "--step", 2)[0] == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "shorter" / "model")
    status, _, stderr = cli("export", tmp_path / "run", tmp_path / "none", "--step", 1)
    assert (status, "it keeps the steps [2, 3]" in stderr) == (2, True)


def test_a_base_model_tuned_on_chats_stops_at_the_turns_end(cli, train, tmp_path):
    source = make_model(tmp_path / "source", vocab_size=VOCABULARY, eos_token_id=90)
    add_tokenizer(source)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    (document,) = isoshard.load_data(tmp_path / "chat.jsonl", source)
    end = int(document.labels[document.labels != -100][-1])
    assert train(1, model=source, data=tmp_path / "chat.jsonl")[0] == 0
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    for folder in (tmp_path / "run" / "model", tmp_path / "out"):
        assert load_reference(folder).generation_config.eos_token_id == [90, end]


def test_a_wide_export_is_scored_with_its_small_updates(cli, inputs, tmp_path):
    source = make_model(tmp_path / "source", "llama", torch.bfloat16)
    options = "--precision", "bf16", "--steps", 1, "--eval-data", inputs[1], "--lr", 1e-4, "--device", "cpu"
    for dtype in ("bf16", "fp32"):
        arguments = "--out", tmp_path / dtype, "--export-dtype", dtype, "--layout", "dp=1"
        assert cli("train", source, inputs[1], *arguments, *options)[0] == 0
    assert metrics(tmp_path / "fp32")[-1]["eval_loss"] == metrics(tmp_path / "bf16")[-1]["eval_loss"]
    assert not list((tmp_path / "fp32").glob(".*.partial"))


def test_a_finished_run_scores_new_held_out_data(train, inputs, tmp_path):
    other = write_documents(tmp_path / "other.jsonl", DOCUMENTS[:2])
    assert [train(2, "--eval-data", data)[0] for data in (inputs[1], other)] == [0, 0]
    expected = reference_loss(load_reference(tmp_path / "run" / "model"), DOCUMENTS[:2]).item()
    assert metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(expected, rel=1e-7)


def test_a_head_for_several_labels_at_once_is_refused(cli, tmp_path):
    edit_config(model := make_model(tmp_path / "model", labels=3), problem_type="multi_label_classification")
    (tmp_path / "data.jsonl").write_text('{"input_ids": [3, 4], "label": 1}')
    status, _, stderr = cli("train", model, tmp_path / "data.jsonl", "--out", tmp_path / "run")
    assert (status, "multi_label_classification" in stderr) == (2, True)
