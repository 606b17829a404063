"""What the embedding and the loss share under every layout: a table whose rows are cut over all ranks.

The table stays where it is, and the tokens visit it, a chunk at a time.
"""

from typing import Protocol

import torch
from torch import Tensor

from isoshard.mesh.axis import Axis, Pending
from isoshard.mesh.layout import even_sizes
from isoshard.parallel.tensor.interface import Cut
from isoshard.parallel.weights import Weight


class Exchange(Protocol):
    """Between hidden activations, of ``sizes`` tokens on each holder, and whole ones on all of ``axis``."""

    @property
    def axis(self) -> Axis: ...

    @property
    def panels(self) -> int:
        """The fewest chunks in which to take the tokens."""

    def enter(self, x: Tensor, sizes: list[int]) -> Pending: ...

    def leave(self, term: Tensor, sizes: list[int]) -> Pending:
        """The gradient of ``enter``: sum the ranks' terms. ``term`` may be overwritten."""


def own_ids(table: Weight, axis: Axis) -> Cut:
    ((total, _),) = table.shapes.values()
    return Cut.evenly(total, axis.size, axis.rank)


def in_chunks(ids: Tensor, sizes: list[int], count: int) -> list[tuple[Tensor, list[int]]]:
    """The ids and sizes of each chunk, largest first. Chunk i takes slice i of every holder's tokens."""
    slices = zip(*(held.split(even_sizes(len(held), count)) for held in ids.split(sizes)), strict=True)
    return [(torch.cat(chunk), list(map(len, chunk))) for chunk in slices]
