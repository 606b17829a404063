"""Each precision has a dtype for its activations, and sums are taken in at least fp32."""

from collections.abc import Iterable

import torch
from torch import Tensor

# What each precision holds its activations in.
PRECISIONS = {"fp8": torch.bfloat16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
CACHED_ELEMENTS = 1 << 17  # In fp32 this is about half of a core's cache.


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of ``dtype`` are summed: fp32, or for fp64 itself."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def cached_chunks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Cut the tensors alike by rows: on a CPU, so that a widened chunk of the first stays in cache."""
    x = tensors[0]
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() <= CACHED_ELEMENTS:
        return [tensors]
    rows = max(1, CACHED_ELEMENTS * torch.get_num_threads() * len(x) // x.numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def add_widened_(total: Tensor, term: Tensor) -> Tensor:
    """Add ``term`` to ``total``. Left to itself, PyTorch on a CPU first widens a copy of all of ``term``."""
    if term.dtype is total.dtype:
        return total.add_(term)
    for place, chunk in cached_chunks(total, term):
        place.add_(chunk)
    return total
