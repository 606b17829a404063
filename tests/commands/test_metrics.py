"""A run's metrics and its other logs."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

from oracle import make_model
from runs import (
    assert_same_run,
    before_step,
    metrics,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_a_mixtures_metrics(train, tmp_path):
    assert train(2, model=make_model(tmp_path / "source", "mixtral", router_aux_loss_coef=0.1))[0] == 0
    for line in metrics(tmp_path / "run"):
        assert 2 <= line["aux_loss"] < 5
        assert [1 <= load <= 2.5 for load in line["expert_load"]] == [True, True]


def test_a_garbled_line_costs_only_itself(train, tmp_path):
    train(4)
    path = tmp_path / "run" / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(lines[0] + b'{"step": 2, "lo\xff\n[]\n' + b"\0\0" + lines[2] + lines[3])
    assert train(5)[0] == 0
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 3, 4, 5]


def test_tensorboard_goes_on_after_its_folder_is_deleted(train, tmp_path):
    folder = tmp_path / "run" / "tensorboard"
    with before_step(2, lambda: shutil.rmtree(folder)):
        assert train(3)[0] == 0
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("loss")] == [2, 3]


def test_logs_that_cannot_be_written_are_named_once_and_end_nothing(train, inputs, tmp_path):
    def block():
        (run / "tensorboard").touch()
        (run / "metrics.png").mkdir()

    def full(path, *args, **kwargs):
        if path.name == "metrics.jsonl" and len(failures) < 2:
            with original(path, *args, **kwargs) as file:
                failures.append(file.write(b'{"step": 1, "lo'))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(path, *args, **kwargs)

    run, failures, original = tmp_path / "run", [], Path.open
    with before_step(1, block), mock.patch.object(Path, "open", full):
        status, stderr = train(4, "--eval-data", inputs[1])
    assert status == 0
    for log in ("metrics.jsonl", "metrics.png", "TensorBoard's log"):
        assert stderr.count(f"cannot write {log}") == 1
    train(4, "--eval-data", inputs[1], out="unbroken")
    assert_same_run(run, tmp_path / "unbroken")
