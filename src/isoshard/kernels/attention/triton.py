"""Our own Triton kernels compute a block on a GPU, with any runs, window and GQA groups, and with dropout.

The host lists the tiles, and which of the other side's tokens each meets, so the kernels search for nothing.
"""

from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isoshard.kernels.attention import triton_kernels as kernels
from isoshard.kernels.attention.interface import AttentionBlock, WindowSize, serving
from isoshard.kernels.dropout import Mask, lowest_kept
from isoshard.kernels.upload import constant, upload

_SHARED_BYTES = 163 * 1024  # An A100 allows a program this much, and every shape below fits.
_FAR = 2**30  # This is beyond any token, yet a token's index added to it fits in 32 bits.


class _Shape(NamedTuple):
    own: int
    step: int
    warps: int
    stages: int


# By the largest head size served: forward's shape, then backward's for the queries and for the keys.
_SHAPES = {
    64: (_Shape(128, 64, 8, 3), _Shape(128, 64, 8, 3), _Shape(128, 64, 8, 3)),
    128: (_Shape(128, 64, 8, 3), _Shape(128, 64, 8, 3), _Shape(128, 32, 8, 3)),
    256: (_Shape(128, 32, 8, 3), _Shape(64, 32, 4, 2), _Shape(64, 32, 8, 2)),
}


class Triton:
    """Its operands are the queries, keys and values, and dropout's numbers."""

    def __init__(self, block: AttentionBlock, device: torch.device) -> None:
        self._block, self._device = block, device

    @staticmethod
    def takes(q: Tensor) -> bool:
        if not q.is_cuda or not q.numel() or q.itemsize != 2 or q.shape[-1] > max(_SHAPES):
            return False
        chip: Any = torch.cuda.get_device_properties(q.device)  # The stubs lack this field.
        return chip.shared_memory_per_block_optin >= _SHARED_BYTES

    def prepare(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: Mask | None, summary: Tensor | None = None
    ) -> list[Tensor]:
        self._rate = dropout.rate if dropout else 0.0
        self._shapes = next(shapes for size, shapes in _SHAPES.items() if q.shape[-1] <= size)
        numbers = [dropout.rows.t(), dropout.columns] if dropout else [q.new_empty(0, dtype=torch.int32)] * 2
        return [x.contiguous() for x in (q, k, v, *numbers)]

    def forward(self, operands: list[Tensor], keep: bool = False) -> tuple[Tensor, Tensor]:
        """Map ``[tokens, heads, d]`` operands to an output of that shape and its summary."""
        q = operands[0]
        out, summary = torch.empty_like(q), q.new_empty(*q.shape[:2], 2, dtype=torch.float32)
        self._launch(kernels.forward, self._shapes[0], *operands, out, summary)
        return out, summary

    def backward(
        self, operands: list[Tensor], grad: Tensor, out: Tensor, summary: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_q, grad_k, grad_v = (torch.empty_like(x, dtype=dtype) for x in operands[:3])
        # Not halves of one tensor: the second's alignment, which kernels are compiled for, would vary.
        lses, means = (summary.new_empty(grad.shape[1], len(grad)) for _ in range(2))
        both, merged = (*operands, grad.contiguous(), lses, means), (out.contiguous(), summary.contiguous())
        self._launch(kernels.backward_queries, self._shapes[1], *both, *merged, grad_q)
        self._launch(kernels.backward_keys, self._shapes[2], *both, grad_k, grad_v)
        return grad_q, grad_k, grad_v

    def _launch(self, kernel: Any, shape: _Shape, q: Tensor, *tensors: Tensor) -> None:
        own, others, window_size, groups = self._block
        tokens, heads, size = q.shape
        if kernel is kernels.backward_keys:
            own, others, window_size = others, own, WindowSize(window_size.right, window_size.left)
            programs, pairing = len(groups), (0, *accumulate(groups))
        else:
            programs, pairing = heads, serving(groups)
        before, after = (_FAR if side is None else min(side, _FAR) for side in window_size)
        work = _work(own, others, before, after, shape.own, shape.step, self._device)
        with torch.cuda.device_of(q):
            kernel[len(work) * programs,](
                *(q, *tensors, work, constant(pairing, self._device), tokens, before, after, size**-0.5),
                lowest_kept=lowest_kept(self._rate),
                kept_scale=1 / (1 - self._rate),
                DROPOUT=self._rate > 0,
                HEADS=heads,
                KV_HEADS=len(groups),
                SIZE=size,
                OWN=shape.own,
                STEP=shape.step,
                num_warps=shape.warps,
                num_stages=shape.stages,
            )


@lru_cache(maxsize=1024)  # Every layer asks for the same; a ring has some for each hop.
def _work(
    own: tuple[int, ...],
    others: tuple[int, ...],
    before: int,
    after: int,
    size: int,
    step: int,
    device: torch.device,
) -> Tensor:
    """Return a row for each tile of ``own``: its first token, its length, and four bounds among ``others``.

    The tile meets nothing outside the outer two. Between the inner two, which are whole steps from the
    start, all of its tokens meet every other, so no mask is needed.
    """
    lengths, other_lengths = np.array(own), np.array(others)
    tiles = -(-lengths // size)
    run = np.arange(len(own)).repeat(tiles)
    stops, other_stops = lengths.cumsum()[run], other_lengths.cumsum()[run]
    first = stops - lengths[run] + (np.arange(len(run)) - (tiles.cumsum() - tiles)[run]) * size
    last = np.minimum(first + size, stops) - 1
    # Wherever the window is limited the runs are alike, so a token has the same index on both sides.
    start = np.maximum(first - before, other_stops - other_lengths[run])
    stop = np.minimum(last + after + 1, other_stops)
    inner_start = start + -(-np.maximum(last - before - start, 0) // step) * step
    inner_stop = np.maximum(start + (np.minimum(first + after + 1, stop) - start) // step * step, inner_start)
    # Longest first, so that none is left running alone. Within a factor of two, a run's tiles stay
    # together, to find in the cache what the others have read.
    order = np.lexsort((start - stop, run, -np.ceil(np.log2(stop - start))))
    work = np.stack([first, last + 1 - first, start, inner_start, inner_stop, stop], axis=1)[order]
    return upload(work.astype(np.int32), device)
