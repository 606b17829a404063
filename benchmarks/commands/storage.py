"""How long a save stalls training, and the time and memory that preparing data takes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import table
from benchmarks.workloads import SMOL

_PREPARE = """
import resource, sys, time, isoshard, transformers.tokenization_utils_tokenizers
load_data, started = isoshard.load_data, time.perf_counter()
data = load_data(*sys.argv[1:])
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, data.tokens)
"""


def saving(options: argparse.Namespace) -> None:
    import isoshard
    from isoshard.model.hf.folder import ModelFolder

    with tempfile.TemporaryDirectory() as scratch:
        times = isoshard.run(_time_saves, "dp=2", ModelFolder.open(SMOL), scratch, device="cpu")[0]
    rows = [
        [name, f"{1000 * seconds[0]:,.0f}", f"{1000 * median(seconds[1:]):,.0f}"]
        for name, seconds in times.items()
    ]
    table("save: SmolLM2-135M with AdamW at dp=2, 770 MiB a rank", ["ms", "first time", "later"], rows)


def _time_saves(mesh, folder, scratch):
    import torch

    import isoshard

    model = isoshard.Model(folder, mesh, precision="bf16")
    optimizer = isoshard.Optimizer(model, lr=0)
    shares = [x for bucket in model.state.trained for x in optimizer.shares(bucket).values()]
    copies, times = [torch.empty_like(x) for x in shares], {}

    def timed(name, work):
        mesh.world.gather_integers([0])
        started = time.perf_counter()
        work()
        times.setdefault(name, []).append(time.perf_counter() - started)

    with isoshard.Checkpoints(scratch, optimizer, keep=1) as checkpoints:
        for model.step in range(6):
            timed("a plain copy in memory", lambda: torch._foreach_copy_(copies, shares))
            timed("the stall of a save", checkpoints.save)
            timed("its writing, in the background", checkpoints.wait)
    return times


def preparing(options: argparse.Namespace) -> None:
    """The text is repeated up to each size, as one file and as a row for each 4,000 characters."""
    text, rows = options.text.read_text(), []
    lines = "".join(json.dumps({"text": text[at : at + 4000]}) + "\n" for at in range(0, len(text), 4000))
    for name, unit in (("one.txt", text), ("rows.jsonl", lines)):
        for megabytes in (100, 1000):
            with tempfile.TemporaryDirectory() as scratch:
                with (Path(scratch) / name).open("w") as file:
                    file.writelines([unit] * round(megabytes * 1e6 / len(unit)))
                environment = os.environ | {"XDG_CACHE_HOME": scratch, "HF_HOME": _hub_home()}
                command = [sys.executable, "-c", _PREPARE, file.name, SMOL]
                seconds, mib, tokens = map(float, subprocess.check_output(command, env=environment).split())
            rows.append([name, f"{megabytes:,}", f"{tokens:,.0f}", f"{seconds:,.0f}", f"{mib:,.0f}"])
    table("prepare: tokenising for SmolLM2", ["file", "MB", "tokens", "seconds", "peak MiB"], rows)


def _hub_home() -> str:
    from huggingface_hub import constants

    return constants.HF_HOME
