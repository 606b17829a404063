"""``triton.py`` launches these kernels (after FlashAttention-2, Dao 2023).

A program owns up to ``OWN`` tokens of one head, and sweeps ``STEP`` at a time over the tokens that they
meet: queries over keys, or keys over queries. Only it writes their results, so there are no atomics.

Vectors are contiguous ``[tokens, heads, SIZE]``. The numbers that a sweep reads for each query are
``[heads, tokens]``, so that a step's are adjacent. Logarithms are in base 2, except in the summary.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from isoshard.kernels.softmax import LOG2_E

_LOG2_E = constexpr(LOG2_E)
# Triton would compile again whenever one of these became 1 or a multiple of 16.
_kernel = triton.jit(do_not_specialize=["tokens", "before", "after", "lowest_kept"])


@triton.constexpr_function
def padded(size: int) -> int:
    """Return a head's size on the chip, where products take powers of two from 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _item(work: tensor, HEADS: constexpr) -> tl.tuple:
    """Return this program's head, its first token, how many it owns, and the bounds of its sweep."""
    at = work + tl.program_id(0) // HEADS * 6
    bounds = tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)
    return tl.program_id(0) % HEADS, tl.load(at), tl.load(at + 1), bounds


@triton.jit
def _span(bounds: tl.tuple, EDGE: constexpr) -> tl.tuple:
    """Return the limits of a loop over the inner tiles, or over those of both edges with the gap closed."""
    start, inner_start, inner_stop, stop = bounds
    if EDGE:
        stop -= inner_stop - inner_start
    else:
        start, stop = inner_start, inner_stop
    return start, stop


@triton.jit
def _tile(at: tensor, bounds: tl.tuple, STEP: constexpr, EDGE: constexpr) -> tl.tuple:
    """Return the first token of the tile that such a loop is at, and which of the tile's tokens exist."""
    _, inner_start, inner_stop, stop = bounds
    if EDGE:
        at = tl.where(at < inner_start, at, at + inner_stop - inner_start)
        exist = tl.arange(0, STEP) < stop - at
    else:
        exist = tl.full([STEP], True, tl.int1)  # The compiler drops the masks made of a constant.
    return at, exist


@triton.jit
def _places(
    x: tensor, first: tensor, exist: tensor, head: tensor, HEADS: constexpr, SIZE: constexpr
) -> tl.tuple:
    tokens, features = tl.arange(0, exist.shape[0])[:, None], tl.arange(0, padded(SIZE))[None, :]
    corner = x + (tl.cast(first, tl.int64) * HEADS + head) * SIZE  # Only this needs 64 bits.
    mask = exist[:, None]
    if padded(SIZE) != SIZE:
        mask = mask & (features < SIZE)
    return corner + (tokens * (HEADS * SIZE) + features), mask


@triton.jit
def _load(x: tensor, first: tensor, exist: tensor, head: tensor, HEADS: constexpr, SIZE: constexpr) -> tensor:
    places, mask = _places(x, first, exist, head, HEADS, SIZE)
    return tl.load(places, mask, 0.0)


@triton.jit
def _store(
    x: tensor, tile: tensor, first: tensor, exist: tensor, head: tensor, HEADS: constexpr, SIZE: constexpr
) -> None:
    places, mask = _places(x, first, exist, head, HEADS, SIZE)
    tl.store(places, tile.to(x.dtype.element_ty), mask)


@triton.jit
def _numbers(x: tensor, first: tensor, exist: tensor) -> tensor:
    return tl.load(x + first + tl.arange(0, exist.shape[0]), exist, 0)


@triton.jit
def _summaries(summary: tensor, first: tensor, exist: tensor, head: tensor, HEADS: constexpr) -> tensor:
    return summary + ((first.to(tl.int64) + tl.arange(0, exist.shape[0])) * HEADS + head) * 2


