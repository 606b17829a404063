"""RMS and layer normalisation, of rows that may lie in parts on several devices.

Backward needs only the input and one or two numbers a row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from isoshard.kernels.precision import wide


class Width(NamedTuple):
    """Rows of ``total`` features. ``complete`` turns sums over the local ones into sums over all."""

    total: int
    complete: Callable[[Tensor], Tensor] | None = None

    def mean(self, local_sums: Tensor) -> Tensor:
        return (local_sums if self.complete is None else self.complete(local_sums)) / self.total


def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, width: Width) -> Tensor:
    """Layer norm if there is a ``bias``, and otherwise RMS norm."""
    if bias is None or width.complete is not None:
        return _Norm.apply(x, weight, bias, eps, width)
    # On a CPU, PyTorch sums the weights' gradients in the weights' dtype.
    dtype = wide(x.dtype) if x.is_cpu else x.dtype
    return layer_norm(x, [width.total], weight.to(dtype), bias.to(dtype), eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, width: Width) -> Tensor:
        exact, mean = x.to(wide(x.dtype)), None
        if bias is not None:
            mean = width.mean(exact.sum(dim=-1, keepdim=True))
            exact = exact - mean
        scale = width.mean(torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_()).add_(eps).rsqrt_()
        ctx.width = width
        ctx.save_for_backward(x, weight, scale, mean)
        out = (exact * scale).mul_(weight.to(exact.dtype))
        return (out if bias is None else out.add_(bias.to(exact.dtype))).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, mean = ctx.saved_tensors
        exact, gain, grad = x.to(scale.dtype), weight.to(scale.dtype), grad.to(scale.dtype)
        if mean is not None:
            exact = exact - mean
        scaled = grad * scale
        products = scaled * exact
        sums = [products @ gain] if mean is None else [products @ gain, scaled @ gain]
        means = ctx.width.mean(torch.stack(sums)).unsqueeze(-1)
        grad_x = scaled.mul_(gain).addcmul_(exact, means[0] * scale.square(), value=-1)
        grad_bias = None
        if mean is not None:
            grad_x, grad_bias = grad_x.sub_(means[1]), grad.flatten(0, -2).sum(0)
        return grad_x.to(x.dtype), products.flatten(0, -2).sum(0), grad_bias, None, None
