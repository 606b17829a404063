"""The supervisor forks a local job's ranks, and ends them all when one fails or the caller goes.

It is a fresh interpreter because forking is safe only before OpenMP or CUDA has started, and because
it spares the caller's script an ``if __name__`` guard. PyTorch is imported once, here, for all ranks.
The task and the results travel as files in a private folder; see ``run.py``. Errors travel through pipes,
since their cause may be that files cannot be written.
"""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from isoshard.errors import PeerLostError, RunError
from isoshard.mesh.heartbeat import Heartbeat
from isoshard.mesh.job import Job
from isoshard.mesh.machine import cores, keep_freed_memory

_CAUSE_SECONDS = 2.0  # A rank that lost a peer waits this long for the peer's own failure.


def supervise(folder: Path, ranks: int, device: str) -> int:
    gc.freeze()  # Otherwise a rank's full collection walks, and so copies, all of PyTorch's objects.
    fork = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    running: dict[int, int] = {}
    pipes: dict[Connection, int] = {}
    reports: dict[int, bytes] = {}

    def pass_on(*_: object) -> None:
        """Hand SIGTERM on, so that ranks which save before they stop get the chance."""
        for rank in running.values():
            processes[rank].terminate()

    try:
        for rank in range(ranks):
            reading, writing = fork.Pipe(duplex=False)
            pipes[reading] = rank
            with writing:
                process = fork.Process(target=_be_rank, args=(folder, rank, ranks, device, writing, pipes))
                process.start()
            processes.append(process)
            running[process.sentinel] = rank
        signal.signal(signal.SIGTERM, pass_on)
        while running:
            ready = wait([*running, *pipes, sys.stdin.fileno()])
            if sys.stdin.fileno() in ready:
                shutil.rmtree(folder, ignore_errors=True)
                return 1
            for pipe in pipes.keys() & set(ready):
                with suppress(EOFError, OSError):  # The rank ended without a whole report.
                    reports[pipes[pipe]] = pipe.recv_bytes()
                del pipes[pipe]
            for sentinel in sorted(running.keys() & set(ready)):
                rank = running.pop(sentinel)
                processes[rank].join()
                if processes[rank].exitcode != 0 or not (folder / f"result-{rank}").exists():
                    with open(sys.stdin.fileno(), "wb", closefd=False) as caller:
                        pickle.dump((rank, processes[rank].exitcode, reports.get(rank)), caller)
                    return 1
        return 0
    finally:
        for rank in running.values():
            processes[rank].kill()
        for rank in running.values():
            processes[rank].join()


def _be_rank(
    folder: Path, rank: int, ranks: int, device: str, errors: Connection, inherited: Iterable[Connection]
) -> None:
    for pipe in inherited:
        pipe.close()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # The caller's channel must close with the supervisor.
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_WORLD_SIZE=str(ranks),
        GROUP_RANK="0",
    )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores()) // ranks))

    def end_now(error: RunError) -> None:
        errors.send_bytes(_report(error))
        os._exit(1)

    try:
        task = pickle.loads((folder / "task").read_bytes())
        store = dist.FileStore(str(folder / "store"), ranks)  # type: ignore[attr-defined]
        heartbeat = Heartbeat(store, rank, ranks)
        with heartbeat.beating(end_now):
            job = Job.join(device, end_now, store)
            keep_freed_memory(job.device)
            result = task(job)
        (folder / f"result-{rank}").write_bytes(cloudpickle.dumps(result))
        heartbeat.retire()
        job.leave()
    except Exception as error:
        errors.send_bytes(_report(error))
        if isinstance(error, PeerLostError):
            time.sleep(_CAUSE_SECONDS)
        sys.exit(1)


def _end_with_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os._exit(1)


def _report(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    try:
        report = cloudpickle.dumps((error, trace))
        pickle.loads(report)
    except Exception:  # Not every exception survives pickling.
        return pickle.dumps((RunError(repr(error)), trace))
    return report


def main() -> None:
    del sys.argv[0]  # The ranks see the caller's arguments.
    try:
        job = pickle.load(sys.stdin.buffer)
    except EOFError:  # The caller has gone.
        os._exit(1)
    os._exit(supervise(*job))  # Tearing PyTorch down takes a noticeable while and has nothing to save.
