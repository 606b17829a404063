"""A micro-batch as the layers see it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from isoshard.kernels.dropout import DropoutSite
from isoshard.kernels.gemm.linear import DENSE, Products
from isoshard.kernels.random import key_of
from isoshard.mesh.layout import even_sizes
from isoshard.parallel.context.partition import RingSpans, TokenSpans
from isoshard.parallel.route import Moves


class Logits(Protocol):
    """A head offers its targets' logits in these forms. All tensor ranks get the same results."""

    def summed_loss(self, scale: float) -> Tensor:
        """Return ``scale`` times the summed cross-entropy."""

    def logprobs(self) -> Tensor:
        """Return the log-probability of each of ``Tokens.target_ids``."""


class TeacherLogits(NamedTuple):
    """The ``logits`` are as many as the student's, but only the first ``vocabulary`` have a probability."""

    logits: Logits
    vocabulary: int


class Rows(NamedTuple):
    """This says how many rows each holder has for a projection, and how they meet its weight."""

    sizes: list[int]
    products: Products = DENSE


@dataclass(frozen=True)
class Tokens:
    """A micro-batch's documents lie end to end, unpadded.

    The *holders* are those ranks of the tensor axis whose hidden activations have different tokens.
    """

    ids: Tensor  # These are all the holders'.
    rows: Rows
    held: TokenSpans  # This rank's hidden activations have these tokens.
    positions: Tensor  # Its inner activations have the tokens at these positions.
    ring_spans: RingSpans
    target_rows: Tensor  # These held tokens predict a target.
    target_moves: Moves | None  # These even them out over the ``cp`` and ``ulysses`` ranks.
    target_ids: Tensor  # All the holders' rows then predict these.
    target_sizes: list[int]
    loss: Callable[[Logits | Tensor], Tensor]  # The head calls this objective with its logits or its scores.
    step_key: int | None  # Without it, dropout and the balancing loss are off.
    step_tokens: int  # This and the next count all the step's micro-batches.
    step_targets: int
    documents: Tensor  # These are the numbers in the step of this micro-batch's, ascending.
    teacher: TeacherLogits | None = None  # Under distillation, the last stage has them.
    tallies: dict[str, Tensor] = field(default_factory=dict)  # Layers report in here, by their prefixes.
    derived: dict[Hashable, Any] = field(default_factory=dict)  # Layers share what they derive, in a pass.

    @property
    def sizes(self) -> list[int]:
        return self.rows.sizes

    def site(self, name: str, rate: float) -> DropoutSite | None:
        return DropoutSite(rate, key_of(self.step_key, name)) if rate and self.step_key is not None else None

    def tiles(self, count: int) -> list["Tokens"]:
        """Cut it for work on each hidden token by itself. Tile i has slice i of every holder's tokens."""
        sizes = zip(*(even_sizes(size, count) for size in self.sizes), strict=True)
        return [
            replace(self, rows=Rows(list(s)), held=h)
            for s, h in zip(sizes, self.held.split(count), strict=True)
        ]
