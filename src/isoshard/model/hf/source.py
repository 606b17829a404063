"""Where a model's first weights come from: safetensors files, or else random numbers."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from isoshard.errors import InputError
from isoshard.model.architecture import Names
from isoshard.model.hf.stored import Stored
from isoshard.parallel.weights import Region


@dataclass(frozen=True, kw_only=True)
class WeightSource:
    """Where ``stored`` is None, the weights are random."""

    name: str  # This is a model's name on the hub, or else a path.
    stored: Mapping[str, Stored] | None
    names: Names = Names()
    default_dtype: torch.dtype = torch.float32  # Random weights are exported in it.
    init_std: float = 0.02
    residual_init_std: float = 0.02  # This is for each product into the residual stream.

    def is_random(self, name: str) -> bool:
        return self.stored is None or (name not in self.stored and bool(re.fullmatch(self.names.new, name)))

    def read(self, name: str, region: Region) -> Tensor:
        """Read part of a stored tensor. A matrix is ``[outputs, inputs]``, however the file has it."""
        assert self.stored is not None
        return self.oriented(name, self.stored[name].read(region[::-1] if self._is_turned(name) else region))

    def oriented(self, name: str, tensor: Tensor) -> Tensor:
        """Turn a tensor between the layers' orientation and the files'."""
        return tensor.t() if self._is_turned(name) else tensor

    def file_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """List what the files hold for a model of ``shapes``: those, oriented, and the spare tensors."""
        turned = {name: shape[::-1] if self._is_turned(name) else shape for name, shape in shapes.items()}
        return turned | self.spare_shapes(shapes)

    def spare_shapes(self, used: Container[str]) -> dict[str, tuple[int, ...]]:
        """List the stored tensors that training has no use for, such as a pooler, but an export keeps."""
        pattern, stored = self.names.spare, self.stored or {}
        return {
            name: x.shape for name, x in stored.items() if name not in used and re.fullmatch(pattern, name)
        }

    def dtype_of(self, name: str) -> torch.dtype:
        return self.default_dtype if self.stored is None or self.is_random(name) else self.stored[name].dtype

    def require_tensors(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse stored weights that are not exactly ``shapes``."""
        if self.stored is None:
            return
        shapes = {name: x for name, x in self.file_shapes(shapes).items() if not self.is_random(name)}
        for name, shape in shapes.items():
            if name not in self.stored:
                raise InputError(f"{self.name}: the config calls for {name}, which the weights lack")
            if self.stored[name].shape != shape:
                raise InputError(
                    f"{self.stored[name].file}: {name} has shape {list(self.stored[name].shape)}, "
                    f"but the config calls for {list(shape)}"
                )
        for name in sorted(self.stored.keys() - shapes.keys()):
            if not re.fullmatch(self.names.dropped, name):
                raise InputError(f"{self.stored[name].file}: the config has no place for {name!r}")

    def _is_turned(self, name: str) -> bool:
        return bool(re.fullmatch(self.names.transposed, name))
