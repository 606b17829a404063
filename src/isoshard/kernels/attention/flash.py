"""PyTorch's FlashAttention computes a block on a GPU, in 16 bits and without dropout."""

from itertools import accumulate

import torch
from torch import Tensor

from isoshard.kernels.attention.interface import CAUSAL, AttentionBlock, serving
from isoshard.kernels.dropout import Mask
from isoshard.kernels.upload import constant
from isoshard.torch_private import flash_attention_backward, flash_attention_forward


class Flash:
    def __init__(self, block: AttentionBlock, device: torch.device) -> None:
        self._groups, self._device = block.groups, device
        edges = (constant((0, *accumulate(runs)), device) for runs in (block.queries, block.keys))
        self._arguments = (*edges, max(block.queries), max(block.keys), 0.0, block.window_size == CAUSAL)
        left, right = (-1 if side is None else side for side in block.window_size)
        self._window = {"window_size_left": left, "window_size_right": right}

    @staticmethod
    def takes(q: Tensor) -> bool:
        if not q.is_cuda or not len(q) or q.itemsize != 2:
            return False
        batch = q.detach().transpose(0, 1)[None].requires_grad_()
        options = torch.backends.cuda.SDPAParams(batch, batch, batch, None, 0.0, False, False)
        return q.shape[-1] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(options)

    def prepare(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: Mask | None, summary: Tensor | None = None
    ) -> list[Tensor]:
        if (heads := self._serving()) is not None:
            k, v = k.index_select(1, heads), v.index_select(1, heads)
        return [q.contiguous(), k.contiguous(), v.contiguous()]

    def forward(self, operands: list[Tensor], keep: bool = False) -> tuple[Tensor, Tensor]:
        """Map ``[tokens, heads, d]`` operands to an output of that shape and its summary."""
        out, lse, *_ = flash_attention_forward(*operands, *self._arguments, False, **self._window)
        return out, lse.t()[..., None].repeat(1, 1, 2)

    def backward(
        self, operands: list[Tensor], grad: Tensor, out: Tensor, summary: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        lse = summary[..., 0]
        generator, unused = grad.new_zeros(2, dtype=torch.uint64), lse.new_empty(0)  # These are for dropout.
        tensors = grad.contiguous(), *operands, out.contiguous(), lse.t().contiguous()
        grad_q, *by_keys = flash_attention_backward(
            *tensors, *self._arguments, generator, unused, **self._window
        )
        if (heads := self._serving()) is not None:
            shape = len(by_keys[0]), len(self._groups), grad.shape[-1]
            by_keys = [lse.new_zeros(shape).index_add_(1, heads, x.to(lse.dtype)) for x in by_keys]
        return grad_q.to(dtype), by_keys[0].to(dtype), by_keys[1].to(dtype)

    def _serving(self) -> Tensor | None:
        """Return each query head's KV head, if GQA's groups are too uneven for the kernel to infer it."""
        if len(set(self._groups)) == 1:
            return None
        return constant(serving(self._groups), self._device)
