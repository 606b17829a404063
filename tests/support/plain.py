"""Attention and dropout masks, written out as plainly as can be."""

import torch

from isoshard.kernels.random import fold, key_of


def visible(lengths, window_size):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths, dtype=torch.int64))
    behind = torch.arange(sum(lengths))[:, None] - torch.arange(sum(lengths))
    before, after = (sum(lengths) if side is None else side for side in window_size)
    return (document[:, None] == document) & (behind <= before) & (-behind <= after)


def plain_attention(q, k, v, lengths, groups, window_size):
    k, v = (x.repeat_interleave(torch.tensor(groups), dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(~visible(lengths, window_size), -torch.inf).softmax(-1), v
    )


def plain_mask(key, rate, document, shape):
    """Which elements survive, of one document's ``[tokens, features]`` or ``[heads, queries, keys]``."""
    *heads, rows, columns = (torch.arange(size) for size in shape)
    row_keys = fold(key, torch.tensor(document), rows[:, None], *(x[:, None, None] for x in heads))
    a, b = ((keys | 1).numpy().astype("uint64") for keys in (row_keys, fold(key_of(key, "columns"), columns)))
    return torch.from_numpy((a * b + 2**31) % 2**32 >= int(rate * 2**32))
