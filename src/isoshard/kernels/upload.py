"""These functions take the host's plans to the device without waiting for it."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy through pinned memory, since a copy from pageable memory could wait for all queued work."""
    x = torch.from_numpy(array)
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)


@lru_cache(maxsize=256)
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Return ``values`` as a cached int32 tensor, for a kernel that every layer calls with the same."""
    return upload(np.array(values, np.int32), device)
