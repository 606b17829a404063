"""The language-model head, through which only the tokens that predict a target go."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from isoshard.kernels.activation import Activation, activation
from isoshard.model.blocks.block import Block, ByAxis, Footprint, WeightCount, build_optional
from isoshard.model.blocks.embedding import Table
from isoshard.model.blocks.norm import Norm
from isoshard.model.blocks.projection import Projection
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.route import Route
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tensor.interface import Vocabulary
from isoshard.parallel.tensor.loss import ChunkedLogits, chunk_rows
from isoshard.parallel.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class Head(Block):
    """Its footprint takes the targets for the tokens. Its module returns the objective's loss."""

    words: Table
    norm: Norm | None = None
    dense: Projection | None = None  # This and the activation come before the norm.
    activation: Activation = "gelu"
    bias_name: str | None = None

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _Head(self, parallelism, prefix)

    def parts(self) -> list[Block | None]:
        return [self.dense, self.norm, self.words]

    def footprint(self, sizes: Sizes) -> Footprint:
        vocabulary = self.words.vocabulary
        words = vocabulary / sizes.tp
        logits = sizes.tokens * sizes.rows * words
        chunk = min(logits, words * chunk_rows(words, sizes.hidden, sizes.is_gpu))
        # Several chunks keep a sum of the table's gradient beside each one's term.
        summed = words * sizes.hidden * (logits > chunk and sizes.is_training and not sizes.lora_rank)
        return replace(super().footprint(sizes), kept=0) + Footprint(
            weights=WeightCount(words, vocabulary, vocabulary) * bool(self.bias_name),
            per_token=vocabulary * sizes.hidden,
            product_flops=2 * logits * sizes.hidden * sizes.product_passes,
            touched=6 * logits * sizes.sum_bytes / sizes.compute_bytes,
            working_bytes=(chunk + summed) * sizes.compute_bytes + 4 * sizes.hidden_values * sizes.sum_bytes,
            sent=ByAxis(tp=sizes.vocabulary_bytes(sums=2)),
        )


class _Head(nn.Module):
    def __init__(self, block: Head, parallelism: Parallelism, prefix: str) -> None:
        super().__init__()
        self.context = parallelism.mesh.context
        self.dense = block.dense.build(parallelism, prefix) if block.dense else None
        self.activate = activation(block.activation, parallelism.kernels)
        self.norm = build_optional(block.norm, parallelism, prefix)
        self.words = block.words.build(parallelism, prefix)
        biases = [(f"{prefix}{block.bias_name}.bias", (Vocabulary(block.words.vocabulary),))]
        self.bias = parallelism.tp.weight(biases, "zeros") if block.bias_name else None

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]`` to a scalar. The targets are first evened out over the context ranks."""
        x = Route(self.context, tokens.target_moves).apply(x.index_select(0, tokens.target_rows))
        if self.dense is not None:
            x = self.activate(self.dense(x, tokens))
        return tokens.loss(ChunkedLogits(self.norm(x), self.words, self.bias, tokens))
