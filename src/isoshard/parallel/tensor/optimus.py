"""Tensor parallelism in 2D (Optimus; Xu and You 2021) cuts both weights and activations over a grid.

Activations are cut by tokens over the grid's rows and by features over its columns. A matrix is cut by
output over the columns and by input over the rows, and every product is SUMMA's. A vector lies with its
features, once in each row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isoshard import collectives
from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.precision import wide
from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.layout import even_sizes
from isoshard.mesh.mesh import Grid
from isoshard.parallel.recompute.early_save import save_early, saved_by
from isoshard.parallel.tensor.interface import Cut, Dimension, Exchange, Hidden, Part, Whole, place_weight
from isoshard.parallel.tensor.summa import Panels
from isoshard.parallel.tokens import Rows
from isoshard.parallel.weights import Fill, Region, Scope, Weight


@dataclass(frozen=True)
class TensorParallel2D:
    axis: Axis  # It has all of the grid, row after row.
    grid: Grid
    kernels: KernelChoice
    is_frozen: Callable[[str], bool]

    @property
    def features(self) -> Axis:
        return self.grid.row

    @property
    def copies(self) -> Axis:
        return self.axis.alone()

    @property
    def holders(self) -> Axis:
        return self.grid.column

    @property
    def sequence(self) -> Axis:
        return self.axis.alone()

    @property
    def columns(self) -> Axis:
        return self.grid.row

    def weight(self, parts: Sequence[Part], fill: Fill, scope: Scope = "layer") -> Weight:
        return place_weight(parts, fill, scope, self.is_frozen, self.axis, self._region)

    def exchange(self, hidden: Hidden) -> Exchange:
        return _Exchange(self.axis, self.grid, hidden.total)

    def project(
        self, x: Tensor, weight: Weight, source: Hidden | Cut, target: Hidden | Cut, rows: Rows
    ) -> Tensor:
        by_column = list(map(len, self._by_column(source).spans))
        panels = Panels(self.grid, by_column, even_sizes(source.total, self.grid.column.size), rows.products)
        is_inward = isinstance(source, Hidden)
        with torch.no_grad():
            operand = rows.products.arrange(x) if is_inward else x
        receipt = save_early(None if weight.is_frozen else operand, weight.value)
        return _Project.apply(x, operand, receipt, weight, panels, is_inward)

    def _by_column(self, dimension: Dimension) -> Cut:
        if isinstance(dimension, Cut):
            return dimension
        return Cut.evenly(dimension.total, self.columns.size, self.columns.rank)

    def _region(self, dimensions: tuple[Dimension, ...], index: int) -> Region:
        row, column = divmod(index, self.grid.row.size)
        if len(dimensions) == 2 and Whole not in map(type, dimensions):
            inputs = Cut.evenly(dimensions[1].total, self.grid.column.size, row)
            return self._by_column(dimensions[0]).spans[column], inputs.own
        return tuple(
            range(d.total) if isinstance(d, Whole) else self._by_column(d).spans[column] for d in dimensions
        )


@dataclass(frozen=True)
class _Exchange:
    """This takes the tokens to the vocabulary in as many panels as there are rows, so that none is whole."""

    axis: Axis
    grid: Grid
    hidden: int

    @property
    def panels(self) -> int:
        return self.grid.column.size

    def enter(self, x: Tensor, sizes: list[int]) -> Pending:
        widths = even_sizes(self.hidden, self.grid.row.size)
        own_tokens = collectives.all_gather(x.detach(), self.grid.row, 1, sizes=widths)
        return self.grid.column.gather(own_tokens, sizes)

    def leave(self, term: Tensor, sizes: list[int]) -> Pending:
        own_tokens = self.grid.column.scatter_sum(term, sizes).wait()
        return Pending(collectives.reduce_scatter(own_tokens, self.grid.row, 1))


class _Project(torch.autograd.Function):
    """Hidden rows are in the order in which they arrived, and inner ones as the products take them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operand: Tensor, receipt: Tensor, weight: Weight, panels: Panels, is_inward: bool
    ) -> Tensor:
        """Map ``[the row's tokens, the column's inputs]`` to ``[the row's tokens, the column's outputs]``."""
        ctx.arguments = receipt, weight, panels, is_inward
        out = panels.ab(operand, weight.value)
        return out if is_inward else panels.products.restore(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        receipt, weight, panels, is_inward = ctx.arguments
        x = saved_by(receipt)
        grad = grad if is_inward else panels.products.arrange(grad)
        if x is not None:
            buffer = panels.workspace.get("gradient", weight.shape, wide(x.dtype))
            weight.add_gradient(panels.atb(x, grad, buffer))
        grad_x = panels.abt(grad, weight.value)
        return panels.products.restore(grad_x) if is_inward else grad_x, None, None, None, None, None
