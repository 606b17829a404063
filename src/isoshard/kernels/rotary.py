"""Rotary position embedding (RoPE; Su et al. 2021) pairs feature i with feature i + d/2."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.fusion import fused_if
from isoshard.kernels.precision import wide
from isoshard.kernels.upload import upload


class Rotation:
    """A rotation turns each token's heads by the angles of its position."""

    def __init__(
        self,
        positions: Tensor,
        frequencies: Sequence[float],
        scale: float,
        dtype: torch.dtype,
        kernels: KernelChoice,
    ):
        self._is_fused = kernels.fused_rotary
        rates = upload(np.array(frequencies), positions.device).to(wide(dtype))
        angles = positions[:, None, None] * rates
        cos, sin = angles.cos() * scale, angles.sin() * scale
        self._cos = torch.cat([cos, cos], dim=-1).to(dtype)
        self._sin = torch.cat([-sin, sin], dim=-1).to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate ``[tokens, heads, d]``."""
        return _Rotate.apply(x, self._cos, self._sin, 1, self._is_fused)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int, is_fused: bool) -> Tensor:
        """``x`` and the result are ``[tokens, heads, d]``. ``cos`` and ``sin`` are ``[tokens, 1, d]``."""
        ctx.reverse = cos, sin, -direction, is_fused
        return fused_if(is_fused, _rotate)(x, cos, sin, direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, *ctx.reverse), None, None, None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos).addcmul_(torch.cat([second, first], dim=-1), sin, value=direction)
