"""The precisions, and sums in at least fp32."""

from collections.abc import Iterable

import torch
from torch import Tensor

# What each precision holds its activations in.
PRECISIONS = {"fp8": torch.bfloat16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
CACHED_ELEMENTS = 1 << 17  # of fp32, about half of a core's cache


def wide(dtype: torch.dtype) -> torch.dtype:
    """``dtype``, but at least fp32."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def cached_blocks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """The same rows of each tensor: on a CPU, few enough that a widened copy of the first stays in cache."""
    x = tensors[0]
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() <= CACHED_ELEMENTS:
        return [tensors]
    rows = max(1, CACHED_ELEMENTS * torch.get_num_threads() * len(x) // x.numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def add_widened_(total: Tensor, term: Tensor) -> Tensor:
    """``total += term``. Left to itself, PyTorch on a CPU first widens a copy of all of ``term``."""
    if term.dtype is total.dtype:
        return total.add_(term)
    for place, block in cached_blocks(total, term):
        place.add_(block)
    return total
