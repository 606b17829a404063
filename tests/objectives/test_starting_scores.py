"""The starting model's scores: worked out once, kept with the run, and needing no second model."""

import gc
import json
import math
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from losses import write_rows
from oracle import make_model
from ranks import needs_allocator_counts
from runs import OPTIONS, assert_same_run, before_step, contents, metrics

from isoshard import RunError, load_data
from isoshard.commands.learner import Learner
from isoshard.commands.score_file import ScoreFile
from isoshard.mesh.machine import allocated_bytes


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", "dpo", 12)


@pytest.fixture
def train(command, model, pairs, tmp_path, monkeypatch):
    """Each step is one pair. It returns the notes."""
    monkeypatch.setattr("isoshard.commands.metrics.plot", mock.Mock())

    def call(steps, *options, out="run", status=0):
        where = "--out", tmp_path / out, "--steps", steps, "--batch-tokens", 1
        return command("train", model, pairs, *OPTIONS, "--warmup", 0, *where, *options, status=status)[1]

    return call


@contextmanager
def scored_rows(then=lambda numbers: None):
    numbers, original = [], Learner.logprobs

    def logprobs(learner, rows):
        numbers.extend(row.number for row in rows)
        then(numbers)
        return original(learner, rows)

    with mock.patch.object(Learner, "logprobs", logprobs):
        yield numbers


def test_only_the_rows_in_use_are_scored_and_only_once(train, tmp_path):
    held_out = "--eval-data", write_rows(tmp_path / "held.jsonl", "dpo", 2, seed=1)
    for steps, options, expected in [
        (3, (), [0, 1, 2]),
        (5, held_out, [3, 4, 0, 1]),
        (14, held_out, [5, 6, 7, 8, 9, 10, 11]),
        (16, held_out, []),
    ]:
        with scored_rows() as numbers:
            notes = train(steps, "--no-shuffle", *options)
        assert (numbers, "scoring 1/" in notes) == (expected, bool(expected))


def test_a_stop_keeps_the_scores_so_far(train, tmp_path):
    with scored_rows(lambda numbers: len(numbers) == 2 and signal.raise_signal(signal.SIGTERM)) as first:
        assert "stopped after step 0 of 5" in train(5, status=1)
    with scored_rows() as rest:
        train(5)
    assert (len(first), len(rest), len({*first, *rest})) == (2, 3, 5)
    train(5, out="unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_damaged_file_is_named_and_mended(train, tmp_path):
    """The third step begins the second epoch, and so needs the first one's scores again."""
    options = "--batch-tokens", 170
    train(1, *options)
    (path,) = (tmp_path / "run" / "starting_scores").iterdir()
    path.write_bytes(path.read_bytes()[:40])
    assert f"{path} is damaged after the scores of 1 rows" in train(3, *options)
    train(3, *options, out="unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_any_wrong_byte_is_noticed(model, pairs, tmp_path):
    data, notes = load_data(pairs, model), []
    file = ScoreFile(tmp_path, data, notes.append)
    file.add([(5, np.array([0.5])), (2, np.array([1.5, -2.0]))])
    assert [x.tolist() for x in ScoreFile(tmp_path, data, notes.append).read([2, 5])] == [[1.5, -2.0], [0.5]]
    sound, first_record = file.path.read_bytes(), 28
    for place in range(len(sound)):
        file.path.write_bytes(sound[:place] + bytes([sound[place] ^ 0x10]) + sound[place + 1 :])
        with pytest.raises(RunError, match="was damaged during the run"):
            file.read([2, 5])
        kept = np.flatnonzero(ScoreFile(tmp_path, data, notes.append).has()).tolist()
        assert (kept, len(notes)) == ([5] * (place >= first_record), place + 1)


def test_the_first_step_is_exactly_at_the_starting_model_in_bf16_too(train, tmp_path):
    train(1, "--precision", "bf16", "--batch-tokens", 100, "--micro-tokens", 40)
    (line,) = metrics(tmp_path / "run")
    assert (line["loss"], line["margin"], line["accuracy"]) == (pytest.approx(math.log(2), rel=1e-12), 0, 0)


def test_a_killed_run_goes_on_with_the_same_scores_on_another_layout(train, model, pairs, tmp_path):
    run = tmp_path / "run"
    command = "train", model, pairs, *OPTIONS, "--warmup", 0, "--batch-tokens", 1, "--out", run
    command += "--steps", 10**6, "--save-every", 1, "--layout", "dp=1"
    with subprocess.Popen([sys.executable, "-m", "isoshard", *map(str, command)]) as job:
        try:
            while not any(run.glob("checkpoints/step-*[2-9]")):
                assert job.poll() is None
                time.sleep(0.01)
        finally:
            job.kill()
    scores, steps = (
        contents(run / "starting_scores"),
        len((run / "metrics.jsonl").read_bytes().splitlines()) + 3,
    )
    first_line = (run / "metrics.jsonl").read_text().splitlines()[0]
    train(steps, "--layout", "tp=2,pp=2")
    # The line has the step's seconds, so it would differ if the run had begun again.
    assert (metrics(run)[0], contents(run / "starting_scores")) == (json.loads(first_line), scores)
    train(steps, out="unbroken")
    assert_same_run(run, tmp_path / "unbroken")


@needs_allocator_counts
def test_dpo_holds_no_more_than_sft(command, pairs, tmp_path):
    model, held = make_model(tmp_path / "wide", vocab_size=40_000), []

    def measure():
        gc.collect()
        held.append(allocated_bytes(torch.device("cpu")))

    for name, data in (("sft", write_rows(tmp_path / "texts.jsonl", "sft")), ("dpo", pairs)):
        measure()
        with before_step(2, measure), scored_rows(lambda numbers: len(numbers) == 1 and measure()):
            command(
                "train", model, data, *OPTIONS, "--batch-tokens", 1, "--steps", 2, "--out", tmp_path / name
            )
    weights = (model / "model.safetensors").stat().st_size
    sft, scoring, dpo = held[1] - held[0], held[3] - held[2], held[4] - held[2]
    assert weights * 0.9 < scoring < weights * 1.5
    assert weights * 2.9 < dpo < sft + weights / 2  # These are the weights and AdamW's two moments.
