"""The commands, as users run them."""

import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from oracle import assert_tensors_match, load_reference, make_documents, make_model, reference_loss
from runs import assert_same_run, close_to, metrics
from safetensors.torch import load_file
from tokenizer import add_tokenizer

from isoshard import Document

DOCUMENTS = [*make_documents((9, 13, 17, 3, 20, 8)), Document([1] * 30, [-100] * 30), *make_documents((5,))]
STEPS = [DOCUMENTS[:2], DOCUMENTS[2:4], DOCUMENTS[4:6], DOCUMENTS[6:7], DOCUMENTS[7:]]
OPTIONS = ["--precision", "fp64", "--batch-tokens", "30", "--device", "cpu"]
TRAINING = [*OPTIONS, "--steps", "7", "--lr", "0.01", "--seed", "5"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    add_tokenizer(make_model(folder / "model"))
    rows = [{"input_ids": d.ids.tolist(), "labels": d.labels.tolist()} for d in DOCUMENTS]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "model", folder / "data.jsonl"


@pytest.mark.parametrize(
    ("layout", "schedule", "name", "extra"),
    [
        ("dp=2,tp=2", "cosine", "cosine_with_min_lr", {"min_lr": 0.01}),
        ("auto", "linear", "polynomial", {"lr_end": 0.01}),
        ("auto", "constant", "constant_with_warmup", {}),
    ],
)
def test_training_follows_a_plain_transformers_loop(cli, inputs, tmp_path, layout, schedule, name, extra):
    options = ["--optimizer", "sgd", "--lr", 0.1, "--min-lr", 0.01, "--warmup", 2, "--schedule", schedule]
    status, stdout, stderr = cli(
        "train",
        *inputs,
        "--out",
        tmp_path,
        "--layout",
        layout,
        "--epochs",
        2,
        "--no-shuffle",
        *options,
        *OPTIONS,
    )
    assert (status, stdout) == (0, "")
    assert all(word in stderr for word in ("step 10/10", "loss", "tokens/s", "left"))

    reference = load_reference(inputs[0])
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    scheduler = transformers.get_scheduler(name, optimizer, 2, 10, extra)
    for step, (line, documents) in enumerate(zip(metrics(tmp_path), STEPS * 2, strict=True), start=1):
        targets, loss, norm = sum(d.targets for d in documents), None, 0
        optimizer.zero_grad()
        if targets:
            mean = reference_loss(reference, documents)
            mean.backward()
            loss, norm = mean.item(), torch.nn.utils.clip_grad_norm_(reference.parameters(), 1).item()
        assert line.pop("seconds") > 0
        assert line.pop("peak_memory_mib") > 50
        expected = {"step": step, "loss": loss, "grad_norm": norm, "lr": scheduler.get_last_lr()[0]}
        expected |= {"tokens": sum(map(len, documents)), "targets": targets}
        assert line == {key: close_to(value, 1e-5) for key, value in expected.items()}
        optimizer.step()
        scheduler.step()
    assert_tensors_match(
        load_file(tmp_path / "model" / "model.safetensors"), dict(reference.named_parameters()), 1e-5
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").chat_template


def test_eval_prints_json_and_nothing_else(cli, inputs):
    status, stdout, _ = cli("eval", *inputs, "--layout", "dp=3", "--json", *OPTIONS)
    loss = reference_loss(load_reference(inputs[0]), DOCUMENTS).item()
    expected = {"loss": loss, "perplexity": math.exp(loss), "targets": sum(d.targets for d in DOCUMENTS)}
    assert (status, json.loads(stdout)) == (0, pytest.approx(expected, rel=1e-6))


def test_the_run_says_how_many_rows_were_cut(cli, inputs):
    assert "3 rows lost their end to --seq-len 15" in cli("eval", *inputs, "--seq-len", 15)[2]


def test_tokenising_ends_before_any_rank_can_wait_for_it(cli, inputs, tmp_path, monkeypatch):
    cached_at_launch = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(
        "isoshard.commands.launch.run",
        lambda *_, **__: cached_at_launch.extend(tmp_path.glob("*/*/tokens.bin")) or [(1, 1)],
    )
    assert cli("train", *inputs, "--out", tmp_path / "run", "--layout", "dp=2")[0] == 0
    assert len(cached_at_launch) == 1


def test_training_from_a_config_alone(cli, inputs, tmp_path):
    (tmp_path / "config.json").write_bytes((inputs[0] / "config.json").read_bytes())
    assert cli("train", tmp_path, inputs[1], "--out", tmp_path / "run", "--init", "random")[0] == 0
    (line,) = metrics(tmp_path / "run")
    assert (line["lr"], line["loss"]) == (6e-4, pytest.approx(math.log(97), rel=0.02))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--layout", "tp=8"],
            "6 query heads, so tp=8 would leave a rank with none; on 8 ranks use dp=2,tp=4",
        ),
        (["--layout", "pp=3"], "2 layers, so pp=3 would leave a rank with none; on 3 ranks use tp=3 or dp=3"),
        (["--layout", "ep=2"], "0 experts"),
        (["--layout", "pp=2", "--interleave", 2], "interleave at most 1"),
        (["--lora-alpha", 2], "no LoRA rank"),
        (["--steps", 1, "--epochs", 1], "give one"),
        (["--steps", 0], "--steps is 0"),
        (["--lr", "nan"], "--lr is nan"),
        (["--betas", "0.9"], "--betas is (0.9,)"),
        (["--betas", "a,b"], "--betas is 'a,b'"),
        (["--steps", 10**15], "from 1 to 1,000,000,000"),
        (["--seq-len", 513], "limit of 512"),
        (["\x1b[2J[red].jsonl"], r"\x1b[2J[red].jsonl does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, inputs, tmp_path, arguments, message):
    status, stdout, stderr = cli("train", *inputs, *arguments, "--out", tmp_path / "run")
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert not (tmp_path / "run").exists()


def test_a_mistake_found_on_the_ranks_is_told_once(cli, inputs):
    status, _, stderr = cli("train", *inputs, "--out", inputs[1] / "run", "--layout", "dp=2", *OPTIONS)
    assert (status, stderr.count("cannot be used"), "Traceback" in stderr) == (2, 1, False)


def test_a_used_folder_is_refused_and_kept(cli, inputs, tmp_path):
    (tmp_path / "notes").write_text("mine")
    status, _, stderr = cli("train", *inputs, "--out", tmp_path)
    assert (status, os.listdir(tmp_path)) == (2, ["notes"])
    assert "already in use" in stderr


def test_help_does_not_wait_for_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "isoshard", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--batch-tokens" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(("nodes", "layout"), [(1, "tp=2"), (2, "fsdp=2,tp=2"), (2, "pp=2,cp=2")])
def test_the_same_command_joins_torchrun(cli, inputs, tmp_path, nodes, layout):
    """With two launchers as two machines, the inner axis goes through shared memory and the outer by Gloo."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--nnodes={nodes}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        "-m",
        "isoshard",
        "train",
        *inputs,
        "--out",
        tmp_path / "joined",
        "--layout",
        layout,
        *TRAINING,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    launchers = [
        subprocess.Popen([*launcher, f"--node-rank={n}", *command], env=environment) for n in range(nodes)
    ]
    try:
        assert [process.wait(timeout=200) for process in launchers] == [0] * nodes
    finally:
        for process in launchers:
            process.terminate()
    assert cli("train", *inputs, "--out", tmp_path / "alone", *TRAINING)[0] == 0
    assert_same_run(tmp_path / "joined", tmp_path / "alone")


def test_the_documented_training_loop(inputs, tmp_path):
    page = Path(__file__).parents[2] / "docs" / "python.md"
    code = page.read_text().split("```python\n")[1].split("```")[0]
    code = code.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(inputs[0])))
    code = code.replace('"examples/chats.jsonl"', repr(str(inputs[1])))
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=200)
    losses = [reference_loss(load_reference(folder), DOCUMENTS) for folder in (tmp_path / "tuned", inputs[0])]
    assert losses[0] < losses[1]


@pytest.mark.parametrize("layers_only", [False, True])
def test_bench_needs_only_a_config(cli, tmp_path, layers_only):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "bert", "hidden_size": 24, "intermediate_size": 96, "num_hidden_layers": 2})
    )
    options = [
        "--seq-len",
        16,
        "--batch-tokens",
        70,
        "--steps",
        3,
        "--device",
        "cpu",
        *["--layers-only"] * layers_only,
    ]
    status, stdout, _ = cli("bench", tmp_path, *options, "--layout", "tp=1x2", "--json")
    report = json.loads(stdout)
    assert (status, report["layout"], report["tokens"], report["steps"]) == (0, "tp=1x2", 64, 3)
    assert report["tokens_per_second"] == 64 / report["step"]["median"]
    for phase in ("forward", "backward", "optimizer"):
        assert (
            0
            < report[phase]["min"]
            <= report[phase]["median"]
            <= report[phase]["max"]
            < report["step"]["max"]
        )
    model = transformers.BertForMaskedLM(transformers.AutoConfig.from_pretrained(tmp_path))
    parameters = sum(p.numel() for p in (model.bert.encoder if layers_only else model).parameters())
    assert sum(rank["parameters"] for rank in report["ranks"]) == parameters
    assert all(rank["bytes_sent"] > 0 and rank["peak_memory_mib"] > 50 for rank in report["ranks"])
    status, stdout, _ = cli("bench", tmp_path, *options)
    assert all(word in stdout for word in ("4 x 16 tokens", "backward", "tokens/s", f"{parameters:,}"))


def test_a_config_file_held_out_loss_and_charts(cli, inputs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = "steps = 9\nbatch_tokens = 30\nbetas = [0.8, 0.9]\nno-shuffle = true\ndevices = 4"
    settings += f'\neval-data = "{inputs[1]}"'
    (tmp_path / "run.toml").write_text(f'{settings}\neval-every = 2\nprecision = "fp64"\nlr = 0.01')
    assert (
        cli("train", *inputs, "--out", tmp_path / "run", "--config", tmp_path / "run.toml", "--steps", 3)[0]
        == 0
    )
    lines = metrics(tmp_path / "run")
    assert [line["tokens"] for line in lines] == [sum(map(len, step)) for step in STEPS[:3]]
    assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["--betas"] == [0.8, 0.9]
    assert ["eval_loss" in line for line in lines] == [False, True, True]
    expected = reference_loss(load_reference(tmp_path / "run" / "model"), DOCUMENTS).item()
    assert lines[-1]["eval_loss"] == pytest.approx(expected, rel=1e-6)
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(
        [line["loss"] for line in lines]
    )
    assert all(0 < event.value < 1 for event in events.Scalars("mfu"))
    assert (tmp_path / "run" / "metrics.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "message"),
    [("stpes = 1", "no option 'stpes'"), ("steps = ", "cannot be read"), ("steps = 2.5", "--steps")],
)
def test_a_mistake_in_a_config_file(cli, inputs, tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    status, _, stderr = cli("train", *inputs, "--out", tmp_path / "run", "--config", tmp_path / "run.toml")
    assert (status, message in stderr) == (2, True)


def test_bench_writes_a_timeline(cli, inputs, tmp_path):
    assert cli("bench", inputs[0], "--steps", 1, "--batch-tokens", 32, "--trace", tmp_path / "trace")[0] == 0
    events = json.loads((tmp_path / "trace" / "rank-0.json").read_text())["traceEvents"]
    assert any(event.get("name") == "aten::mm" for event in events)
