"""One process's membership of a job: its device, and the process groups made so far."""

import os
from collections.abc import Container, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from isoshard.mesh import shm_group
from isoshard.mesh.axis import Axis, Traffic
from isoshard.mesh.machine import keep_freed_memory, require_devices
from isoshard.mesh.transport import GroupTransport

T = TypeVar("T")


class Job:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        """A job of several ranks needs ``torch.distributed`` to be initialised, as ``join`` does."""
        self.device, self.rank, self.size = device, rank, size
        self.traffic = Traffic()
        self._axes: dict[tuple[int, ...], Axis] = {(rank,): Axis(0, 1, (rank,), device)}
        self._links: dict[tuple[int, ...], Axis] = {}
        self._machines = self.gather_objects(os.environ.get("GROUP_RANK"))
        if size > 1:
            self._axes[tuple(range(size))] = self._axis(tuple(range(size)), dist.group.WORLD)
        if device.type == "cpu":
            keep_freed_memory()

    @classmethod
    def join(cls, device_type: str, store: Any | None = None) -> "Job":
        """Join the job that torchrun's variables describe, meeting at ``store`` or where they say."""
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        require_devices(device_type, local_rank + 1)
        device = torch.device("cuda", local_rank) if device_type == "cuda" else torch.device("cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized() and size > 1:
            backend = _backend(device, one_machine=os.environ.get("LOCAL_WORLD_SIZE") == str(size))
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        return cls(device, rank, size)

    def gather_objects(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def axes(self, wanted: Sequence[tuple[int, ...]]) -> list[Axis]:
        """An axis for each ascending tuple of ranks, this one among them. All ranks call together."""
        for ranks in self._all_missing(wanted, self._axes):
            if axis := self._new_axis(ranks):
                self._axes[ranks] = axis
        return [self._axes[ranks] for ranks in wanted]

    def links(self, purpose: int, pairs: Sequence[tuple[int, int]]) -> list[Axis]:
        """For each sender and receiver, an axis that only this ``purpose`` uses. All ranks call together."""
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
        group = dist.new_group(list(ranks), backend=_backend(self.device, one_machine))
        return self._axis(ranks, group) if self.rank in ranks else None

    def _axis(self, ranks: tuple[int, ...], group: Any) -> Axis:
        shared = isinstance(group, shm_group.SharedMemoryGroup)
        transport = group.transport if shared else GroupTransport(group)
        return Axis(ranks.index(self.rank), len(ranks), ranks, self.device, group, transport, self.traffic)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _backend(device: torch.device, one_machine: bool) -> str:
    if device.type == "cuda":
        return "nccl"
    return shm_group.BACKEND if one_machine else "gloo"
