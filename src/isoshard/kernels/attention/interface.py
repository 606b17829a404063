"""An attention kernel computes one block of queries and keys at a time.

Local, ring and Ulysses attention are all made of blocks. Tensors are ``[tokens, heads, d]``.

With an output comes a *summary* of each query's scores, ``[tokens, heads, 2]``: their log-sum-exp, and an
anchor near the largest. A kernel that rounds scores to 16 bits first lowers them by the anchor, and so
rounds them alike in every block and in backward.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from isoshard.kernels.dropout import Mask


class WindowSize(NamedTuple):
    """A query sees this many positions before and after its own, as in FlashAttention. None means all."""

    left: int | None
    right: int | None

    @classmethod
    def of(cls, causal: bool, window: int | None) -> "WindowSize":
        """A ``window`` counts the query's own position."""
        side = None if window is None else window - 1
        return cls(side, 0 if causal else side)


CAUSAL, EVERYTHING = WindowSize(None, 0), WindowSize(None, None)


class AttentionBlock(NamedTuple):
    """A block has runs of queries, laid end to end. Each attends to its own run of keys, and none is empty.

    Unless the window takes in everything, the two runs of a pair are equally long, and query i lies at key i.
    KV head i serves the next ``groups[i]`` query heads (GQA). Among one rank's heads the groups can
    differ, and a kernel left to guess would pair them evenly.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    window_size: WindowSize
    groups: tuple[int, ...]


def serving(groups: tuple[int, ...]) -> tuple[int, ...]:
    """Return each query head's KV head, given the sizes of GQA's groups."""
    return tuple(head for head, group in enumerate(groups) for _ in range(group))


class AttentionKernel(Protocol):
    """A kernel computes attention on the block that it was made for, outside autograd."""

    def prepare(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: Mask | None, summary: Tensor | None = None
    ) -> list[Tensor]:
        """Return the operands of the other two calls. ``summary`` covers any blocks merged so far.

        ``dropout`` has a row for each query and head, and a column for each key.
        """

    def forward(self, operands: list[Tensor], keep: bool = False) -> tuple[Tensor, Tensor]:
        """Return the ``[tokens, heads, d]`` output, perhaps widened, and the ``[tokens, heads, 2]`` summary.

        With ``keep``, it may add to ``operands`` what would make backward faster.
        """

    def backward(
        self, operands: list[Tensor], grad: Tensor, out: Tensor, summary: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the block's terms of the gradients of q, k and v, given the merged ``out`` and ``summary``.

        The operands must have been through ``forward``, or prepared with that ``summary``.
        """
