"""Causal attention over packed documents, with grouped query heads and an optional window."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from isoshard.kernels import attention_tiles
from isoshard.kernels.attention_plan import Plan, plan_attention


def attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], groups: Sequence[int], window: int | None
) -> Tensor:
    """Attend within each document of ``lengths``; q, k and v are ``[tokens, heads, d]``.

    KV head i serves the next ``groups[i]`` query heads. The groups of a rank's share of the heads can
    differ, and a kernel left to guess would pair them evenly. A token sees the last ``window`` tokens,
    itself included.
    """
    if q.is_cpu:
        return _Tiled.apply(q, k, v, plan_attention(tuple(lengths), tuple(groups), window))
    return attend_fused(q, k, v, lengths, groups, window)


def attend_fused(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], groups: Sequence[int], window: int | None
) -> Tensor:
    """The same by PyTorch's own attention, a document at a time."""
    if not lengths:
        return q + (k.sum() + v.sum())  # nothing to compute, but backward must still reach all three
    k, v = (
        torch.cat([head.expand(-1, n, -1) for head, n in zip(x.split(1, dim=1), groups, strict=True)], dim=1)
        for x in (k, v)
    )
    outputs = []
    for document in zip(*(x.split(list(lengths)) for x in (q, k, v)), strict=True):
        length, mask = len(document[0]), None
        if window is not None and length > window:
            mask = q.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - window)
        query, key, value = (x.transpose(0, 1)[None] for x in document)
        output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        out, saved = attention_tiles.forward(q, k, v, plan)
        ctx.plan, ctx.shapes = plan, (q.shape, k.shape, v.shape)
        ctx.save_for_backward(out, *saved[:-1], *saved.weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, queries, keys, values, sums, *weights = ctx.saved_tensors
        saved = attention_tiles.Saved(queries, keys, values, sums, weights)
        grads = attention_tiles.backward(grad, out, saved, ctx.plan)
        return *(rows.view(shape) for rows, shape in zip(grads, ctx.shapes, strict=True)), None
