"""What every block does: it builds itself, and it states what it holds, computes and sends."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import ClassVar, Self

from torch import nn

from isoshard.kernels.attention.interface import WindowSize
from isoshard.parallel.expert.experts import Routing
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.sizes import Sizes


class _Summable:
    def __add__(self, other: Self) -> Self:
        values = vars(other).values()
        return type(self)(*map(add, vars(self).values(), values)) if any(values) else self

    def __mul__(self, count: int) -> Self:
        values = vars(self).values()
        return type(self)(*[value * count for value in values]) if count != 1 and any(values) else self


@dataclass(frozen=True)
class WeightCount(_Summable):
    """These numbers count weights' elements."""

    held: float = 0  # The fullest rank of the tensor axis holds these.
    copies: float = 0  # All the ranks of that axis hold these together.
    distinct: float = 0


@dataclass(frozen=True)
class ByAxis(_Summable):
    tp: float = 0
    ulysses: float = 0
    cp: float = 0
    ep: float = 0


@dataclass(frozen=True)
class Footprint(_Summable):
    """A block's footprint is for one micro-batch, forward and backward, on the busiest rank."""

    weights: WeightCount = WeightCount()
    expert_weights: WeightCount = WeightCount()  # These are for one rank of ``ep``.
    adapter_weights: WeightCount = WeightCount()

    # The forward pass needs these multiplications on any layout. Documents and layers are dealt by them.
    per_token: float = 0
    per_pair: tuple[tuple[WindowSize, int], ...] = ()  # These are for each query and key within the window.

    product_flops: float = 0  # Thin products count for more, as they run slower.
    attention_flops: float = 0
    touched: float = 0  # Elementwise work reads and writes this many values.
    launches: float = 0  # This is the host's work, where a Llama layer's is 1.

    kept: float = 0  # Backward needs this many values, unless the layer is replayed.
    kept_by_most: float = 0  # The mode "most" keeps these though it replays the layer.
    working_bytes: float = 0  # These come and go.

    sent: ByAxis = ByAxis()  # All ranks send these bytes in a whole step.
    collectives: ByAxis = ByAxis()

    heads: tuple[int, ...] = ()  # Each count must give every rank that splits heads at least one.
    routers: tuple[Routing, ...] = ()


class Block:
    """A block is a frozen dataclass, and knows no layout.

    Its module's ``forward(x, tokens)`` takes and returns this rank's part of the residual stream,
    ``[tokens, hidden]``, unless it says otherwise.
    """

    is_token_wise: ClassVar[bool] = False  # Then it can run on any tile of the tokens.

    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        """Return this rank's module, with ``prefix`` before the names of its weights."""
        raise NotImplementedError

    def parts(self) -> Sequence["Block | None"]:
        """Return the blocks that it is made of, in the order that they run."""
        return ()

    def footprint(self, sizes: Sizes) -> Footprint:
        """Return the sum of its parts' footprints. A block with work of its own adds that."""
        parts, inner = [part for part in self.parts() if part], sizes._replace(ends_layer=False)
        each = (x.footprint(sizes if n == len(parts) else inner) for n, x in enumerate(parts, start=1))
        return sum(each, Footprint())


def build_optional(block: Block | None, parallelism: Parallelism, prefix: str) -> nn.Module:
    return nn.Identity() if block is None else block.build(parallelism, prefix)
