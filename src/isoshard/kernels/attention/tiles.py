"""This kernel builds attention from matrix products, tile by tile (after FlashAttention, Dao et al. 2022).

It is the fastest way on a CPU, and takes any dtype and dropout on any device.

Between two products a tile takes a single pass. Whatever a softmax subtracts from a row is subtracted
inside the product: queries carry it as two extra features, where keys carry -1. That also keeps bf16
scores accurate, because it happens before they are rounded. The values' -1 likewise sums the weights.

Any shift near a row's largest score will do. The anchor of earlier blocks is one, and otherwise the
largest is guessed from the two keys that most often have it: the query's own and its oldest. Only where
that proves far off is it searched for.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from isoshard.kernels.attention.interface import AttentionBlock
from isoshard.kernels.attention.tile_plan import Band, RowOrder, Stack, Tile, plan_tiles
from isoshard.kernels.dropout import Mask, zero_dropped
from isoshard.kernels.gemm.matmul import batched_matmul
from isoshard.kernels.precision import wide
from isoshard.kernels.softmax import LOG2_E

_EXTRA = 2  # Two more bf16 features hold a shift to 16 bits.
# Weights this near a document's start are kept for backward, which trades bounded memory for speed.
KEPT_KEYS = 512
_SUMS_ALLOWED = 2.0**-8, 2.0**20  # Beyond these, the scores that matter are too far from 0 for bf16.


class Tiles:
    """Its operands are the packed queries, keys and values, dropout's numbers, and any kept weights."""

    def __init__(self, block: AttentionBlock, dtype: torch.dtype, device: torch.device) -> None:
        self._plan = plan_tiles(block, dtype, device)
        self._heads, self._kv_heads = sum(block.groups), len(block.groups)

    def prepare(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: Mask | None, summary: Tensor | None = None
    ) -> list[Tensor]:
        plan, size = self._plan, q.shape[-1]
        self._is_guessed = summary is None
        self._rate = dropout.rate if dropout else 0.0
        numbers = [q.new_empty(0)] * 2
        if dropout:
            columns = dropout.columns[:, None].expand(k.shape[:2])
            numbers = [_pack_numbers(dropout.rows, plan.queries), _pack_numbers(columns, plan.keys)]
        if summary is None:
            q_rows = q.reshape(-1, size)
            k_rows = k.reshape(-1, size)
            ones = q.new_ones(size)
            shift = torch.maximum(
                *(k_rows.index_select(0, at).mul_(q_rows).mv(ones) for at in plan.landmarks)
            )
        else:
            shift = summary[..., 1].flatten() * size**0.5
        return [_pack(q, plan.queries, shift), _pack(k, plan.keys), _pack(v, plan.keys), *numbers]

    def forward(self, operands: list[Tensor], keep: bool = False) -> tuple[Tensor, Tensor]:
        """Map packed ``[rows, d + 2]`` operands to ``[tokens, heads, d]`` and its summary."""
        queries, keys = operands[:2]
        if queries.is_cpu:
            totals, kept = self._weighted_sums(operands, keep)
            sums, (least, most) = -totals[:, -1], _SUMS_ALLOWED
            # Beside earlier blocks, one with a tiny sum hardly counts.
            allowed = sums.clamp(least if self._is_guessed else 0, most)
            if not torch.equal(sums, allowed):
                is_far = _pack_numbers(sums != allowed, self._plan.queries)
                _set_shift(queries, self._largest_scores(queries, keys).where(is_far, _get_shift(queries)))
                totals, kept = self._weighted_sums(operands, keep)
        else:  # Checking the sums would wait for the device.
            _set_shift(queries, self._largest_scores(queries, keys))
            totals, kept = self._weighted_sums(operands, keep)
        operands += kept
        size = totals.shape[1] - _EXTRA
        sums = totals[:, -1].neg().clamp_(min=torch.finfo(totals.dtype).tiny)
        out = totals[:, :size] / (sums * (1 - self._rate))[:, None]
        anchor = self._anchor(queries)
        summary = torch.stack([sums.log_().add_(anchor), anchor], dim=1)
        return out.view(-1, self._heads, size), summary.view(-1, self._heads, 2)

    def backward(
        self, operands: list[Tensor], grad: Tensor, out: Tensor, summary: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        plan, (queries, keys, values, _, _, *kept) = self._plan, operands
        kept.reverse()
        lse = summary[..., 0]
        size, exact, scale = out.shape[-1], lse.dtype, 1 / (1 - self._rate)
        # Normalising the gradient spares every tile the division.
        normaliser = self._anchor(queries).sub_(lse.flatten()).exp_()
        grad = (grad.reshape(-1, size).to(exact) * normaliser[:, None]).to(out.dtype)
        expected = (grad.to(exact) * out.reshape(-1, size).to(exact)).mv(lse.new_ones(size))
        grads = _pack(grad.view(out.shape), plan.queries, expected)

        grad_q, grad_k, grad_v = (x.new_empty(len(x), size, dtype=dtype) for x in (queries, keys, values))
        for stack in plan.stacks:
            # Transposed, so that their products transpose a thin operand and not the tile.
            key_sums, value_sums = lse.new_zeros(2, *stack.keys.of(keys).mT.shape)
            for band in stack.bands:
                query = band.queries.of(queries)
                grad_out = band.queries.of(grads)
                terms = _Sum()
                for tile, key, value, survivors in self._tiles(operands, stack, band):
                    weights = kept.pop() if kept and _is_kept(band) else _weights(query, key, tile)
                    if survivors is None:
                        used, grad_weights = weights, batched_matmul(grad_out, value.mT)
                    else:  # The mask comes between the product and the subtraction.
                        used = zero_dropped(weights, survivors)
                        grad_used = batched_matmul(grad_out[..., :size], value[..., :size].mT, scale)
                        grad_weights = zero_dropped(grad_used, survivors).sub_(grad_out[..., size, None])
                    value_sums[: len(key), :, tile.keys].add_(batched_matmul(grad_out.mT, used, scale))
                    grad_scores = grad_weights.mul_(weights)
                    key_sums[: len(key), :, tile.keys].add_(batched_matmul(query.mT, grad_scores, size**-0.5))
                    terms.add(batched_matmul(grad_scores, key[..., :size], size**-0.5))
                band.queries.of(grad_q).copy_(terms.total)
            stack.keys.of(grad_k).copy_(key_sums[:, :size].mT)
            stack.keys.of(grad_v).copy_(value_sums[:, :size].mT)
        return (
            _unpack(grad_q, plan.queries).view(out.shape),
            _unpack(grad_k, plan.keys).view(-1, self._kv_heads, size),
            _unpack(grad_v, plan.keys).view(-1, self._kv_heads, size),
        )

    def _weighted_sums(self, operands: list[Tensor], keep: bool) -> tuple[Tensor, list[Tensor]]:
        """Return each query's weighted sum of the values, and in the last column minus its weights' sum."""
        queries = operands[0]
        totals, kept = torch.empty_like(queries, dtype=wide(queries.dtype)), []
        for stack in self._plan.stacks:
            for band in stack.bands:
                query, terms = band.queries.of(queries), _Sum()
                for tile, key, value, survivors in self._tiles(operands, stack, band):
                    weights = _weights(query, key, tile)
                    used = weights if survivors is None else zero_dropped(weights, survivors)
                    term = batched_matmul(used, value)
                    if survivors is not None:
                        term[..., -1] = weights.sum(dim=-1).neg_()
                    terms.add(term)
                    if keep and _is_kept(band):
                        kept.append(weights)
                band.queries.of(totals).copy_(terms.total)
        return _unpack(totals, self._plan.queries), kept

    def _largest_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        queries, keys = (x[:, :-_EXTRA].to(wide(x.dtype)).contiguous() for x in (queries, keys))
        largest = queries.new_full((len(queries), 1), -math.inf)
        for stack in self._plan.stacks:
            for band in stack.bands:
                query = band.queries.of(queries)
                for tile in band.tiles:
                    scores = batched_matmul(query, stack.keys.of(keys)[: len(query), tile.keys].mT)
                    band.queries.of(largest).clamp_(min=tile.hide(scores).amax(dim=-1, keepdim=True))
        return largest.squeeze(1).nan_to_num_(nan=math.nan, neginf=0)  # Padding may see no key.

    def _tiles(
        self, operands: list[Tensor], stack: Stack, band: Band
    ) -> Iterator[tuple[Tile, Tensor, Tensor, Tensor | None]]:
        """Yield each tile with its keys and values, and which of its weights survive the dropout."""
        keys, values = (stack.keys.of(x)[: band.queries.depth] for x in operands[1:3])
        for tile in band.tiles:
            survivors = None
            if self._rate:
                rows, columns = band.queries.of(operands[3]), stack.keys.of(operands[4])
                survivors = Mask(self._rate, rows, columns[: len(rows), tile.keys].mT).kept(keys.dtype)
            # PyTorch would copy a slice anyway, and far more slowly once it is transposed.
            yield tile, keys[:, tile.keys].contiguous(), values[:, tile.keys].contiguous(), survivors

    def _anchor(self, queries: Tensor) -> Tensor:
        """Return what each query's scaled scores have been lowered by."""
        return _unpack(_get_shift(queries), self._plan.queries).mul_((queries.shape[1] - _EXTRA) ** -0.5)


def _is_kept(band: Band) -> bool:
    return band.tiles[0].keys.stop <= KEPT_KEYS


def _weights(query: Tensor, key: Tensor, tile: Tile) -> Tensor:
    """Return a tile's attention weights, ``[depth, queries, keys]``, before they are normalised."""
    scale = LOG2_E / math.sqrt(query.shape[-1] - _EXTRA)
    return tile.hide(batched_matmul(query, key.mT, scale)).exp2_()


class _Sum:
    """This keeps a sum in at least fp32, but does not widen it while it has only one term."""

    total: Tensor

    def add(self, term: Tensor) -> None:
        self.total = self.total.to(wide(term.dtype)).add_(term) if hasattr(self, "total") else term


def _pack(x: Tensor, order: RowOrder, shift: Tensor | None = None) -> Tensor:
    """Put the rows of ``[tokens, heads, d]`` in the plan's order, each followed by ``shift`` or by -1."""
    tokens, heads, size = x.shape
    rows = x.new_empty(tokens * heads + 1, size + _EXTRA)
    rows[-1] = 0  # The padding points here.
    rows[:-1, :size].unflatten(0, (tokens, heads)).copy_(x)
    if shift is None:
        rows[:, -1] = rows[:, -2] = -1
    else:
        _set_shift(rows[:-1], shift)
    return rows.index_select(0, order.sources)


def _pack_numbers(x: Tensor, order: RowOrder) -> Tensor:
    return pad(x.flatten(), (0, 1)).index_select(0, order.sources)


def _get_shift(rows: Tensor) -> Tensor:
    return rows[:, -2].to(wide(rows.dtype)) + rows[:, -1].to(wide(rows.dtype))


def _set_shift(rows: Tensor, shift: Tensor) -> None:
    high = shift.to(rows.dtype)
    rows[:, -2], rows[:, -1] = high, shift - high


def _unpack(packed: Tensor, order: RowOrder) -> Tensor:
    return packed.index_select(0, order.places)
