"""``CustomModel``: the engine's way in for a network that a user builds from isoshard's layers."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from isoshard.engine.model import Model, resolved
from isoshard.errors import InputError
from isoshard.mesh.mesh import Mesh
from isoshard.model.custom import CustomStage, Layers
from isoshard.model.hf.source import WeightSource
from isoshard.model.hf.stored import list_tensors
from isoshard.options import ModelOptions
from isoshard.parallel.parallelism import Parallelism


class CustomModel(Model):
    """``build(layers)`` makes a module that takes ``tokens`` to the summed loss that its head gives.

    ``weights`` is a safetensors file to start from. Without it they are random.
    """

    def __init__(
        self,
        build: Callable[[Layers], nn.Module],
        mesh: Mesh,
        *,
        vocabulary: int,
        hidden: int,
        causal: bool = True,
        weights: str | PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        given = resolved(ModelOptions(**options), mesh)
        if mesh.pp.size > 1 or mesh.ep.size > 1:
            raise InputError(f"layout {mesh.layout}: a custom model cannot be split by pp or ep")
        if given.recompute_mode != "none" or given.lora_rank:
            raise InputError("a custom model takes neither recompute nor LoRA; see isoshard.recompute")
        parallelism = Parallelism(mesh, given, hidden)
        layers = Layers(parallelism, vocabulary, causal)
        stage = CustomStage(build(layers), layers, parallelism)
        stored = None if weights is None else {tensor.key: tensor for tensor in list_tensors(Path(weights))}
        self._start(
            [stage], layers.traits(), parallelism, given, WeightSource(name=str(weights), stored=stored)
        )
