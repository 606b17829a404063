"""A tile plan lays a block of attention out as a few large batched products.

A *problem* is one KV head on one pair of runs. Problems of like size form a *stack*, longest first, and a
*band* is the same stretch of queries in all of a stack's problems that reach it, with the query heads of
each token as consecutive rows. A band meets its keys in *tiles*; those that the mask hides do not exist.
So the number of products follows the documents' lengths, and hardly their number.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isoshard.kernels.attention.interface import AttentionBlock, WindowSize
from isoshard.kernels.upload import upload

MIN_QUERIES, MAX_QUERIES, MAX_KEYS = 16, 256, 512
TILE_ELEMENTS = 1 << 20  # This many repay a product's cost per call, and stay in the cache.

Integers = NDArray[np.int64]


class Slab(NamedTuple):
    """A slab is ``depth`` matrices of ``rows`` rows each, from row ``start`` of a packed tensor."""

    start: int
    depth: int
    rows: int

    def of(self, packed: Tensor) -> Tensor:
        return packed[self.start : self.start + self.depth * self.rows].view(self.depth, self.rows, -1)


class Tile(NamedTuple):
    keys: slice
    edges: tuple[tuple[slice, Tensor], ...]  # These columns meet the mask, which is 0 or minus infinity.

    def hide(self, scores: Tensor) -> Tensor:
        """Set the scores that the mask hides to minus infinity, in place."""
        for columns, hidden in self.edges:
            scores[..., columns].add_(hidden)
        return scores


class Band(NamedTuple):
    queries: Slab
    tiles: list[Tile]  # The latest keys come first.


class Stack(NamedTuple):
    keys: Slab
    bands: list[Band]


class RowOrder(NamedTuple):
    """These indices map between the rows of ``[tokens * heads, d]`` and packed rows."""

    sources: Tensor  # Each packed row has one, and padding points one past the last row.
    places: Tensor  # Each row has its place among the packed ones.


class TilePlan(NamedTuple):
    stacks: list[Stack]
    queries: RowOrder
    keys: RowOrder
    landmarks: tuple[Tensor, Tensor]  # These are the rows of each query's own key and of its oldest.


class _Problem(NamedTuple):
    group: int
    queries: int
    keys: int
    first_query: int
    first_key: int
    first_head: int
    kv_head: int


@lru_cache(maxsize=64)  # All layers ask for the same few, one for each hop of a ring.
def plan_tiles(block: AttentionBlock, dtype: torch.dtype, device: torch.device) -> TilePlan:
    groups, window_size = block.groups, block.window_size
    first_queries, first_keys, first_heads = ([0, *accumulate(x)][:-1] for x in (*block[:2], groups))
    problems = [
        _Problem(group, *pair, first_head, kv_head)
        for kv_head, (group, first_head) in enumerate(zip(groups, first_heads, strict=True))
        for pair in zip(block.queries, block.keys, first_queries, first_keys, strict=True)
    ]
    queries = _Packer(sum(block.queries), sum(groups))
    keys = _Packer(sum(block.keys), len(groups))
    stacks = []
    for members in _stack_up(problems, window_size, device):
        group, longest = members[0].group, _padded(members[0].queries)
        _, query_counts, key_counts, first_query, first_key, first_head, kv_head = np.array(members).T
        masker = _Masker(window_size, group, key_counts, dtype, device)
        bands, step = [], _band_size(longest, window_size)
        for first in range(0, longest, step):
            span = range(first, min(first + step, longest))
            depth = int(sum(query_counts > first))
            slab = queries.add(first_query[:depth], query_counts[:depth], span, first_head[:depth], group)
            bands.append(Band(slab, list(masker.tiles(span, depth))))
        stacks.append(Stack(keys.add(first_key, key_counts, range(masker.keys), kv_head, 1), bands))

    run = np.repeat(np.arange(len(block.queries)), block.queries)
    starts, counts, key_starts = (np.array(x, np.int64)[run] for x in (first_queries, block.keys, first_keys))
    own = np.minimum(np.arange(len(run)) - starts, counts - 1)
    oldest = 0 * own if window_size.left is None else np.maximum(own - window_size.left, 0)
    served_by = np.repeat(np.arange(len(groups)), groups)
    own_rows, oldest_rows = (
        upload(((key_starts + key)[:, None] * len(groups) + served_by).ravel(), device)
        for key in (own, oldest)
    )
    return TilePlan(stacks, queries.order(device), keys.order(device), (own_rows, oldest_rows))


def _stack_up(
    problems: list[_Problem], window_size: WindowSize, device: torch.device
) -> Iterator[list[_Problem]]:
    budget = TILE_ELEMENTS * (torch.get_num_threads() if device.type == "cpu" else 64)
    # A causal mask hides the padding of a short problem's keys; otherwise it is multiplied for nothing.
    likeness = 0.5 if window_size.right == 0 else 0.75
    for group, alike in groupby(sorted(problems, reverse=True), key=lambda problem: problem.group):
        stack: list[_Problem] = []
        for problem in alike:
            if stack:
                queries, keys = _padded(stack[0].queries), _padded(stack[0].keys)
                elements = len(stack) * group * _band_size(queries, window_size) * min(keys, MAX_KEYS)
                if elements >= budget or not likeness * keys < _padded(problem.keys) <= keys:
                    yield stack
                    stack = []
            stack.append(problem)
        yield stack


def _padded(length: int) -> int:
    """Round a length up, because oneDNN generates a kernel for each new shape."""
    return -(-length // MIN_QUERIES) * MIN_QUERIES


def _band_size(length: int, window_size: WindowSize) -> int:
    """Thin bands waste less on a diagonal and thick ones multiply faster."""
    if window_size == WindowSize(None, None):
        return _padded(math.ceil(length / math.ceil(length / MAX_QUERIES)))
    # A window has a diagonal on each side.
    if window_size.left is not None and window_size.right is not None:
        length = min(length, max(window_size.left + window_size.right, 3 * 64))
    size = min(length // 3, math.isqrt(32 * length))
    return min(max(1 << size.bit_length() - 1, MIN_QUERIES), MAX_QUERIES)


class _Masker:
    """A masker lays out the tiles of one stack, whose problems have ``counts`` keys."""

    def __init__(
        self, window_size: WindowSize, group: int, counts: Integers, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._window_size, self._group, self._counts = window_size, group, counts
        self._like = dtype, device
        self.keys = _padded(int(counts.max()))
        self._padding_start = self.keys if window_size.right == 0 else int(counts.min())
        is_padding = np.arange(self._padding_start, self.keys) >= counts[:, None, None]
        self._padding = upload(np.where(is_padding, -math.inf, 0), device).to(dtype)

    def tiles(self, queries: range, depth: int) -> Iterator[Tile]:
        (before, after), rows = self._window_size, len(queries) * self._group
        oldest, end = 0, _padded(int(self._counts[:depth].max()))
        covers = [(self._padding_start, self._padding[:depth])]  # Each covers from one key on.
        if after is not None:
            end = min(end, queries.stop + after)
            covers.append((queries.start + after, _triangle(True, self._group, *self._like)[:rows]))
        if before is not None:
            oldest = max(0, queries.start - before)
            past = _triangle(False, self._group, *self._like)[:rows, : len(queries) - 1]
            covers.append((queries.start - before, past))
        for stop in range(end, oldest, -MAX_KEYS):
            start, edges = max(oldest, stop - MAX_KEYS), []
            for corner, hidden in covers:
                low, high = max(start, corner), min(stop, corner + hidden.shape[-1])
                if low < high:
                    columns = slice(low - start, high - start)
                    edges.append((columns, hidden[..., low - corner : high - corner]))
            yield Tile(slice(start, stop), tuple(edges))


@cache
def _triangle(is_future: bool, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    hidden = torch.full((MAX_QUERIES, MAX_QUERIES), -math.inf, dtype=dtype, device=device)
    return (hidden.triu(1) if is_future else hidden.tril(-1)).repeat_interleave(group, dim=0)


class _Packer:
    """A packer builds an ``RowOrder``, a slab at a time."""

    def __init__(self, tokens: int, heads: int) -> None:
        self._heads, self._rows, self._packed = heads, tokens * heads, 0
        self._sources = [np.empty(0, dtype=np.int64)]

    def add(self, start: Integers, length: Integers, span: range, head: Integers, group: int) -> Slab:
        """Pack the positions ``span`` of each run, with ``group`` heads from its ``head`` on."""
        position = np.arange(span.start, span.stop)[:, None]
        rows = (start[:, None, None] + position) * self._heads + head[:, None, None] + np.arange(group)
        self._sources.append(np.where(position < length[:, None, None], rows, self._rows).ravel())
        self._packed += rows.size
        return Slab(self._packed - rows.size, len(start), len(span) * group)

    def order(self, device: torch.device) -> RowOrder:
        sources = np.concatenate(self._sources)
        places = np.empty(self._rows + 1, dtype=np.int64)
        places[sources] = np.arange(len(sources))
        return RowOrder(upload(sources, device), upload(places[:-1], device))
