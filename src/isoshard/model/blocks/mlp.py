"""The feed-forward network, gated or not."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from isoshard.kernels.activation import GATED, Activation, activation
from isoshard.model.blocks.block import Block, Footprint
from isoshard.model.blocks.projection import Projection, Units, column_parallel, row_parallel
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.recompute.policy import tile_tokens
from isoshard.parallel.recompute.selective import cheap
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tokens import Tokens


@dataclass(frozen=True)
class MLP(Block):
    """The ``names`` are those of the gate if it has one, and of the up and the down projection."""

    units: int
    activation: Activation = "swiglu"
    bias: bool = False
    names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

    is_token_wise = True

    def parts(self) -> tuple[Projection, Projection]:
        *inner, down = self.names
        up = column_parallel(*((name, Units(self.units)) for name in inner), bias=self.bias)
        return up, row_parallel(down, Units(self.units), self.bias)

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return FeedForward(*self.parts(), self.activation, parallelism, prefix)

    def footprint(self, sizes: Sizes) -> Footprint:
        units, widths = sizes.tokens * math.ceil(self.units / sizes.columns), 2 + (self.activation in GATED)
        tile = min(1, tile_tokens(sizes.is_gpu) / sizes.tokens) if sizes.replays and sizes.ends_layer else 1
        return super().footprint(sizes) + Footprint(
            touched=14 * units,
            launches=0.5,
            kept=units * (widths - (sizes.recompute == "selective")),
            working_bytes=units * tile * widths * (1 + sizes.replays) * sizes.compute_bytes,
        )


class FeedForward(nn.Module):
    def __init__(
        self, up: Projection, down: Projection, kind: Activation, parallelism: Parallelism, prefix: str
    ) -> None:
        super().__init__()
        self.up, self.down = up.build(parallelism, prefix), down.build(parallelism, prefix)
        self.activate = activation(kind, parallelism.kernels)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]`` to the same, through ``[tokens, this rank's units]``."""
        return self.down(cheap(self.activate, self.up(x, tokens)), tokens)
