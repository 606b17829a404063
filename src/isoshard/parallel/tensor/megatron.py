"""Tensor parallelism in 1D is Megatron's (Shoeybi et al. 2019; Korthikanti et al. 2022).

A block's first product is column-parallel and its second row-parallel. Two exchanges join them to the
residual stream, and each is the other's gradient:

    ========  ==========================  =================
    exchange  with sequence parallelism   without
    ========  ==========================  =================
    enter     all-gather the tokens       nothing
    leave     reduce-scatter the tokens   all-reduce
    ========  ==========================  =================
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.choice import KernelChoice
from isoshard.mesh.axis import Axis, Pending
from isoshard.parallel.recompute.early_save import save_early, saved_by
from isoshard.parallel.tensor.interface import (
    Cut,
    Dimension,
    Exchange,
    Hidden,
    Part,
    Vocabulary,
    place_weight,
)
from isoshard.parallel.tensor.overlap import Multiply, gather_and_multiply, multiply_and_scatter
from isoshard.parallel.tokens import Rows
from isoshard.parallel.weights import Fill, Region, Scope, Weight


@dataclass(frozen=True)
class TensorParallel1D:
    axis: Axis
    kernels: KernelChoice
    sequence_parallel: bool
    is_frozen: Callable[[str], bool]

    @property
    def features(self) -> Axis:
        return self.axis.alone()

    @property
    def copies(self) -> Axis:
        return self.axis.alone() if self.sequence_parallel else self.axis

    @property
    def holders(self) -> Axis:
        return self.axis if self.sequence_parallel else self.axis.alone()

    @property
    def sequence(self) -> Axis:
        return self.holders

    @property
    def columns(self) -> Axis:
        return self.axis

    def weight(self, parts: Sequence[Part], fill: Fill, scope: Scope = "layer") -> Weight:
        kinds = set(map(type, parts[0][1]))
        on_residual_stream = Hidden in kinds and not kinds & {Cut, Vocabulary}
        used_alike = on_residual_stream and not self.sequence_parallel
        return place_weight(parts, fill, scope, self.is_frozen, self.axis, _region, used_alike)

    def exchange(self, hidden: Hidden) -> Exchange:
        return self

    def project(
        self, x: Tensor, weight: Weight, source: Hidden | Cut, target: Hidden | Cut, rows: Rows
    ) -> Tensor:
        if isinstance(source, Cut):
            receipt = save_early(None if weight.is_frozen else x, weight.value)
            return _RowParallel.apply(x, receipt, weight, self, rows)
        tp = self if isinstance(target, Cut) else replace(self, axis=self.axis.alone())
        return _ColumnParallel.apply(x, weight.value, weight, tp, rows)

    @property
    def panels(self) -> int:
        return 1

    def enter(self, x: Tensor, sizes: list[int]) -> Pending:
        return self.axis.gather(x, sizes) if self.sequence_parallel else Pending(x)

    def leave(self, term: Tensor, sizes: list[int]) -> Pending:
        if self.sequence_parallel:
            return self.axis.scatter_sum(term, sizes)
        return self.axis.sum(term, in_place=True)


def _region(dimensions: tuple[Dimension, ...], index: int) -> Region:
    return tuple(d.spans[index] if isinstance(d, Cut) else range(d.total) for d in dimensions)


def _overlaps(tp: TensorParallel1D, rows: Rows) -> bool:
    transport = tp.sequence.transport
    return tp.kernels.tp_overlap and rows.products.is_by_row and transport is not None and transport.overlaps


def _enter_and_multiply(
    tp: TensorParallel1D, x: Tensor, rows: Rows, multiply: Multiply, width: int
) -> tuple[Tensor, Tensor]:
    """Return all holders' rows, and their product, which is ``width`` wide."""
    if _overlaps(tp, rows):
        return gather_and_multiply(tp.axis, x, rows.sizes, multiply, width)
    whole = rows.products.arrange(tp.enter(x, rows.sizes).wait())
    return whole, multiply(whole)


class _ColumnParallel(torch.autograd.Function):
    """This keeps only this rank's tokens. In backward each collective overlaps with dgrad or wgrad."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, value: Tensor, weight: Weight, tp: TensorParallel1D, rows: Rows
    ) -> Tensor:
        """Map ``[own tokens, hidden]`` to ``[all tokens, own outputs]``."""
        ctx.arguments = weight, tp, *rows
        ctx.save_for_backward(None if weight.is_frozen else x)
        return _enter_and_multiply(tp, x, rows, partial(rows.products.forward, w=value), len(value))[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, tp, sizes, products) = ctx.saved_tensors, ctx.arguments
        whole = None if x is None else tp.enter(x, sizes)
        grad_x = tp.leave(products.restore(products.dgrad(grad, weight.value)), sizes)
        if whole is not None:
            weight.add_product(grad, products.arrange(whole.wait()), products)
        return grad_x.wait(), None, None, None, None


class _RowParallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, receipt: Tensor, weight: Weight, tp: TensorParallel1D, rows: Rows
    ) -> Tensor:
        """Map ``[all tokens, own inputs]`` to ``[own tokens, hidden]``."""
        ctx.arguments = receipt, weight, tp, rows
        multiply = partial(rows.products.forward, w=weight.value)
        if _overlaps(tp, rows):
            return multiply_and_scatter(tp.axis, x, rows.sizes, multiply)
        return tp.leave(rows.products.restore(multiply(x)), rows.sizes).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        receipt, weight, tp, rows = ctx.arguments
        x = saved_by(receipt)
        multiply = partial(rows.products.dgrad, w=weight.value)
        whole, grad_x = _enter_and_multiply(tp, grad, rows, multiply, weight.shape[1])
        if x is not None:
            weight.add_product(whole, x, rows.products)
        return grad_x, None, None, None, None
