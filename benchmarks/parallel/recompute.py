"""What recompute saves: a partitioned stack beside DeepSpeed's, and the most tokens that fit in 2 GiB."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.harness import launch, table
from benchmarks.workloads import SMALL_LLAMA, random_job

CAP_GIB = 2
LADDER = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # documents of 512 tokens


def partition(options: argparse.Namespace) -> None:
    results: dict[str, list[dict]] = {"isoshard": [], "DeepSpeed": []}
    for contender in list(results) * options.rounds:
        results[contender] += launch(contender, "benchmarks.parallel.recompute_worker")[:1]
    rows = [
        [
            name,
            *(f"{median(report[key] for report in reports):,.1f}" for key in ("ms", "saved_mib", "peak_mib")),
        ]
        for name, reports in results.items()
    ]
    title = "partition: 12 MLP blocks of 512 features on 2,048 tokens, two ranks, bf16"
    table(title, ["", "ms", "MiB saved for backward", "peak MiB beyond the start's"], rows)


def capacity(options: argparse.Namespace) -> None:
    """Transformers climbs the ladder. isoshard starts at four times the first rung that it missed."""
    rows, lowest = [], 0
    for contender in ("one process, checkpointed", "isoshard tp=2"):
        for documents in (rung for rung in LADDER if rung >= lowest):
            peak = _peak_gib(contender, documents)
            rows.append([contender, f"{512 * documents:,}", f"{peak:.2f}"])
            if peak > CAP_GIB:
                lowest = 4 * documents
                break
    table("capacity: small Llama, two steps, bf16", ["", "tokens at once", "GiB a process"], rows)


def _peak_gib(contender: str, documents: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model, steps = random_job(SMALL_LLAMA, documents, 512, Path(folder), 2)
        ours = {"recompute": "full", "micro_tokens": 512 * documents}
        job = Path(folder) / "job.json"
        job.write_text(json.dumps({"model": model, "precision": "bf16", "steps": steps, "options": ours}))
        return max(report["peak_gib"] for report in launch(contender, "benchmarks.engine.step", str(job)))
