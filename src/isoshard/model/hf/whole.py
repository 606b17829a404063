"""A model as whole tensors, fetched one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.model.hf.source import WeightSource
from isoshard.model.initial import initial_values
from isoshard.parallel.tensor.lora import DOWN, UP, Lora, is_adapter, row_of
from isoshard.parallel.weights import Fill

_MERGED_ROWS = 256


class Global(NamedTuple):
    """This describes a whole tensor of the model. A matrix is ``[outputs, inputs]``."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # The source has it in this dtype.
    frozen: Fill | None  # This says how it was initialised, unless it is trained.


@dataclass(frozen=True)
class WholeModel:
    """``trained(name)`` gives a tensor that is not frozen, with the dtype and the device of ``like``."""

    source: WeightSource
    tensors: Mapping[str, Global]
    trained: Callable[[str], Tensor]
    like: Tensor
    seed: int
    lora: Lora | None

    @cached_property
    def _rows(self) -> dict[str, dict[str, int]]:
        """Return, for each frozen table, the names of its trained rows and their tokens."""
        rows: dict[str, dict[str, int]] = {}
        for name in self.tensors:
            if row := row_of(name):
                rows.setdefault(row[0], {})[name] = row[1]
        return rows

    def names(self, adapters: bool = False) -> list[str]:
        """List the model's own tensors, or else all that LoRA trains, which includes any scoring head."""
        if adapters:
            return [name for name, tensor in self.tensors.items() if tensor.frozen is None]
        return [name for name in self.tensors if not is_adapter(name)]

    def trained_parts(self, name: str) -> list[str]:
        """Name the trained tensors that ``tensor(name)`` is made of, in the order that it fetches them."""
        projection = name.removesuffix(".weight")
        parts = (name, projection + UP, projection + DOWN, *self._rows.get(name, ()))
        return [part for part in parts if part in self.tensors and self.tensors[part].frozen is None]

    def tensor(self, name: str) -> Tensor:
        """Give a tensor as a Hugging Face file has it, with any adapter merged in."""
        if name not in self.tensors:
            return self.source.read(name, ())
        return self.source.oriented(name, self.merged(name)[0]).contiguous()

    def merged(self, name: str) -> tuple[Tensor, Tensor | None]:
        """Give one of ``tensors`` with any adapter merged in, and that adapter's update."""
        parts = {part: self.trained(part) for part in self.trained_parts(name)}
        shape, _, fill = self.tensors[name]
        if fill is None:
            whole = parts.pop(name)
        else:  # What the ranks hold of it may have been rounded.
            region = tuple(map(range, shape))
            whole = initial_values(
                self.like.new_empty(shape), self.source, self.seed, name, fill, shape, region
            )
        for row, token in self._rows.get(name, {}).items():
            whole[token] = parts.pop(row)[0]
        if not (self.lora and parts):
            return whole, None
        # In fp64 the order of the sum, which differs between machines, does not reach the result.
        (up, down), update = (part.double() for part in parts.values()), torch.empty_like(whole)
        for rows, change, up_rows in zip(*(x.split(_MERGED_ROWS) for x in (whole, update, up)), strict=True):
            change.copy_((up_rows @ down).mul_(self.lora.scale))
            rows.copy_(torch.where(change == 0, rows, rows + change))  # Adding 0 would turn -0 into 0.
        return whole, update
