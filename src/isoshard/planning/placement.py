"""Where a pipeline's layers lie. The trainer and the planner both ask here."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from isoshard.data.documents import Dataset
from isoshard.mesh.layout import even_sizes
from isoshard.model.architecture import Architecture
from isoshard.model.network import Cost
from isoshard.objectives.examples import MASK_RATE

_EMBEDDING_COST = 0.02  # This is beside a head's. It multiplies nothing, but its table is summed and updated.


class DataSummary(NamedTuple):
    """This is what a model needs to know of its data before the first step."""

    length: int  # The average token's document is this long.
    target_fraction: float
    end_tokens: tuple[int, ...] = ()

    @classmethod
    def of(cls, data: Dataset, arch: Architecture) -> "DataSummary":
        lengths = np.diff(data.ends, prepend=0)
        fraction = data.targets / data.tokens * (1 if arch.causal else MASK_RATE)
        fraction = len(lengths) / data.tokens if arch.label_names else fraction
        return cls(round(np.average(lengths, weights=lengths)), fraction, data.end_tokens)

    @classmethod
    def of_text(cls, length: int, arch: Architecture) -> "DataSummary":
        targets = length - 1 if arch.causal else np.ceil(MASK_RATE * length).item()
        return cls(length, (1 if arch.label_names else targets) / length)


def stage_layers(arch: Architecture, data: DataSummary, ranks: int, interleave: int) -> list[range]:
    """Return each stage's layers. Stage s lies on rank ``s % ranks``."""
    _, *layers, head = arch.on_one_device
    costs = [Cost.of([layer]).document(data.length, 0) for layer in layers]
    first, last = _EMBEDDING_COST * arch.vocabulary * arch.hidden, data.target_fraction * head.per_token
    return place_layers(costs, first * data.length, last * data.length, ranks, interleave if ranks > 1 else 1)


def place_layers(layers: Sequence[float], first: float, last: float, ranks: int, chunks: int) -> list[range]:
    """Give each stage at least one layer, by their costs and those of the embedding and the head."""
    totals, stages = np.cumsum([0, *layers], dtype=np.float64), ranks * chunks
    one = np.eye(stages, dtype=np.int64)
    # Each row moves a layer from one stage to another. The first moves none, and so wins a tie.
    moves = (one[:, None] - one).reshape(-1, stages)
    counts = np.array(even_sizes(len(layers), stages)[::-1])  # Later stages have fewer activations waiting.
    while True:
        trials = (counts + moves)[(counts + moves).all(axis=1)]
        costs = np.diff(totals[trials.cumsum(axis=1)], prepend=0) + first * one[0] + last * one[-1]
        by_rank = costs.reshape(-1, chunks, ranks).sum(axis=1)
        unevenness = np.stack([costs.std(axis=1), by_rank.std(axis=1), by_rank.max(axis=1)]) / totals[-1]
        if (best := np.lexsort(unevenness.round(9))[0]) == 0:
            return [range(*pair) for pair in pairwise(accumulate(counts.tolist(), initial=0))]
        counts = trials[best]
