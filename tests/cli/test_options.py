"""Flags, TOML keys, Python arguments and a run's record all derive from one declaration."""

import json
from dataclasses import fields
from pathlib import Path

import pytest
from oracle import config_only

import isoshard
from isoshard.options import JobOptions, Strategy, TrainOptions, flag_of

SMALL = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}


@pytest.fixture
def model(tmp_path):
    return config_only(tmp_path, **SMALL, num_hidden_layers=1, vocab_size=11).path


@pytest.mark.parametrize("command", ["train", "verify", "bench", "plan"])
def test_every_memory_option_is_a_flag(cli, command):
    shown = cli(command, "--help")[1]
    assert all(f"{flag_of(declared)} " in shown for declared in fields(Strategy))


def test_the_record_has_the_keys_of_format_1():
    stored = json.loads((Path(__file__).parents[1] / "format1" / "run" / "run.json").read_text())["settings"]
    recorded = JobOptions().recorded() | TrainOptions(out=Path()).recorded()
    assert stored.keys() - recorded.keys() == {"model", "data"}
    assert recorded["--no-shuffle"] is False


def test_an_error_names_the_option_as_it_was_written(cli, model):
    assert "--micro-tokens is 0" in cli("bench", model, "--micro-tokens", 0)[2]
    with pytest.raises(isoshard.InputError, match=r"^recompute is 'some', but must be one of none,"):
        isoshard.run(lambda mesh: isoshard.Model(model, mesh, recompute="some"), "dp=1")


def test_a_shared_config_does_not_make_bench_time_the_whole_run(cli, model):
    for text, timed in (("steps = 100000", 5), ("steps = 100000\ntimed-steps = 2", 2)):
        (model / "run.toml").write_text(f"{text}\nbatch-tokens = 8")
        assert json.loads(cli("bench", model, "--config", model / "run.toml", "--json")[1])["steps"] == timed


def test_a_run_of_one_step_has_the_full_rate():
    options = TrainOptions(out=Path(), lr=0.5, warmup=1)
    assert (options.learning_rate(1, 1), options.learning_rate(1, 2)) == (0.5, 0)


def test_the_version(cli):
    status, stdout, _ = cli("--version")
    assert (status, stdout.split()[0], stdout.count(".")) == (0, "isoshard", 2)
