"""The head and the cross-entropy in one, cut by vocabulary and worked through in chunks of tokens.

A chunk's gradients are formed before the next chunk's logits (the last one's in backward), so logits never
pile up and are neither computed twice nor sent: the ranks exchange two numbers a token.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.gemm.linear import Products
from isoshard.kernels.gemm.matmul import add_matmul_, matmul
from isoshard.kernels.precision import wide
from isoshard.kernels.softmax import LOG2_E, exponentiate_
from isoshard.mesh.axis import Axis
from isoshard.parallel.tensor.vocabulary import Exchange, in_chunks, own_ids
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Weight

CHUNK_LOGITS = 1 << 25  # on a CPU; a GPU needs larger products and takes four times as many
LEAST_ROWS = 1024  # each chunk reads the whole head and adds to all of its gradient
_ROW_MULTIPLE = 8  # a document of 512 tokens has 511 targets, and products block such counts badly
_SMALLEST_FACTOR = 2.0**-100  # counts for nothing, yet can be divided by


def chunk_rows(words: float, hidden: int, is_gpu: bool) -> float:
    """The most targets in a chunk. A large vocabulary's logits may take as much memory as its head."""
    return max(1, CHUNK_LOGITS * (4 if is_gpu else 1) // words, min(hidden, LEAST_ROWS))


def cross_entropy(
    x: Tensor,
    head: Weight,
    bias: Weight | None,
    tokens: Tokens,
    scale: float,
    exchange: Exchange,
    kernels: KernelChoice,
) -> Tensor:
    """``scale`` times the summed loss of predicting the targets, whose hidden rows ``x`` holds a share of."""
    return _CrossEntropy.apply(
        x, head.value, head, bias, tokens, scale, exchange, kernels, torch.is_grad_enabled()
    )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        value: Tensor,
        head: Weight,
        bias: Weight | None,
        tokens: Tokens,
        scale: float,
        exchange: Exchange,
        kernels: KernelChoice,
        needs_grad: bool,
    ) -> Tensor:
        vocabulary, targets = own_ids(head, exchange.axis), tokens.target_ids
        rows_allowed = chunk_rows(len(vocabulary.spans[0]), value.shape[1], not x.is_cpu)
        count = max(exchange.panels, math.ceil(len(targets) / rows_allowed))
        chunks = in_chunks(targets, tokens.target_sizes, count)
        logits = x.new_empty(len(chunks[0][0]) + _ROW_MULTIPLE, len(value))  # one for all chunks
        loss = x.new_zeros((), dtype=wide(x.dtype))
        weights = [head] if bias is None else [head, bias]
        grad_rows: list[Tensor] = []
        grad_weights: list[Tensor] = []
        for index, (rows, (ids, sizes)) in enumerate(zip(x.tensor_split(count), chunks, strict=True)):
            whole = exchange.enter(rows, sizes).wait()
            chunk = _Chunk(whole, weights, logits, ids - vocabulary.own.start, exchange.axis, scale, kernels)
            loss += chunk.loss
            if needs_grad and index < count - 1:
                grad_rows.append(exchange.leave(chunk.grad_rows(value), sizes).wait())
                for place, operand in enumerate(chunk.operands(0 if head.is_frozen else len(weights))):
                    if index:
                        add_matmul_(grad_weights[place], chunk.weights.t(), operand, kernels)
                    else:
                        total = loss.new_empty(len(value), operand.shape[1])
                        grad_weights.append(matmul(chunk.weights.t(), operand, total, kernels))
        ctx.weights, ctx.products = weights, Products(kernels)
        ctx.earlier = grad_rows, grad_weights
        ctx.last = chunk, exchange, sizes
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head, *bias = ctx.weights
        grad_rows, grad_weights = ctx.earlier
        chunk, exchange, sizes = ctx.last
        del ctx.earlier, ctx.last
        for weight in ctx.weights[: len(grad_weights)]:
            weight.add_gradient(grad_weights.pop(0).mul_(grad).view(weight.shape))
        last_rows = exchange.leave(chunk.grad_rows(head.value), sizes)
        rows, *factors = chunk.operands(len(ctx.weights), grad)
        head.add_product(chunk.weights, rows, ctx.products)
        if bias and not head.is_frozen:
            bias[0].add_gradient(matmul(factors[0].t(), chunk.weights)[0])
        return torch.cat([*grad_rows, last_rows.wait()]).mul_(grad), *(None,) * 8


class _Chunk:
    """The loss of ``rows``, whose targets are at ``columns`` of this rank's logits if they are in range.

    The gradient of the logits is ``weights`` times a factor for each row. The factors are applied to the
    thin operands, which saves a pass over the logits.
    """

    def __init__(
        self,
        rows: Tensor,
        weights: list[Weight],
        buffer: Tensor,
        columns: Tensor,
        axis: Axis,
        scale: float,
        kernels: KernelChoice,
    ) -> None:
        head, *bias = (weight.value for weight in weights)
        padded = _padded(rows)
        self._rows, count, width = rows, len(rows), len(head)
        self.weights = buffer[: len(padded)]
        if bias:
            add_matmul_(self.weights.copy_(bias[0]), padded, head.t())
        else:
            matmul(padded, head.t(), out=self.weights)
        is_mine = (columns >= 0) & (columns < width)
        at_targets = torch.arange(count, device=rows.device), columns.clamp(0, width - 1)
        target = rows.new_zeros(count, dtype=wide(rows.dtype))
        if width:
            target = torch.where(is_mine, self.weights[at_targets].to(target.dtype) * LOG2_E, target)
        peaks, sums = exponentiate_(self.weights[:count], kernels)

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

    def operands(self, count: int, upstream: Tensor | float = 1.0) -> list[Tensor]:
        """The gradients of the head and, if ``count`` is 2, of its bias are ``weights.T`` times these."""
        factors = (self._factors * upstream)[:, None]
        return [_padded(x.to(self._rows.dtype)) for x in (self._rows * factors, factors)[:count]]


def _padded(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE))
