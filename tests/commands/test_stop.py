"""Stopping a run, by a signal or outright."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracle import make_documents
from runs import OPTIONS, assert_same_run, before_step, metrics, saved, write_documents

import isoshard
from isoshard.commands.launch import Launch


@pytest.mark.parametrize(
    ("number", "send"),
    [
        (signal.SIGTERM, os.kill),
        (signal.SIGINT, os.killpg),
        (signal.SIGTERM, os.killpg),
        (signal.SIGHUP, os.killpg),
    ],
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


def test_kills_at_random_moments():
    command = [sys.executable, Path(__file__).parents[1] / "support" / "kills.py", "4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "the runs are the same" in done.stdout, done.stderr


def test_a_hangup_stops_nothing_under_nohup(train, tmp_path):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with before_step(2, lambda: signal.raise_signal(signal.SIGHUP)):
            assert train(3)[0] == 0
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert len(metrics(tmp_path / "run")) == 3


@pytest.mark.parametrize(("options", "step"), [([], 3), (["--eval-every", 2], 2)])
@pytest.mark.parametrize("fault", ["stop", "memory"])
def test_an_evaluation_that_is_cut_short_costs_nothing(train, inputs, tmp_path, options, step, fault):
    def evaluate(*arguments):
        if fault == "memory":
            raise torch.OutOfMemoryError("out of memory")
        signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    original, options = isoshard.Model.evaluate, ["--eval-data", inputs[1], *options]
    with mock.patch.object(isoshard.Model, "evaluate", autospec=True, side_effect=evaluate) as batches:
        assert train(3, *options)[0] == 1
    assert batches.call_count == 1
    assert saved(tmp_path / "run") == [f"step-0000000{step}"]
    assert ["eval_loss" in line for line in metrics(tmp_path / "run")] == [False] * step
    assert (tmp_path / "run" / "model").exists() == (step == 3)
    assert train(3, *options)[0] == train(3, *options, out="unbroken")[0] == 0
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_the_plan_is_for_the_held_out_lengths_too(train, tmp_path):
    held_out = write_documents(tmp_path / "long.jsonl", make_documents([300, 450]))
    with mock.patch.object(Launch, "plan", side_effect=Launch.plan) as plan:
        status, stderr = train(1, "--eval-data", held_out, "--seq-len", 400)
    assert (status, "held out: 1 rows lost their end to --seq-len 400" in stderr) == (0, True)
    assert 400 in plan.call_args.args
