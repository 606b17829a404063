"""``isoshard.run`` starts local ranks, or joins torchrun's."""

import pickle
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch

from isoshard.errors import InputError, RunError
from isoshard.mesh.job import Job
from isoshard.mesh.launch.join import run_joined
from isoshard.mesh.launch.spawn import small_kernel_caches, stop_prestarted, take_supervisor
from isoshard.mesh.launch.torchrun import launched_ranks
from isoshard.mesh.layout import Layout
from isoshard.mesh.machine import choose_device, require_devices
from isoshard.mesh.mesh import Mesh
from isoshard.mesh.watchdog import timeout_seconds

T = TypeVar("T")

MAX_LOCAL_RANKS = 256


@small_kernel_caches()
def run(
    main: Callable[..., T], layout: str | Layout, /, *args: Any, device: str | None = None, **kwargs: Any
) -> list[T]:
    """Call ``main(mesh, *args, **kwargs)`` on every rank of ``layout`` and return the results by rank.

    Under torchrun this process is one of the ranks. Otherwise the ranks are new processes on this
    machine (or this process, if there is only one), and the first exception among them is raised here.
    """
    layout = Layout.parse(layout) if isinstance(layout, str) else layout
    device = choose_device(device)
    timeout_seconds()  # A bad setting is refused before any rank starts.

    def task(job: Job) -> T:
        return main(Mesh(layout, job), *args, **kwargs)

    if launched_ranks() is not None:
        return run_joined(task, device)
    if layout.ranks == 1:
        stop_prestarted()
        return [task(Job(torch.device(device)))]
    if layout.ranks > MAX_LOCAL_RANKS:
        raise InputError(
            f"layout {layout} has {layout.ranks} ranks, and one machine takes at most {MAX_LOCAL_RANKS}; "
            "start it with torchrun on several"
        )
    require_devices(device, layout.ranks)
    return _run_locally(task, layout.ranks, device)


def _run_locally(task: Callable[[Job], T], ranks: int, device: str) -> list[T]:
    with tempfile.TemporaryDirectory(prefix="isoshard-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "task").write_bytes(cloudpickle.dumps(task))
        supervisor, channel = take_supervisor()
        failure = None
        with supervisor, channel, channel.makefile("rb") as replies:
            # If the supervisor has died, its status says why.
            with suppress(ConnectionError, EOFError, pickle.UnpicklingError):
                channel.sendall(pickle.dumps((folder, ranks, device)))
                failure = pickle.load(replies)
            status = supervisor.wait()
        if failure is not None:
            raise _as_error(*failure)
        if status != 0:
            raise RunError(f"the process that starts the ranks {_describe_exit(status)}")
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(ranks)]


def _as_error(rank: int, status: int, report: bytes | None) -> BaseException:
    if report is None:
        return RunError(f"rank {rank} {_describe_exit(status)}")
    error, trace = pickle.loads(report)
    error.add_note(f"\nRaised on rank {rank}:\n{trace}")
    return error


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited early with status {status}"
    hint = ", which usually means that memory ran out" if status == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"
