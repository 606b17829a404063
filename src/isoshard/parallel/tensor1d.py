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

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.memo import remembered
from isoshard.kernels.products import matmul
from isoshard.mesh.axis import Axis, Pending
from isoshard.parallel.embedding import embed
from isoshard.parallel.loss import cross_entropy
from isoshard.parallel.tensor import Cut, Dimension, Hidden, Part, Vocabulary, place_weight
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Fill, Region, Weight


@dataclass(frozen=True)
class Tensor1D:
    axis: Axis
    sequence_parallel: bool = True

    @property
    def features(self) -> Axis:
        return self.axis.alone()

    @property
    def copies(self) -> Axis:
        return self.axis.alone() if self.sequence_parallel else self.axis

    def cut(self, total: int) -> Cut:
        return Cut.evenly(total, self.axis.size, self.axis.rank)

    def weight(self, parts: Sequence[Part], fill: Fill) -> Weight:
        kinds = set(map(type, parts[0][1]))
        on_residual_stream = Hidden in kinds and not kinds & {Cut, Vocabulary}
        return place_weight(
            parts, fill, self.axis, _region, on_residual_stream and not self.sequence_parallel
        )

    def embed(self, tokens: Tokens, table: Weight, frozen_id: int | None) -> Tensor:
        return embed(tokens, table, frozen_id, self)

    def project(
        self, x: Tensor, weight: Weight, source: Hidden | Cut, target: Hidden | Cut, tokens: Tokens
    ) -> Tensor:
        if isinstance(source, Cut):
            return _ProjectOut.apply(x, weight.value, weight, self, tokens.sizes)
        layout = self if isinstance(target, Cut) else Tensor1D(self.axis.alone())
        return _ProjectIn.apply(x, weight.value, weight, layout, tokens.sizes)

    def loss(self, x: Tensor, head: Weight, bias: Weight | None, tokens: Tokens, scale: float) -> Tensor:
        return cross_entropy(x, head, bias, tokens, scale, self)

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


class _ProjectIn(torch.autograd.Function):
    """Keeps only this rank's tokens. In backward each exchange runs behind one of the two products."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, value: Tensor, weight: Weight, layout: Tensor1D, sizes: list[int]
    ) -> Tensor:
        ctx.arguments = weight, layout, sizes
        ctx.save_for_backward(x)
        return remembered("product", lambda: (matmul(layout.enter(x, sizes).wait(), value.t()),))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, layout, sizes) = ctx.saved_tensors, ctx.arguments
        whole = layout.enter(x, sizes)
        grad_x = layout.leave(matmul(grad, weight.value), sizes)
        weight.add_product(grad, whole.wait())
        return grad_x.wait(), None, None, None, None


class _ProjectOut(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, value: Tensor, weight: Weight, layout: Tensor1D, sizes: list[int]
    ) -> Tensor:
        ctx.arguments = weight, layout, sizes
        ctx.save_for_backward(x)
        return remembered("product", lambda: (layout.leave(matmul(x, value.t()), sizes).wait(),))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, layout, sizes) = ctx.saved_tensors, ctx.arguments
        whole = layout.enter(grad, sizes).wait()
        weight.add_product(whole, x)
        return matmul(whole, weight.value), None, None, None, None
