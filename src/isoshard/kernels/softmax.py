"""The softmax over a chunk of logits, in at least fp32 but without a copy of the chunk in it.

Logarithms are in base 2, because PyTorch's CPU ``exp2`` is several times faster than its ``exp``.
"""

import math

import torch
from torch import Tensor

from isoshard.kernels.precision import cached_rows, wide

LOG2_E = math.log2(math.e)


def log2_sum_exp(logits: Tensor) -> Tensor:
    """``log2(sum(exp(row)))`` for each row; minus infinity where there are no columns."""
    dtype = wide(logits.dtype)
    if logits.numel() == 0:
        return logits.new_full((len(logits),), -math.inf, dtype=dtype)
    peaks, sums = [], []
    for block in logits.split(cached_rows(logits)):
        exact = block.to(dtype)
        peaks.append(exact.amax(dim=1, keepdim=True).mul_(LOG2_E))
        sums.append(_exp_shifted(exact, peaks[-1]).sum(dim=1))
    return torch.cat(sums).log2_() + torch.cat(peaks).squeeze(1)


def exp_shifted_(logits: Tensor, log2_divisors: Tensor) -> Tensor:
    """Replace each row with ``exp(row) / 2 ** log2_divisor``."""
    rows = cached_rows(logits)
    for block, shift in zip(logits.split(rows), log2_divisors[:, None].split(rows), strict=True):
        block.copy_(_exp_shifted(block.to(shift.dtype), shift))
    return logits


def _exp_shifted(x: Tensor, log2_divisor: Tensor) -> Tensor:
    return torch.add(-log2_divisor, x, alpha=LOG2_E).exp2_()
