"""Low-rank adapters (Hu et al. 2021), for any tensor layout. Only the thin middle travels."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from isoshard import collectives
from isoshard.parallel.tensor.interface import Cut, Hidden, TensorParallel, Whole
from isoshard.parallel.tokens import Rows

DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # PEFT puts these after a projection's name.


def row_name(table: str, token: int) -> str:
    """Name a token's trained row of a frozen table."""
    return f"{table}.{token}.trained_row"


def row_of(name: str) -> tuple[str, int] | None:
    """Return the name of the table's weight and the token, if ``name`` is that of a trained row."""
    match = re.fullmatch(r"(.*)\.(\d+)\.trained_row", name)
    return (f"{match[1]}.weight", int(match[2])) if match else None


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP)) or row_of(name) is not None


class Lora(NamedTuple):
    rank: int
    alpha: float

    @classmethod
    def of(cls, rank: int | None, alpha: float | None) -> "Lora | None":
        return cls(rank, rank if alpha is None else alpha) if rank else None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Adapter(nn.Module):
    """Gives ``scale * x @ A.T @ B.T`` for each of a ``Linear``'s outputs. Outputs of one name share an A."""

    def __init__(
        self,
        tp: TensorParallel,
        source: Hidden | Cut,
        outputs: Sequence[tuple[str, Hidden | Cut]],
        lora: Lora,
    ) -> None:
        super().__init__()
        self.tp, self.scale = tp, lora.scale
        self.is_inward = isinstance(source, Hidden)
        names = dict.fromkeys(name for name, _ in outputs)
        middle = Whole(lora.rank)
        self.down = tp.weight([(name + DOWN, (middle, source)) for name in names], "adapter")
        self.up = tp.weight([(name + UP, (output, middle)) for name, output in outputs], "zeros")
        self.heights = [sum(box.shape[0] for box in self.up.boxes if box.name == name + UP) for name in names]

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        """Map ``[tokens, inputs]`` to the update, ``[tokens, outputs]``, through ``[tokens, rank]``."""
        tp, middle = self.tp, x @ self.down().t()
        sizes = rows.sizes if tp.sequence.size > 1 else [len(middle)]
        # Every rank along ``features`` has a term of the sum, and then makes its own use of it.
        middle = collectives.copy(collectives.all_reduce(middle, tp.features), tp.features)
        if self.is_inward:
            middle = collectives.all_gather(
                collectives.copy(middle, tp.copies), tp.sequence, 0, "sum", sizes=sizes
            )
        else:
            middle = collectives.all_reduce(
                collectives.reduce_scatter(middle, tp.sequence, 0, sizes=sizes), tp.copies
            )
        up = torch.block_diag(*self.up().split(self.heights))
        return torch.addmm(middle.new_zeros(()), middle, up.t(), beta=0, alpha=self.scale)
