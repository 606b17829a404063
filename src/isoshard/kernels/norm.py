"""Root-mean-square normalisation that keeps only its input and one number a row for backward."""

from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.precision import wide


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(x, weight, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        exact = x.to(wide(x.dtype))
        length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (exact * scale).mul_(weight.to(exact.dtype)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        exact, gain = x.to(scale.dtype), weight.to(scale.dtype)
        scaled = grad.to(scale.dtype) * scale
        products = scaled * exact
        along_x = (products @ gain).unsqueeze(-1) * scale.square() / x.shape[-1]
        grad_x = scaled.mul_(gain).addcmul_(exact, along_x, value=-1)
        return grad_x.to(x.dtype), products.flatten(0, -2).sum(0), None
