"""``isoshard.balance`` evens out each kind of token between the ranks of an axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from isoshard import collectives
from isoshard.errors import InputError
from isoshard.mesh.axis import Axis
from isoshard.parallel.balancing.transfers import Counts, fair_quotas, transfers
from isoshard.parallel.route import Moves, Permutation, Route


@dataclass(frozen=True)
class Balance:
    """``kinds`` labels the rows that ``apply`` gives, which are grouped by kind in ascending order."""

    kinds: Tensor
    _tokens: int
    _route: Route

    def apply(self, x: Tensor) -> Tensor:
        """Move rows between the ranks. ``x`` has one for each of this rank's tokens."""
        _require_rows("apply", x, self._tokens)
        return self._route.apply(x)

    def restore(self, y: Tensor) -> Tensor:
        """Bring rows back to where ``apply`` took them from."""
        _require_rows("restore", y, len(self.kinds))
        return self._route.restore(y)


def balance(kinds: Tensor | Sequence[int], axis: Axis, *, replicated: bool = False) -> Balance:
    """Return a plan after which the ranks' counts differ by at most one, for each kind and in total.

    ``kinds`` has an integer for each of this rank's tokens. If ``replicated``, it has one for every rank's,
    split as ``torch.tensor_split`` does, and planning needs no communication.
    """
    if not isinstance(axis, Axis):
        raise InputError(f"axis is {axis!r:.60}, but must be an axis, such as mesh.cp")
    try:
        given = torch.as_tensor(kinds)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"kinds must be a flat list of integers, but is {kinds!r:.60}") from None
    if given.dim() != 1 or (len(given) and (given.is_floating_point() or given.is_complex())):
        raise InputError(f"kinds must be a flat list of integers, but is {list(given.shape)} {given.dtype}")
    parts = given.to("cpu", torch.int64).tensor_split(axis.size if replicated else 1)
    own = parts[axis.rank if replicated else 0]
    tallies = [_tally(part, rank if replicated else axis.rank) for rank, part in enumerate(parts)]
    if not replicated:
        tallies = [collectives.all_gather(tallies[0].to(axis.device), axis, 0).cpu()]
    ranks, values, numbers = torch.cat(tallies).numpy().T
    values, columns = np.unique(values, return_inverse=True)
    counts = np.zeros((axis.size, len(values)), dtype=np.int64)
    counts[ranks, columns] = numbers

    quotas = fair_quotas(counts)
    sent, received = transfers(counts, quotas, axis.rank)
    by_kind = Permutation.sorting(own)
    destinations = _labels(np.arange(axis.size), sent.T)[by_kind.inverse]
    leaving = Permutation.sorting((destinations * len(own) + by_kind.inverse).to(axis.device))
    route = Route(axis, None, leaving)
    if (quotas != counts).any():
        moves = Moves(sent.sum(axis=1).tolist(), received.sum(axis=1).tolist())
        route = Route(axis, moves, leaving, Permutation.sorting(_labels(values, received).to(axis.device)))
    dtype = torch.int64 if given.is_floating_point() else given.dtype  # An empty list is taken for floats.
    return Balance(_labels(values, quotas[axis.rank, None]).to(axis.device, dtype), len(own), route)


def _tally(kinds: Tensor, rank: int) -> Tensor:
    values, counts = kinds.unique(return_counts=True)
    return torch.stack([torch.full_like(values, rank), values, counts], dim=1)


def _labels(columns: Counts, runs: Counts) -> Tensor:
    """Lay runs of the lengths in ``runs`` end to end, row by row, and label each by its column."""
    return torch.from_numpy(np.repeat(np.tile(columns, len(runs)), runs.ravel()))


def _require_rows(call: str, x: Tensor, rows: int) -> None:
    if not x.dim() or len(x) != rows:
        raise InputError(f"{call} takes {rows} rows on this rank, but the tensor is {list(x.shape)}")
