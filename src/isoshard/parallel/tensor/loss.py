"""The head's product and its softmax in one, vocabulary-parallel and in chunks of targets.

Logits are never held whole and never sent: the ranks exchange two or three numbers a target. The
cross-entropy, and the divergence from a teacher, form each chunk's gradients before the next chunk's logits.
Any other loss forms the logits again in backward. Both ways keep the last chunk, so a lone chunk is computed
once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from isoshard.kernels.divergence import exponentiate_both_, subtract_
from isoshard.kernels.gemm.linear import Products
from isoshard.kernels.gemm.matmul import add_matmul_, matmul
from isoshard.kernels.precision import wide
from isoshard.kernels.softmax import LOG2_E, exponentiate_
from isoshard.mesh.axis import Pending
from isoshard.parallel.tensor.vocabulary import VocabularyTable, in_chunks
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Weight

CHUNK_LOGITS = 1 << 25  # This is for a CPU. A GPU needs larger products, and takes four times as many.
LEAST_ROWS = 1024  # Each chunk reads the whole head, and adds to all of its gradient.
_ROW_MULTIPLE = 8  # A document of 512 tokens has 511 targets, and products block such counts badly.
_SMALLEST_FACTOR = 2.0**-100  # This counts for nothing, yet can be divided by.


def chunk_rows(words: float, hidden: int, is_gpu: bool) -> float:
    """Return the most targets in a chunk. A large vocabulary's logits may take as much memory as its head."""
    return max(1, CHUNK_LOGITS * (4 if is_gpu else 1) // words, min(hidden, LEAST_ROWS))


@dataclass(frozen=True)
class ChunkedLogits:
    """These are the ``Logits`` of the targets, of whose hidden rows ``x`` is this rank's part."""

    x: Tensor
    table: VocabularyTable
    bias: Weight | None
    tokens: Tokens

    def summed_loss(self, scale: float) -> Tensor:
        return self._summed(_Chunks(self, scale), _CrossEntropyChunk)

    def divergence(self, scale: float) -> Tensor:
        """Return ``scale`` times the summed KL(teacher, model), with the teacher of ``tokens``."""
        assert self.tokens.teacher is not None
        teacher, vocabulary = self.tokens.teacher
        assert isinstance(teacher, ChunkedLogits)
        chunks, width = _Chunks(self, scale), max(vocabulary - self.table.ids.own.start, 0)
        theirs = _Chunks(teacher, scale, chunks.count)
        return self._summed(
            chunks,
            partial(_DivergenceChunk, lambda index: _Chunk(theirs, teacher.x, index).logits[:, :width]),
        )

    def logprobs(self) -> Tensor:
        return _Logprobs.apply(self.x, self.table.weight.value, _Chunks(self, 1.0))

    def _summed(self, chunks: "_Chunks", form: "_Form") -> Tensor:
        return _SummedLoss.apply(self.x, self.table.weight.value, chunks, form, torch.is_grad_enabled())


class _Chunks:
    """It knows which targets each chunk has."""

    def __init__(self, logits: ChunkedLogits, scale: float, count: int | None = None) -> None:
        self.table, self.bias, self.scale = logits.table, logits.bias, scale
        x, table, tokens = logits.x, logits.table, logits.tokens
        self.ids, (width, hidden) = tokens.target_ids, table.weight.shape
        rows_allowed = chunk_rows(len(table.ids.spans[0]), hidden, not x.is_cpu)
        self.count = count or max(table.exchange.panels, math.ceil(len(self.ids) / rows_allowed))
        self.places = in_chunks(torch.arange(len(self.ids), device=x.device), tokens.target_sizes, self.count)
        self.buffer = x.new_empty(len(self.places[0][0]) + _ROW_MULTIPLE, width)  # All chunks use this one.
        self.trained = [w for w in (table.trained, logits.bias) if w is not None and not w.is_frozen]


class _Chunk:
    """It forms this rank's ``logits`` of chunk ``index``, and takes their gradient on to their operands.

    A subclass finds each target's loss. It overwrites the logits, which lie in ``weights``, so that their
    gradient is ``weights`` times a factor for each row. The factors are applied to the thin operands, which
    saves a pass over the logits.
    """

    losses: Tensor
    factors: Tensor

    def __init__(self, chunks: _Chunks, x: Tensor, index: int) -> None:
        table, self.chunks, (self.places, self._sizes) = chunks.table, chunks, chunks.places[index]
        self._rows = rows = table.exchange.enter(x.tensor_split(chunks.count)[index], self._sizes).wait()
        head, padded = table.value(), _padded(rows)
        self.weights = chunks.buffer[: len(padded)]
        if chunks.bias is not None:
            add_matmul_(self.weights.copy_(chunks.bias.value), padded, head.t())
        else:
            matmul(padded, head.t(), out=self.weights)
        self.logits = self.weights[: len(rows)]

    def gathered(self, *numbers: Tensor) -> tuple[Tensor, ...]:
        """Map each of this rank's ``[targets]`` to all ranks', ``[ranks, targets]``."""
        axis = self.chunks.table.exchange.axis
        return axis.gather(torch.stack(numbers)[None], [1] * axis.size).wait().unbind(1)

    def input_gradient(self) -> Pending:
        table = self.chunks.table
        term = matmul(self.weights, table.value())[: len(self._rows)].mul_(self.factors[:, None])
        return table.exchange.leave(term, self._sizes)

    def weight_operands(self) -> list[tuple[Tensor, Tensor]]:
        """Return ``(a, b)`` for the table and any bias, if they are trained. The gradient is ``a.T @ b``."""
        factors = self.factors[:, None]
        columns = self.chunks.table.trained_columns(self.weights), self.weights
        thin = (self._rows * factors, factors)[: len(self.chunks.trained)]
        return [(a, _padded(b.to(a.dtype))) for a, b in zip(columns, thin, strict=False)]

    def add_gradients(self) -> Tensor:
        """Add this chunk's terms to the weights' gradients, and return its hidden rows' gradient."""
        leaving = self.input_gradient()
        for weight, (a, b) in zip(self.chunks.trained, self.weight_operands(), strict=True):
            if weight is self.chunks.bias:
                weight.add_gradient(matmul(b.t(), a)[0])
            else:
                weight.add_product(a, b, Products(self.chunks.table.kernels))
        return leaving.wait()


_Form = Callable[[_Chunks, Tensor, int], _Chunk]


class _CrossEntropyChunk(_Chunk):
    def __init__(self, chunks: _Chunks, x: Tensor, index: int) -> None:
        super().__init__(chunks, x, index)
        logits, table, scale = self.logits, chunks.table, chunks.scale
        columns, (count, width) = chunks.ids[self.places] - table.ids.own.start, logits.shape
        is_mine = (columns >= 0) & (columns < width)
        at_targets = torch.arange(count, device=logits.device), columns.clamp(0, width - 1)
        target = logits.new_zeros(count, dtype=wide(logits.dtype))
        if width:
            target = torch.where(is_mine, logits[at_targets].to(target.dtype) * LOG2_E, target)
        peaks, sums = exponentiate_(logits, table.kernels)

        log2_sums, targets = self.gathered(peaks + sums.log2(), target)
        log2_sum = _log2_total(log2_sums)
        self.losses = (log2_sum - targets.sum(dim=0)) / LOG2_E

        self.factors = (peaks - log2_sum).exp2_().mul_(scale).clamp_(min=_SMALLEST_FACTOR)
        if width:
            # The one-hot is subtracted before rounding: for a well-learnt target the two nearly cancel.
            errors = (self.losses.neg().expm1_() * scale / self.factors).to(logits.dtype)
            logits[at_targets] = torch.where(is_mine, errors, logits[at_targets])


class _DivergenceChunk(_Chunk):
    """The gradient of the logits is the model's probabilities less the teacher's."""

    def __init__(self, teacher: Callable[[int], Tensor], chunks: _Chunks, x: Tensor, index: int) -> None:
        super().__init__(chunks, x, index)
        theirs, kernels = teacher(index), chunks.table.kernels
        peaks, sums, their_peaks, their_sums, gap = exponentiate_both_(self.logits, theirs, kernels)

        log2_sums, their_log2_sums, gaps = self.gathered(
            peaks + sums.log2(), their_peaks + their_sums.log2(), gap
        )
        log2_sum, their_log2_sum = _log2_total(log2_sums), _log2_total(their_log2_sums)
        mean_gap = ((their_log2_sums - their_log2_sum).exp2_() * gaps).sum(dim=0)
        self.losses = mean_gap + (log2_sum - their_log2_sum) / LOG2_E

        to_probabilities = torch.stack([peaks - log2_sum, their_peaks - their_log2_sum], dim=1).exp2_()
        subtract_(self.logits, theirs, to_probabilities, kernels)
        self.factors = torch.full_like(peaks, chunks.scale)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, chunks: _Chunks, form: _Form, needs_grad: bool) -> Tensor:
        """Map ``[targets, hidden]`` to a scalar."""
        loss, kernels = x.new_zeros((), dtype=wide(x.dtype)), chunks.table.kernels
        grad_rows: list[Tensor] = []
        sums: list[Tensor] = []
        for index in range(chunks.count):
            chunk = form(chunks, x, index)
            loss += chunk.losses.sum() * chunks.scale
            if needs_grad and index < chunks.count - 1:
                grad_rows.append(chunk.input_gradient().wait())
                for place, (a, b) in enumerate(chunk.weight_operands()):
                    if index:
                        add_matmul_(sums[place], a.t(), b, kernels)
                    else:
                        sums.append(matmul(a.t(), b, loss.new_empty(a.shape[1], b.shape[1]), kernels))
        ctx.kept = grad_rows, sums, chunk
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_rows, sums, last = ctx.kept
        del ctx.kept
        for weight in last.chunks.trained[: len(sums)]:
            weight.add_gradient(sums.pop(0).mul_(grad).view(weight.shape))
        last.factors *= grad
        return torch.cat([*(rows.mul_(grad) for rows in grad_rows), last.add_gradients()]), *[None] * 4


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, chunks: _Chunks) -> Tensor:
        """Map ``[targets, hidden]`` to the log-probabilities of all holders' targets."""
        logprobs = x.new_empty(len(chunks.ids), dtype=wide(x.dtype))
        for index in range(chunks.count):
            ctx.last = _CrossEntropyChunk(chunks, x, index)
            logprobs[ctx.last.places] = -ctx.last.losses
        ctx.save_for_backward(x)
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,), chunk, grad_rows = ctx.saved_tensors, ctx.last, list[Tensor]()
        del ctx.last
        for index in reversed(range(chunk.chunks.count)):
            chunk = _CrossEntropyChunk(chunk.chunks, x, index) if grad_rows else chunk
            chunk.factors *= -grad[chunk.places]
            grad_rows.insert(0, chunk.add_gradients())
        return torch.cat(grad_rows), None, None


def _log2_total(log2_terms: Tensor) -> Tensor:
    """Map the logarithms of ``[ranks, targets]`` terms to those of their sums over the ranks."""
    largest = log2_terms.amax(dim=0)
    return (log2_terms - largest).exp2_().sum(dim=0).log2_() + largest


def _padded(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE))
