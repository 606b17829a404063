"""Stand-ins for the data, the embedding and the head, for tools that have only a config."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from isoshard.data.documents import IGNORED, Document
from isoshard.engine.model import Model
from isoshard.kernels.precision import PRECISIONS
from isoshard.model.architecture import Architecture
from isoshard.model.transformer import Stage
from isoshard.objectives.examples import MASK_RATE
from isoshard.parallel.tensor.interface import own_features
from isoshard.parallel.tokens import Tokens


def random_documents(arch: Architecture, count: int, length: int, seed: int) -> list[Document]:
    """For a masked language model, they come with as many labels as masking would give."""
    random = np.random.default_rng(seed)
    ids = random.integers(0, arch.vocabulary, (count, length))
    if arch.causal:
        return [Document(row) for row in ids]
    masked = math.ceil(MASK_RATE * length)
    return [Document(row, np.where(random.permutation(length) < masked, row, IGNORED)) for row in ids]


class _Waves(nn.Module):
    """Stands in for the embedding."""

    def __init__(self, features: range) -> None:
        super().__init__()
        self.features, self.dtype = features, torch.float32

    def forward(self, tokens: Tokens) -> Tensor:
        _, positions = tokens.held.coordinates(tokens.ids.device)
        rates = torch.arange(self.features.start, self.features.stop, device=positions.device).add(1).sqrt()
        return torch.outer(positions + 1.0, rates).sin_().requires_grad_().to(self.dtype, copy=True)


class _Sum(nn.Module):
    """Stands in for the head."""

    def forward(self, x: Tensor, tokens: Tokens, scale: float) -> Tensor:
        return x.sin().sum() * scale


class _BareStage(Stage):
    def make_input(self) -> nn.Module:
        return _Waves(own_features(self.parallelism.tp, self.arch.hidden))

    def make_output(self) -> nn.Module:
        return _Sum()


class LayersAlone(Model):
    """A model without its embedding and its head."""

    def _make_stage(self, layers: range) -> Stage:
        stage = _BareStage(self.folder.architecture, self.parallelism, layers)
        if isinstance(stage.input, _Waves):
            stage.input.dtype = PRECISIONS[self.precision]
        return stage
