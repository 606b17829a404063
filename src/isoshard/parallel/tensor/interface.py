"""All that the layers ask of tensor parallelism, however it cuts their weights and activations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

from torch import Tensor

from isoshard.kernels.choice import KernelChoice
from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.layout import even_sizes
from isoshard.parallel.tokens import Rows
from isoshard.parallel.weights import Box, Fill, Region, Scope, Weight, boxes_of


@dataclass(frozen=True)
class Cut:
    """An inner dimension (heads, MLP units) is cut into ``spans``, of which one is this rank's."""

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
        """Return the same cut, with ``width`` features in place of each unit."""
        return Cut(tuple(range(span.start * width, span.stop * width) for span in self.spans), self.index)


@dataclass(frozen=True)
class Hidden:
    """This is the dimension of the residual stream."""

    total: int


@dataclass(frozen=True)
class Whole:
    """No layout cuts this dimension, such as the features of one head."""

    total: int


@dataclass(frozen=True)
class Vocabulary:
    """Every layout cuts the token ids evenly over all its tensor ranks."""

    total: int


Dimension = Cut | Hidden | Whole | Vocabulary
Part = tuple[str, tuple[Dimension, ...]]  # Parts of one name are stacked in one global tensor.


class Exchange(Protocol):
    """It leads from hidden activations, of ``sizes`` tokens on each holder, to whole ones on all ranks."""

    @property
    def axis(self) -> Axis: ...

    @property
    def panels(self) -> int:
        """The tokens must go in at least this many chunks."""

    def enter(self, x: Tensor, sizes: list[int]) -> Pending: ...

    def leave(self, term: Tensor, sizes: list[int]) -> Pending:
        """Sum the ranks' terms, which is the gradient of ``enter``. ``term`` may be overwritten."""


class TensorParallel(Protocol):
    """Activations come in two forms.

    *Hidden* ones, between the products, hold the tokens ``tokens.held`` and ``own_features``. Only
    elementwise work, norms and the calls below touch them. *Inner* ones hold the tokens of
    ``tokens.positions``, for this rank's span of a ``Cut``.
    """

    @property
    def kernels(self) -> KernelChoice:
        """Its products, and the layers built on it, run these kernels."""

    @property
    def features(self) -> Axis:
        """These ranks hold the other features of this rank's hidden tokens."""

    @property
    def copies(self) -> Axis:
        """These ranks have the same hidden activations as this one."""

    @property
    def holders(self) -> Axis:
        """These ranks hold the same features of other hidden tokens."""

    @property
    def sequence(self) -> Axis:
        """These holders' tokens are joined in inner activations: all of them, or only this one."""

    @property
    def columns(self) -> Axis:
        """These ranks split an inner dimension: a whole line, or one row of a grid."""

    def weight(self, parts: Sequence[Part], fill: Fill, scope: Scope = "layer") -> Weight:
        """Return this rank's boxes of each of the ``parts``, stacked along dimension 0."""

    def exchange(self, hidden: Hidden) -> Exchange:
        """Return the way between hidden activations and a vocabulary-parallel table."""

    def project(
        self, x: Tensor, weight: Weight, source: Hidden | Cut, target: Hidden | Cut, rows: Rows
    ) -> Tensor:
        """Return ``x @ weight.T``, from hidden to inner, inner to hidden, or hidden to hidden."""


def own_features(tp: TensorParallel, hidden: Hidden) -> range:
    return Cut.evenly(hidden.total, tp.features.size, tp.features.rank).own


def place_weight(
    parts: Sequence[Part],
    fill: Fill,
    scope: Scope,
    is_frozen: Callable[[str], bool],
    axis: Axis,
    region_of: Callable[[tuple[Dimension, ...], int], Region],
    used_alike: bool = False,
) -> Weight:
    """Return the weight whose parts lie at ``region_of(dimensions, i)`` on each member i of ``axis``."""
    me, rows = axis.ranks[axis.rank], 0
    boxes: list[Box] = []
    shapes: dict[str, tuple[int, ...]] = {}
    for name, dimensions in parts:
        above, regions = shapes.get(name, (0,))[0], {}
        shapes[name] = (above + dimensions[0].total, *(dimension.total for dimension in dimensions[1:]))
        for index, rank in enumerate(axis.ranks):
            if isinstance(dimensions[0], Vocabulary):
                first = Cut.evenly(dimensions[0].total, axis.size, index).own
                rest = [range(dimension.total) for dimension in dimensions[1:]]
            else:
                first, *rest = region_of(dimensions, index)
            regions[rank] = (range(above + first.start, above + first.stop), *rest)
        boxes += boxes_of(name, regions, me, used_alike)
        rows += len(regions[me][0])
    return Weight(shapes, boxes, (rows, *map(len, regions[me][1:])), fill, scope, is_frozen(parts[0][0]))
