"""A grouped GEMM multiplies each of a stack of experts' weights with its own group of rows."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grouped_mm

from isoshard.kernels.choice import KernelChoice
from isoshard.kernels.gemm.linear import Products, into
from isoshard.kernels.gemm.matmul import add_matmul_, matmul
from isoshard.kernels.precision import add_widened_
from isoshard.kernels.upload import upload

_ROW_MULTIPLE = 16  # oneDNN generates a kernel for each new shape, and GPUs need aligned groups.


class Grouped(Products):
    """The experts' weights are stacked along dimension 0. ``counts[s, e]`` rows come from source s for e.

    Rows arrive source by source. They are arranged expert by expert, each group padded with zeros.
    """

    is_by_row = False

    def __init__(self, counts: NDArray[np.int64], device: torch.device, kernels: KernelChoice) -> None:
        super().__init__(kernels)
        totals = counts.sum(axis=0)
        padded = np.maximum(-(-totals // _ROW_MULTIPLE), device.type != "cpu") * _ROW_MULTIPLE
        ends = padded.cumsum()
        starts = (ends - padded + counts.cumsum(axis=0) - counts).ravel()
        places = np.arange(counts.sum()) + np.repeat(
            starts - (counts.cumsum() - counts.ravel()), counts.ravel()
        )
        sources = np.full(ends[-1], -1)
        sources[places] = np.arange(len(places))
        self._groups = [slice(*pair) for pair in pairwise([0, *ends.tolist()])]
        self._places, self._sources, self._padding, self._ends = (
            upload(array, device)
            for array in (places, sources.clip(0), np.flatnonzero(sources < 0), ends.astype(np.int32))
        )

    def arrange(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return rows.new_zeros(len(self._sources), rows.shape[1])
        return rows.index_select(0, self._sources).index_fill_(0, self._padding, 0)

    def restore(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._places)

    def outputs(self, w: Tensor) -> int:
        return len(w) // len(self._groups)

    def forward(self, x: Tensor, w: Tensor, out: Tensor | None = None) -> Tensor:
        """Map ``[rows, inputs]`` to ``[rows, outputs]``. ``w`` is ``[experts * outputs, inputs]``."""
        return self._by_group(x, self._stacked(w).mT, out)

    def add_forward(self, total: Tensor, x: Tensor, w: Tensor) -> Tensor:
        return total.add_(self.forward(x, w))

    def dgrad(self, g: Tensor, w: Tensor, out: Tensor | None = None) -> Tensor:
        return self._by_group(g, self._stacked(w), out)

    def wgrad(self, g: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
        if _is_fused(g, x):
            return into(out, grouped_mm(g.t(), x, offs=self._ends).flatten(0, 1))
        out = x.new_empty(g.shape[1] * len(self._groups), x.shape[1]) if out is None else out
        for rows, place in zip(self._groups, self._stacked(out), strict=True):
            matmul(g[rows].t(), x[rows], place, self.kernels)
        return out

    def add_wgrad(self, total: Tensor, g: Tensor, x: Tensor) -> Tensor:
        if _is_fused(g, x):
            return add_widened_(total, self.wgrad(g, x))
        for rows, place in zip(self._groups, self._stacked(total), strict=True):
            add_matmul_(place, g[rows].t(), x[rows], self.kernels)
        return total

    def _by_group(self, x: Tensor, matrices: Tensor, out: Tensor | None) -> Tensor:
        if _is_fused(x, matrices):
            return into(out, grouped_mm(x, matrices, offs=self._ends))
        out = x.new_empty(len(x), matrices.shape[2]) if out is None else out
        for rows, matrix in zip(self._groups, matrices, strict=True):
            matmul(x[rows], matrix, out[rows], self.kernels)
        return out

    def _stacked(self, w: Tensor) -> Tensor:
        return w.detach().unflatten(0, (len(self._groups), self.outputs(w)))


def _is_fused(a: Tensor, b: Tensor) -> bool:
    """Return whether PyTorch's one-kernel grouped product takes the two operands."""
    is_aligned = all(
        x.numel()
        and x.data_ptr() % 16 == 0
        and all(n == 1 or n % 8 == 0 for n in (*x.stride(), *x.shape[-2:]))
        for x in (a, b)
    )
    return (
        a.is_cuda
        and a.dtype is torch.bfloat16
        and is_aligned
        and torch.cuda.get_device_capability() >= (8, 0)
    )
