"""A micro-batch as the layers see it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from isoshard.kernels.dropout import DropoutSite
from isoshard.kernels.gemm.linear import DENSE, Products
from isoshard.kernels.random import key_of
from isoshard.mesh.layout import even_sizes
from isoshard.parallel.context.partition import RingSpans, TokenSpans
from isoshard.parallel.route import Moves


class AxisPosition(NamedTuple):
    """This rank is number ``rank`` of ``size``."""

    rank: int = 0
    size: int = 1


class TokenSplit(NamedTuple):
    """How a micro-batch's tokens are split, from the coarsest split to the finest.

    The ring has a shard for each row of each ``cp`` rank. ``ulysses`` ranks split that, and ``sequence``
    ranks split their part again between the products.
    """

    cp: AxisPosition = AxisPosition()
    row: AxisPosition = AxisPosition()
    ulysses: AxisPosition = AxisPosition()
    sequence: AxisPosition = AxisPosition()


class Rows(NamedTuple):
    """The rows that go through a projection: how many each holder has, and how they meet its weight."""

    sizes: list[int]
    products: Products = DENSE


@dataclass(frozen=True)
class Tokens:
    """Documents laid end to end, unpadded.

    The *holders* are those ranks of the tensor axis whose hidden activations have different tokens.
    """

    ids: Tensor  # of all holders
    sizes: list[int]  # how many each has
    held: TokenSpans  # this rank's
    positions: Tensor  # of the tokens in its inner activations
    ring_spans: RingSpans  # of the ring
    target_rows: Tensor  # the held tokens from which something is predicted
    target_moves: Moves | None  # that even those out over the ``cp`` and ``ulysses`` ranks
    target_ids: Tensor  # what is predicted from the rows that all holders then have
    target_sizes: list[int]
    step_key: int | None  # for dropout, which is off without it
    step_tokens: int  # in all the step's micro-batches
    documents: Tensor  # the numbers of this micro-batch's, ascending
    tallies: dict[str, Tensor] = field(default_factory=dict)  # what layers report, by name

    @property
    def rows(self) -> Rows:
        return Rows(self.sizes)

    def site(self, name: str, rate: float) -> DropoutSite | None:
        return DropoutSite(rate, key_of(self.step_key, name)) if rate and self.step_key is not None else None

    def tiles(self, count: int) -> list["Tokens"]:
        """For work on each hidden token by itself: tile i has slice i of every holder's."""
        sizes = zip(*(even_sizes(size, count) for size in self.sizes), strict=True)
        return [
            replace(self, sizes=list(s), held=h) for s, h in zip(sizes, self.held.split(count), strict=True)
        ]
