"""1D tensor parallelism (Shoeybi et al. 2019), with sequence parallelism (Korthikanti et al. 2022).

The first product of a block is cut by output and the second by input. Two exchanges join them to the
residual stream, and each is the other's gradient:

    ========  ==========================  =================
    exchange  with sequence parallelism   without
    ========  ==========================  =================
    enter     all-gather the tokens       nothing
    leave     reduce-scatter the tokens   all-reduce
    ========  ==========================  =================
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.products import matmul
from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.layout import even_sizes
from isoshard.parallel.loss import cross_entropy
from isoshard.parallel.tensor import Cut, Dimension, Hidden
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Box, Fill, Region, Weight, boxes_of


@dataclass(frozen=True)
class Tensor1D:
    axis: Axis
    sequence_parallel: bool = True

    def cut(self, total: int) -> Cut:
        return Cut.evenly(total, self.axis.size, self.axis.rank)

    def weight(self, tensors: Mapping[str, tuple[Dimension, ...]], fill: Fill) -> Weight:
        me, rows = self.axis.ranks[self.axis.rank], 0
        boxes: list[Box] = []
        for name, dimensions in tensors.items():
            regions = {rank: _region(dimensions, index) for index, rank in enumerate(self.axis.ranks)}
            on_residual_stream = all(isinstance(dimension, Hidden) for dimension in dimensions)
            boxes += boxes_of(name, regions, me, used_alike=on_residual_stream and not self.sequence_parallel)
            rows += len(regions[me][0])
        shapes = {name: tuple(dimension.total for dimension in tensors[name]) for name in tensors}
        return Weight(shapes, boxes, (rows, *map(len, regions[me][1:])), fill)

    def embed(self, tokens: Tokens, table: Weight, vocabulary: Cut, frozen_id: int | None) -> Tensor:
        return _Embed.apply(table.value, table, tokens.ids, vocabulary.own, frozen_id, self._exchange(tokens))

    def project_in(self, x: Tensor, weight: Weight, tokens: Tokens) -> Tensor:
        return _ProjectIn.apply(x, weight.value, weight, self._exchange(tokens))

    def project_out(self, x: Tensor, weight: Weight, tokens: Tokens) -> Tensor:
        return _ProjectOut.apply(x, weight.value, weight, self._exchange(tokens))

    def loss(self, x: Tensor, head: Weight, vocabulary: Cut, tokens: Tokens, scale: float) -> Tensor:
        predicting = _Enter.apply(x, self._exchange(tokens)).index_select(0, tokens.target_rows)
        return cross_entropy(predicting, head, vocabulary, tokens.target_ids, self.axis, scale)

    def _exchange(self, tokens: Tokens) -> "_Exchange":
        sizes = even_sizes(len(tokens), self.axis.size) if self.sequence_parallel else None
        return _Exchange(self.axis, sizes)


def _region(dimensions: tuple[Dimension, ...], index: int) -> Region:
    return tuple(d.spans[index] if isinstance(d, Cut) else range(d.total) for d in dimensions)


@dataclass(frozen=True)
class _Exchange:
    axis: Axis
    sizes: list[int] | None  # each rank's tokens, under sequence parallelism

    def enter(self, x: Tensor) -> Pending:
        return Pending(x) if self.sizes is None else self.axis.gather(x, self.sizes)

    def leave(self, term: Tensor) -> Pending:
        """Sum the ranks' terms. ``term`` may be overwritten."""
        if self.sizes is None:
            return self.axis.sum(term, in_place=True)
        return self.axis.scatter_sum(term, self.sizes)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.enter(x).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.leave(grad.clone()).wait(), None


class _ProjectIn(torch.autograd.Function):
    """Keeps only this rank's tokens. In backward each exchange runs behind one of the two products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, weight: Weight, exchange: _Exchange) -> Tensor:
        ctx.weight, ctx.exchange = weight, exchange
        ctx.save_for_backward(x)
        return matmul(exchange.enter(x).wait(), value.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        whole = ctx.exchange.enter(*ctx.saved_tensors)
        grad_x = ctx.exchange.leave(matmul(grad, ctx.weight.value))
        ctx.weight.add_product(grad, whole.wait())
        return grad_x.wait(), None, None, None


class _ProjectOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, weight: Weight, exchange: _Exchange) -> Tensor:
        ctx.weight, ctx.exchange = weight, exchange
        ctx.save_for_backward(x)
        return exchange.leave(matmul(x, value.t())).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        whole = ctx.exchange.enter(grad).wait()
        ctx.weight.add_product(whole, *ctx.saved_tensors)
        return matmul(whole, ctx.weight.value), None, None, None


class _Embed(torch.autograd.Function):
    """Each rank looks up the ids in its span of the vocabulary, and has zeros for the rest."""

    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        table: Weight,
        ids: Tensor,
        own: range,
        frozen_id: int | None,
        exchange: _Exchange,
    ) -> Tensor:
        ctx.table, ctx.exchange, ctx.rows = table, exchange, None
        if not own:
            return exchange.leave(value.new_zeros(len(ids), value.shape[1])).wait()
        ctx.rows = (ids - own.start).clamp_(0, len(own) - 1)
        elsewhere = ctx.rows + own.start != ids
        ctx.skipped = elsewhere if frozen_id is None else elsewhere | (ids == frozen_id)
        return exchange.leave(value.index_select(0, ctx.rows).masked_fill_(elsewhere[:, None], 0)).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        whole = ctx.exchange.enter(grad).wait()
        if ctx.rows is not None:
            ctx.table.add_rows(ctx.rows, whole.masked_fill(ctx.skipped[:, None], 0))
        return (None,) * 6
