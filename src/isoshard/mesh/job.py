"""A job, as one process sees it, is its device and the process groups made so far."""

import os
import pickle
from collections.abc import Callable, Container, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from isoshard.errors import RunError
from isoshard.mesh.axis import Axis
from isoshard.mesh.calls import Log
from isoshard.mesh.machine import require_devices
from isoshard.mesh.transport import shm_group
from isoshard.mesh.transport.interface import GroupTransport
from isoshard.mesh.watchdog import Watchdog, timeout_seconds
from isoshard.torch_private import default_store

T = TypeVar("T")


class Job:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        """A job of several ranks needs ``torch.distributed`` to be initialised, as ``join`` does."""
        self.device, self.rank, self.size = device, rank, size
        self.log = Log()
        self._watchdog: Watchdog | None = None
        self._axes: dict[tuple[int, ...], Axis] = {(rank,): Axis(0, 1, (rank,), device)}
        self._links: dict[tuple[int, ...], Axis] = {}
        if size > 1:
            self._axes[tuple(range(size))] = self._axis(tuple(range(size)), dist.group.WORLD)
        self._machines = self.gather_objects(os.environ.get("GROUP_RANK"))

    @classmethod
    def join(cls, device_type: str, fail: Callable[[RunError], None], store: Any) -> "Job":
        """Join the job that torchrun's variables describe, meeting at ``store``.

        If the job gets stuck, another thread calls ``fail``, which must end the process.
        """
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        require_devices(device_type, local_rank + 1)
        device = torch.device("cuda", local_rank) if device_type == "cuda" else torch.device("cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized() and size > 1:
            backend = _backend(device, one_machine=os.environ.get("LOCAL_WORLD_SIZE") == str(size))
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=_timeout(device)
            )
        job = cls(device, rank, size)
        if size > 1:
            job._watchdog = Watchdog(job.log, rank, default_store(), fail)
        return job

    def leave(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
            self._watchdog = None
        if dist.is_initialized():
            dist.destroy_process_group()

    def gather_objects(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        world = self._axes[tuple(range(self.size))]
        data = bytearray(pickle.dumps(value))
        sizes = [size for (size,) in world.gather_integers([len(data)])]
        gathered = world.gather(torch.frombuffer(data, dtype=torch.uint8).to(self.device), sizes).wait()
        return [pickle.loads(part.numpy()) for part in gathered.cpu().split(sizes)]

    def axes(self, wanted: Sequence[tuple[int, ...]]) -> list[Axis]:
        """Return an axis for each ascending tuple of ranks, this one among them. All ranks call together."""
        for ranks in self._all_missing(wanted, self._axes):
            if axis := self._new_axis(ranks):
                self._axes[ranks] = axis
        return [self._axes[ranks] for ranks in wanted]

    def links(self, purpose: int, pairs: Sequence[tuple[int, int]]) -> list[Axis]:
        """Return an axis for each sender and receiver, for this ``purpose`` only. All ranks must call."""
        wanted = [(purpose, *pair) for pair in pairs]
        for key in self._all_missing(wanted, self._links):
            if link := self._new_axis(tuple(sorted(key[1:]))):
                self._links[key] = link
                # NCCL connects at the first message and blocks until then, so all do that in this order.
                first = link.send if self.rank == key[1] else link.receive
                first(torch.zeros(1, device=self.device), 1 - link.rank).wait()
        return [self._links[key] for key in wanted]

    def _all_missing(
        self, wanted: Sequence[tuple[int, ...]], made: Container[object]
    ) -> list[tuple[int, ...]]:
        # PyTorch wants every rank to take part in making every group, in the same order.
        return sorted(set().union(*self.gather_objects({key for key in wanted if key not in made})))

    def _new_axis(self, ranks: tuple[int, ...]) -> Axis | None:
        machines = {self._machines[rank] for rank in ranks}
        one_machine = len(machines) == 1 and None not in machines
        group = dist.new_group(list(ranks), _timeout(self.device), _backend(self.device, one_machine))
        return self._axis(ranks, group) if self.rank in ranks else None

    def _axis(self, ranks: tuple[int, ...], group: Any) -> Axis:
        shared = isinstance(group, shm_group.SharedMemoryGroup)
        transport = group.transport if shared else GroupTransport(group)
        name = group.group_name
        return Axis(ranks.index(self.rank), len(ranks), ranks, self.device, group, transport, self.log, name)


def _timeout(device: torch.device) -> timedelta:
    """A CPU rank's watchdog speaks first. A GPU's host does not wait in a call, so there NCCL must."""
    return timedelta(seconds=timeout_seconds() + 1800 * (device.type == "cpu"))


def _backend(device: torch.device, one_machine: bool) -> str:
    if device.type == "cuda":
        return "nccl"
    return shm_group.BACKEND if one_machine else "gloo"
