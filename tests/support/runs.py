"""Reading and comparing runs' folders."""

import json

import pytest
from oracle import assert_tensors_match
from safetensors.torch import load_file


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
