"""The head and the cross-entropy in one, cut by vocabulary and worked through in chunks of tokens.

A chunk's gradients are formed before the next chunk's logits (the last one's in backward), so logits never
pile up and are neither computed twice nor sent: the ranks exchange two numbers a token.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from isoshard.kernels.precision import add_widened_, wide
from isoshard.kernels.products import matmul
from isoshard.kernels.softmax import LOG2_E, exponentiate_
from isoshard.mesh.axis import Axis
from isoshard.parallel.tensor import Cut
from isoshard.parallel.weights import Weight

CHUNK_LOGITS = 1 << 25  # on a CPU; a GPU needs larger products and takes four times as many
_ROW_MULTIPLE = 8  # a document of 512 tokens has 511 targets, and products block such counts badly
_SMALLEST_FACTOR = 2.0**-100  # counts for nothing, yet can be divided by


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
        logits = x.new_empty(math.ceil(len(x) / chunks) + _ROW_MULTIPLE, len(value))  # one for all chunks
        grad_rows, grad_head, chunk = [], None, None
        for rows, ids in zip(x.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            if chunk is not None and needs_grad:
                grad_rows.append(chunk.grad_rows(value))
                term = matmul(chunk.weights.t(), chunk.scaled_rows())
                grad_head = term.to(loss.dtype) if grad_head is None else add_widened_(grad_head, term)
                del term
            chunk = _Chunk(rows, value, logits, ids - vocabulary.own.start, axis, scale)
            loss += chunk.loss
        ctx.head, ctx.earlier, ctx.last = head, (grad_rows, grad_head), chunk
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grad_rows, grad_head), chunk = ctx.earlier, ctx.last
        del ctx.earlier, ctx.last
        if grad_head is not None:
            ctx.head.add_gradient(grad_head.mul_(grad))
        del grad_head
        grad_x = torch.cat([*grad_rows, chunk.grad_rows(ctx.head.value)]).mul_(grad)
        ctx.head.add_product(chunk.weights, chunk.scaled_rows(grad))
        return grad_x, *(None,) * 7


class _Chunk:
    """The loss of ``rows``, whose targets are at ``columns`` of this rank's logits if they are in range.

    The gradient of the logits is ``weights`` times a factor for each row. The factors are applied to the
    thin operands, which saves a pass over the logits.
    """

    def __init__(
        self, rows: Tensor, head: Tensor, buffer: Tensor, columns: Tensor, axis: Axis, scale: float
    ) -> None:
        self._rows, count, width = rows, len(rows), len(head)
        padded = _padded(rows)
        self.weights = matmul(padded, head.t(), out=buffer[: len(padded)])
        is_mine = (columns >= 0) & (columns < width)
        at_targets = torch.arange(count, device=rows.device), columns.clamp(0, width - 1)
        target = rows.new_zeros(count, dtype=wide(rows.dtype))
        if width:
            target = torch.where(is_mine, self.weights[at_targets].to(target.dtype) * LOG2_E, target)
        peaks, sums = exponentiate_(self.weights[:count])

        mine = torch.stack([peaks + sums.log2(), target])[None]
        log2_sums, targets = axis.gather(mine, [1] * axis.size).wait().unbind(1)
        largest = log2_sums.amax(dim=0)
        log2_sum = (log2_sums - largest).exp2_().sum(dim=0).log2_() + largest
        log_likelihood = (targets.sum(dim=0) - log2_sum) / LOG2_E
        self.loss = log_likelihood.sum() * -scale

        self._factors = (peaks - log2_sum).exp2_().mul_(scale).clamp_(min=_SMALLEST_FACTOR)
        if width:
            # The one-hot is subtracted before rounding: for a well-learnt target the two nearly cancel.
            errors = (log_likelihood.expm1() * scale / self._factors).to(rows.dtype)
            self.weights[at_targets] = torch.where(is_mine, errors, self.weights[at_targets])

    def grad_rows(self, head: Tensor) -> Tensor:
        return matmul(self.weights, head)[: len(self._rows)].mul_(self._factors[:, None])

    def scaled_rows(self, upstream: Tensor | float = 1.0) -> Tensor:
        """The head's gradient is ``weights.T`` times these."""
        return _padded((self._rows * (self._factors * upstream)[:, None]).to(self._rows.dtype))


def _padded(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE))
