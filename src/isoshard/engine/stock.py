"""``ContextParallel``: the engine's way in for a Transformers decoder that keeps its own parameters."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.engine.batches import Groups
from isoshard.engine.engine import Batch, Engine, Loss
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

    def start_backward(
        self, batch: Batch, loss: Loss = None, *, dropout: bool = True
    ) -> Callable[[], float | None]:
        # The other modules stay in training mode, which gradient checkpointing depends on.
        with _out_of_training(x for x in self.model.modules() if isinstance(x, nn.Dropout) and not dropout):
            return super().start_backward(batch, loss, dropout=dropout)

    def _forward(self, groups: Groups, loss: Loss) -> Tensor:
        with _out_of_training(self.model.modules()):
            return super()._forward(groups, loss)


@contextmanager
def _out_of_training(modules: Iterable[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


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
