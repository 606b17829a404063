"""This module chooses an attention kernel, attends within one block, and merges blocks' results."""

from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.attention.cudnn import Cudnn
from isoshard.kernels.attention.flash import Flash
from isoshard.kernels.attention.interface import AttentionBlock, AttentionKernel
from isoshard.kernels.attention.tiles import Tiles
from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.dropout import Mask
from isoshard.kernels.memo import is_recomputed, remembered


def kernel_for(q: Tensor, block: AttentionBlock, has_dropout: bool, kernels: KernelChoice) -> AttentionKernel:
    """Return the fastest of the allowed kernels that can compute the block."""
    if kernels.cudnn_attention and not has_dropout and Cudnn.takes(q, block):
        return Cudnn(block, q.device)
    if not has_dropout and Flash.takes(q):
        return Flash(block, q.device)
    if kernels.triton_attention and q.is_cuda:
        from isoshard.kernels.attention.triton import Triton  # Only GPUs have Triton.

        if Triton.takes(q):
            return Triton(block, q.device)
    return Tiles(block, q.dtype, q.device)


def attend(
    q: Tensor, k: Tensor, v: Tensor, block: AttentionBlock, dropout: Mask | None, kernels: KernelChoice
) -> Tensor:
    """Attend within ``block``. q and the result are ``[tokens, heads, d]``, and k and v have KV heads."""
    kernel = kernel_for(q, block, dropout is not None, kernels)
    return _Attend.apply(q, k, v, kernel, dropout, torch.is_grad_enabled())


def merge(out: Tensor, summary: Tensor, other: Tensor, other_summary: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and the summary over two blocks' keys. This overwrites ``out``, in its dtype."""
    lse, anchor = summary.unbind(-1)
    other_lse, other_anchor = other_summary.unbind(-1)
    out.lerp_(other.to(out.dtype), (other_lse - lse).sigmoid_()[..., None])
    return out, torch.stack([torch.logaddexp(lse, other_lse), torch.maximum(anchor, other_anchor)], dim=-1)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kernel: AttentionKernel,
        dropout: Mask | None,
        needs_grad: bool,
    ) -> Tensor:
        """The tensors have the shapes that ``attend`` gives."""
        ctx.kernel = kernel
        operands: list[Tensor] = []

        def compute() -> tuple[Tensor, Tensor]:
            operands.extend(kernel.prepare(q, k, v, dropout))
            out, summary = kernel.forward(operands, keep=needs_grad and not is_recomputed())
            return out.to(q.dtype), summary

        out, summary = remembered("attention", compute)
        ctx.save_for_backward(out, summary, *(operands or kernel.prepare(q, k, v, dropout, summary)))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, summary, *operands = ctx.saved_tensors
        return *ctx.kernel.backward(operands, grad, out, summary, grad.dtype), None, None, None
