"""RMS norm and layer norm."""

from dataclasses import dataclass

from isoshard.model.blocks.block import Block, ByAxis, Footprint, WeightCount
from isoshard.model.blocks.projection import vector
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes
from isoshard.parallel.tensor.interface import Whole
from isoshard.parallel.tensor.layers import ParallelNorm


@dataclass(frozen=True)
class Norm(Block):
    """It normalises the residual stream or, if given a ``head_size``, each of ``[tokens, heads, d]``."""

    name: str
    eps: float
    centred: bool = False  # Then it is a layer norm, with a bias.
    offset: float = 0.0  # The gain is the stored weight plus this.
    head_size: int | None = None

    is_token_wise = True

    def build(self, parallelism: Parallelism, prefix: str) -> ParallelNorm:
        features = Whole(self.head_size) if self.head_size else parallelism.hidden
        return ParallelNorm(parallelism.tp, prefix + self.name, features, self.eps, self.centred, self.offset)

    def footprint(self, sizes: Sizes) -> Footprint:
        vectors = 1 + self.centred
        if size := self.head_size:
            return Footprint(weights=WeightCount(size, size * sizes.tp, size) * vectors)
        sent = ByAxis(tp=sizes.norm_bytes(sums=vectors))
        return Footprint(weights=vector(sizes) * vectors, kept=sizes.hidden_values, sent=sent)
