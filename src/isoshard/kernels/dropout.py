"""Dropout is a function of global coordinates, and costs one multiplication an element.

Each row and each column of a site gets a random odd number, and an element is dropped if the product of
its two, modulo 2**32, is low (multiply-shift hashing; Dietzfelbinger et al. 1997). That is cheaper than
reading a stored mask of booleans, so backward makes the mask again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.fusion import fused_if
from isoshard.kernels.random import fold, key_of

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mask(NamedTuple):
    """A mask holds the random numbers of some rows and columns, shaped to broadcast against each other."""

    rate: float
    rows: Tensor
    columns: Tensor

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate)

    def kept(self, dtype: torch.dtype) -> Tensor:
        """Return 1 for each kept element and 0 for the rest, as ``zero_dropped`` needs for ``dtype``."""
        return (self.rows * self.columns).ge_(lowest_kept(self.rate)).to(_INTEGERS[dtype.itemsize])


class DropoutSite(NamedTuple):
    """A site is one place where a model drops values, in one step."""

    rate: float
    key: int

    def mask(self, rows: tuple[Tensor, ...], columns: Tensor) -> Mask:
        """Return the mask whose rows have the coordinates ``rows``, which broadcast against each other."""
        keys = fold(self.key, *rows), fold(key_of(self.key, "columns"), columns)
        return Mask(self.rate, *(key.bitwise_or_(1).to(torch.int32) for key in keys))


def lowest_kept(rate: float) -> int:
    """Return the int32 threshold: an element is kept if its row's number times its column's reaches it."""
    return int(rate * 2**32) - 2**31


def zero_dropped(x: Tensor, kept: Tensor) -> Tensor:
    """Multiply the bits as integers, which PyTorch does many times faster than it applies booleans."""
    return (x.view(kept.dtype) * kept).view(x.dtype)


def dropout(x: Tensor, mask: Mask, kernels: KernelChoice) -> Tensor:
    return _Dropout.apply(x, mask, kernels.fused_dropout)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask, is_fused: bool) -> Tensor:
        # The mask is small. Saved for backward, it would make recompute replay all that comes before it.
        """``x`` and the result are ``[tokens, features]``."""
        ctx.mask, ctx.is_fused = mask, is_fused
        return fused_if(is_fused, _drop)(x, *mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, ctx.mask, ctx.is_fused), None, None


def _drop(x: Tensor, rate: float, rows: Tensor, columns: Tensor) -> Tensor:
    mask = Mask(rate, rows, columns)
    return zero_dropped(x, mask.kept(x.dtype)).mul_(mask.scale)
