"""A flat buffer of boxes that the same ranks hold, with one share of it owned by each.

Every sum of gradients over ranks is a reduce-scatter of a bucket, whether the ranks are data replicas
or hold a copied KV head or norm weight. Each element then has a single owner, which counts it in the
gradient norm, updates it and sends it to the rest. So copies cannot drift.

The holders form two axes. Along ``shards`` each keeps only a part of the values, and gathers the rest for
as long as it needs them. Along ``replicas`` all keep that part, and each owns a share of it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.kernels.gemm.linear import Products
from isoshard.kernels.precision import add_widened_, wide
from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.workspace import Workspace
from isoshard.parallel.weights import Box, Region, Weight

ALIGNMENT = 256  # Every weight and every share starts on a multiple of this many elements.
_STRETCH = 1 << 17  # A core's cache holds this many elements.


class Storage(NamedTuple):
    dtype: torch.dtype  # The layers compute in it.
    home: torch.device  # The masters lie here.
    workspace: Workspace | None  # With it, the gradients' buffers outlive a step.


class BoxRun(NamedTuple):
    """These consecutive boxes of a weight have the same holders."""

    weight: Weight
    boxes: list[Box]
    rows: slice


@dataclass(frozen=True)
class Piece:
    """A piece is a rectangle of a global tensor. It lies from ``start`` in this rank's share of a bucket."""

    weight: Weight
    name: str
    region: Region
    start: int

    def within(self, share: Tensor) -> Tensor:
        shape = tuple(map(len, self.region))
        return share[self.start : self.start + math.prod(shape)].view(shape)


class Slot:
    """A slot is the gradient sink of some boxes, at ``rows`` of a weight and at ``span`` of a bucket."""

    value: Tensor

    def __init__(self, bucket: "Bucket", run: BoxRun, start: int) -> None:
        self.bucket, (self.weight, self.boxes, self.rows) = bucket, run
        self.span = slice(start, start + sum(box.size for box in self.boxes))
        self.written = False  # The first term is written, not added, which saves zeroing the buffer.

    def add(self, gradient: Tensor) -> None:
        if self.written:
            add_widened_(self._claim(self.bucket.master.dtype), gradient)
        else:
            self._claim(gradient.dtype).copy_(gradient)

    def add_product(self, grad_output: Tensor, input: Tensor, products: Products) -> None:
        if self.written:
            products.add_wgrad(self._claim(self.bucket.master.dtype), grad_output, input)
        else:
            products.wgrad(grad_output, input, self._claim(input.dtype))

    def add_rows(self, rows: Tensor, gradient: Tensor, is_last: bool) -> None:
        was_written, exact = self.written, self.bucket.master.dtype
        total = self._claim(gradient.dtype if is_last else exact)
        total = total if was_written else total.zero_()
        if total.dtype is exact:
            total.index_add_(0, rows, gradient.to(exact))
            return
        # Only the rows in question are widened. Repeats of one are summed in the place of any of them.
        order = torch.arange(len(rows), device=rows.device)
        places = rows.new_empty(len(total)).scatter_(0, rows, order)[rows]
        sums = total.index_select(0, rows).to(exact).index_add_(0, places, gradient.to(exact))
        total.index_copy_(0, rows, sums.index_select(0, places).to(total.dtype))

    def _claim(self, dtype: torch.dtype) -> Tensor:
        self.written = True
        return self.bucket.terms(dtype)[self.span].view(-1, *self.weight.shape[1:])


