"""Made-up data, and a made-up embedding and head, for the commands that have only a config."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from isoshard.data.documents import IGNORED, Document, Row
from isoshard.model.architecture import Architecture
from isoshard.model.blocks.embedding import Embedding
from isoshard.model.blocks.head import Head
from isoshard.objectives.examples import MASK_RATE
from isoshard.objectives.objective import Objective
from isoshard.parallel.parallelism import Parallelism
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


def made_up_rows(objective: Objective, documents: list[Document]) -> list[Row]:
    """Deal the documents into rows, in order. They must make whole ones."""
    size = objective.made_up_documents
    starts = range(0, len(documents), size)
    return [objective.made_up_row(start // size, documents[start : start + size]) for start in starts]


def step_documents(objective: Objective, batch_tokens: int, length: int) -> int:
    """Count the documents of ``length`` tokens in a step of made-up rows, which has at least one row."""
    return max(1, batch_tokens // (length * objective.made_up_documents)) * objective.made_up_documents


def layers_alone(arch: Architecture) -> Architecture:
    """Return the model with an embedding and a head that have no weights and cost next to nothing."""
    return replace(
        arch, embedding=_NoEmbedding(words=arch.embedding.words), head=_NoHead(words=arch.embedding.words)
    )


@dataclass(frozen=True)
class _NoEmbedding(Embedding):
    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _Waves(parallelism)


@dataclass(frozen=True)
class _NoHead(Head):
    def build(self, parallelism: Parallelism, prefix: str) -> nn.Module:
        return _Sum()


class _Waves(nn.Module):
    def __init__(self, parallelism: Parallelism) -> None:
        super().__init__()
        self.features, self.dtype = own_features(parallelism.tp, parallelism.hidden), parallelism.dtype

    def forward(self, tokens: Tokens) -> Tensor:
        """Return ``[tokens, hidden]``."""
        _, positions = tokens.held.coordinates(tokens.ids.device)
        rates = torch.arange(self.features.start, self.features.stop, device=positions.device).add(1).sqrt()
        return torch.outer(positions + 1.0, rates).sin_().requires_grad_().to(self.dtype, copy=True)


class _Sum(nn.Module):
    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map ``[tokens, hidden]`` to a scalar."""
        return x.sin().sum() / tokens.step_targets
