"""The GPU's benchmark without a GPU, and the plan's memory against the bytes that it counts."""

import subprocess
import sys
from pathlib import Path

import pytest

from isoshard.mesh.layout import Layout
from isoshard.planning.case import Case, Choice, Workload
from isoshard.planning.memory import memory_parts

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("layout", "layers", "recompute", "documents"),
    [
        ("fsdp=64", 4, "most", 512),
        ("tp=2,cp=2,dp=16", 4, "none", 512),
        ("pp=4,dp=16", 32, "none", 512),
        ("dp=64", 32, "full", 64),
    ],
)
def test_a_gpus_memory_is_predicted_within_a_tenth(monkeypatch, layout, layers, recompute, documents):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.gpu.memory import fullest_ranks, peak_bytes, shortened
    from benchmarks.gpu.shapes import LLAMA_8B, opened

    folder = opened(LLAMA_8B | {"num_hidden_layers": layers})
    choice = Choice(layout=Layout.parse(layout), micro_tokens=8192, recompute=recompute)
    work = shortened(Workload(folder.architecture, documents, 8192, "bf16"), choice)
    peaks = [next(peak_bytes(folder, work, choice, rank, "meta")) for rank in fullest_ranks(choice.layout)]
    assert sum(memory_parts(Case(work, choice, True)).values()) == pytest.approx(max(peaks), rel=0.1)


def test_the_gpus_benchmark_runs_on_a_cpu():
    options = ["--device", "cpu", "--scale", "tiny", "--only", "^one process$|dp=1$|8B tp"]
    command = [sys.executable, "-m", "benchmarks.gpu", "E", "memory", *options]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "failed" not in printed
    assert all(f"\n| {row}" in printed for row in ("Transformers", "isoshard dp=1", "Llama-3 8B"))


def test_the_cpus_benchmark_loads_all_its_parts():
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks", "--help"], cwd=ROOT, text=True)
    assert all(part in printed for part in ("collectives", "partition", "planner", "convergence"))
