"""RMS norm and layer norm work here on rows that may lie in parts on several devices.

Backward needs only the input and one or two numbers a row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.fusion import fused_if
from isoshard.kernels.precision import wide


class Width(NamedTuple):
    """Rows have ``total`` features. ``complete`` turns sums over the local ones into sums over all."""

    total: int
    complete: Callable[[Tensor], Tensor] | None = None

    def mean(self, local_sums: Tensor) -> Tensor:
        return (local_sums if self.complete is None else self.complete(local_sums)) / self.total


def normalise(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, width: Width, kernels: KernelChoice
) -> Tensor:
    """Apply layer norm to ``[..., features]`` if there is a ``bias``, and otherwise RMS norm."""
    if width.complete is None and bias is not None:
        # On a CPU, PyTorch sums the weights' gradients in the weights' dtype.
        dtype = wide(x.dtype) if x.is_cpu else x.dtype
        return layer_norm(x, [width.total], weight.to(dtype), bias.to(dtype), eps)
    if width.complete is None and x.is_cuda and weight.dtype is x.dtype and not kernels.fused_norm:
        return rms_norm(x, [width.total], weight, eps)  # It is one kernel there, but many on a CPU.
    # A row in parts needs a collective in the middle, so it is not fused.
    return _Norm.apply(x, weight, bias, eps, width, kernels.fused_norm and width.complete is None)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, width: Width, is_fused: bool
    ) -> Tensor:
        """``x`` and the result are ``[..., features]``. The weight and any bias are ``[features]``."""
        out, scale, mean = fused_if(is_fused, _forward)(x, weight, bias, eps, width)
        ctx.width, ctx.is_fused = width, is_fused
        ctx.save_for_backward(x, weight, scale, mean)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, mean = ctx.saved_tensors
        backward = fused_if(ctx.is_fused, _backward)
        return *backward(grad, x, weight, scale, mean, ctx.width), None, None, None


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, width: Width
) -> tuple[Tensor, Tensor, Tensor | None]:
    exact, mean = x.to(wide(x.dtype)), None
    if bias is not None:
        mean = width.mean(exact.sum(dim=-1, keepdim=True))
        exact = exact - mean
    scale = width.mean(torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_()).add_(eps).rsqrt_()
    out = (exact * scale).mul_(weight.to(exact.dtype))
    return (out if bias is None else out.add_(bias.to(exact.dtype))).to(x.dtype), scale, mean


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor, mean: Tensor | None, width: Width
) -> tuple[Tensor, Tensor, Tensor | None]:
    exact = x.to(scale.dtype)
    gain = weight.to(scale.dtype)
    grad = grad.to(scale.dtype)
    if mean is not None:
        exact = exact - mean
    scaled = grad * scale
    products = scaled * exact
    grad_weight = products.flatten(0, -2).sum(0)
    terms = [products.mul_(gain), scaled.mul_(gain)]
    means = width.mean(
        torch.stack([term.sum(dim=-1, keepdim=True) for term in terms[: 1 if mean is None else 2]])
    )
    grad_x = scaled.addcmul_(exact, means[0] * scale.square(), value=-1)
    if mean is None:
        return grad_x.to(x.dtype), grad_weight, None
    return grad_x.sub_(means[1]).to(x.dtype), grad_weight, grad.flatten(0, -2).sum(0)
