"""The recompute seam: what a layer keeps for backward, and where.

=========  ===================================  ==========================================
mode       keeps, besides the layer's input     backward computes again
=========  ===================================  ==========================================
selective  what products and attention gave     norms, activations and attention's weights
most       attention's output, and the routing  all else in the layer
full       nothing                              the whole layer
=========  ===================================  ==========================================
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isoshard.kernels.memo import Kind, Memo, remembered, unread_by_backward
from isoshard.mesh.layout import even_sizes
from isoshard.mesh.workspace import Workspace
from isoshard.parallel.recompute.checkpointing import run_segment
from isoshard.parallel.recompute.selective import keeping_recipes
from isoshard.parallel.recompute.stash import Stash
from isoshard.parallel.tensor.interface import TensorParallel
from isoshard.parallel.tokens import Tokens

TILE_TOKENS = 2048  # on a CPU; a GPU needs larger products and takes four times as many

_KEPT: dict[str, tuple[Kind, ...]] = {"most": ("attention", "routing"), "full": ()}  # from a first run

TokenWise = Callable[[Tensor, Tokens], Tensor]


class RecomputePolicy:
    """Ranks that have the same inputs keep a share each. All wait in one buffer."""

    def __init__(self, mode: str, layout: TensorParallel, offload: bool = False) -> None:
        copies, self._joined = layout.copies, layout.sequence.size
        self._mode, self._copies = mode, copies
        is_offloaded = offload and copies.device.type == "cuda"
        self._workspace = Workspace(
            torch.device("cpu") if is_offloaded else copies.device, pinned=is_offloaded
        )
        self.slot = 0  # passes that wait for backward at the same time need different ones
        self.used_bytes = 0  # of the buffer, on the device
        self._is_offloaded = is_offloaded
        self._free: list[Tensor] = []
        self._latest: Stash | None = None

    def rewind(self, segments: int, x: Tensor) -> None:
        """Begin a pass of that many segments, with inputs like ``x``. The slot's last must be over."""
        if self._mode != "none" and torch.is_grad_enabled():
            share = even_sizes(x.numel(), self._copies.size)[self._copies.rank]
            rows = self._workspace.get(self.slot, (segments, share), x.dtype)
            self._free, self._latest = [row.data for row in rows], None
            self.used_bytes = 0 if self._is_offloaded else rows.nbytes

    def run(self, layer: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        if self._mode == "none" or not torch.is_grad_enabled():
            return layer(x, *rest)
        memo = Memo(_KEPT.get(self._mode, ()))

        def remembering(x: Tensor) -> Tensor:
            with memo.running():
                return layer(x, *rest)

        axis = self._copies if self._copies.size > 1 else None
        self._latest = stash = Stash([x], axis, lambda _: self._free.pop(), self._latest)
        if self._mode == "selective":
            with keeping_recipes(x, lambda: stash.fetch()[0]):
                return remembering(x)
        # The layers' random numbers are a function of coordinates, so there is nothing to replay or check.
        return run_segment(
            remembering, (x,), {}, [x], stash, preserve_rng_state=False, determinism_check="none"
        )

    def finish_in_tiles(self, block: TokenWise, x: Tensor, tokens: Tokens) -> Tensor:
        """A segment's last block. If it will run again anyway, it runs on a tile of tokens at a time."""
        count = math.ceil(max(tokens.sizes) * self._joined / (TILE_TOKENS * (1 if x.is_cpu else 4)))
        if count <= 1 or self._mode not in _KEPT:
            return block(x, tokens)
        return _InTiles.apply(x, block, tokens.tiles(count))


class _InTiles(torch.autograd.Function):
    """The block's weights take their gradients by their sinks, so only ``x`` needs one from here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: TokenWise, tiles: list[Tokens]) -> Tensor:
        ctx.block, ctx.tiles = block, [(tile, Memo(())) for tile in tiles]
        ctx.save_for_backward(x)

        def compute() -> tuple[Tensor]:
            out = torch.empty_like(x)
            for (tile, memo), rows, place in zip(ctx.tiles, *_tiled(len(tiles), x, out), strict=True):
                with memo.running(), unread_by_backward(False):
                    place.copy_(block(rows, tile))
            return (out,)

        with unread_by_backward():
            return remembered("product", compute)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,), grad_x = ctx.saved_tensors, torch.empty_like(grad)
        for (tile, memo), *parts in zip(ctx.tiles, *_tiled(len(ctx.tiles), x, grad, grad_x), strict=True):
            rows, upstream, place = parts
            with torch.enable_grad(), memo.running():
                out = ctx.block(rows.requires_grad_(), tile)
            out.backward(upstream)
            place.copy_(rows.grad)
            rows.grad = None
        return grad_x, None, None


def _tiled(count: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return [x.detach().tensor_split(count) for x in tensors]
