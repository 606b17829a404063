"""Rotary position embedding (Su et al. 2021), pairing feature i with feature i + d/2."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isoshard.kernels.precision import wide
from isoshard.kernels.tuning import fusible
from isoshard.kernels.upload import upload


class Rotation:
    """The rotation of each token's heads by its position."""

    def __init__(self, positions: Tensor, frequencies: Sequence[float], scale: float, dtype: torch.dtype):
        rates = upload(np.array(frequencies), positions.device).to(wide(dtype))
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
        return _rotate(x, cos, sin, direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotate.apply(grad, *ctx.reverse), None, None, None


@fusible
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos).addcmul_(torch.cat([second, first], dim=-1), sin, value=direction)
