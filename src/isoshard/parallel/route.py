"""Rows on their way between ranks, and back: the exchange behind balancing, experts and Ulysses."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isoshard.mesh.axis import Axis


class Permutation(NamedTuple):
    """A permutation of rows: new row i is old row ``sources[i]``."""

    sources: Tensor
    inverse: Tensor

    @classmethod
    def sorting(cls, keys: Tensor) -> "Permutation":
        sources = keys.argsort(stable=True)
        numbers = torch.arange(len(sources), device=sources.device)
        return cls(sources, torch.empty_like(sources).index_copy_(0, sources, numbers))


class Moves(NamedTuple):
    """How many rows this rank sends to each rank, itself included, and receives from each."""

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
        return _Travel.apply(x, self, False)

    def restore(self, y: Tensor) -> Tensor:
        return _Travel.apply(y, self, True)


class _Travel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route, is_return: bool) -> Tensor:
        ctx.reverse = route, not is_return
        step = -1 if is_return else 1
        first, last = (route.leaving, route.arriving)[::step]
        if first is not None:
            x = x.index_select(0, first[is_return])
        if route.moves is not None:
            x = route.axis.exchange(x, *route.moves[::step]).wait()
        return x if last is None else x.index_select(0, last[is_return])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Travel.apply(grad, *ctx.reverse), None, None
