"""Causal attention over packed documents, laid out as a few large batched products.

A *problem* is one KV head on one document. Problems of like length form a *stack*, longest first, and a
*band* is the same stretch of queries in all of a stack's problems that reach it, with the query heads of
each token as consecutive rows. A band meets its keys in *tiles*; those that the mask hides do not exist.
So the number of products follows the documents' lengths, and hardly their number.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MIN_QUERIES, MAX_QUERIES, MAX_KEYS = 16, 128, 1024
TILE_ELEMENTS = 1 << 19  # about what stays in a core's cache


class Block(NamedTuple):
    """``depth`` matrices of ``rows`` rows each, from row ``start`` of a packed tensor."""

    start: int
    depth: int
    rows: int

    def of(self, packed: Tensor) -> Tensor:
        return packed[self.start : self.start + self.depth * self.rows].view(self.depth, self.rows, -1)


class _Edge(NamedTuple):
    """Where a tile meets the mask: its ``columns`` take ``part`` of a triangle's columns."""

    is_future: bool
    columns: slice
    part: slice


class Tile(NamedTuple):
    keys: slice
    group: int
    edges: tuple[_Edge, ...]

    def hide(self, scores: Tensor) -> Tensor:
        """Set the scores that the mask hides to minus infinity, in place."""
        for edge in self.edges:
            triangle = _triangle(edge.is_future, self.group, scores.dtype)
            scores[..., edge.columns].add_(triangle[: scores.shape[1], edge.part])
        return scores


class Band(NamedTuple):
    queries: Block
    end: int  # the position after its last query
    tiles: list[Tile]


class Stack(NamedTuple):
    keys: Block
    bands: list[Band]


class Order(NamedTuple):
    """Maps between the rows of ``[tokens * heads, d]`` and packed rows."""

    sources: Tensor  # for each packed row; padding points one past the last row
    places: Tensor  # for each row, among the packed


@dataclass(frozen=True)
class Plan:
    stacks: list[Stack]
    queries: Order
    keys: Order
    landmarks: tuple[Tensor, Tensor]  # for each query row, the rows of its own key and of its oldest


class _Problem(NamedTuple):
    group: int
    length: int
    first_token: int
    first_head: int
    kv_head: int


@lru_cache(maxsize=4)  # all layers ask for the same one or two
def plan_attention(lengths: tuple[int, ...], groups: tuple[int, ...], window: int | None) -> Plan:
    tokens, heads, kv_heads = sum(lengths), sum(groups), len(groups)
    starts = [0, *accumulate(lengths)][:-1]
    problems = [
        _Problem(group, length, start, first_head, kv_head)
        for kv_head, (group, first_head) in enumerate(
            zip(groups, accumulate(groups, initial=0), strict=False)
        )
        for length, start in zip(lengths, starts, strict=True)
        if length
    ]
    stacks, queries, keys = [], _Packer(tokens, heads), _Packer(tokens, kv_heads)
    for members in _stack_up(problems):
        group, longest = members[0].group, _padded(members[0].length)
        _, length, start, first_head, kv_head = np.array(members).T
        bands, step = [], _band_size(longest)
        for first in range(0, longest, step):
            span, reach = range(first, min(first + step, longest)), length > first
            block = queries.add(start[reach], length[reach], span, first_head[reach], group)
            bands.append(Band(block, span.stop, list(_tiles(span, window, group))))
        stacks.append(Stack(keys.add(start, length, range(longest), kv_head, 1), bands))

    own = np.arange(tokens)
    oldest = np.maximum(np.repeat(np.array(starts, dtype=int), lengths), own - (window or tokens) + 1)
    served_by = np.repeat(np.arange(kv_heads), groups)
    own_rows, oldest_rows = (
        torch.from_numpy(t[:, None] * kv_heads + served_by).flatten() for t in (own, oldest)
    )
    return Plan(stacks, queries.order(), keys.order(), (own_rows, oldest_rows))


def _stack_up(problems: list[_Problem]) -> Iterator[list[_Problem]]:
    for group, alike in groupby(sorted(problems, reverse=True), key=lambda problem: problem.group):
        stack: list[_Problem] = []
        for problem in alike:
            if stack:
                longest = _padded(stack[0].length)
                is_full = len(stack) * group * _band_size(longest) * min(longest, MAX_KEYS) >= _budget()
                if is_full or 2 * _padded(problem.length) <= longest:
                    yield stack
                    stack = []
            stack.append(problem)
        yield stack


def _budget() -> int:
    return TILE_ELEMENTS * torch.get_num_threads()


def _padded(length: int) -> int:
    """Rounded up, because oneDNN generates a kernel for each new shape."""
    return -(-length // MIN_QUERIES) * MIN_QUERIES


def _band_size(length: int) -> int:
    """Thin bands waste less on the diagonal and thick ones multiply faster."""
    return min(max(1 << (length // 3).bit_length() - 1, MIN_QUERIES), MAX_QUERIES)


def _tiles(queries: range, window: int | None, group: int) -> Iterator[Tile]:
    oldest = 0 if window is None else queries.start - window + 1
    for stop in range(queries.stop, max(0, oldest), -MAX_KEYS):
        keys = slice(max(0, oldest, stop - MAX_KEYS), stop)
        future = _edge(True, queries.start, len(queries), keys)
        past = None if window is None else _edge(False, oldest, len(queries) - 1, keys)
        yield Tile(keys, group, tuple(filter(None, (future, past))))


def _edge(is_future: bool, corner: int, side: int, keys: slice) -> _Edge | None:
    """The overlap of ``keys`` with a triangle over the ``side`` keys from ``corner``."""
    start, stop = max(keys.start, corner), min(keys.stop, corner + side)
    if start >= stop:
        return None
    return _Edge(
        is_future, slice(start - keys.start, stop - keys.start), slice(start - corner, stop - corner)
    )


@cache
def _triangle(is_future: bool, group: int, dtype: torch.dtype) -> Tensor:
    hidden = torch.full((MAX_QUERIES, MAX_QUERIES), -math.inf, dtype=dtype)
    return (hidden.triu(1) if is_future else hidden.tril(-1)).repeat_interleave(group, dim=0)


class _Packer:
    """Builds an ``Order``, a block at a time."""

    def __init__(self, tokens: int, heads: int) -> None:
        self._heads, self._rows, self._packed = heads, tokens * heads, 0
        self._sources = [np.empty(0, dtype=np.int64)]

    def add(
        self,
        start: NDArray[np.int64],
        length: NDArray[np.int64],
        span: range,
        head: NDArray[np.int64],
        group: int,
    ) -> Block:
        """The positions ``span`` of each document, with ``group`` heads from its ``head`` on."""
        position = np.arange(span.start, span.stop)[:, None]
        rows = (start[:, None, None] + position) * self._heads + head[:, None, None] + np.arange(group)
        self._sources.append(np.where(position < length[:, None, None], rows, self._rows).ravel())
        self._packed += rows.size
        return Block(self._packed - rows.size, len(start), len(span) * group)

    def order(self) -> Order:
        sources, places = np.concatenate(self._sources), np.empty(self._rows + 1, dtype=np.int64)
        places[sources] = np.arange(len(sources))
        return Order(torch.from_numpy(sources), torch.from_numpy(places[:-1]))
