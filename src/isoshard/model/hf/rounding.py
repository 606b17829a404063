"""Rounding trained weights to 16 bits without losing what they learnt.

Most updates of a fine-tune are under half the spacing of bf16, so rounding to the nearest value would undo
them. Stochastic rounding keeps each update in expectation.
"""

import torch
from torch import Tensor

from isoshard.kernels.precision import CACHED_ELEMENTS
from isoshard.kernels.random import fold, key_of

_EXPONENT_BITS = 0x7F80_0000


def round_stochastically(x: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round each value of ``x`` to one of its two neighbours in ``dtype``, in proportion to their nearness.

    A value that ``dtype`` holds stays as it is. The draw is a hash of ``name`` and the value's coordinates.
    """
    matrix, limits = x.view(-1, x.shape[-1]), torch.finfo(dtype)
    out = torch.empty_like(matrix, dtype=dtype)
    # As in dropout, an element's hash is the product of its row's and its column's, modulo 2**32.
    row_keys, column_keys = (
        fold(key_of("export", name, dimension), torch.arange(size, device=x.device)).bitwise_or_(1).int()
        for dimension, size in enumerate(matrix.shape)
    )
    height = max(1, CACHED_ELEMENTS * (1 if x.is_cpu else 64) // matrix.shape[1])
    for rounded, block, keys in zip(*(t.split(height) for t in (out, matrix, row_keys)), strict=True):
        values = block.float()
        power_of_two = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        spacing = power_of_two.clamp_(min=limits.tiny).mul_(limits.eps)
        multiples = values.abs().div_(spacing)
        threshold = (keys[:, None] * column_keys).float().mul_(2.0**-32).add_(0.5)
        goes_up = threshold.lt_(multiples.frac())
        rounded.copy_(multiples.floor_().add_(goes_up).mul_(spacing).copysign_(values))
    return out.view(x.shape)
