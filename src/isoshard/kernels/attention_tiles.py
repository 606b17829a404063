"""FlashAttention's algorithm (Dao et al. 2022) out of matrix products, for the CPU.

Only the tiles that the mask leaves are computed. The query heads of one KV head are stacked as rows,
so the products are large. A score is never rounded to bf16 before its row's largest is taken off: at 100
it would be off by up to a quarter, and real models reach far higher.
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

    def rows(self, group: int) -> slice:
        """Its queries' place, with ``group`` heads stacked for each token."""
        return slice(self.queries.start * group, self.queries.stop * group)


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


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile]) -> tuple[Tensor, Tensor, Tensor]:
    """The output, then each softmax's largest base-2 score and its sum relative to that.

    Together the last two are its log-sum-exp. Both are ``[tokens, heads, 1]``.
    """
    exact, group = wide(q.dtype), q.shape[1] // k.shape[1]
    queries, keys, values = _by_head(q, k, exact).mul_(_scale(q)), _by_head(k, k, exact), _by_head(v, k)
    totals = torch.empty_like(queries)
    peaks, sums = (totals.new_empty(*totals.shape[:2], 1) for _ in range(2))
    for tile in tiles:
        rows = tile.rows(group)
        scores = _masked(matmul(queries[:, rows], keys[:, tile.keys].mT), tile, group)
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
    return _by_token(totals.div_(sums), q, q.dtype), _by_token(peaks, q, exact), _by_token(sums, q, exact)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, peaks: Tensor, sums: Tensor, tiles: list[Tile]
) -> tuple[Tensor, Tensor, Tensor]:
    exact, group, size = wide(q.dtype), q.shape[1] // k.shape[1], q.shape[-1]
    grad = (grad.to(exact) / sums).to(q.dtype)  # so that the weights need no dividing
    expected = (grad.to(exact) * out.to(exact)).sum(dim=-1, keepdim=True)
    queries, keys = _subtracting(q, k, peaks / _scale(q))
    grads, values = _subtracting(grad, v, expected)
    plain_keys = _by_head(k, k)
    grad_q = torch.empty(*queries.shape[:2], size, dtype=exact, device=q.device)
    # Transposed, so that their products transpose a thin operand and not the tile.
    grad_k, grad_v = torch.zeros(2, k.shape[1], size, len(k), dtype=exact, device=q.device)
    for tile in tiles:
        rows = tile.rows(group)
        query, grad_out = queries[:, rows], grads[:, rows]
        weights = _masked(matmul(query, keys[:, tile.keys].mT, _scale(q)), tile, group).exp2_()
        grad_v[..., tile.keys].add_(matmul(grad_out[..., :size].mT, weights))
        grad_scores = matmul(grad_out, values[:, tile.keys].mT).mul_(weights)
        grad_k[..., tile.keys].add_(matmul(query[..., :size].mT, grad_scores))
        term = matmul(grad_scores, plain_keys[:, tile.keys])
        if tile.is_first:
            grad_q[:, rows] = term
        else:
            grad_q[:, rows].add_(term)
    return (
        _by_token(grad_q.mul_(size**-0.5), q, q.dtype),
        _by_token(grad_k.mul_(size**-0.5).mT, k, k.dtype),
        _by_token(grad_v.mT, v, v.dtype),
    )


def _scale(q: Tensor) -> float:
    return LOG2_E / math.sqrt(q.shape[-1])


def _subtracting(x: Tensor, y: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """``x`` and ``y`` by head, with two more features that make their product ``x @ y.T - shift``.

    The subtraction then happens in the product's fp32 accumulator, before the result is rounded, and
    costs no pass over the tile. Two bf16 features hold the shift to 16 bits.
    """
    high = shift.to(x.dtype)
    left = torch.cat([x, high, (shift - high).to(x.dtype)], dim=-1)
    right = torch.cat([y, y.new_full((*y.shape[:2], 2), -1)], dim=-1)
    return _by_head(left, y), _by_head(right, y)


def _masked(scores: Tensor, tile: Tile, group: int) -> Tensor:
    for edge in tile.edges:
        triangle = _triangle(edge.is_future, group, scores.dtype, scores.device)
        scores[..., edge.columns].add_(triangle[: scores.shape[1], edge.part])
    return scores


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
