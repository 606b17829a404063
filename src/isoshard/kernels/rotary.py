"""Rotary position embedding (Su et al. 2021), pairing feature i with feature i + d/2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.precision import wide


class Rotation:
    """The rotation of each token's heads by its position."""

    def __init__(self, positions: Tensor, frequencies: Sequence[float], scale: float, dtype: torch.dtype):
        rates = torch.tensor(frequencies, dtype=wide(dtype)).to(positions.device, non_blocking=True)
        angles = positions[:, None, None] * rates
        cos, sin = angles.cos() * scale, angles.sin() * scale
        self._cos = torch.cat([cos, cos], dim=-1).to(dtype)
        self._sin = torch.cat([-sin, sin], dim=-1).to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate ``[tokens, heads, d]``."""
        return _Rotate.apply(x, self._cos, self._sin, 1)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        ctx.reverse = cos, sin, -direction
        return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, dims=-1), sin, value=direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotate.apply(grad, *ctx.reverse), None, None, None
