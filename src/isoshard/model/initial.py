"""The values that a run starts from: those stored, or random ones that are the same under every layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isoshard.kernels.precision import wide
from isoshard.kernels.random import fill_normal_
from isoshard.model.hf.source import WeightSource
from isoshard.parallel.tensor.lora import is_adapter, row_of
from isoshard.parallel.weights import Fill, Region


def initial_values(
    out: Tensor, model: WeightSource, seed: int, name: str, fill: Fill, shape: Sequence[int], region: Region
) -> Tensor:
    """Fill ``out`` with a ``region`` of the tensor ``name``, whose whole has ``shape``."""
    if row := row_of(name):
        name, region = row[0], (range(row[1], row[1] + 1), region[1])
    if not (model.is_random(name) or is_adapter(name)):
        return out.copy_(model.read(name, region))
    if fill in ("ones", "zeros"):
        return out.fill_(fill == "ones")
    # An adapter has the variance of PEFT's, which is uniform.
    std = {
        "normal": model.init_std,
        "residual": model.residual_init_std,
        "adapter": (3 * shape[1]) ** -0.5,
    }
    exact = out if out.dtype is wide(out.dtype) else torch.empty_like(out, dtype=torch.float32)
    return out.copy_(fill_normal_(exact, seed, name, *region).mul_(std[fill]))
