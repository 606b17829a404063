"""A route takes rows to other ranks and back. It is the all-to-all behind balancing, experts and Ulysses."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isoshard.mesh.axis import Axis


class Permutation(NamedTuple):
    """A permutation makes old row ``sources[i]`` the new row i."""

    sources: Tensor
    inverse: Tensor

    @classmethod
    def sorting(cls, keys: Tensor) -> "Permutation":
        sources = keys.argsort(stable=True)
        numbers = torch.arange(len(sources), device=sources.device)
        return cls(sources, torch.empty_like(sources).index_copy_(0, sources, numbers))


class Moves(NamedTuple):
    """This rank sends so many rows to each rank, itself included, and receives so many from each."""

    sent: list[int]
    received: list[int]


@dataclass(frozen=True)
class Route:
    """Rows take the order ``leaving``, make ``moves`` in one all-to-all, and take the order ``arriving``.

    Any of the three may be None, ``moves`` only on all ranks alike. Each direction is the other's gradient.
    """

    axis: Axis
    moves: Moves | None
    leaving: Permutation | None = None
    arriving: Permutation | None = None

    def apply(self, x: Tensor) -> Tensor:
        return _Travel.apply(x, self)

    def restore(self, y: Tensor) -> Tensor:
        moves = self.moves and Moves(sent=self.moves.received, received=self.moves.sent)
        leaving, arriving = (p and Permutation(p.inverse, p.sources) for p in (self.arriving, self.leaving))
        return Route(self.axis, moves, leaving, arriving).apply(y)


class _Travel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route) -> Tensor:
        """Map ``[rows sent, ...]`` to ``[rows received, ...]``."""
        ctx.route = route
        if route.leaving is not None:
            x = x.index_select(0, route.leaving.sources)
        if route.moves is not None:
            x = route.axis.exchange(x, route.moves.sent, route.moves.received).wait()
        return x if route.arriving is None else x.index_select(0, route.arriving.sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.route.restore(grad), None
