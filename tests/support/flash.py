"""PyTorch's GPU flash operators as they are documented, on the CPU, so that our calls to them run."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from isoshard.kernels.attention.flash import Flash


def _scores(q, k, query_edges, key_edges, is_causal, window_size_left, window_size_right):
    """Masks are aligned with the last query and the last key, and heads are grouped evenly."""
    assert q.shape[1] % k.shape[1] == 0
    assert query_edges.dtype is key_edges.dtype is torch.int32
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        right = 0 if is_causal else window_size_right
        seen[a:b, c:d] = ((ahead >= -window_size_left) | (window_size_left < 0)) & (
            (ahead <= right) | (right < 0)
        )
    scores = torch.einsum("qhd,khd->hqk", q, _expanded(k, q)) / q.shape[-1] ** 0.5
    return scores.masked_fill(~seen, -torch.inf)


def _expanded(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _forward(q, k, v, query_edges, key_edges, max_q, max_k, dropout, is_causal, debug, **window):
    assert (max_q, max_k, dropout) == (query_edges.diff().max(), key_edges.diff().max(), 0)
    scores = _scores(q, k, query_edges, key_edges, is_causal, **window)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _expanded(v, q)).contiguous()
    return out, scores.logsumexp(-1), *(torch.empty(0) for _ in range(3))


def _backward(grad, q, k, v, out, lse, query_edges, key_edges, _q, _k, _dropout, is_causal, *_, **window):
    assert lse.is_contiguous()
    weights = (_scores(q, k, query_edges, key_edges, is_causal, **window) - lse[..., None]).exp()
    by_weights = torch.einsum("qhd,khd->hqk", grad, _expanded(v, q)) - (grad * out).sum(-1).T[..., None]
    by_scores = weights * by_weights / q.shape[-1] ** 0.5
    by_keys = torch.einsum("hqk,qhd->khd", by_scores, q), torch.einsum("hqk,qhd->khd", weights, grad)
    grad_q = torch.einsum("hqk,khd->qhd", by_scores, _expanded(k, q))
    return grad_q, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in by_keys)


@contextmanager
def flash_on_the_cpu():
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(Flash, "takes", staticmethod(lambda q: len(q) > 0)),
        mock.patch("isoshard.kernels.attention.dispatch.Tiles", wraps=_only_empty),
    ):
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield


def _only_empty(block, *args):
    from isoshard.kernels.attention.tiles import Tiles

    assert not block.queries
    return Tiles(block, *args)
