"""A transport moves an axis's tensors. The one here does so by NCCL or Gloo."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Work

from isoshard.errors import PeerLostError
from isoshard.mesh.calls import require_agreement, words_of
from isoshard.torch_private import all_gather_single, reduce_scatter_single


class Transport(Protocol):
    """A transport's collectives take a call's note and flat, contiguous tensors, and return work in flight.

    Counts are in elements, by rank, and may differ or be zero. ``x`` may be ``out`` in
    ``all_reduce``, and this rank's part of ``out`` in ``all_gather``. In ``reduce_scatter``,
    ``out`` may have a wider dtype, and the sum is taken in it. So too in ``reduce``,
    where ``x`` may be ``out`` and only the root's ``out`` means anything afterwards.
    """

    overlaps: bool  # Then the work goes on while the caller computes.
    widens: bool  # Then a sum's terms travel in the sum's dtype, and not in their own.

    def all_reduce(self, note: bytes, out: Tensor, x: Tensor) -> Sequence[Work]: ...

    def all_gather(self, note: bytes, out: Tensor, x: Tensor, counts: list[int]) -> Sequence[Work]: ...

    def reduce_scatter(self, note: bytes, out: Tensor, x: Tensor, counts: list[int]) -> Sequence[Work]: ...

    def all_to_all(
        self, note: bytes, out: Tensor, x: Tensor, received: list[int], sent: list[int]
    ) -> Sequence[Work]: ...

    def broadcast(self, note: bytes, x: Tensor, root: int) -> Sequence[Work]: ...

    def reduce(self, note: bytes, out: Tensor, x: Tensor, root: int) -> Sequence[Work]: ...

    def send(self, note: bytes, x: Tensor, member: int) -> Sequence[Work]:
        """Send without waiting for the receiver."""

    def receive(self, note: bytes, out: Tensor, member: int) -> Sequence[Work]: ...


class GroupTransport:
    """This transport uses one of PyTorch's own process groups."""

    overlaps = widens = True

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._ranks = group, dist.get_process_group_ranks(group)
        self._is_gloo = dist.get_backend(group) == "gloo"

    def all_reduce(self, note: bytes, out: Tensor, x: Tensor) -> Sequence[Work]:
        self._agree(note)
        return [self._group.allreduce([out.copy_(x)])]

    def all_gather(self, note: bytes, out: Tensor, x: Tensor, counts: list[int]) -> Sequence[Work]:
        self._agree(note)
        if len(set(counts)) == 1:
            return [all_gather_single(self._group, out, x)]
        parts = list(out.split(counts))
        if not self._is_gloo:
            return [self._group.allgather([parts], [x])]
        # Gloo gathers equal parts only.
        parts[self._group.rank()].copy_(x)
        return [self._group.broadcast(part, root) for root, part in enumerate(parts) if len(part)]

    def reduce_scatter(self, note: bytes, out: Tensor, x: Tensor, counts: list[int]) -> Sequence[Work]:
        self._agree(note)
        x = x.to(out.dtype)
        if len(set(counts)) == 1:
            return [reduce_scatter_single(self._group, out, x)]
        return [self._group.reduce_scatter([out], [list(x.split(counts))])]

    def all_to_all(
        self, note: bytes, out: Tensor, x: Tensor, received: list[int], sent: list[int]
    ) -> Sequence[Work]:
        self._agree(note)
        # As bytes, since the libraries do not know every dtype.
        received, sent = ([count * x.itemsize for count in counts] for counts in (received, sent))
        return [self._group.alltoall_base(_bytes(out), _bytes(x), received, sent)]

    def broadcast(self, note: bytes, x: Tensor, root: int) -> Sequence[Work]:
        self._agree(note)
        return [self._group.broadcast(x, root)]

    def reduce(self, note: bytes, out: Tensor, x: Tensor, root: int) -> Sequence[Work]:
        self._agree(note)
        return [self._group.reduce(out.copy_(x), root)]

    def send(self, note: bytes, x: Tensor, member: int) -> Sequence[Work]:
        return [self._group.send([x], member, 0)]

    def receive(self, note: bytes, out: Tensor, member: int) -> Sequence[Work]:
        return [self._group.recv([out], member, 0)]

    def _agree(self, note: bytes) -> None:
        """Left to itself, Gloo answers ranks that disagree with a hang, an abort or a wrong result."""
        if self._is_gloo:
            notes = torch.empty(self._group.size() * len(note), dtype=torch.uint8)
            own = torch.frombuffer(bytearray(note), dtype=torch.uint8)
            try:
                all_gather_single(self._group, notes, own).wait()
            except RuntimeError:
                others = [rank for rank in self._ranks if rank != dist.get_rank()]
                raise PeerLostError(
                    f"one of the ranks {others!s:.60} ended "
                    f"while rank {dist.get_rank()} waited for it in {words_of(note)}"
                ) from None
            for peer, reply in zip(self._ranks, notes.view(-1, len(note)).numpy(), strict=True):
                require_agreement(dist.get_rank(), note, peer, reply.tobytes())


def _bytes(flat: Tensor) -> Tensor:
    return flat.detach().as_strided(flat.shape, (1,)).view(torch.uint8)
