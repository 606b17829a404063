"""Reading and comparing runs' folders."""

import json
from pathlib import Path
from unittest import mock

import pytest
from oracle import assert_tensors_match, make_documents
from safetensors.torch import load_file, save_file

from isoshard import Model

DOCUMENTS = make_documents((9, 13, 17, 3, 20, 8, 25))
OPTIONS = ["--precision", "fp64", "--batch-tokens", 30, "--device", "cpu"]
OPTIONS += ["--lr", 0.01, "--schedule", "constant"]
FORMAT_1 = Path(__file__).parents[1] / "format1"


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def close_to(value, tolerance):
    return None if value is None else pytest.approx(value, rel=tolerance)


def assert_same_weights(folder, expected):
    assert_tensors_match(*(load_file(model / "model.safetensors") for model in (folder, expected)), 1e-9)


def assert_same_run(out, expected):
    for line, other in zip(metrics(out), metrics(expected), strict=True):
        for key in other.keys() - {"seconds", "peak_memory_mib"}:
            assert line[key] == close_to(other[key], 1e-9)
    assert_same_weights(out / "model", expected / "model")


def write_documents(path, documents):
    rows = [{"input_ids": d.ids.tolist(), "labels": d.labels.tolist()} for d in documents]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def record(out):
    return json.loads((out / "run.json").read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_weight(folder, name, index, value):
    weights = load_file(folder / "model.safetensors")
    weights[name][index] = value
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def before_step(step, action):
    """A patch that calls ``action`` as a run in this process begins ``step``."""
    original = Model.start_backward

    def start_backward(model, *args, **kwargs):
        if model.step + 1 == step:
            action()
        return original(model, *args, **kwargs)

    return mock.patch.object(Model, "start_backward", start_backward)
