"""An axis is a line of ranks. Its methods communicate along it, outside autograd."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Work

from isoshard.mesh.calls import Call, Log, make_note
from isoshard.mesh.transport.interface import Transport


class Pending:
    """This is a tensor on its way. What it is made from must stay unchanged until ``wait`` returns."""

    __slots__ = ("_call", "_log", "_result", "_work")

    def __init__(self, result: Tensor, work: Sequence[Work] = (), log: Log | None = None) -> None:
        self._result, self._work, self._log = result, work, log
        self._call = log.latest if log else None

    def wait(self) -> Tensor:
        if self._work and self._log:
            self._log.waiting = self._call
            for work in self._work:
                work.wait()
            self._work, self._log.waiting = (), None
        return self._result


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis has ``size`` ranks, whose global numbers are ``ranks``. This process is its number ``rank``.

    ``group`` is the ``torch.distributed`` group. An axis of size 1 has none, and hands its inputs back.
    The methods cut and join along dimension 0, by ``sizes``.
    """

    rank: int
    size: int
    ranks: tuple[int, ...]
    device: torch.device
    group: dist.ProcessGroup | None = field(default=None, repr=False)
    transport: Transport | None = field(default=None, repr=False)
    log: Log = field(default_factory=Log, repr=False)
    name: str = field(default="", repr=False)  # All its ranks have it, and no other axis does.

    def alone(self) -> "Axis":
        """Return the axis that has only this rank."""
        return Axis(0, 1, (self.ranks[self.rank],), self.device)

    def sum(self, x: Tensor, in_place: bool = False) -> Pending:
        if self.transport is None:
            return Pending(x)
        x = x.contiguous()
        out = x if in_place else torch.empty_like(x)
        own = (x.numel() + self.size - 1 - self.rank) // self.size * x.itemsize
        self._begin("all_reduce", x, x.nbytes - own + own * (self.size - 1), x.shape)
        return self._start(out, self.transport.all_reduce, _flat(out), _flat(x))

    def gather(self, x: Tensor, sizes: list[int], out: Tensor | None = None) -> Pending:
        """All-gather ``sizes[r]`` rows from each rank r. ``x`` may be this rank's part of ``out``."""
        if self.transport is None:
            return Pending(x if out is None else out.copy_(x))
        if out is None:
            out = x.new_empty((sum(sizes), *x.shape[1:]))
        self._begin("all_gather", x, x.nbytes * (self.size - 1), out.shape, *sizes)
        return self._start(out, self.transport.all_gather, _flat(out), _flat(x), _counts(x, sizes))

    def scatter_sum(self, x: Tensor, sizes: list[int], dtype: torch.dtype | None = None) -> Pending:
        """Reduce-scatter ``sizes[r]`` rows to each rank r, summing in ``dtype`` if that is given."""
        if self.transport is None:
            return Pending(x if dtype is None else x.to(dtype))
        out = x.new_empty((sizes[self.rank], *x.shape[1:]), dtype=dtype)
        sent = (x.numel() - out.numel()) * (out if self.transport.widens else x).itemsize
        self._begin("reduce_scatter", x, sent, x.shape, *sizes)
        return self._start(out, self.transport.reduce_scatter, _flat(out), _flat(x), _counts(x, sizes))

    def exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Pending:
        """Send ``sent[r]`` rows to each rank r, and receive ``received[r]`` from it."""
        if self.transport is None:
            return Pending(x)
        out = x.new_empty((sum(received), *x.shape[1:]))
        counts = _counts(x, sent)
        self._begin("all_to_all", x, x.nbytes - counts[self.rank] * x.itemsize, x.shape[1:])
        return self._start(out, self.transport.all_to_all, _flat(out), _flat(x), _counts(x, received), counts)

    def shift(self, x: Tensor, steps: int, coming: int) -> Pending:
        """Send ``x`` to the rank ``steps`` ahead, and receive ``coming`` rows from the one as far behind."""
        sent, received = [0] * self.size, [0] * self.size
        sent[(self.rank + steps) % self.size] = len(x)
        received[(self.rank - steps) % self.size] = coming
        return self.exchange(x, sent, received)

    def broadcast(self, x: Tensor, root: int) -> Pending:
        """Overwrite ``x``, which is contiguous, with the ``root``'s."""
        if self.transport is None or not x.numel():
            return Pending(x)
        self._begin("broadcast", x, x.nbytes * (self.size - 1) * (self.rank == root), x.shape, root)
        return self._start(x, self.transport.broadcast, x.view(-1), root)

    def reduce(self, x: Tensor, root: int, out: Tensor) -> Pending:
        """Sum into the ``root``'s ``out``, which is contiguous and may be wider. Others' are scratch."""
        if self.transport is None or not x.numel():
            return Pending(out.copy_(x))
        sent = (out if self.transport.widens else x).nbytes * (self.rank != root)
        self._begin("reduce", x, sent, x.shape, root)
        return self._start(out, self.transport.reduce, out.view(-1), _flat(x), root)

    def send(self, x: Tensor, rank: int) -> Pending:
        """Send ``x`` to ``rank``. The axis must have two ranks and carry nothing else."""
        if self.transport is None or not x.numel():
            return Pending(x)
        self._begin("message", x, x.nbytes, x.shape)
        return self._start(x, self.transport.send, _flat(x), rank)

    def receive(self, out: Tensor, rank: int) -> Pending:
        """Fill ``out``, which is contiguous, with the next tensor that ``rank`` sends."""
        if self.transport is None or not out.numel():
            return Pending(out)
        self._begin("message", out, 0, out.shape)
        return self._start(out, self.transport.receive, out.view(-1), rank)

    def gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        """Return every rank's ``values``, of which each must bring as many. This waits for the device."""
        if self.transport is None:
            return [list(values)]
        mine = torch.tensor([values], dtype=torch.int64, device=self.device)
        return self.gather(mine, [1] * self.size).wait().tolist()

    def _begin(self, kind: str, x: Tensor, sent: int, *agreed: object) -> None:
        """Log a call. All ranks must come with the same ``kind``, dtype and ``agreed``."""
        log = self.log
        caller = log.caller or (kind, x.dtype, x.shape)
        log.sent += sent
        log.counts[self.name] = number = log.counts[self.name] + 1
        note = make_note(caller, caller[:2], kind, x.dtype, *agreed)
        log.latest = log.waiting = Call(self.name, self.ranks, number, note)

    def _start(self, result: Tensor, operation: Callable[..., Sequence[Work]], *arguments: object) -> Pending:
        assert self.log.latest is not None
        try:
            return Pending(result, operation(self.log.latest.note, *arguments), self.log)
        finally:
            self.log.waiting = None


def _flat(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x if x.dim() == 1 else x.view(-1)


def _counts(x: Tensor, sizes: list[int]) -> list[int]:
    if x.dim() == 1:
        return sizes
    width = math.prod(x.shape[1:])
    return [size * width for size in sizes]
