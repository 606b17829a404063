"""The tensor-layout seam: all that the layers ask of however their weights and activations are cut."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

from torch import Tensor

from isoshard.mesh.layout import even_sizes
from isoshard.parallel.tokens import Tokens
from isoshard.parallel.weights import Fill, Weight


@dataclass(frozen=True)
class Cut:
    """An inner dimension (heads, MLP units, vocabulary) in ``spans``, of which one is this rank's."""

    spans: tuple[range, ...]
    index: int

    @classmethod
    def evenly(cls, total: int, parts: int, index: int) -> "Cut":
        edges = accumulate(even_sizes(total, parts), initial=0)
        return cls(tuple(range(*pair) for pair in pairwise(edges)), index)

    @property
    def own(self) -> range:
        return self.spans[self.index]

    @property
    def total(self) -> int:
        return self.spans[-1].stop

    def times(self, width: int) -> "Cut":
        """The same cut, with ``width`` features in place of each unit."""
        return Cut(tuple(range(span.start * width, span.stop * width) for span in self.spans), self.index)


@dataclass(frozen=True)
class Hidden:
    """The dimension of the residual stream."""

    total: int


@dataclass(frozen=True)
class Whole:
    """A dimension that no layout cuts, such as the features of one head."""

    total: int


Dimension = Cut | Hidden | Whole


class TensorLayout(Protocol):
    """Activations come in two forms.

    *Hidden* ones, between the products, are cut as the layout likes; only elementwise work, norms and
    the calls below touch them. *Inner* ones hold all of ``tokens``, for this rank's span of a ``Cut``.
    """

    def cut(self, total: int) -> Cut: ...

    def weight(self, tensors: Mapping[str, tuple[Dimension, ...]], fill: Fill) -> Weight:
        """This rank's part of the named global tensors, stacked along dimension 0."""

    def embed(self, tokens: Tokens, table: Weight, vocabulary: Cut, frozen_id: int | None) -> Tensor:
        """Ids to hidden. The row ``frozen_id`` gets no gradient from here."""

    def project_in(self, x: Tensor, weight: Weight, tokens: Tokens) -> Tensor:
        """Hidden to inner."""

    def project_out(self, x: Tensor, weight: Weight, tokens: Tokens) -> Tensor:
        """Inner to hidden."""

    def loss(self, x: Tensor, head: Weight, vocabulary: Cut, tokens: Tokens, scale: float) -> Tensor:
        """Hidden to ``scale`` times the summed cross-entropy of the targets, alike on every rank."""
