"""The causal mask of packed documents, as the tiles that it leaves to compute."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

QUERIES = 128
KEYS = 1024


@dataclass(frozen=True)
class _Edge:
    """Where a tile meets the mask: its ``columns`` take ``part`` of a triangle's columns."""

    is_future: bool
    columns: slice
    part: slice


@dataclass(frozen=True)
class Tile:
    rows: slice  # of the queries, with ``group`` heads stacked for each token
    keys: slice
    group: int
    is_first: bool  # of the tiles with these rows
    edges: tuple[_Edge, ...]

    def hide(self, scores: Tensor) -> Tensor:
        """Set the scores that the mask hides to minus infinity, in place."""
        for edge in self.edges:
            triangle = _triangle(edge.is_future, self.group, scores.dtype)
            scores[..., edge.columns].add_(triangle[: scores.shape[1], edge.part])
        return scores


@dataclass(frozen=True)
class Mask:
    tiles: list[Tile]
    oldest: Tensor  # the first key that each token sees


@lru_cache(maxsize=8)  # all layers ask for the same few
def causal_mask(lengths: tuple[int, ...], window: int | None, group: int) -> Mask:
    tiles, start = [], 0
    reach = max(lengths, default=1) if window is None else window
    oldest = torch.arange(sum(lengths)) - (reach - 1)
    for length in lengths:
        oldest[start : start + length].clamp_(min=start)
        for first in range(start, start + length, QUERIES):
            end, begin = min(first + QUERIES, start + length), max(start, first - reach + 1)
            for stop in range(end, begin, -KEYS):
                keys = slice(max(begin, stop - KEYS), stop)
                edges = _edge(True, first, end - first, keys), _edge(False, first - reach + 1, end - first, keys)
                rows = slice(first * group, end * group)
                tiles.append(Tile(rows, keys, group, stop == end, tuple(filter(None, edges))))
        start += length
    return Mask(tiles, oldest)


def _edge(is_future: bool, corner: int, side: int, keys: slice) -> _Edge | None:
    """The overlap of ``keys`` with a triangle over the ``side`` keys from ``corner``."""
    # The last key under the triangle of the past is hidden from nobody.
    start, stop = max(keys.start, corner), min(keys.stop, corner + side - (not is_future))
    if start >= stop:
        return None
    return _Edge(is_future, slice(start - keys.start, stop - keys.start), slice(start - corner, stop - corner))


@cache
def _triangle(is_future: bool, group: int, dtype: torch.dtype) -> Tensor:
    hidden = torch.full((QUERIES, QUERIES), -math.inf, dtype=dtype)
    return (hidden.triu(1) if is_future else hidden.tril(-1)).repeat_interleave(group, dim=0)
