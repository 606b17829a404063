"""Stopping a run, by a signal or outright."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from runs import (
    OPTIONS,
    assert_same_run,
    metrics,
    saved,
)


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


def test_kills_at_random_moments():
    command = [sys.executable, Path(__file__).parents[1] / "support" / "kills.py", "4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "the runs are the same" in done.stdout, done.stderr
