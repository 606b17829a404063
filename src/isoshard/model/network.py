"""What the engine needs of any network, whether it is made of our blocks, by a user or by Transformers."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from isoshard.kernels.attention.interface import WindowSize
from isoshard.model.blocks.block import Footprint
from isoshard.parallel.context.partition import attention_work
from isoshard.parallel.expert.experts import Routing


class Cost(NamedTuple):
    """These are the multiplications of a forward pass, by which documents and layers are dealt to ranks."""

    per_token: int
    per_pair: Mapping[WindowSize, int]  # These are for each query and key within that window.
    per_target: int

    @classmethod
    def of(cls, layers: Iterable[Footprint], head: Footprint = Footprint()) -> "Cost":  # noqa: B008
        per_token, per_pair = 0.0, Counter[WindowSize]()
        for layer in layers:
            per_token += layer.per_token
            for window_size, multiplications in layer.per_pair:
                per_pair[window_size] += multiplications
        return cls(round(per_token), per_pair, round(head.per_token))

    def document(self, length: int, targets: int) -> int:
        attention = sum(each * attention_work(length, size) for size, each in self.per_pair.items())
        return length * self.per_token + attention + targets * self.per_target

    def model_flops(self, length: int, targets: int) -> int:
        """Count two for a multiplication, in three passes. Recompute counts for nothing."""
        return 6 * self.document(length, targets)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """This is all that planning a step needs to know of a network."""

    vocabulary: int
    causal: bool
    cost: Cost
    labels: int = 0  # A scoring head gives each document this many scores. A language model has none.
    padding_id: int | None = None  # A causal model is scored at the last token that is not this one.
    learnt_positions: int | None = None
    heads: int | None = None  # No attention has fewer query heads.
    moves_targets: bool = True  # Then its head evens out the targets' rows over the context ranks.
    routers: Mapping[str, Routing] = field(default_factory=dict)  # The keys are their layers' prefixes.

    @property
    def has_balancing_loss(self) -> bool:
        return any(routing.balancing for routing in self.routers.values())


class Stage(nn.Module):
    """A stage is a rank's consecutive part of a network. Without ``pp`` it is all of it.

    ``forward(x, tokens)`` takes ``[tokens, hidden]``, or None in the first stage. It returns the same, or in
    the last stage what ``tokens.loss`` makes of the targets' logits, or of the documents' scores.
    """

    is_sequential = True  # Then each of its units runs once in a pass.

    def __init__(self, is_first: bool = True, is_last: bool = True) -> None:
        super().__init__()
        self.is_first, self.is_last = is_first, is_last

    def units(self) -> list[nn.Module]:
        """Return the modules whose weights are gathered and reduced together, in the order that they run."""
        return [self]
