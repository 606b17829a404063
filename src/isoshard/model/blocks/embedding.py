"""The embedding, which turns token ids into the residual stream."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from isoshard.model.blocks.block import Block, ByAxis, Footprint, WeightCount, build_optional
from isoshard.model.blocks.norm import Norm
from isoshard.model.blocks.projection import vector
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tensor.embedding import embed
from isoshard.parallel.tensor.interface import Whole
from isoshard.parallel.tensor.layers import Dropout
from isoshard.parallel.tensor.vocabulary import VocabularyTable
from isoshard.parallel.tokens import Tokens


@dataclass(frozen=True)
class Table(Block):
    """A table has a row for each token id, and is vocabulary-parallel. A tied head has the embedding's."""

    name: str
    vocabulary: int
    is_tied: bool = False

    def build(self, parallelism: Parallelism, prefix: str) -> VocabularyTable:
        return parallelism.table(prefix + self.name, self.vocabulary, self.is_tied)

    def footprint(self, sizes: Sizes) -> Footprint:
        size = self.vocabulary * sizes.hidden
        return Footprint(weights=WeightCount(size / sizes.tp, size, size))


@dataclass(frozen=True, kw_only=True)
class Embedding(Block):
    """Its module is called with the tokens alone. Learnt tables are given by name and number of rows."""

    words: Table
    scale: float = 1.0
    padding_id: int | None = None  # As in Transformers, its row gets no gradient from being an input.
    positions: tuple[str, int] | None = None
    token_types: tuple[str, int] | None = None
    norm: Norm | None = None
    dropout: float = 0.0

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _Embedding(self, parallelism, prefix)

    def parts(self) -> list[Block | None]:
        return [self.words, self.norm]

    def footprint(self, sizes: Sizes) -> Footprint:
        rows = sum(table[1] for table in (self.positions, self.token_types) if table)
        return super().footprint(sizes) + Footprint(
            weights=vector(sizes) * rows,
            working_bytes=4 * sizes.hidden_values * sizes.sum_bytes,
            sent=ByAxis(tp=sizes.vocabulary_bytes(sums=0)),
        )


class _Embedding(nn.Module):
    def __init__(self, block: Embedding, parallelism: Parallelism, prefix: str) -> None:
        super().__init__()
        tp, hidden = parallelism.tp, parallelism.hidden
        self.block, self.words = block, block.words.build(parallelism, prefix)
        self.token_types, self.positions = (
            table and tp.weight([(f"{prefix}{table[0]}.weight", (Whole(table[1]), hidden))], "normal")
            for table in (block.token_types, block.positions)
        )
        self.norm = build_optional(block.norm, parallelism, prefix)
        self.dropout = Dropout(tp, prefix + block.words.name, hidden, block.dropout)

    def forward(self, tokens: Tokens) -> Tensor:
        """Return this rank's part of the residual stream, ``[tokens, hidden]``."""
        x = embed(tokens, self.words, self.block.padding_id)
        x = x if self.block.scale == 1 else x * self.block.scale
        _, positions = tokens.held.coordinates(x.device)
        if self.token_types is not None:
            x = x + self.token_types.look_up(torch.zeros_like(positions))
        if self.positions is not None:
            x = x + self.positions.look_up(positions)
        return self.dropout(self.norm(x), tokens)
