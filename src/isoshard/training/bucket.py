"""A flat buffer of boxes that the same ranks hold, with one share of it owned by each.

Every sum of gradients over ranks is one reduce-scatter of a bucket, whether the ranks are data replicas
or hold a copied KV head or norm weight. Each element then has a single owner, which counts it in the
gradient norm, updates it and sends it to the rest. So copies cannot drift.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.kernels.precision import add_widened_, wide
from isoshard.kernels.products import matmul
from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.workspace import Workspace
from isoshard.parallel.weights import Box, Region, Weight

ALIGNMENT = 256  # elements; every weight and every share starts on a multiple


class Run(NamedTuple):
    """Consecutive boxes of a weight that have the same holders."""

    weight: Weight
    boxes: list[Box]
    rows: slice


@dataclass(frozen=True)
class Piece:
    """A rectangle of a global tensor, which lies from ``start`` in this rank's share of a bucket."""

    weight: Weight
    name: str
    region: Region
    start: int

    def within(self, share: Tensor) -> Tensor:
        shape = tuple(map(len, self.region))
        return share[self.start : self.start + math.prod(shape)].view(shape)


class Slot:
    """Consecutive boxes of a weight, at ``rows`` of it and at ``span`` of a bucket. Their gradient's sink."""

    def __init__(self, bucket: "Bucket", run: Run, start: int) -> None:
        self.bucket, (self.weight, self.boxes, self.rows) = bucket, run
        self.span = slice(start, start + sum(box.size for box in self.boxes))
        self.written = False  # the first term is written, not added, which saves zeroing the buffer

    def add(self, gradient: Tensor) -> None:
        if self.written:
            add_widened_(self.total(), gradient)
        else:
            self._claim(gradient.dtype).copy_(gradient)

    def add_product(self, a: Tensor, b: Tensor) -> None:
        if not self.written and self.bucket.terms(a.dtype).dtype is a.dtype:
            matmul(a, b, out=self._claim(a.dtype))
        else:
            self.add(matmul(a, b))

    def total(self) -> Tensor:
        was_written, total = self.written, self._claim(self.bucket.master.dtype)
        return total if was_written else total.zero_()

    def _claim(self, dtype: torch.dtype) -> Tensor:
        self.written = True
        return self.bucket.terms(dtype)[self.span].view(-1, *self.weight.shape[1:])


class Bucket:
    """``values`` is the buffer in the compute dtype; ``master`` is this rank's share, in fp32 or more."""

    def __init__(
        self, axis: Axis, contents: Sequence[Run], dtype: torch.dtype, workspace: Workspace | None
    ) -> None:
        self.axis, self._workspace = axis, workspace
        self.slots: list[Slot] = []
        end = matrices_end = 0
        # Matrices come first, so that weight decay applies to one stretch of each share.
        for run in sorted(contents, key=lambda run: -len(run.weight.shape)):
            # Holders may split a weight's boxes into runs differently, so nothing is padded between those.
            is_next_weight = not self.slots or self.slots[-1].weight is not run.weight
            self.slots.append(Slot(self, run, _round_up(end, ALIGNMENT) if is_next_weight else end))
            end = self.slots[-1].span.stop
            matrices_end = end if len(run.weight.shape) > 1 else matrices_end

        size = _round_up(end, ALIGNMENT * axis.size) // axis.size
        self._sizes = [size] * axis.size
        self._share = slice(axis.rank * size, (axis.rank + 1) * size)
        self.decayed = min(max(matrices_end - self._share.start, 0), size)
        self.values = torch.zeros(size * axis.size, dtype=dtype, device=axis.device)
        self.master = self.values[self._share].to(wide(dtype))
        self.clear_gradient()

    def clear_gradient(self, micro_batches: int = 1) -> None:
        # The products of a lone micro-batch come out in the compute dtype, so they can travel in it.
        is_narrow = micro_batches == 1 and self.axis.size > 1
        self._sent_dtype = self.values.dtype if is_narrow else self.master.dtype
        self._terms: Tensor | None = None
        self._reduced: Pending | None = None
        for slot in self.slots:
            slot.written = False

    def terms(self, dtype: torch.dtype) -> Tensor:
        """This rank's terms of the gradient, in at least ``dtype``. They are needed only until reduced."""
        assert self._reduced is None, "a gradient came after its bucket was reduced"
        if self._terms is None:
            dtype = torch.promote_types(dtype, self._sent_dtype)
            if self._workspace is None:
                self._terms = torch.empty_like(self.values, dtype=dtype)
            else:
                self._terms = self._workspace.get(id(self), self.values.shape, dtype)
        elif self._terms.itemsize < dtype.itemsize:
            self._terms = self._terms.to(dtype)
        return self._terms

    def reduce(self) -> None:
        """Start summing the gradient, unless that has begun."""
        if self._reduced is not None:
            return
        terms, end = self.terms(self._sent_dtype).to(self._sent_dtype), 0
        for slot in self.slots:
            if slot.written:
                if end < slot.span.start:
                    terms[end : slot.span.start].zero_()
                end = slot.span.stop
        terms[end:].zero_()
        self._reduced, self._terms = self.axis.scatter_sum(terms, self._sizes, self.master.dtype), None

    def gradient(self) -> Tensor:
        """This rank's share of the summed gradient."""
        assert self._reduced is not None
        return self._reduced.wait()

    def publish(self) -> Pending:
        """Start bringing every holder's ``values`` up to date with the masters."""
        share = self.values[self._share].copy_(self.master)
        return self.axis.gather(share, self._sizes, out=self.values)

    def pieces(self) -> Iterator[Piece]:
        share = self._sizes[0]
        for slot in self.slots:
            at = slot.span.start - self._share.start
            for box in slot.boxes:
                start = max(at, 0)
                for region in _rectangles(box.region, start - at, min(box.size, share - at)):
                    yield Piece(slot.weight, box.name, region, start)
                    start += math.prod(map(len, region))
                at += box.size


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _rectangles(region: Region, start: int, stop: int) -> Iterator[Region]:
    """A region's elements ``start`` to ``stop``, in row-major order: part of a row, rows, part of a row."""
    rows, rest = region[0], region[1:]
    width = math.prod(map(len, rest))
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and stop - start >= width:
            taken = (stop - start) // width * width
            yield (rows[row : row + taken // width], *rest)
        else:
            taken = min(stop - start, width - column)
            for inner in _rectangles(rest, column, column + taken):
                yield (rows[row : row + 1], *inner)
        start += taken
