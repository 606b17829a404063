"""Sums in at least fp32."""

import torch
from torch import Tensor

CACHED_ELEMENTS = 1 << 17  # of fp32, about half of a core's cache


def wide(dtype: torch.dtype) -> torch.dtype:
    """``dtype``, but at least fp32."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def cached_rows(x: Tensor) -> int:
    """How many rows of ``x`` to widen at a time: on a CPU, few enough that the copy stays in cache."""
    if not x.is_cpu or x.numel() == 0:
        return max(1, len(x))
    return max(1, CACHED_ELEMENTS * torch.get_num_threads() * len(x) // x.numel())


def add_widened_(total: Tensor, term: Tensor) -> Tensor:
    """``total += term``. Left to itself, PyTorch on a CPU first widens a copy of all of ``term``."""
    if term.dtype is total.dtype:
        return total.add_(term)
    rows = cached_rows(term)
    for place, block in zip(total.split(rows), term.split(rows), strict=True):
        place.add_(block)
    return total
