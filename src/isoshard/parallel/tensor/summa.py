"""SUMMA runs the three matrix products on a grid of ranks (van de Geijn and Watts 1997, Xu and You 2021).

The rank in row r and column c holds block (r, c) of each matrix. One dimension, K, is cut over the rows in
one matrix and over the columns in another. Its *panels* are the stretches that neither cut divides, and
a product goes through them with one panel on its way while another is multiplied.

    =======  ==================================================  ===================
    product  each panel                                          gradients, given G
    =======  ==================================================  ===================
    A B      A's along the row, B's down the column; accumulate  G B.T,  A.T G
    A B.T    B's down the column; multiply; sum along the row    G B,    G.T A
    A.T B    A's along the row; multiply; sum down the column    B G.T,  A G
    =======  ==================================================  ===================
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from isoshard.errors import InputError
from isoshard.kernels.gemm.linear import DENSE, Products
from isoshard.kernels.precision import add_widened_
from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.layout import even_sizes
from isoshard.mesh.mesh import Grid


class _Panel(NamedTuple):
    owner: int
    columns: slice  # These are within the owner's block.


class Panels:
    """These products are for one K, cut into ``by_column`` along a row and ``by_row`` down a column.

    They work outside autograd. Matrices that have K carry it as their last dimension, as weights do.
    """

    def __init__(
        self, grid: Grid, by_column: Sequence[int], by_row: Sequence[int], products: Products = DENSE
    ) -> None:
        self._grid, self.workspace, self.products = grid, grid.workspace, products
        self._widths = by_column[grid.row.rank], by_row[grid.column.rank]
        self._along_row, self._down_column = _panels(tuple(by_column), tuple(by_row))

    def ab(self, a: Tensor, b_t: Tensor) -> Tensor:
        """Return this rank's block of ``A B``, from the blocks of A and of B transposed."""
        pairs = zip(
            self._spread(a, self._grid.row, self._along_row, "left"),
            self._spread(b_t, self._grid.column, self._down_column, "right"),
            strict=True,
        )
        # Rounding a 16-bit sum once for each of many panels would lose digits.
        is_widened, total = a.itemsize < 4 and len(self._along_row) > 2, None
        products, shape = self.products, (len(a), self.products.outputs(b_t))
        for left, right in pairs:
            if total is None:
                total = products.forward(left, right)
            elif is_widened:
                term = products.forward(left, right, self.workspace.get(("term", 0), shape, a.dtype))
                total = add_widened_(total.float(), term)
            else:
                products.add_forward(total, left, right)
        return a.new_zeros(shape) if total is None else total.to(a.dtype)

    def abt(self, a: Tensor, b_t: Tensor) -> Tensor:
        """Return this rank's block of ``A B.T``, from the blocks of A and of B transposed."""
        rights = self._spread(b_t, self._grid.column, self._down_column, "right")
        out = a.new_empty(len(a), self._widths[0])
        return self._collect(partial(self.products.dgrad, a), rights, self._grid.row, self._along_row, out)

    def atb(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """Return this rank's block of ``A.T B``, transposed. It is summed in the dtype of ``out``."""
        out = b.new_empty(b.shape[1], self._widths[1]) if out is None else out
        lefts = self._spread(a, self._grid.row, self._along_row, "left")
        return self._collect(
            partial(self.products.wgrad, b), lefts, self._grid.column, self._down_column, out
        )

    def _spread(self, block: Tensor, axis: Axis, panels: Sequence[_Panel], name: str) -> Iterator[Tensor]:
        """Yield each panel in turn. Its owner broadcasts it while the one before it is in use."""
        arriving: Pending | None = None
        for index, (owner, columns) in enumerate(panels):
            panel = block[:, columns]
            if owner != axis.rank or not (panel.is_contiguous() or axis.size == 1):
                shape = len(block), columns.stop - columns.start
                buffer = self.workspace.get((name, index % 2), shape, block.dtype)
                panel = buffer.copy_(panel) if owner == axis.rank else buffer
            arrived, arriving = arriving, axis.broadcast(panel.detach(), owner)
            if arrived is not None:
                yield arrived.wait()
        if arriving is not None:
            yield arriving.wait()

    def _collect(
        self,
        multiply: Callable[[Tensor, Tensor], Tensor],
        operands: Iterator[Tensor],
        axis: Axis,
        panels: Sequence[_Panel],
        out: Tensor,
    ) -> Tensor:
        """Sum each panel's product into its owner's ``out``, while the next is multiplied."""
        leaving: list[tuple[Pending, Tensor | None]] = []

        def finish() -> None:
            pending, place = leaving.pop(0)
            total = pending.wait()
            if place is not None:
                place.copy_(total)

        for index, (operand, (owner, columns)) in enumerate(zip(operands, panels, strict=True)):
            shape = len(out), operand.shape[1]
            term = multiply(operand, self.workspace.get(("term", index % 2), shape, operand.dtype))
            place = out[:, columns] if owner == axis.rank else None
            if place is not None and place.is_contiguous():
                total, place = place, None
            else:
                total = self.workspace.get(("total", index % 2), shape, out.dtype)
            leaving.append((axis.reduce(term, owner, total), place))
            if index:
                finish()
        if leaving:
            finish()
        return out


@lru_cache(maxsize=256)
def _panels(*cuts: tuple[int, ...]) -> list[list[_Panel]]:
    """Return the same panels as they lie in each of the two cuts."""
    starts = [list(accumulate(sizes, initial=0)) for sizes in cuts]
    found: list[list[_Panel]] = [[] for _ in cuts]
    for first, stop in pairwise(sorted(set().union(*starts))):
        for panels, edges in zip(found, starts, strict=True):
            owner = bisect_right(edges, first) - 1
            panels.append(_Panel(owner, slice(first - edges[owner], stop - edges[owner])))
    return found


def ab(a: Tensor, b: Tensor, grid: Grid, *, k: int | None = None) -> Tensor:
    """Return this rank's block of ``A @ B``. ``k`` is the number of A's columns."""
    return _product("ab", a, b, grid, k)


def abt(a: Tensor, b: Tensor, grid: Grid, *, k: int | None = None) -> Tensor:
    """Return this rank's block of ``A @ B.T``. ``k`` is the number of B's rows."""
    return _product("abt", a, b, grid, k)


def atb(a: Tensor, b: Tensor, grid: Grid, *, k: int | None = None) -> Tensor:
    """Return this rank's block of ``A.T @ B``. ``k`` is the number of A's columns."""
    return _product("atb", a, b, grid, k)


_Form = Literal["ab", "abt", "atb"]


def _product(form: _Form, a: Tensor, b: Tensor, grid: Grid, k: int | None) -> Tensor:
    if a.dim() != 2 or b.dim() != 2 or a.dtype != b.dtype:
        raise InputError(
            f"{form} takes two matrices of one dtype, but got {list(a.shape)} {a.dtype} "
            f"and {list(b.shape)} {b.dtype}"
        )
    if k is None:
        axis, own = (grid.column, len(b)) if form == "abt" else (grid.row, a.shape[1])
        k = sum(size for (size,) in axis.gather_integers([own]))
    by_column = even_sizes(k, grid.row.size)
    by_row = even_sizes(k, grid.column.size)
    width, height = by_column[grid.row.rank], by_row[grid.column.rank]
    fitting = {
        "ab": ((len(a), width), (height, b.shape[1])),
        "abt": (a.shape, (height, a.shape[1])),
        "atb": ((len(a), width), (len(a), b.shape[1])),
    }[form]
    if (a.shape, b.shape) != fitting:
        raise InputError(
            f"{form} got blocks {list(a.shape)} and {list(b.shape)}, but with k={k} "
            f"cut as torch.tensor_split does, this rank's must be {list(fitting[0])} and {list(fitting[1])}"
        )
    return _Product.apply(a, b, form, Panels(grid, by_column, by_row))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, form: _Form, panels: Panels) -> Tensor:
        """``a``, ``b`` and the result are this rank's blocks of three matrices."""
        ctx.form, ctx.panels = form, panels
        ctx.save_for_backward(a, b)
        with torch.autocast(a.device.type, enabled=False):
            if form == "atb":
                return panels.atb(a, b).t().clone(memory_format=torch.contiguous_format)
            return panels.ab(a, b.t()) if form == "ab" else panels.abt(a, b.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        gradients = {
            "ab": ((grad, b, "abt"), (a, grad, "atb")),
            "abt": ((grad, b, "ab"), (grad, a, "atb")),
            "atb": ((b, grad, "abt"), (a, grad, "ab")),
        }[ctx.form]
        wanted = zip(gradients, ctx.needs_input_grad, strict=False)
        return *(_Product.apply(*call, ctx.panels) if needed else None for call, needed in wanted), None, None
