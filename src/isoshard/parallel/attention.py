"""The attention seam, and how heads are shared between ranks."""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from isoshard.kernels.attention import attend
from isoshard.parallel.tensor import Cut, TensorLayout
from isoshard.parallel.tokens import Tokens


@dataclass(frozen=True)
class Heads:
    """Query heads split as evenly as they can; a rank holds every KV head that one of its own needs."""

    query: Cut
    key_value: Cut
    groups: tuple[int, ...]  # how many of this rank's query heads each of its KV heads serves

    @classmethod
    def split(cls, layout: TensorLayout, query_heads: int, key_value_heads: int) -> "Heads":
        query, group = layout.cut(query_heads), query_heads // key_value_heads
        needed = tuple(range(span[0] // group, span[-1] // group + 1) for span in query.spans)
        groups = tuple(Counter(head // group for head in query.own).values())
        return cls(query, Cut(needed, query.index), groups)


class Attend(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, heads: Heads, window: int | None
    ) -> Tensor:
        """The output for this rank's queries. All four are ``[tokens, heads, d]``."""


def local_attention(
    q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, heads: Heads, window: int | None
) -> Tensor:
    """Attention where every document lies whole on its rank."""
    return attend(q, k, v, tokens.lengths, heads.groups, window)
