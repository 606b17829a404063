"""Starting a contender's processes, and printing tables."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def launch(contender: str, worker: str, *arguments: str) -> list[dict]:
    """Each rank's report, or none if the contender fails."""
    launcher = TORCHRUN
    if contender.startswith(("isoshard", "one process")):
        launcher = [sys.executable]
    elif contender == "MPICH":
        launcher = ["mpiexec", "-n", "2", sys.executable]
    # LOCAL_SIZE turns on DeepSpeed's shared memory.
    environment = _environment() | {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_SIZE": "2"}
    if launcher is TORCHRUN:
        environment["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // 2))
    with tempfile.TemporaryDirectory() as result:
        command = [*launcher, "-m", worker, contender, *arguments, result]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        reports = [json.loads(file.read_text()) for file in sorted(Path(result).iterdir())]
    print(f"{contender}: {'done' if reports else 'failed' + done.stderr[-4000:]}", file=sys.stderr)
    return reports


def run_isoshard(*arguments: object) -> str:
    """The command's standard output."""
    return run_python("-m", "isoshard", *arguments)


def run_python(*arguments: object) -> str:
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=_environment(), capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr[-4000:])
    return done.stdout


def _environment() -> dict[str, str]:
    """Let a new process import this package, wherever it is started."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    }


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    """Rows that a generator makes are printed as they come."""
    print(f"\n{title}\n")
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
