"""Each objective's whole steps beside TRL's, on the same rows. Start-up and tokenising are left out."""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import launch, table

LAYOUTS = ("isoshard dp=2", "isoshard tp=2")
# An unpadded peer takes one pair or one completion at a time, and the others a rank's all at once.
PEERS = ("one process, unpadded", "DDP, unpadded", "DDP")
DPO_PEERS = (*PEERS, "one process, unpadded, precomputed", "DDP, unpadded, precomputed")
STEPS, WARMUP = 6, 1


class Workload(NamedTuple):
    title: str
    objective: str
    data_option: str
    rows_a_step: int
    lr: float
    peers: tuple[str, ...] = PEERS


WORKLOADS = {
    "P": Workload(
        "DPO, 4 pairs a step, with the starting model's scores", "dpo", "pairs", 4, 1e-6, DPO_PEERS
    ),
    "R": Workload("GRPO's update, 2 groups a step", "grpo", "groups", 2, 1e-6),
    "reward": Workload("a reward model, 4 pairs a step", "reward", "pairs", 4, 1e-4),
    "distill": Workload("distillation, 8 chats a step", "distill", "chats", 8, 2e-5),
}


def make_job(options: argparse.Namespace, data, steps: list[list[int]], lr: float) -> dict:
    """Return what the workers read. ``steps`` has each step's row numbers in ``data``."""
    return {
        "model": options.model,
        "teacher": (options.teacher or options.model) if data.objective == "distill" else None,
        "precision": options.precision or "bf16",
        "objective": data.objective,
        "file": str(data.files[0].resolve()),
        "lr": lr,
        "steps": steps,
        "tokens": [sum(len(x) for number in step for x in data.row(number).documents) for step in steps],
    }


def run_job(contender: str, job: dict) -> list[dict]:
    """Return each rank's report, or none if the contender fails."""
    worker = "step" if contender.startswith("isoshard") else "peer"
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch) / "job.json").write_text(json.dumps(job | {"scratch": scratch}))
        return launch(contender, f"benchmarks.objectives.{worker}", str(file))


def compare(name: str, options: argparse.Namespace) -> None:
    import isoshard

    workload, count = WORKLOADS[name], WARMUP + (options.steps or STEPS)
    file, size = getattr(options, workload.data_option), workload.rows_a_step
    data = isoshard.load_data(file, options.model, objective=workload.objective)
    if data.row_count < size * count:
        raise SystemExit(f"{file} has {data.row_count} rows, and the workload needs {size * count}")
    job = make_job(
        options, data, [list(range(at * size, (at + 1) * size)) for at in range(count)], workload.lr
    )
    contenders = [one for one in (*LAYOUTS, *workload.peers) if re.search(options.only, one)]
    rates, last = defaultdict(list), {}
    for contender in contenders * options.rounds:
        if reports := run_job(contender, job):
            # Steps differ in the work that a token takes, so the rate is that of all of them together.
            rates[contender].append(sum(job["tokens"][WARMUP:]) / sum(reports[0]["seconds"][WARMUP:]))
            last[contender] = f"{max(one['peak_gib'] for one in reports):.2f}", f"{reports[0]['loss']:.4f}"
    speeds = sorted(((median(own), contender) for contender, own in rates.items()), reverse=True)
    best = next((rate for rate, contender in speeds if contender not in LAYOUTS), float("nan"))
    rows = [
        [one if one in LAYOUTS else f"TRL, {one}", f"{rate:,.0f}", f"{rate / best:.2f}", *last[one]]
        for rate, one in speeds
    ]
    title = f"{name}: {Path(options.model).name}, {workload.title}, {job['precision']}"
    table(title, ["", "tokens/s", "x best peer", "GiB a rank", "last loss"], rows)
