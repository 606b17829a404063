"""A micro-batch as the layers see it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """Documents laid end to end, unpadded. Every rank of a tensor axis holds all of this."""

    ids: Tensor
    positions: Tensor
    lengths: tuple[int, ...]
    target_rows: Tensor  # the tokens from which something is predicted
    target_ids: Tensor  # and what

    def __len__(self) -> int:
        return len(self.ids)
