"""FlashAttention's algorithm (Dao et al. 2022) out of matrix products, for the CPU.

Only the tiles that the mask leaves are computed. The query heads of one KV head are stacked as rows,
so the products are large. Scores are always formed in at least fp32: in bf16 a score of 100 is off by up
to a quarter, and real models reach far higher.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from isoshard.kernels.precision import wide
from isoshard.kernels.products import matmul
from isoshard.kernels.softmax import LOG2_E

QUERIES = 128
KEYS = 1024


@dataclass(frozen=True)
class Edge:
    """Where a tile meets the mask: its ``columns`` take ``part`` of the triangle's columns."""

    is_future: bool
    columns: slice
    part: slice


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: slice
    edges: tuple[Edge, ...]

    @property
    def is_first(self) -> bool:
        """The tile on the diagonal comes first, as there every query has a key."""
        return self.keys.stop == self.queries.stop


@lru_cache(maxsize=4)
def plan(lengths: tuple[int, ...], window: int | None) -> list[Tile]:
    tiles, start = [], 0
    for length in lengths:
        for first in range(start, start + length, QUERIES):
            end = min(first + QUERIES, start + length)
            oldest = start if window is None else max(start, first - window + 1)
            for stop in range(end, oldest, -KEYS):
                keys = slice(max(oldest, stop - KEYS), stop)
                edges = [_edge(True, first, end - first, keys)]
                if window is not None:
                    edges.append(_edge(False, first - window + 1, end - first, keys))
                tiles.append(Tile(slice(first, end), keys, tuple(filter(None, edges))))
        start += length
    return tiles


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile]) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 logarithm of each softmax's sum as ``[tokens, heads, 1]``."""
    scores_of = _Scores(q, k)
    values = _by_head(v, v)
    totals = torch.empty_like(scores_of.queries)
    peaks, sums = (totals.new_empty(*totals.shape[:2], 1) for _ in range(2))
    for tile in tiles:
        rows, scores = scores_of(tile)
        peak = scores.amax(dim=-1, keepdim=True)
        if not tile.is_first:
            peak = torch.maximum(peak, peaks[:, rows])
        weights = scores.sub_(peak).exp2_()
        weight_sum = weights.sum(dim=-1, keepdim=True)
        total = matmul(weights.to(v.dtype), values[:, tile.keys])
        if tile.is_first:
            sums[:, rows], totals[:, rows] = weight_sum, total
        else:
            decay = (peaks[:, rows] - peak).exp2_()
            sums[:, rows].mul_(decay).add_(weight_sum)
            totals[:, rows].mul_(decay).add_(total)
        peaks[:, rows] = peak
    return _by_token(totals.div_(sums), q, q.dtype), _by_token(sums.log2_().add_(peaks), q, sums.dtype)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log2_sums: Tensor, tiles: list[Tile]
) -> tuple[Tensor, Tensor, Tensor]:
    scores_of, exact = _Scores(q, k), wide(q.dtype)
    expected = (grad.to(exact) * out.to(exact)).sum(dim=-1, keepdim=True)
    queries, keys, values, grads, expected, log2_sums = (
        _by_head(x, k) for x in (q, k, v, grad, expected, log2_sums)
    )
    grad_q, grad_k, grad_v = (torch.zeros_like(x, dtype=exact) for x in (queries, keys, values))
    for tile in tiles:
        rows, scores = scores_of(tile)
        weights = scores.sub_(log2_sums[:, rows]).exp2_()
        grad_out = grads[:, rows]
        grad_v[:, tile.keys].add_(matmul(weights.to(q.dtype).mT, grad_out))
        grad_weights = matmul(grad_out, values[:, tile.keys].mT).to(exact)
        grad_scores = grad_weights.sub_(expected[:, rows]).mul_(weights).to(q.dtype)
        grad_q[:, rows].add_(matmul(grad_scores, keys[:, tile.keys]))
        grad_k[:, tile.keys].add_(matmul(grad_scores.mT, queries[:, rows]))
    scale = q.shape[-1] ** -0.5
    return (
        _by_token(grad_q.mul_(scale), q, q.dtype),
        _by_token(grad_k.mul_(scale), k, k.dtype),
        _by_token(grad_v, v, v.dtype),
    )


class _Scores:
    """Masked scores, scaled for a base-2 exponential."""

    def __init__(self, q: Tensor, k: Tensor) -> None:
        self._group = q.shape[1] // k.shape[1]
        self.queries = _by_head(q, k, wide(q.dtype)).mul_(LOG2_E / math.sqrt(q.shape[-1]))
        self._keys = _by_head(k, k, wide(k.dtype))

    def __call__(self, tile: Tile) -> tuple[slice, Tensor]:
        """The tile's rows among the stacked queries, and its scores."""
        rows = slice(tile.queries.start * self._group, tile.queries.stop * self._group)
        scores = matmul(self.queries[:, rows], self._keys[:, tile.keys].mT)
        for edge in tile.edges:
            triangle = _triangle(edge.is_future, self._group, scores.dtype, scores.device)
            scores[..., edge.columns].add_(triangle[: scores.shape[1], edge.part])
        return rows, scores


def _edge(is_future: bool, corner: int, side: int, keys: slice) -> Edge | None:
    """The overlap of ``keys`` with a triangle over the ``side`` keys from ``corner``."""
    start, stop = max(keys.start, corner), min(keys.stop, corner + side)
    if start >= stop:
        return None
    return Edge(is_future, slice(start - keys.start, stop - keys.start), slice(start - corner, stop - corner))


@cache
def _triangle(is_future: bool, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    hidden = torch.full((QUERIES, QUERIES), -math.inf, dtype=dtype, device=device)
    return (hidden.triu(1) if is_future else hidden.tril(-1)).repeat_interleave(group, dim=0)


def _by_head(x: Tensor, k: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of ``[tokens, heads, d]`` as ``[KV heads, tokens * group, d]``."""
    grouped = x.unflatten(1, (k.shape[1], x.shape[1] // k.shape[1])).transpose(0, 1)
    return grouped.to(dtype or x.dtype, copy=True, memory_format=torch.contiguous_format).flatten(1, 2)


def _by_token(x: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """The reverse of ``_by_head``, for the tokens and heads of ``like``."""
    tokens, heads = like.shape[:2]
    out = x.new_empty(tokens, heads, x.shape[-1], dtype=dtype)
    group = heads // len(x)
    out.unflatten(1, (len(x), group)).copy_(x.unflatten(1, (tokens, group)).transpose(0, 1))
    return out