@triton.jit
def _hide(scores: tensor, first: tensor, at: tensor, exist: tensor, before: tensor, after: tensor) -> tensor:
    """Set to -inf the scores where a token from ``first`` on does not see one from ``at`` on."""
    own, others = (
        tl.arange(0, scores.shape[0])[:, None] + (first - at),
        tl.arange(0, scores.shape[1])[None, :],
    )
    return tl.where(
        exist[None, :] & (others >= own - before) & (others <= own + after), scores, -float("inf")
    )


@triton.jit
def _kept(own: tensor, others: tensor, lowest_kept: tensor) -> tensor:
    return tl.mul(own[:, None], others[None, :], sanitize_overflow=False) >= lowest_kept


@_kernel
def forward(
    q: tensor, k: tensor, v: tensor, rows: tensor, columns: tensor, out: tensor, summary: tensor,
    work: tensor, serving: tensor, tokens: tensor, before: tensor, after: tensor,
    scale: tensor, lowest_kept: tensor, kept_scale: tensor, DROPOUT: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, OWN: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Fill ``out``, which like q is ``[tokens, HEADS, SIZE]``, and ``summary``, ``[tokens, HEADS, 2]``."""
    head, first, count, bounds = _item(work, HEADS)
    kv_head, own = tl.load(serving + head), tl.arange(0, OWN) < count
    query = _load(q, first, own, head, HEADS, SIZE)
    if DROPOUT:
        row = _numbers(rows + head.to(tl.int64) * tokens, first, own)
    # Finite, because a query may see none of an edge tile, and -inf minus itself is NaN.
    peak = tl.full([OWN], -3e38, tl.float32)
    sums, total = tl.zeros([OWN], tl.float32), tl.zeros([OWN, padded(SIZE)], tl.float32)
    scale *= _LOG2_E
    for EDGE in tl.static_range(2):
        start, stop = _span(bounds, EDGE)
        for step in range(start, stop, STEP):
            at, exist = _tile(step, bounds, STEP, EDGE)
            scores = tl.dot(query, tl.trans(_load(k, at, exist, kv_head, KV_HEADS, SIZE)))
            if EDGE:
                scores = _hide(scores, first, at, exist, before, after)
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
            peak, sums = higher, sums * decay + tl.sum(weights, 1)
            if DROPOUT:
                weights = tl.where(_kept(row, _numbers(columns, at, exist), lowest_kept), weights, 0.0)
            value = _load(v, at, exist, kv_head, KV_HEADS, SIZE)
            total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
    sums = tl.where(own, sums, 1.0)
    _store(out, total * (kept_scale / sums)[:, None], first, own, head, HEADS, SIZE)
    lse, places = (peak + tl.log2(sums)) / _LOG2_E, _summaries(summary, first, own, head, HEADS)
    tl.store(places, lse, own)
    tl.store(places + 1, lse, own)


@_kernel
def backward_queries(
    q: tensor, k: tensor, v: tensor, rows: tensor, columns: tensor, grad: tensor, lses: tensor, means: tensor,
    out: tensor, summary: tensor, grad_q: tensor,
    work: tensor, serving: tensor, tokens: tensor, before: tensor, after: tensor,
    scale: tensor, lowest_kept: tensor, kept_scale: tensor, DROPOUT: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, OWN: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Fill the queries' gradient, and the ``lses`` and mean weight gradients that ``backward_keys`` reads."""
    head, first, count, bounds = _item(work, HEADS)
    kv_head, own, line = tl.load(serving + head), tl.arange(0, OWN) < count, head.to(tl.int64) * tokens
    query, grad_out = _load(q, first, own, head, HEADS, SIZE), _load(grad, first, own, head, HEADS, SIZE)
    lse = tl.load(_summaries(summary, first, own, head, HEADS), own, 0.0) * _LOG2_E
    # Like the gradients that it is subtracted from, it lacks dropout's scale, which is applied at the end.
    mean = tl.sum(grad_out.to(tl.float32) * _load(out, first, own, head, HEADS, SIZE), 1) / kept_scale
    tl.store(lses + line + first + tl.arange(0, OWN), lse, own)
    tl.store(means + line + first + tl.arange(0, OWN), mean, own)
    if DROPOUT:
        row = _numbers(rows + line, first, own)
    total = tl.zeros([OWN, padded(SIZE)], tl.float32)
    for EDGE in tl.static_range(2):
        start, stop = _span(bounds, EDGE)
        for step in range(start, stop, STEP):
            at, exist = _tile(step, bounds, STEP, EDGE)
            key = _load(k, at, exist, kv_head, KV_HEADS, SIZE)
            scores = tl.dot(query, tl.trans(key))
            if EDGE:
                scores = _hide(scores, first, at, exist, before, after)
            weights = tl.exp2(scores * (scale * _LOG2_E) - lse[:, None])
            grad_weights = tl.dot(grad_out, tl.trans(_load(v, at, exist, kv_head, KV_HEADS, SIZE)))
            if DROPOUT:
                kept = _kept(row, _numbers(columns, at, exist), lowest_kept)
                grad_weights = tl.where(kept, grad_weights, 0.0)
            total = tl.dot((weights * (grad_weights - mean[:, None])).to(key.dtype), key, total)
    _store(grad_q, total * (scale * kept_scale), first, own, head, HEADS, SIZE)


@_kernel
def backward_keys(
    q: tensor, k: tensor, v: tensor, rows: tensor, columns: tensor, grad: tensor, lses: tensor, means: tensor,
    grad_k: tensor, grad_v: tensor,
    work: tensor, group_edges: tensor, tokens: tensor, before: tensor, after: tensor,
    scale: tensor, lowest_kept: tensor, kept_scale: tensor, DROPOUT: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, OWN: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Fill the gradients of k and v. Tiles and window are keys by queries, so no product transposes one."""
    kv_head, first, count, bounds = _item(work, KV_HEADS)
    own = tl.arange(0, OWN) < count
    key, value = _load(k, first, own, kv_head, KV_HEADS, SIZE), _load(v, first, own, kv_head, KV_HEADS, SIZE)
    if DROPOUT:
        column = _numbers(columns, first, own)
    key_total, value_total = tl.zeros(key.shape, tl.float32), tl.zeros(key.shape, tl.float32)
    first_head, stop_head = tl.load(group_edges + kv_head), tl.load(group_edges + kv_head + 1)
    for EDGE in tl.static_range(2):
        start, stop = _span(bounds, EDGE)
        for head in range(first_head, stop_head):
            line = tl.cast(head, tl.int64) * tokens
            for step in range(start, stop, STEP):
                at, exist = _tile(step, bounds, STEP, EDGE)
                query = _load(q, at, exist, head, HEADS, SIZE)
                grad_out = _load(grad, at, exist, head, HEADS, SIZE)
                scores = tl.dot(key, tl.trans(query))
                if EDGE:
                    scores = _hide(scores, first, at, exist, before, after)
                weights = tl.exp2(scores * (scale * _LOG2_E) - _numbers(lses + line, at, exist)[None, :])
                used, grad_weights = weights, tl.dot(value, tl.trans(grad_out))
                if DROPOUT:
                    kept = _kept(column, _numbers(rows + line, at, exist), lowest_kept)
                    used, grad_weights = tl.where(kept, weights, 0.0), tl.where(kept, grad_weights, 0.0)
                value_total = tl.dot(used.to(key.dtype), grad_out, value_total)
                grad_scores = weights * (grad_weights - _numbers(means + line, at, exist)[None, :])
                key_total = tl.dot(grad_scores.to(key.dtype), query, key_total)
    _store(grad_k, key_total * (scale * kept_scale), first, own, kv_head, KV_HEADS, SIZE)
    _store(grad_v, value_total * kept_scale, first, own, kv_head, KV_HEADS, SIZE)
