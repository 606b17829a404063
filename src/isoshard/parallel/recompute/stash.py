"""A checkpoint's inputs wait for backward in a stash: split over an axis, on the host, or both."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.layout import even_sizes


class Stash:
    """A stash holds copies, so the caller's tensors are free to go.

    ``room(shard)`` gives the memory for each shard. Fetching one stash starts to fetch ``earlier``, whose
    checkpoint is next in backward. Off the CPU, all copying runs on a side stream.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        axis: Axis | None,
        room: Callable[[Tensor], Tensor],
        earlier: "Stash | None",
    ) -> None:
        self._earlier = weakref.ref(earlier) if earlier else None
        self._items = [_Item(x, axis, room) for x in tensors]

    def fetch(self) -> list[Tensor]:
        """Return tensors equal to the stashed ones, which need gradients as those did."""
        self._prefetch()
        tensors = [item.finish() for item in self._items]
        if self._earlier and (earlier := self._earlier()):
            earlier._prefetch()
        return tensors

    def _prefetch(self) -> None:
        for item in self._items:
            item.start()


class _Item:
    def __init__(self, x: Tensor, axis: Axis | None, room: Callable[[Tensor], Tensor]) -> None:
        self._shape, self._device, self._requires_grad = x.shape, x.device, x.requires_grad
        # In memory order and without repeats, so that the copy has the strides that a function saw at first.
        self._order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
        dense = x.detach()[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
        dense = dense.permute(self._order)
        self._dense_shape, self._axis = dense.shape, axis
        shard = dense.reshape(-1)
        if axis is not None:
            shard = shard.tensor_split(axis.size)[axis.rank]
        self._shard = room(shard)
        self._arriving: Pending | None = None

        self._devices = torch.get_device_module(x.device)
        side = _side_stream(x.device)
        if self._shard.device == x.device:
            self._shard.copy_(shard)
            return
        shard = shard.clone()  # The caller may change the original before the side stream reads it.
        side.wait_stream(self._devices.current_stream(x.device))
        with self._devices.stream(side):
            self._shard.copy_(shard, non_blocking=True)
        shard.record_stream(side)

    def start(self) -> None:
        if self._arriving is not None:
            return
        side = _side_stream(self._device)
        side.wait_stream(self._devices.current_stream(self._device))
        with self._devices.stream(side):
            shard = self._shard.to(self._device, non_blocking=True)
            self._arriving = Pending(shard)
            if self._axis is not None:
                sizes = even_sizes(math.prod(self._dense_shape), self._axis.size)
                self._arriving = self._axis.gather(shard, sizes)

    def finish(self) -> Tensor:
        assert self._arriving is not None
        flat, self._arriving = self._arriving.wait(), None
        if flat.is_cuda:
            current = self._devices.current_stream(self._device)
            current.wait_stream(_side_stream(self._device))
            flat.record_stream(current)
        undone = sorted(range(len(self._order)), key=self._order.__getitem__)
        x = flat.view(self._dense_shape).permute(undone).expand(self._shape)
        return x.detach().requires_grad_(self._requires_grad)


@cache
def _side_stream(device: torch.device) -> Any:
    """Return the device's stream for copies. On a CPU it does nothing."""
    return torch.get_device_module(device).Stream()
