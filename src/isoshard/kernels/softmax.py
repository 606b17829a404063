"""The exponentials of a softmax over a chunk of logits, in at least fp32 but without a copy of the chunk.

Logarithms are in base 2, because PyTorch's CPU ``exp2`` is several times faster than its ``exp``.
"""

import math

import torch
from torch import Tensor

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.fusion import fused_if
from isoshard.kernels.precision import cached_blocks, wide

LOG2_E = math.log2(math.e)


def exponentiate_(logits: Tensor, kernels: KernelChoice) -> tuple[Tensor, Tensor]:
    """Replace each row by ``exp(row) / 2**peak``, which is at most 1, and return the peaks and the sums."""
    return fused_if(kernels.fused_softmax, _exponentiate_)(logits)


def _exponentiate_(logits: Tensor) -> tuple[Tensor, Tensor]:
    dtype = wide(logits.dtype)
    if logits.numel() == 0:
        sums = logits.new_zeros(len(logits), dtype=dtype)
        return sums.log2(), sums
    peaks, block_sums = [], []
    for (block,) in cached_blocks(logits):
        exact = block.to(dtype)
        peaks.append(exact.amax(dim=1, keepdim=True).mul_(LOG2_E))
        block.copy_(torch.add(-peaks[-1], exact, alpha=LOG2_E, out=exact).exp2_())
        block_sums.append(exact.sum(dim=1))
    return torch.cat(peaks).squeeze(1), torch.cat(block_sums)