class Bucket:
    """``values`` is the buffer in the compute dtype; ``master`` is this rank's share, in fp32 or more.

    A frozen bucket has no gradient, and its ``master`` is just its share of the values.
    """

    def __init__(self, shards: Axis, replicas: Axis, contents: Sequence[BoxRun], storage: Storage) -> None:
        self._shards, self._replicas, self._workspace = shards, replicas, storage.workspace
        self.is_sharded = shards.size > 1
        self.is_frozen = contents[0].weight.is_frozen
        self.slots: list[Slot] = []
        end = matrices_end = 0
        # Matrices come first, so that weight decay applies to one stretch of each share.
        for run in sorted(contents, key=lambda run: -len(run.weight.shape)):
            # Holders may split a weight's boxes into runs differently, so nothing is padded between those.
            is_next_weight = not self.slots or self.slots[-1].weight is not run.weight
            self.slots.append(Slot(self, run, _round_up(end, ALIGNMENT) if is_next_weight else end))
            end = self.slots[-1].span.stop
            matrices_end = end if len(run.weight.shape) > 1 else matrices_end

        holders = shards.size * replicas.size
        size = _round_up(end, ALIGNMENT * holders) // holders
        self._start = (shards.rank * replicas.size + replicas.rank) * size
        self._part_sizes = [size * replicas.size] * shards.size
        self._share_sizes = [size] * replicas.size
        self.decayed = min(max(_round_up(matrices_end, ALIGNMENT) - self._start, 0), size)
        first, last = (index * size * replicas.size for index in (shards.rank, shards.rank + 1))
        # Those that this rank keeps.
        self.parameters = sum(max(min(s.span.stop, last) - max(s.span.start, first), 0) for s in self.slots)
        self._part = torch.zeros(size * replicas.size, dtype=storage.dtype, device=shards.device)
        self._share = self._part.narrow(0, replicas.rank * size, size)
        self.master, exact = self._share, wide(storage.dtype)
        if not self.is_frozen and (exact, storage.home) != (storage.dtype, shards.device):
            is_pinned = storage.home.type == "cpu" and shards.device.type == "cuda"
            self.master = torch.zeros(size, dtype=exact, device=storage.home, pin_memory=is_pinned)
        self.values = self._part.new_empty(size * holders) if self.is_sharded else self._part
        for slot in self.slots:
            # Through ``data``, so that autograd does not take a new gather for a change.
            slot.value = self.values[slot.span].view(-1, *slot.weight.shape[1:]).data
        self._gathering: Pending | None = None
        if self.is_sharded:
            let_go(self.values)

    def gather(self) -> Pending:
        """Start making ``values`` whole, unless that has begun."""
        if self._gathering is None:
            take_back(self.values)
            self._gathering = self._shards.gather(self._part, self._part_sizes, out=self.values)
        return self._gathering

    def release(self) -> None:
        self.gather().wait()
        self._gathering = None
        let_go(self.values)

    def clear_gradient(self, micro_batches: int = 1) -> None:
        # The products of a lone micro-batch come out in the compute dtype, so they can wait and travel in it.
        is_narrow = self.is_sharded or micro_batches == 1
        self._sent_dtype = self.values.dtype if is_narrow else self.master.dtype
        self._scattering: Pending | None = None
        self._part_sum: Tensor | None = None
        self._terms: Tensor | None = None
        self._reduced: Pending | None = None
        for slot in self.slots:
            slot.written = False

    def terms(self, dtype: torch.dtype) -> Tensor:
        """Return this rank's terms of the gradient, in at least ``dtype``. They last only until reduced."""
        assert self._reduced is None, "a gradient came after its bucket was reduced"
        if self._terms is None:
            dtype = torch.promote_types(dtype, self._sent_dtype)
            if self._workspace is None:
                self._terms = self._part.new_empty(self.values.shape, dtype=dtype)
            else:
                self._terms = self._workspace.get(id(self), self.values.shape, dtype)
        elif self._terms.itemsize < dtype.itemsize:
            self._terms = self._terms.to(dtype)
        return self._terms

    def scatter(self) -> None:
        """Start summing a micro-batch's terms over the shards."""
        self.settle()
        self._scattering = self._shards.scatter_sum(self._take_terms(), self._part_sizes, self.master.dtype)

    def settle(self) -> None:
        """Wait for the sums that have begun, which frees their terms."""
        if self._reduced is not None:
            self._reduced.wait()
        if self._scattering is not None:
            part, self._scattering = self._scattering.wait(), None
            self._part_sum = part if self._part_sum is None else self._part_sum.add_(part)

    def reduce(self) -> None:
        """Start summing the step's gradient over the replicas, unless that has begun."""
        if self._reduced is None:
            self.settle()
            part = self._take_terms() if self._part_sum is None else self._part_sum
            self._part_sum = None
            dtype = self.master.dtype if self._replicas.size > 1 else None
            self._reduced = self._replicas.scatter_sum(part, self._share_sizes, dtype)

    def gradient(self) -> Tensor:
        """Return this rank's share of the summed gradient. A lone term may be in the compute dtype."""
        assert self._reduced is not None
        return self._reduced.wait()

    def stretches(self) -> list[slice]:
        """Cut the share into parts that a CPU's cache holds while they are widened and used.

        Weight decay applies to all of a part or to none of it.
        """
        step = _STRETCH * torch.get_num_threads() if self.master.is_cpu else len(self.master)
        edges = {*range(0, len(self.master), step), self.decayed, len(self.master)}
        return [slice(*pair) for pair in pairwise(sorted(edges))]

    def round(self, stretch: slice = slice(None)) -> None:
        """Bring this rank's share of the values up to date with the masters."""
        if self.master is not self._share:
            self._share[stretch] = self.master[stretch]

    def publish(self) -> Pending:
        """Start bringing every other holder's up to date with that."""
        return self._replicas.gather(self._share, self._share_sizes, out=self._part)

    def pieces(self) -> Iterator[Piece]:
        share = len(self.master)
        for slot in self.slots:
            at = slot.span.start - self._start
            for box in slot.boxes:
                start = max(at, 0)
                for region in _rectangles(box.region, start - at, min(box.size, share - at)):
                    yield Piece(slot.weight, box.name, region, start)
                    start += math.prod(map(len, region))
                at += box.size

    def _take_terms(self) -> Tensor:
        terms, end = self.terms(self._sent_dtype), 0
        if self.is_sharded or self._replicas.size > 1:
            terms = terms.to(self._sent_dtype)
        for slot in self.slots:
            if slot.written:
                if end < slot.span.start:
                    terms[end : slot.span.start].zero_()
                end, slot.written = slot.span.stop, False
        terms[end:].zero_()
        self._terms = None
        return terms


def let_go(x: Tensor) -> None:
    """Free the memory under ``x`` and all its views."""
    x.untyped_storage().resize_(0)


def take_back(x: Tensor) -> None:
    if not x.untyped_storage().nbytes():
        x.untyped_storage().resize_(x.nbytes)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _rectangles(region: Region, start: int, stop: int) -> Iterator[Region]:
    """Yield a region's elements ``start`` to ``stop`` as part of a row, whole rows, and part of a row."""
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
