"""Attention out of matrix products, tile by tile, for the CPU (after FlashAttention, Dao et al. 2022).

Only the tiles that the mask leaves are computed, and the query heads of one KV head are stacked as rows,
so the products are large. Between two products a tile takes a single pass, its exponential: whatever a
softmax subtracts from a row is subtracted inside the product, as extra features. That also keeps bf16
scores accurate, because it happens before they are rounded.

Any shift near a row's largest score will do, so the largest is first guessed from the two keys that most
often have it: the oldest and the query's own. Only where that proves far off is it searched for.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.kernels.attention_mask import Mask
from isoshard.kernels.precision import wide
from isoshard.kernels.products import matmul
from isoshard.kernels.softmax import LOG2_E

_SUMS_ALLOWED = 2.0**-8, 2.0**20  # beyond these, the scores that matter are too far from 0 for bf16


class Saved(NamedTuple):
    """What backward needs, by head. The first three have two extra features; see ``_by_head``."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    sums: Tensor


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Saved]:
    kv_heads, size = k.shape[1:]
    queries, keys, values = _by_head(q, kv_heads, 0), _by_head(k, kv_heads, -1), _by_head(v, kv_heads, -1)
    grouped = q.unflatten(1, (kv_heads, -1))
    guess = torch.maximum(*((grouped * key[:, :, None]).sum(dim=-1) for key in (k, k[mask.oldest])))
    queries[..., size] = guess.transpose(0, 1).flatten(1)
    totals, sums = _weighted_sums(queries, keys, values, mask)
    if not torch.equal(sums, sums.clamp(*_SUMS_ALLOWED)):
        _subtract(queries, _largest_scores(queries, keys, mask))
        totals, sums = _weighted_sums(queries, keys, values, mask)
    return _by_token(totals.div_(sums), q.shape, q.dtype), Saved(queries, keys, values, sums)


def backward(grad: Tensor, out: Tensor, saved: Saved, mask: Mask) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values, sums = saved
    (kv_heads, tokens, _), size = keys.shape, out.shape[-1]
    # Dividing the gradient by the sums spares every tile the division.
    divisors = sums.view(kv_heads, tokens, out.shape[1] // kv_heads).transpose(0, 1).reshape(*out.shape[:2], 1)
    grad = grad.to(sums.dtype).div(divisors).to(out.dtype)
    grads = _by_head(grad, kv_heads, 0)
    expected = (grad.to(sums.dtype) * out.to(sums.dtype)).sum(dim=-1)
    _subtract(grads, expected.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1))

    grad_q = sums.new_empty(*queries.shape[:2], size)
    # Transposed, so that their products transpose a thin operand and not the tile.
    grad_k, grad_v = sums.new_zeros(2, kv_heads, size, tokens)
    for tile in mask.tiles:
        query, key, grad_out = queries[:, tile.rows], keys[:, tile.keys], grads[:, tile.rows]
        weights = tile.hide(matmul(query, key.mT, _scale(size))).exp2_()
        grad_v[..., tile.keys].add_(matmul(grad_out[..., :size].mT, weights))
        grad_scores = matmul(grad_out, values[:, tile.keys].mT).mul_(weights)
        grad_k[..., tile.keys].add_(matmul(query[..., :size].mT, grad_scores))
        _accumulate(grad_q[:, tile.rows], matmul(grad_scores, key[..., :size]), tile.is_first)
    kv_shape = tokens, kv_heads, size
    return (
        _by_token(grad_q.mul_(size**-0.5), out.shape, out.dtype),
        _by_token(grad_k.mul_(size**-0.5).mT, kv_shape, out.dtype),
        _by_token(grad_v.mT, kv_shape, out.dtype),
    )


def _weighted_sums(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    """For each query, the sum of the values times their weights, and the sum of the weights."""
    size = keys.shape[-1] - 2
    totals = queries.new_empty(*queries.shape[:2], size, dtype=wide(queries.dtype))
    sums = totals.new_empty(*queries.shape[:2], 1)
    for tile in mask.tiles:
        weights = tile.hide(matmul(queries[:, tile.rows], keys[:, tile.keys].mT, _scale(size))).exp2_()
        _accumulate(totals[:, tile.rows], matmul(weights, values[:, tile.keys, :size]), tile.is_first)
        _accumulate(sums[:, tile.rows], weights.sum(dim=-1, keepdim=True, dtype=sums.dtype), tile.is_first)
    return totals, sums


def _largest_scores(queries: Tensor, keys: Tensor, mask: Mask) -> Tensor:
    queries, keys = (x[..., :-2].to(wide(x.dtype)) for x in (queries, keys))
    largest = queries.new_full(queries.shape[:2], -math.inf)
    for tile in mask.tiles:
        scores = tile.hide(matmul(queries[:, tile.rows], keys[:, tile.keys].mT))
        largest[:, tile.rows].clamp_(min=scores.amax(dim=-1))
    return largest


def _scale(size: int) -> float:
    return LOG2_E / math.sqrt(size)


def _accumulate(total: Tensor, term: Tensor, is_first: bool) -> None:
    total.copy_(term) if is_first else total.add_(term)


def _by_head(x: Tensor, kv_heads: int, extra: int) -> Tensor:
    """``[tokens, heads, d]`` as ``[KV heads, tokens * group, d + 2]``, the last two features ``extra``.

    With -1 there on one side of a product, the other side's two are subtracted from each of its rows.
    """
    tokens, heads, size = x.shape
    out = x.new_empty(kv_heads, tokens, heads // kv_heads, size + 2)
    out[..., :size], out[..., size:] = x.unflatten(1, (kv_heads, -1)).transpose(0, 1), extra
    return out.flatten(1, 2)


def _subtract(by_head: Tensor, shift: Tensor) -> None:
    """Split ``shift`` over the two extra features, which holds it to 16 bits in bf16."""
    by_head[..., -2] = shift
    by_head[..., -1] = shift - by_head[..., -2]


def _by_token(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    out, group = x.new_empty(shape, dtype=dtype), shape[1] // len(x)
    out.unflatten(1, (len(x), group)).copy_(x.unflatten(1, (shape[0], group)).transpose(0, 1))
    return out
