"""A layer: branches off the residual stream, such as attention and an MLP, each with its norms."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from isoshard.model.blocks.block import Block, ByAxis, Footprint, build_optional
from isoshard.model.blocks.norm import Norm
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.recompute.selective import cheap
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tensor.layers import Dropout
from isoshard.parallel.tokens import Tokens


@dataclass(frozen=True)
class Residual(Block):
    """It computes ``x + out_norm(branch(norm(x)))`` or, with ``post_norm``, ``norm(x + branch(x))``."""

    norm: Norm
    branch: Block
    out_norm: Norm | None = None
    post_norm: bool = False
    dropout: float = 0.0

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _Residual(self, parallelism, prefix)

    def parts(self) -> list[Block | None]:
        return [self.branch, self.norm] if self.post_norm else [self.norm, self.branch, self.out_norm]

    def footprint(self, sizes: Sizes) -> Footprint:
        # Selective recompute runs a norm again in place of keeping the branch's input.
        is_norm_repeated = sizes.is_training and sizes.recompute == "selective" and not self.post_norm
        repeated = self.norm.footprint(sizes._replace(is_training=False)).sent * is_norm_repeated
        whole_rows = sizes.tokens * sizes.hidden * (not sizes.is_grid)
        return super().footprint(sizes) + Footprint(
            touched=30 * sizes.hidden_values,
            kept=sizes.hidden_values * (not is_norm_repeated),
            working_bytes=(whole_rows + 3 * sizes.hidden_values) * sizes.compute_bytes,
            sent=repeated,
        )


@dataclass(frozen=True)
class Layer(Block):
    """A layer is the unit of recompute, of sharding and of a pipeline's stages."""

    residuals: tuple[Residual, ...]

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _Layer(self, parallelism, prefix)

    def parts(self) -> tuple[Residual, ...]:
        return self.residuals

    def footprint(self, sizes: Sizes) -> Footprint:
        whole, mode = super().footprint(sizes._replace(ends_layer=True)), sizes.recompute
        if mode == "none":
            return whole
        kept = {"selective": whole.kept - sizes.hidden_values, "most": whole.kept_by_most, "full": 0}[mode]
        saved_input = sizes.hidden_values / sizes.copies * (not (sizes.is_gpu and sizes.offload))
        return replace(
            whole,
            touched=whole.touched * (1.35 if sizes.replays else 1.25),
            launches=whole.launches + (0.75 if sizes.replays else 0.25),
            kept=kept + saved_input,
            sent=whole.sent + ByAxis(tp=sizes.saved_input_bytes()),
        )


class _Residual(nn.Module):
    def __init__(self, block: Residual, parallelism: Parallelism, prefix: str) -> None:
        super().__init__()
        self.post_norm = block.post_norm
        self.norm, self.branch, self.out_norm = (
            build_optional(part, parallelism, prefix) for part in (block.norm, block.branch, block.out_norm)
        )
        self.dropout = Dropout(parallelism.tp, prefix + block.norm.name, parallelism.hidden, block.dropout)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]`` to the same."""
        if self.post_norm:
            return self.norm(x + self.dropout(self.branch(x, tokens), tokens))
        return x + self.dropout(self.out_norm(self.branch(cheap(self.norm, x), tokens)), tokens)


class _Layer(nn.Module):
    def __init__(self, block: Layer, parallelism: Parallelism, prefix: str) -> None:
        super().__init__()
        self.recompute, self.ends_in_tiles = parallelism.recompute, block.residuals[-1].branch.is_token_wise
        self.residuals = nn.ModuleList(part.build(parallelism, prefix) for part in block.residuals)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]`` to the same."""
        return self.recompute.run(self._residuals, x, tokens)

    def _residuals(self, x: Tensor, tokens: Tokens) -> Tensor:
        *earlier, last = self.residuals
        for residual in earlier:
            x = residual(x, tokens)
        return self.recompute.run_in_tiles(last, x, tokens) if self.ends_in_tiles else last(x, tokens)
