"""The head and the cross-entropy in one, cut by vocabulary and worked through in chunks of tokens.

A chunk's gradients are formed while its logits are at hand, so logits are never kept, computed twice or
sent: the ranks exchange two numbers a token.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from isoshard.kernels.precision import add_widened_, wide
from isoshard.kernels.products import matmul
from isoshard.kernels.softmax import LOG2_E, exp_shifted_, log2_sum_exp
from isoshard.mesh.axis import Axis
from isoshard.parallel.tensor import Cut
from isoshard.parallel.weights import Weight

CHUNK_LOGITS = 1 << 25  # on a CPU; a GPU needs larger products and takes four times as many
_ROW_MULTIPLE = 8  # a document of 512 tokens has 511 targets, and products block such counts badly


def cross_entropy(
    x: Tensor, head: Weight, vocabulary: Cut, targets: Tensor, axis: Axis, scale: float
) -> Tensor:
    """``scale`` times the summed loss of predicting ``targets`` from the rows of ``x``.

    All ranks of ``axis`` bring the same rows. Each gets its own vocabulary's term of their gradient.
    """
    return _CrossEntropy.apply(x, head.value, head, vocabulary, targets, axis, scale, torch.is_grad_enabled())


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        value: Tensor,
        head: Weight,
        vocabulary: Cut,
        targets: Tensor,
        axis: Axis,
        scale: float,
        needs_grad: bool,
    ) -> Tensor:
        logits_allowed = CHUNK_LOGITS if x.is_cpu else 4 * CHUNK_LOGITS
        rows_allowed = max(1, logits_allowed // len(vocabulary.spans[0]))
        chunks = max(1, math.ceil(len(x) / rows_allowed))
        loss = x.new_zeros((), dtype=wide(x.dtype))
        grad_rows, grad_head = [], None
        for rows, ids in zip(x.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            rows = pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE))  # zeros add nothing to grad_head
            logits = matmul(rows, value.t())
            softmax = _Softmax(logits[: len(ids)], ids - vocabulary.own.start, axis)
            loss -= softmax.log2_likelihood.sum() * (scale / LOG2_E)
            if needs_grad:
                softmax.overwrite_with_gradient(scale)
                grad_rows.append(matmul(logits, value)[: len(ids)])
                if grad_head is None:
                    grad_head = matmul(logits.t(), rows)
                else:
                    grad_head = add_widened_(grad_head.to(loss.dtype), matmul(logits.t(), rows))
            del logits, softmax  # or two chunks of logits would be alive at once
        if needs_grad:
            ctx.head = head
            ctx.save_for_backward(torch.cat(grad_rows), grad_head)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_head = ctx.saved_tensors
        ctx.head.add_gradient(grad_head.mul_(grad))
        return grad_x * grad, *(None,) * 7


class _Softmax:
    """The softmax over all ranks' ``logits``, and the likelihood of the targets in ``columns`` of ours."""

    def __init__(self, logits: Tensor, columns: Tensor, axis: Axis) -> None:
        self._logits, width = logits, logits.shape[1]
        self._is_mine = (columns >= 0) & (columns < width)
        self._targets = torch.arange(len(logits), device=logits.device), columns.clamp(0, width - 1)
        log2_sum = log2_sum_exp(logits)
        target = torch.zeros_like(log2_sum)
        if width:
            target = torch.where(self._is_mine, logits[self._targets].to(target.dtype) * LOG2_E, target)
        mine = torch.stack([log2_sum, target])[None]
        log2_sums, targets = axis.gather(mine, [1] * axis.size).wait().unbind(1)
        peak = log2_sums.amax(dim=0)
        self._log2_sum = (log2_sums - peak).exp2_().sum(dim=0).log2_() + peak
        self.log2_likelihood = targets.sum(dim=0) - self._log2_sum

    def overwrite_with_gradient(self, scale: float) -> None:
        """Turn the logits into ``scale * (softmax - one_hot)``."""
        gradient = exp_shifted_(self._logits, self._log2_sum - math.log2(scale))
        if gradient.shape[1]:
            # Subtracted before rounding: for a well-learnt target the two nearly cancel.
            at_targets = torch.expm1(self.log2_likelihood / LOG2_E).mul_(scale).to(gradient.dtype)
            gradient[self._targets] = torch.where(self._is_mine, at_targets, gradient[self._targets])
