"""Kill a job outright at random moments, resuming on other layouts, and compare with an unbroken run.

python tests/support/kills.py KILLS
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from oracle import make_documents, make_model
from runs import assert_same_run, write_documents

import isoshard.commands.train  # noqa: F401 (imported once here, for every job that is forked)
from isoshard.cli.app import main

LAYOUTS = ["dp=1", "dp=2", "tp=2", "cp=2", "pp=2", "fsdp=3", "tp=3", "ulysses=2", "tp=2x2", "pp=2,fsdp=2"]


def start(*arguments):
    """The command, in a process group of its own."""
    if pid := os.fork():
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        sys.argv = ["isoshard", *map(str, arguments)]
        main()
    except SystemExit as ended:
        os._exit(ended.code or 0)
    finally:
        os._exit(1)


def has_ended(pid):
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def run(kills, folder):
    draw, out, seen = random.Random(0), folder / "broken", Counter()
    model = make_model(folder / "model", "gpt2", dropout=0.2)
    data = write_documents(folder / "data.jsonl", make_documents([9, 13, 17, 3, 20, 8, 25, 5, 11]))
    command = ["train", model, data, "--precision", "fp64", "--device", "cpu", "--batch-tokens", 40]
    command += ["--steps", 5 * kills, "--lr", 1e-3]
    assert os.waitpid(start(*command, "--out", folder / "unbroken"), 0)[1] == 0

    layout = None
    for _ in range(kills):
        layout, before = draw.choice([other for other in LAYOUTS if other != layout]), _state(out)
        pid = start(*command, "--out", out, "--layout", layout, "--save-every", 1)
        if draw.random() < 0.15:  # anywhere in the start-up
            time.sleep(draw.uniform(0, 2))
        else:  # a save begins as soon as a step's line is written
            while _state(out) in (before, None) and not has_ended(pid):
                time.sleep(0.001)
            time.sleep(draw.uniform(0, 0.1))
        (os.killpg if draw.random() < 0.8 else os.kill)(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
        assert status in (0, signal.SIGKILL), f"{layout} failed by itself"
        seen[
            "after the end" if not status else "in a save" if any(out.glob("*/.*.partial")) else "elsewhere"
        ] += 1

    assert os.waitpid(start(*command, "--out", out), 0)[1] == 0
    assert_same_run(out, folder / "unbroken")
    assert not any(out.rglob("*.partial"))
    print(f"{kills} kills, {dict(seen)}: the runs are the same")


def _state(out):
    with suppress(FileNotFoundError):
        return (out / "metrics.jsonl").stat().st_mtime_ns


if __name__ == "__main__":
    torch.set_num_threads(1)  # a fork is safe only before OpenMP has started
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = os.environ["TMPDIR"] = scratch
        run(int(sys.argv[1]), Path(scratch))
