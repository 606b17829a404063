"""``isoshard plan`` beside ``isoshard bench``, on runs that its constants were not set by."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.harness import run_isoshard, table
from isoshard.mesh.layout import Layout

_SHAPE = {"num_hidden_layers": 6, "hidden_size": 672, "num_attention_heads": 14, "vocab_size": 10_000}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "intermediate_size": 1792}
MODELS = {
    "llama": _GROUPED | {"model_type": "llama", "tie_word_embeddings": True},
    "qwen3": _GROUPED | {"model_type": "qwen3", "head_dim": 64, "num_hidden_layers": 3},
    "mixtral": _GROUPED | {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 768},
    "bert": _SHAPE | {"model_type": "bert", "intermediate_size": 2688},
}
# A model, its step, and the layouts that are timed for it. Each is a row of the table.
STEPS = [
    ("llama", "--seq-len 448 --batch-tokens 2688", ["dp=2", "tp=2", "pp=2", "fsdp=2"]),
    ("qwen3", "--seq-len 2800 --batch-tokens 2800 --recompute full", ["cp=2", "ulysses=2", "tp=2"]),
    ("mixtral", "--seq-len 200 --batch-tokens 1600", ["ep=2", "dp=2", "tp=2"]),
    ("bert", "--seq-len 128 --batch-tokens 1536", ["tp=2x2", "dp=2,tp=2", "dp=4", "tp=4"]),
]


def compare(options: argparse.Namespace) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, step, layouts in STEPS:
            (Path(folder) / "config.json").write_text(json.dumps(MODELS[name]))
            common = [folder, *step.split(), "--precision", options.precision or "bf16"]
            planning = ["plan", *common, "--devices", str(Layout.parse(layouts[0]).ranks)]
            choice = _isoshard(*planning)["rows"][0]["layout"]
            measured = {
                x: _isoshard("bench", *common, "--layout", x, "--steps", "3")
                for x in dict.fromkeys([*layouts, choice])
            }
            predicted = {row["layout"]: row for row in _isoshard(*planning, "--top", "999")["rows"]}
            fastest = min(report["step"]["median"] for report in measured.values())
            rows += [
                _row(name, x, x == choice, predicted[x], report, fastest) for x, report in measured.items()
            ]
    header = [
        "model",
        "layout",
        "peak MiB",
        "predicted",
        "MiB sent",
        "predicted",
        "step s",
        "predicted",
        "over the fastest",
    ]
    table("planner: measured, and predicted over that; the plan's first choice is in bold", header, rows)


def _row(name: str, layout: str, is_chosen: bool, predicted: dict, report: dict, fastest: float) -> list[str]:
    peak, seconds = max(rank["peak_memory_mib"] for rank in report["ranks"]), report["step"]["median"]
    sent = sum(rank["bytes_sent"] for rank in report["ranks"]) / len(report["ranks"])
    memory = (
        sum(predicted["memory_mib"].values()) - predicted["memory_mib"]["snapshot"]
    )  # bench saves nothing
    return [
        *(name, f"**{layout}**" if is_chosen else layout, f"{peak:,.0f}", f"{memory / peak:.2f}"),
        *(f"{sent / 2**20:,.1f}", f"{sum(predicted['bytes_sent'].values()) / sent:.3f}"),
        *(f"{seconds:.2f}", f"{predicted['step_seconds'] / seconds:.2f}", f"{seconds / fastest:.2f}"),
    ]


def _isoshard(*arguments: str) -> dict:
    return json.loads(run_isoshard(*arguments, "--json"))
