"""cuDNN computes attention on Hopper and later, for runs of equal length and without dropout.

Equal runs laid end to end are a batch already, so the operators are given views.
"""

import torch
from torch import Tensor

from isoshard.kernels.attention.interface import CAUSAL, EVERYTHING, AttentionBlock
from isoshard.kernels.dropout import Mask
from isoshard.torch_private import cudnn_attention_backward, cudnn_attention_forward

# cuDNN builds a plan for each new shape, and keeps it. Ragged data seldom has such lengths, and has few.
_LENGTH_UNIT = 512


class Cudnn:
    """PyTorch looks plans up by the strides of q, k and v alone, so every tensor has fixed strides."""

    def __init__(self, block: AttentionBlock, device: torch.device) -> None:
        self._runs, self._lengths = len(block.queries), (block.queries[0], block.keys[0])
        self._is_causal = block.window_size == CAUSAL

    @staticmethod
    def takes(q: Tensor, block: AttentionBlock) -> bool:
        """Return whether cuDNN can compute the block, given that there is no dropout."""
        if not q.is_cuda or not q.numel() or q.itemsize != 2 or block.window_size not in (CAUSAL, EVERYTHING):
            return False
        if any(len(set(sizes)) != 1 for sizes in (block.queries, block.keys, block.groups)):
            return False
        if block.queries[0] % _LENGTH_UNIT or block.keys[0] % _LENGTH_UNIT:
            return False
        if torch.cuda.get_device_capability(q.device) < (9, 0):
            return False
        row = q.new_empty(q.shape[-1]).requires_grad_()  # Only shapes are looked at.
        query = row.expand(len(block.queries), q.shape[1], block.queries[0], -1)
        key = row.expand(len(block.keys), len(block.groups), block.keys[0], -1)
        options = torch.backends.cuda.SDPAParams(
            query, key, key, None, 0.0, block.window_size == CAUSAL, True
        )
        return torch.backends.cuda.can_use_cudnn_attention(options)

    def prepare(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: Mask | None, summary: Tensor | None = None
    ) -> list[Tensor]:
        return [self._batch(x) for x in (q, k, v)]

    def forward(self, operands: list[Tensor], keep: bool = False) -> tuple[Tensor, Tensor]:
        """Map ``[runs, heads, length, d]`` operands to ``[tokens, heads, d]`` and its summary."""
        out, lse, *_ = cudnn_attention_forward(*operands, None, True, 0.0, self._is_causal)
        return _packed(out), _packed(lse).repeat(1, 1, 2)

    def backward(
        self, operands: list[Tensor], grad: Tensor, out: Tensor, summary: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        lse = summary.new_empty(*operands[0].shape[:3], 1)  # Forward lays it out so.
        lse.copy_(self._batch(summary)[..., :1])
        unused = lse.new_empty((), dtype=torch.int64)  # Its own dropout would want a seed and an offset.
        tensors = self._batch(grad), *operands, self._batch(out), lse, unused, unused
        # No bias, and no edges of runs: even empty ones would select the operator's ragged form.
        grads = cudnn_attention_backward(*tensors, None, None, None, *self._lengths, 0.0, self._is_causal)
        grad_q, grad_k, grad_v = (_packed(x).to(dtype) for x in grads)
        return grad_q, grad_k, grad_v

    def _batch(self, x: Tensor) -> Tensor:
        """View ``[tokens, heads, d]`` as ``[runs, heads, length, d]``."""
        return x.contiguous().view(self._runs, -1, *x.shape[1:]).transpose(1, 2)


def _packed(batch: Tensor) -> Tensor:
    return batch.transpose(1, 2).flatten(0, 1)
