"""A workspace's buffers outlive a step, so that the steps' allocations cannot fragment memory around them."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


class Workspace:
    """Each named buffer is made once, and made again only to grow."""

    def __init__(self, device: torch.device, pinned: bool = False) -> None:
        self._device, self._pinned = device, pinned
        self._buffers: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the start of the buffer called ``name``, with whatever it last held."""
        size = math.prod(shape) * dtype.itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            with torch.inference_mode(False):  # Otherwise training could not write to it later.
                buffer = torch.empty(
                    max(size, 8), dtype=torch.uint8, device=self._device, pin_memory=self._pinned
                )
            self._buffers[name] = buffer
        # Through ``data``, the buffer's tenants do not share a version counter.
        return self._buffers[name][:size].view(dtype).view(*shape).data
