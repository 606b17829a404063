"""A rank that torchrun started meets the others here, and names those that are missing."""

import atexit
import gc
import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch.distributed as dist

from isoshard.errors import PeerLostError, RunError
from isoshard.mesh.heartbeat import Heartbeat
from isoshard.mesh.job import Job
from isoshard.mesh.launch.torchrun import end_with_torchrun, has_agent_store, launched_ranks
from isoshard.mesh.watchdog import say, timeout_seconds
from isoshard.torch_private import default_store

T = TypeVar("T")

_FOREVER = timedelta(days=20)  # Heartbeats decide how long a rank waits.


class _Connection(NamedTuple):
    store: Any
    heartbeat: Heartbeat


def run_joined(task: Callable[[Job], T], device: str) -> list[T]:
    """Run ``task`` as this rank, and return every rank's result."""
    with taking_part():
        try:
            job = _joined(device)
            return [pickle.loads(result) for result in job.gather_objects(cloudpickle.dumps(task(job)))]
        except RuntimeError as error:
            # Gloo has no exception class of its own.
            if isinstance(error, PeerLostError | dist.DistError) or "gloo/transport" in str(error):
                _name_the_missing()
            raise


@contextmanager
def taking_part() -> Iterator[None]:
    """Let the others wait for as long as this rank lives, and end it if one of them does not."""
    if launched_ranks() == 1:
        yield
        return
    heartbeat = _connect().heartbeat
    with heartbeat.beating(_end_now):
        try:
            yield
        except Exception as error:
            # Once the ranks have met, one of the others may be in the middle of saving.
            if not _joined.cache_info().currsize:
                with suppress(dist.DistError):
                    heartbeat.claim_report()
                    heartbeat.post_verdict(f"rank {os.environ['RANK']} failed at start-up: {error!s:.500}")
            raise


@contextmanager
def keeping_others_waiting() -> Iterator[None]:
    """Beat during slow work that a script does before ``run``, which not every rank need do."""
    if (launched_ranks() or 1) > 1 and has_agent_store():
        with _connect().heartbeat.beating(None):
            yield
    else:
        yield


@cache
def _connect() -> _Connection:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store: Any = default_store() if dist.is_initialized() else _tcp_store(rank)
    attempt = f"isoshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    own, cloned = (dist.PrefixStore(attempt, x) for x in (store, store.clone()))  # type: ignore[attr-defined]
    return _Connection(own, Heartbeat(cloned, rank, size, longest_period=1 + size / 1024))


def _tcp_store(rank: int) -> Any:
    """PyTorch's ``env://`` would wait for all ranks, without being able to say which are missing."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    is_host, timeout = rank == 0 and not has_agent_store(), timedelta(seconds=timeout_seconds())
    try:
        store = dist.TCPStore(host, port, None, is_host, timeout, wait_for_workers=False, multi_tenant=True)  # type: ignore[attr-defined]
    except dist.DistError as error:
        raise RunError(
            f"rank {rank} cannot meet rank 0 at {host}:{port}: {str(error).splitlines()[0]}"
        ) from None
    store.set_timeout(_FOREVER)
    return store


@cache
def _joined(device: str) -> Job:
    end_with_torchrun()
    size, store = int(os.environ["WORLD_SIZE"]), None
    if size > 1 and not dist.is_initialized():
        # Some machines may first download or tokenise for hours, and the groups' own timeouts are shorter.
        store = _connect().store
        if store.add("arrived", 1) == size:
            store.set("all", "")
        store.wait(["all"], _FOREVER)
    job = Job.join(device, _end_now, store)
    atexit.register(_leave, device)
    return job


def _name_the_missing() -> None:
    """After a connection has broken, raise an error of one line if some ranks are silent."""
    heartbeat = _connect().heartbeat
    try:
        if missing := heartbeat.missing():
            verdict = f"ranks {missing!s:.60} have ended or are cut off; see their machine's output"
            heartbeat.claim_report()
            raise RunError(heartbeat.post_verdict(verdict)) from None
    except dist.DistError:
        raise RunError("the job's store has gone: rank 0's machine has ended or is cut off") from None


def _end_now(error: RunError) -> None:
    # If the machine's first rank has the same to say, torchrun ends this one before it does.
    time.sleep(3 * (os.environ.get("LOCAL_RANK", "0") != "0"))
    say(error)
    os._exit(1)


def _leave(device: str) -> None:
    # Gloo's threads end only when nothing refers to their group, and one that outlives the interpreter
    # aborts the process.
    _joined(device).leave()
    _joined.cache_clear()
    gc.collect()
