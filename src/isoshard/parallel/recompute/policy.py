"""The recompute policy decides what a layer keeps for backward, and where.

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
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from isoshard.kernels.memo import Kind, Memo
from isoshard.mesh.layout import even_sizes
from isoshard.mesh.workspace import Workspace
from isoshard.parallel.recompute.checkpointing import checkpoint_call
from isoshard.parallel.recompute.early_save import save_early, saved_by
from isoshard.parallel.recompute.selective import keeping_recipes
from isoshard.parallel.recompute.stash import Stash
from isoshard.parallel.tensor.interface import TensorParallel
from isoshard.parallel.tokens import Tokens

TILE_TOKENS = 2048  # This is for a CPU. A GPU needs larger products, and takes four times as many.

# A first run leaves these.
_KEPT: dict[str, tuple[Kind, ...]] = {"most": ("attention", "routing"), "full": ()}

TokenWise = Callable[[Tensor, Tokens], Tensor]


def tile_tokens(is_gpu: bool) -> int:
    return TILE_TOKENS * (4 if is_gpu else 1)


class RecomputePolicy:
    """Ranks that have the same layer inputs keep a shard each (ZeRO-R). All wait in one buffer."""

    def __init__(self, mode: str, tp: TensorParallel, offload: bool = False) -> None:
        copies, self._joined = tp.copies, tp.sequence.size
        self._mode, self._copies = mode, copies
        self._is_offloaded = offload and copies.device.type == "cuda"
        device = torch.device("cpu") if self._is_offloaded else copies.device
        self._workspace = Workspace(device, pinned=self._is_offloaded)
        self.slot = 0  # Passes that wait for backward at the same time need different ones.
        self.used_bytes = 0  # The buffer takes this much of the device.
        self._free: list[Tensor] = []
        self._latest: Stash | None = None

    def begin_pass(self, layers: int, x: Tensor) -> None:
        """Begin a pass through ``layers`` with inputs like ``x``. The slot's last pass must be over."""
        if self._mode != "none" and torch.is_grad_enabled():
            shard = even_sizes(x.numel(), self._copies.size)[self._copies.rank]
            rows = self._workspace.get(self.slot, (layers, shard), x.dtype)
            self._free, self._latest = [row.data for row in rows], None
            self.used_bytes = 0 if self._is_offloaded else rows.nbytes

    def run(self, layer: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        if self._mode == "none" or not torch.is_grad_enabled():
            return layer(x, *rest)
        axis = self._copies if self._copies.size > 1 else None
        self._latest = stash = Stash([x], axis, lambda _: self._free.pop(), self._latest)
        if self._mode == "selective":
            with keeping_recipes(x, lambda: stash.fetch()[0]), Memo(()).running():
                return layer(x, *rest)
        return _checkpoint(layer, x, rest, lambda: stash.fetch()[0], _KEPT[self._mode])

    def run_in_tiles(self, block: TokenWise, x: Tensor, tokens: Tokens) -> Tensor:
        """Run a token-wise block on ``[tokens, features]``: under ``most`` and ``full``, a tile at a time."""
        count = math.ceil(max(tokens.sizes) * self._joined / tile_tokens(not x.is_cpu))
        if count <= 1 or self._mode not in _KEPT or not x.requires_grad:
            return block(x, tokens)
        # Each tile is checkpointed by itself. The layer saves only the tiles' whole input, so its own replay
        # stops here, unless what follows the tiles saves a tensor.
        whole = cache(partial(saved_by, save_early(x, x)))

        def fetch(index: int) -> Tensor:
            return cast(Tensor, whole()).tensor_split(count)[index]

        sizes = even_sizes(len(x), count)
        # These hooks hide from the layer's checkpoint the dummy tensor that PyTorch 2.11 saves for a tile's.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach):
            outputs = [
                _checkpoint(block, rows, (tile,), partial(fetch, index), ())
                for index, (rows, tile) in enumerate(zip(x.split(sizes), tokens.tiles(count), strict=True))
            ]
        return torch.cat(outputs)


def _checkpoint(
    fn: Callable[..., Tensor], x: Tensor, rest: Any, fetch: Callable[[], Tensor], kept: tuple[Kind, ...]
) -> Tensor:
    """Return ``fn(x, *rest)``. Backward replays it on ``fetch()``, and reuses the ``kept`` results."""
    memo = Memo(kept)

    def remembering(x: Tensor) -> Tensor:
        with memo.running():
            return fn(x, *rest)

    # The layers' random numbers are a function of coordinates, so there is nothing to replay or check.
    return checkpoint_call(
        remembering, (x,), {}, [x], lambda: [fetch()], preserve_rng_state=False, determinism_check="none"
    )
