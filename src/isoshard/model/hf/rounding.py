"""Rounding trained weights to 16 bits without losing what they learnt.

Most updates of a fine-tune are under half the spacing of bf16, so rounding to the nearest value would undo
them. Here each value goes to one of its two neighbours by a draw, which is a hash of its tensor's name and
its coordinates. A value that the dtype holds stays as it is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.kernels.precision import CACHED_ELEMENTS
from isoshard.kernels.random import fold, key_of

_EXPONENT_BITS, _BITS_OF_ONE = 0x7F80_0000, 0x3F80_0000
_BINS, _BITS_IN_A_BIN = 96, 21  # This gives four bins for each halving, from 1 down to 2**-24.


class _Block(NamedTuple):
    """These are some ``rows`` of a matrix. Each value is ``(behind + fraction) * step``."""

    rows: slice
    behind: Tensor  # This is a whole number, so ``behind * step`` is a neighbour in the narrow dtype.
    fraction: Tensor
    step: Tensor  # This is the narrow dtype's spacing there, with the sign of the way ahead.
    draw: Tensor  # It is uniform between 0 and 1.

    def rounded(self, chance: Tensor) -> Tensor:
        """Move each value ahead with that chance, and otherwise back. This uses the block up."""
        moves = self.draw.lt_(chance).mul_(self.fraction.ceil_())
        return self.behind.sub_(0 - moves).mul_(self.step)  # Adding 0 would turn -0 into 0.

    def bins(self) -> Tensor:
        """Give each value a bin. Those nearest to their neighbour ahead are in the first."""
        bins = (_BITS_OF_ONE - self.fraction.view(torch.int32)) >> _BITS_IN_A_BIN
        return bins.clamp_(0, _BINS - 1).long()


def round_stochastically(x: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round ``x`` up or down in proportion, which keeps every value in expectation."""
    matrix = x.view(-1, x.shape[-1])
    out = torch.empty_like(matrix, dtype=dtype)
    for block in _blocks(matrix, matrix, dtype, name):
        out[block.rows] = block.rounded(block.fraction)
    return out.view(x.shape)


def round_keeping_update(x: Tensor, update: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round a matrix ``[outputs, inputs]`` so that each column keeps its projection on ``update``.

    An adapter's update can be a thousandth of the spacing. Independent draws then move a few large weights by
    a whole spacing each, and that noise is several percent of the gain. So in each column the values nearest
    to their neighbour ahead go first, until they add up to the update; only the last bin is left to chance.
    """
    # In fp64 the order of these sums, which differs between machines, does not reach the result.
    offered = x.new_zeros(_BINS, x.shape[1], dtype=torch.float64)
    wanted = offered.new_zeros(x.shape[1])
    for block in _blocks(x, update, dtype, name):
        worth = (update[block.rows] * block.step).mul_(block.fraction.ceil()).double()
        offered.scatter_add_(0, block.bins(), worth)
        wanted += worth.mul_(block.fraction).sum(0)
    chances = ((wanted - offered.cumsum(0)) / offered + 1).float()
    out = torch.empty_like(x, dtype=dtype)
    for block in _blocks(x, update, dtype, name):
        chance = torch.where(update[block.rows] == 0, block.fraction.round(), chances.gather(0, block.bins()))
        out[block.rows] = block.rounded(chance)
    return out


def _blocks(matrix: Tensor, ahead: Tensor, dtype: torch.dtype, name: str) -> Iterator[_Block]:
    """Yield the rows a few at a time, so that memory stays bounded. The signs of ``ahead`` give the way."""
    limits, device = torch.finfo(dtype), matrix.device
    # As in dropout, an element's hash is the product of its row's and its column's, modulo 2**32.
    row_keys, column_keys = (
        fold(key_of("export", name, dimension), torch.arange(size, device=device)).bitwise_or_(1).int()
        for dimension, size in enumerate(matrix.shape)
    )
    height = max(1, CACHED_ELEMENTS * (1 if matrix.is_cpu else 64) // matrix.shape[1])
    for start in range(0, len(matrix), height):
        rows = slice(start, start + height)
        values = matrix[rows].float()
        power_of_two = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        step = power_of_two.clamp_(min=limits.tiny).mul_(limits.eps).copysign_(ahead[rows])
        behind = (steps := values / step).floor()
        draw = (row_keys[rows, None] * column_keys).float().mul_(2.0**-32).add_(0.5)
        yield _Block(rows, behind, steps.sub_(behind), step, draw)
