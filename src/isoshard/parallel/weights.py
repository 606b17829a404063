"""Parameters that say once where they lie.

Loading, initialisation, gradient sums, the gradient norm and export all derive from a weight's boxes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from isoshard.kernels.gemm.linear import Products

Region = tuple[range, ...]
# "residual" is normal, for a block's last product, and "adapter" is normal too, scaled by its width.
Fill = Literal["normal", "residual", "adapter", "ones", "zeros"]
# Who else holds a weight: all that split the tokens, not those along ep, or a pipeline's other end as well.
Scope = Literal["layer", "expert", "ends"]


def as_slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in region)


@dataclass(frozen=True)
class Box:
    """This rank holds this ``region`` of the global tensor ``name``."""

    name: str
    region: Region
    holders: tuple[int, ...]  # These global ranks of this model replica hold the same region.
    contributes: bool  # False where another holder computes the very same gradient

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.region))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def boxes_of(name: str, regions: Mapping[int, Region], rank: int, used_alike: bool) -> list[Box]:
    """Cut ``rank``'s region wherever its holders change. Regions may overlap in part along dimension 0.

    ``used_alike`` says that all holders compute the whole gradient, rather than a term of it each.
    """
    rows, *rest = regions[rank]
    if not all(regions[rank]):
        return []
    sharing = {other: region[0] for other, region in regions.items() if list(region[1:]) == rest}
    edges = {edge for span in sharing.values() for edge in (span.start, span.stop) if edge in rows}
    boxes = []
    for start, stop in pairwise(sorted(edges | {rows.stop})):
        holders = tuple(sorted(other for other, span in sharing.items() if start in span))
        boxes.append(Box(name, (range(start, stop), *rest), holders, not used_alike or rank == holders[0]))
    return boxes


class GradientSink(Protocol):
    """The gradient of some consecutive ``rows`` of a weight is summed here."""

    rows: slice

    def add(self, gradient: Tensor) -> None: ...

    def add_product(self, grad_output: Tensor, input: Tensor, products: Products) -> None: ...

    def add_rows(self, rows: Tensor, gradient: Tensor, is_last: bool) -> None: ...


class Weight(nn.Module):
    """A weight is this rank's boxes of the global tensors in ``shapes``, stacked along dimension 0.

    It has no storage until the training state binds it. Gradients bypass ``.grad``, which would hold
    them in the compute dtype, and go straight to the sinks.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        boxes: Sequence[Box],
        shape: tuple[int, ...],
        fill: Fill,
        scope: Scope,
        is_frozen: bool,
    ) -> None:
        super().__init__()
        self.shapes, self.boxes, self.shape = shapes, boxes, shape
        self.fill, self.scope, self.is_frozen = fill, scope, is_frozen
        self.value = torch.empty(shape, device="meta")
        self.sinks: Sequence[GradientSink] = ()  # Only the boxes that contribute have one.

    def forward(self) -> Tensor:
        """Return the value, of ``shape``, for use in any differentiable PyTorch code."""
        return _Use.apply(self.value, self, None)

    def look_up(self, rows: Tensor) -> Tensor:
        """Return ``value[rows]`` of a weight of one box. A repeated row's gradients add up unrounded."""
        return _Use.apply(self.value, self, rows)

    def add_gradient(self, gradient: Tensor) -> None:
        for sink in self.sinks:
            sink.add(gradient[sink.rows])

    def add_product(self, grad_output: Tensor, input: Tensor, products: Products) -> None:
        """Add the gradient that comes from ``output = input @ value.T``."""
        if [sink.rows for sink in self.sinks] == [slice(0, self.shape[0])]:
            self.sinks[0].add_product(grad_output, input, products)
        elif self.sinks:
            self.add_gradient(products.wgrad(grad_output, input))

    def add_rows(self, rows: Tensor, gradient: Tensor, is_last: bool = True) -> None:
        """Add the gradient that comes from ``look_up(rows)``. Unless more follow, the sum may be rounded."""
        for sink in self.sinks:
            sink.add_rows(rows, gradient, is_last)


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Weight, rows: Tensor | None) -> Tensor:
        """Return ``value`` in its own shape, or ``[rows, features]`` of it."""
        ctx.weight, ctx.rows = weight, rows
        return value.view_as(value) if rows is None else value.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        if ctx.rows is None:
            ctx.weight.add_gradient(grad)
        else:
            ctx.weight.add_rows(ctx.rows, grad)
        return None, None, None
