"""The scoring head of a classifier or a reward model, through which one token of each document goes."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from isoshard.model.blocks.block import Block, ByAxis, Footprint, build_optional
from isoshard.model.blocks.norm import Norm
from isoshard.model.blocks.projection import Projection, vector
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tensor.layers import Dropout
from isoshard.parallel.tensor.scores import ScoreProjection
from isoshard.parallel.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class ScoringHead(Block):
    """Its footprint takes the documents for the tokens. Its module returns the objective's loss."""

    label_names: tuple[str, ...] = ()
    name: str = "score"
    bias: bool = False
    norm: Norm | None = None
    pooler: Projection | None = None  # A tanh follows it, and then the dropout.
    dropout: float = 0.0
    padding_id: int | None = None  # A causal model is scored at the last token that is not this one.

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _ScoringHead(self, parallelism, prefix)

    def parts(self) -> list[Block | None]:
        return [self.norm, self.pooler]

    def footprint(self, sizes: Sizes) -> Footprint:
        labels = len(self.label_names)
        weights = vector(sizes) * labels + vector(sizes._replace(hidden=labels)) * self.bias
        pooler = self.pooler.footprint(sizes) if self.pooler else Footprint()
        return replace(super().footprint(sizes), kept=0) + Footprint(
            weights=weights,
            adapter_weights=weights + pooler.weights,
            per_token=labels * sizes.hidden,
            product_flops=2 * labels * sizes.hidden_values * sizes.product_passes,
            working_bytes=4 * sizes.hidden_values * sizes.sum_bytes,
            sent=ByAxis(tp=sizes.step_tokens * labels * (sizes.tp - 1) * sizes.sum_bytes),
        )


class _ScoringHead(nn.Module):
    def __init__(self, block: ScoringHead, parallelism: Parallelism, prefix: str) -> None:
        super().__init__()
        tp, hidden, name = parallelism.tp, parallelism.hidden, prefix + block.name
        self.norm = build_optional(block.norm, parallelism, prefix)
        self.pooler = block.pooler.build(parallelism, prefix) if block.pooler else None
        self.dropout = Dropout(tp, name, hidden, block.dropout)
        self.score = ScoreProjection(tp, name, hidden, len(block.label_names), block.bias)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]`` to a scalar, by way of the scores ``[documents, labels]``."""
        x = self.norm(x.index_select(0, tokens.target_rows))
        if self.pooler is not None:
            x = self.pooler(x, tokens).tanh()
        return tokens.loss(self.score(self.dropout(x, tokens, tokens.target_rows), tokens.target_sizes))
