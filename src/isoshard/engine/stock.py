"""``ContextParallel``: the engine's way in for a Transformers decoder that keeps its own parameters."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from isoshard.engine.engine import Engine
from isoshard.errors import InputError
from isoshard.mesh.mesh import Mesh
from isoshard.model.stock import StockStage, our_attention
from isoshard.options import ModelOptions, Precision
from isoshard.parallel.parallelism import Parallelism


class ContextParallel(Engine):
    """``model`` is a causal language model of Transformers', whole and the same on every rank.

    Its documents are split over the mesh's ``cp`` and ``ulysses`` ranks. ``backward`` sets every ``.grad``,
    for any PyTorch optimizer.
    """

    def __init__(self, model: Any, mesh: Mesh, *, seed: int = 0) -> None:
        if mesh.context.size != mesh.size:
            raise InputError(f"layout {mesh.layout}: a stock model is split by cp and ulysses only")
        # A step is one micro-batch, since ``.grad`` would sum several in the weights' own dtype.
        precision: Precision = "fp64" if model.dtype is torch.float64 else "fp32"
        options = ModelOptions(precision=precision, seed=seed % 2**64, micro_tokens=sys.maxsize)
        parallelism = Parallelism(mesh, options, model.get_input_embeddings().embedding_dim)
        self.model, stage = model, StockStage(model, parallelism)
        super().__init__([stage], stage.traits, parallelism, _ParameterGradients(model, mesh), options)


class _ParameterGradients:
    """These ``Gradients`` lie in each parameter's ``.grad``."""

    def __init__(self, model: Any, mesh: Mesh) -> None:
        self._model, self._axis = model, mesh.context

    def clear_gradient(self, micro_batches: int) -> None:
        self._model.zero_grad()

    def backward_pass(self, is_last: bool) -> AbstractContextManager[None]:
        return our_attention(self._model)  # Gradient checkpointing calls attention again in backward.

    def finish_gradient(self) -> None:
        for weight in self._model.parameters():
            if weight.requires_grad:
                term = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = self._axis.sum(term, in_place=True).wait()
