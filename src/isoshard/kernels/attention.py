"""Causal attention over packed documents, with grouped query heads and an optional window."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from isoshard.kernels import attention_tiles
from isoshard.kernels.attention_mask import causal_mask


def attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], groups: Sequence[int], window: int | None
) -> Tensor:
    """Attend within each document of ``lengths``; q, k and v are ``[tokens, heads, d]``.

    KV head i serves the next ``groups[i]`` query heads. The groups of a rank's share of the heads can
    differ, and a kernel left to guess would pair them evenly. A token sees the last ``window`` tokens,
    itself included.
    """
    kernel = _Tiled.apply if q.is_cpu else attend_fused
    runs = [(group, len(list(run))) for group, run in groupby(groups)]
    if len(runs) == 1:
        return kernel(q, k, v, lengths, window)
    queries = q.split([group * heads for group, heads in runs], dim=1)
    keys, values = (x.split([heads for _, heads in runs], dim=1) for x in (k, v))
    return torch.cat(
        [kernel(*qkv, lengths, window) for qkv in zip(queries, keys, values, strict=True)], dim=1
    )


def attend_fused(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], window: int | None) -> Tensor:
    """PyTorch's own attention, a document at a time, for equal groups."""
    if not lengths:
        return q + (k.sum() + v.sum())  # nothing to compute, but backward must still reach all three
    # The kernel that takes fp32 and masks in linear memory wants as many KV heads as query heads.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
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
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], window: int | None
    ) -> Tensor:
        ctx.mask = causal_mask(tuple(lengths), window, group=q.shape[1] // k.shape[1])
        out, saved = attention_tiles.forward(q, k, v, ctx.mask)
        ctx.save_for_backward(out, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, *saved = ctx.saved_tensors
        return *attention_tiles.backward(grad, out, attention_tiles.Saved(*saved), ctx.mask), None, None
