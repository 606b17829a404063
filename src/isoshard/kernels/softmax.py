"""A softmax's exponentials are formed in at least fp32, but without a copy of the chunk of logits.

Logarithms are in base 2, because PyTorch's CPU ``exp2`` is several times faster than its ``exp``.
"""

import math

import torch
from torch import Tensor

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.fusion import fused_if
from isoshard.kernels.precision import cached_chunks, wide

LOG2_E = math.log2(math.e)


def exponentiate_(logits: Tensor, kernels: KernelChoice) -> tuple[Tensor, Tensor]:
    """Replace each row by ``exp(row) / 2**peak``, which is at most 1, and return the peaks and the sums."""
    return fused_if(kernels.fused_softmax, _exponentiate_)(logits)


def _exponentiate_(logits: Tensor) -> tuple[Tensor, Tensor]:
    dtype = wide(logits.dtype)
    if logits.numel() == 0:
        sums = logits.new_zeros(len(logits), dtype=dtype)
        return sums.log2(), sums
    peaks, chunk_sums = [], []
    for (chunk,) in cached_chunks(logits):
        exact = chunk.to(dtype)
        peaks.append(exact.amax(dim=1, keepdim=True).mul_(LOG2_E))
        chunk.copy_(torch.add(-peaks[-1], exact, alpha=LOG2_E, out=exact).exp2_())
        chunk_sums.append(exact.sum(dim=1))
    return torch.cat(peaks).squeeze(1), torch.cat(chunk_sums)
