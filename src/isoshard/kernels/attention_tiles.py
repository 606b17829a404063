"""Attention out of matrix products, tile by tile, for the CPU (after FlashAttention, Dao et al. 2022).

Between two products a tile takes a single pass. Whatever a softmax subtracts from a row is subtracted
inside the product: queries carry it as two extra features, where keys carry -1. That also keeps bf16
scores accurate, because it happens before they are rounded. The values' -1 likewise sums the weights.

Any shift near a row's largest score will do, so the largest is first guessed from the two keys that most
often have it: the query's own and its oldest. Only where that proves far off is it searched for.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.kernels.attention_plan import Order, Plan, Tile
from isoshard.kernels.precision import wide
from isoshard.kernels.products import batched_matmul
from isoshard.kernels.softmax import LOG2_E

_EXTRA = 2  # features; two bf16 numbers hold a shift to 16 bits
_KEPT_KEYS = 512  # weights this near a document's start are kept for backward: bounded memory for speed
_SUMS_ALLOWED = 2.0**-8, 2.0**20  # beyond these, the scores that matter are too far from 0 for bf16


class Saved(NamedTuple):
    """The packed inputs, the sum of each query's weights, and the weights of the tiles that are kept."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    sums: Tensor
    weights: list[Tensor]


def forward(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> tuple[Tensor, Saved]:
    size = q.shape[-1]
    q_rows, k_rows, ones = q.reshape(-1, size), k.reshape(-1, size), q.new_ones(size)
    guess = torch.maximum(*(k_rows.index_select(0, rows).mul_(q_rows).mv(ones) for rows in plan.landmarks))
    queries, keys, values = _pack(q, plan.queries, guess), _pack(k, plan.keys), _pack(v, plan.keys)
    totals, kept = _weighted_sums(queries, keys, values, plan)
    sums = -totals[:, -1]
    if not torch.equal(sums, sums.clamp(*_SUMS_ALLOWED)):
        _set_shift(queries, _largest_scores(queries, keys, plan))
        totals, kept = _weighted_sums(queries, keys, values, plan)
    totals = totals.index_select(0, plan.queries.places)
    sums = -totals[:, -1:]
    return (totals[:, :size] / sums).to(q.dtype).view(q.shape), Saved(queries, keys, values, sums, kept)


def backward(grad: Tensor, out: Tensor, saved: Saved, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    (queries, keys, values, sums, _), kept = saved, iter(saved.weights)
    size, exact = out.shape[-1], sums.dtype
    # Dividing the gradient by the sums spares every tile the division.
    grad = (grad.reshape(-1, size).to(exact) / sums).to(out.dtype)
    expected = (grad.to(exact) * out.view(-1, size).to(exact)).mv(sums.new_ones(size))
    grads = _pack(grad.view(out.shape), plan.queries, expected)

    grad_q, grad_k, grad_v = (x.new_empty(len(x), size) for x in (queries, keys, values))
    for stack in plan.stacks:
        stack_keys, stack_values = stack.keys.of(keys), stack.keys.of(values)
        # Transposed, so that their products transpose a thin operand and not the tile.
        key_sums, value_sums = sums.new_zeros(2, *stack_keys.mT.shape)
        for band in stack.bands:
            query, grad_out, terms = band.queries.of(queries), band.queries.of(grads), _Sum()
            for tile in band.tiles:
                key = stack_keys[: len(query), tile.keys]
                weights = next(kept) if band.end <= _KEPT_KEYS else _weights(query, key, tile)
                value_sums[: len(key), :, tile.keys].add_(batched_matmul(grad_out.mT, weights))
                grad_scores = batched_matmul(grad_out, stack_values[: len(key), tile.keys].mT).mul_(weights)
                key_sums[: len(key), :, tile.keys].add_(batched_matmul(query.mT, grad_scores, size**-0.5))
                terms.add(batched_matmul(grad_scores, key[..., :size], size**-0.5))
            band.queries.of(grad_q).copy_(terms.total)
        stack.keys.of(grad_k).copy_(key_sums[:, :size].mT)
        stack.keys.of(grad_v).copy_(value_sums[:, :size].mT)
    return _unpack(grad_q, plan.queries), _unpack(grad_k, plan.keys), _unpack(grad_v, plan.keys)


def _weighted_sums(queries: Tensor, keys: Tensor, values: Tensor, plan: Plan) -> tuple[Tensor, list[Tensor]]:
    totals, kept = torch.empty_like(queries, dtype=wide(queries.dtype)), []
    for stack in plan.stacks:
        stack_keys, stack_values = stack.keys.of(keys), stack.keys.of(values)
        for band in stack.bands:
            query, terms = band.queries.of(queries), _Sum()
            for tile in band.tiles:
                weights = _weights(query, stack_keys[: len(query), tile.keys], tile)
                terms.add(batched_matmul(weights, stack_values[: len(query), tile.keys]))
                if band.end <= _KEPT_KEYS:
                    kept.append(weights)
            band.queries.of(totals).copy_(terms.total)
    return totals, kept


def _weights(query: Tensor, key: Tensor, tile: Tile) -> Tensor:
    """Before normalising."""
    scale = LOG2_E / math.sqrt(query.shape[-1] - _EXTRA)
    return tile.hide(batched_matmul(query, key.mT, scale)).exp2_()


def _largest_scores(queries: Tensor, keys: Tensor, plan: Plan) -> Tensor:
    queries, keys = (x[:, :-_EXTRA].to(wide(x.dtype)).contiguous() for x in (queries, keys))
    largest = queries.new_full((len(queries), 1), -math.inf)
    for stack in plan.stacks:
        for band in stack.bands:
            query = band.queries.of(queries)
            for tile in band.tiles:
                scores = tile.hide(batched_matmul(query, stack.keys.of(keys)[: len(query), tile.keys].mT))
                band.queries.of(largest).clamp_(min=scores.amax(dim=-1, keepdim=True))
    return largest.squeeze(1)


class _Sum:
    """A sum in at least fp32, which is not widened while it has one term."""

    total: Tensor

    def add(self, term: Tensor) -> None:
        self.total = self.total.to(wide(term.dtype)).add_(term) if hasattr(self, "total") else term


def _pack(x: Tensor, order: Order, shift: Tensor | None = None) -> Tensor:
    """The rows of ``[tokens, heads, d]`` in the plan's order, followed by ``shift`` or else by -1."""
    tokens, heads, size = x.shape
    rows = x.new_empty(tokens * heads + 1, size + _EXTRA)
    rows[-1] = 0  # for the padding
    rows[:-1, :size].unflatten(0, (tokens, heads)).copy_(x)
    if shift is None:
        rows[:, -1] = rows[:, -2] = -1
    else:
        _set_shift(rows[:-1], shift)
    return rows.index_select(0, order.sources)


def _set_shift(rows: Tensor, shift: Tensor) -> None:
    high = shift.to(rows.dtype)
    rows[:, -2], rows[:, -1] = high, shift - high


def _unpack(packed: Tensor, order: Order) -> Tensor:
    return packed.index_select(0, order.places)
