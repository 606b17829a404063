"""A model calls attention through ``Attend``, and says by ``Heads`` which heads this rank has."""

from collections import Counter
from typing import NamedTuple, Protocol

from torch import Tensor

from isoshard.kernels.attention.interface import WindowSize, serving
from isoshard.kernels.dropout import DropoutSite
from isoshard.parallel.context.partition import RingSpans


class Heads(NamedTuple):
    """These are consecutive query heads, from number ``first``, and the KV heads that serve them (GQA)."""

    first: int
    groups: tuple[int, ...]  # Each KV head serves this many of the query heads.

    def split(self, qkv: Tensor, head_size: int) -> tuple[Tensor, ...]:
        """Split rows of these heads' queries, keys and values into three of ``[tokens, heads, d]``."""
        queries, keys = sum(self.groups), len(self.groups)
        return qkv.unflatten(1, (-1, head_size)).split([queries, keys, keys], dim=1)

    def part(self, queries: range) -> tuple["Heads", range]:
        """Return some of the query heads, and the range of the KV heads that they need."""
        needed = Counter(serving(self.groups)[queries.start : queries.stop])
        return Heads(self.first + queries.start, tuple(needed.values())), range(min(needed), max(needed) + 1)


class Attend(Protocol):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        ring_spans: RingSpans,
        heads: Heads,
        window_size: WindowSize,
        site: DropoutSite | None,
    ) -> Tensor:
        """Attend with this rank's queries, with dropout at ``site``. Tensors are ``[tokens, heads, d]``."""
