"""A flat buffer of boxes that the same ranks hold, with one share of it owned by each.

Every sum of gradients over ranks is one reduce-scatter of a bucket, whether the ranks are data replicas
or hold a copied KV head or norm weight. Each element then has a single owner, which counts it in the
gradient norm, updates it and sends it to the rest. So copies cannot drift.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from isoshard.kernels.precision import add_widened_, wide
from isoshard.mesh.axis import Axis, Pending
from isoshard.parallel.weights import Box, Region, Weight

ALIGNMENT = 256  # elements; every weight and every share starts on a multiple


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
    """A box's place in a bucket, and the sink for its gradient."""

    def __init__(self, bucket: "Bucket", weight: Weight, box: Box, start: int) -> None:
        self.bucket, self.weight, self.box = bucket, weight, box
        self.span = slice(start, start + box.size)
        self.written = False  # the first gradient is copied in, which saves zeroing the buffer

    def add(self, gradient: Tensor) -> None:
        if self.written:
            add_widened_(self._gradient(), gradient)
        else:
            self._gradient().copy_(gradient)
        self.written = True

    def total(self) -> Tensor:
        if not self.written:
            self._gradient().zero_()
        self.written = True
        return self._gradient()

    def _gradient(self) -> Tensor:
        return self.bucket.local_gradient()[self.span].view(self.box.shape)


class Bucket:
    """``values`` is the buffer in the compute dtype; ``master`` is this rank's share, in fp32 or more."""

    def __init__(self, axis: Axis, contents: Sequence[tuple[Weight, Box]], dtype: torch.dtype) -> None:
        self.axis = axis
        self.slots: list[Slot] = []
        end = matrices_end = 0
        # Matrices come first, so that weight decay applies to one stretch of each share.
        for weight, box in sorted(contents, key=lambda item: -len(item[1].shape)):
            if not self.slots or self.slots[-1].weight is not weight:
                end = _round_up(end, ALIGNMENT)
            self.slots.append(Slot(self, weight, box, end))
            end += box.size
            matrices_end = end if len(box.shape) > 1 else matrices_end

        size = _round_up(end, ALIGNMENT * axis.size) // axis.size
        self._sizes = [size] * axis.size
        self._share = slice(axis.rank * size, (axis.rank + 1) * size)
        self.decayed = min(max(matrices_end - self._share.start, 0), size)
        self.values = torch.zeros(size * axis.size, dtype=dtype, device=axis.device)
        self.master = self.values[self._share].to(wide(dtype))
        self._local: Tensor | None = None
        self._reduced: Pending | None = None

    def local_gradient(self) -> Tensor:
        """This rank's terms. They take memory only from the first gradient until the reduction."""
        if self._local is None:
            self._local = self.master.new_empty(len(self.values))
        return self._local

    def reduce(self) -> None:
        """Start summing the gradient, unless that has begun."""
        if self._reduced is not None:
            return
        local, end = self.local_gradient(), 0
        for slot in self.slots:
            if slot.written:
                if end < slot.span.start:
                    local[end : slot.span.start].zero_()
                end = slot.span.stop
        local[end:].zero_()
        self._reduced, self._local = self.axis.scatter_sum(local, self._sizes), None

    def gradient(self) -> Tensor:
        """This rank's share of the summed gradient."""
        assert self._reduced is not None
        return self._reduced.wait()

    def clear_gradient(self) -> None:
        self._local = self._reduced = None
        for slot in self.slots:
            slot.written = False

    def publish(self) -> Pending:
        """Start bringing every holder's ``values`` up to date with the masters."""
        share = self.values[self._share].copy_(self.master)
        return self.axis.gather(share, self._sizes, out=self.values)

    def pieces(self) -> Iterator[Piece]:
        for slot in self.slots:
            start, stop = max(slot.span.start, self._share.start), min(slot.span.stop, self._share.stop)
            at = start - self._share.start
            for region in _rectangles(slot.box.region, start - slot.span.start, stop - slot.span.start):
                yield Piece(slot.weight, slot.box.name, region, at)
                at += math.prod(map(len, region))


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
