"""Whole commands, start-up and exit included, beside a plain Transformers script that does the same."""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.harness import run_isoshard, run_python, table
from benchmarks.workloads import SMOL

FEW, SOME, REPEATS = 8, 64, 15  # chats in a step and in an evaluation; copies of all, to tokenise

_PREPARE = """
import os, sys, isoshard
from huggingface_hub import constants  # reads where the models are, before the tokens' cache moves
os.environ["XDG_CACHE_HOME"] = sys.argv[3]
isoshard.load_data(sys.argv[2], sys.argv[1])
"""


def compare(options: argparse.Namespace) -> None:
    chats, seconds = options.chats.read_text().splitlines(), defaultdict(lambda: ([], []))
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            for task, *contenders in _tasks(Path(scratch), chats):
                for times, contender in zip(seconds[task], contenders, strict=True):
                    started = time.perf_counter()
                    contender()
                    times.append(time.perf_counter() - started)
    rows = []
    for task, both in seconds.items():
        ours, theirs = map(median, both)
        rows.append([task, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"])
    table("commands: SmolLM2-135M-Instruct", ["", "isoshard, s", "Transformers, s", "times as fast"], rows)


def _tasks(folder: Path, chats: list[str]):
    few, some, many = (folder / f"{name}.jsonl" for name in ("few", "some", "many"))
    for file, lines in ((few, chats[:FEW]), (some, chats[:SOME]), (many, chats * REPEATS)):
        file.write_text("\n".join(lines))
    ours, theirs = folder / "ours", folder / "theirs"

    def plain(*arguments):
        return lambda: run_python("-m", "benchmarks.commands.plain", *arguments)

    def train(steps):
        return lambda: run_isoshard("train", SMOL, few, "--out", ours, "--steps", steps)

    yield f"`eval` of {FEW} chats", lambda: run_isoshard("eval", SMOL, few), plain("eval", SMOL, few)
    yield f"`eval` of {SOME} chats", lambda: run_isoshard("eval", SMOL, some), plain("eval", SMOL, some)
    yield (
        f"`train`: a step of {FEW} chats, a checkpoint and a model",
        train(1),
        plain("train", SMOL, few, theirs),
    )
    yield "The same again, resumed", train(2), plain("train", SMOL, few, theirs)
    yield (
        "`export`",
        lambda: run_isoshard("export", ours, folder / "export"),
        plain("export", theirs, folder / "plain"),
    )
    yield (
        f"Tokenising {REPEATS * len(chats):,} chats",
        lambda: run_python("-c", _PREPARE, SMOL, many, folder / "cache"),
        plain("tokenise", SMOL, many),
    )
